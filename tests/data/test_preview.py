"""`jaxrl-llm data`, on files and configs as people save them."""

import json

import pytest
from chats import turns

from jaxrl_llm.cli.main import main

CLEAN = 'prompt,completion,label,answer\nq é,007,true,007\nr,1000,false,"1,000"\n'
ROWS = [
    {"prompt": "q é", "completion": "007", "label": "yes", "answer": "007"},
    {"prompt": "r", "completion": 1000, "label": 0, "answer": "1,000"},
]
SHOWN = {
    "kto": "<s><user>q <unk>\n<bot>\n─ response 1, reward 1\n⟦007\n</s>⟧\n\n"
    "<s><user>r\n<bot>\n─ response 1, reward 0\n⟦1000\n</s>⟧\n\n",
    "grpo": "<s><user>q <unk>\n<bot>\n\n<s><user>r\n<bot>\n\n",
}


@pytest.fixture
def command(folder, tmp_path, monkeypatch, capsys, no_weights):
    monkeypatch.chdir(tmp_path)

    def run(config, *arguments, encoding="utf-8", status=0):
        (tmp_path / "c.yaml").write_bytes(f"model: {folder}\n{config}".encode(encoding))
        assert main(["data", "c.yaml", *arguments]) == status
        return capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.csv", CLEAN, "utf-8"),
        ("a.csv", CLEAN.replace("\n", "\r\n\r\n").replace("true", "TRUE"), "utf-8-sig"),
        ("a.csv", "Week 1;;;\n\nPrompt;Completion;LABEL;Answer\nq é;007;Yes;007\nr;1000;no;1,000\n", "cp1252"),
        ("a.tsv", "Week 1\nprompt\tcompletion\tlabel\tanswer\nq é\t007\t1\t007\nr\t1000\t0\t1,000", "utf-16"),
        ("a.json", json.dumps(ROWS, indent=1), "utf-16"),
        ("a.jsonl", "\r\n\ufeff".join(map(json.dumps, ROWS)), "utf-8-sig"),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("method", ["kto", "grpo"])
def test_messy_files_and_configs_show_the_same_examples(command, tmp_path, name, text, encoding, method):
    (tmp_path / name).write_bytes(text.encode(encoding))
    named = "" if encoding.startswith("utf-8") else f", encoding: {encoding}"
    config = f"# é\r\nmethod: {{name: {method}, beta: 1e-6}}\r\n\r\ndata: {{train: {name}, chat: yes{named}}}\r\n"
    out = command(config + "reward: exact_match\n" * (method == "grpo"), encoding="utf-8-sig").out
    lines = out.partition("data.train:")[0].splitlines(keepends=True)[2:]
    assert "".join(line for line in lines if not line.startswith("──")) == SHOWN[method]


def test_it_shows_each_set_of_a_mix_with_lengths_and_what_was_dropped(command, tmp_path):
    (tmp_path / "a.txt").write_text("so\n\nso on\n")
    (tmp_path / "b.json").write_text(json.dumps([{"prompt": "q", "output": "x" * n} for n in (99, 3)], indent=1))
    config = "method: sft\ndata: {max_tokens: 16, train: [{name: a.txt, weight: 1e-6}, {name: b.json, weight: 3e-6}]}"
    out, err = command(config, "--show", "1")
    assert out == (
        "sft takes demonstrations. The tokens that are trained on stand between ⟦ and ⟧.\n\n"
        "── a.txt, line 1\n<s>⟦so</s>⟧\n\n"
        "── b.json, item 2\n<s><user>q\n<bot>⟦xxx\n</s>⟧\n\n"
        "data.train: 3 examples\n"
        "  tokens        least   median      90%      99%     most           all\n"
        "  prompt            1        1        5        5        5             7\n"
        "  response          3        5        6        6        6            14\n"
        "  trained           3        5        6        6        6            14\n"
        "  longest           4        7       10       10       10            21\n"
        + "".join(f"  up to {most:>7}          1 {'█' * 40}\n" for most in (4, 8, 16))
        + "  data.train[0]: 2 examples, and 25.0% of those drawn\n"
        "  data.train[1]: 1 examples, and 75.0% of those drawn\n"
    )
    assert "Dropped 1 of the 2 rows of data.train[1] for being over 16 tokens; the first is b.json, item 1" in err


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "Title\nprompt;output;label\n\nq;x;2\n", "a.csv, line 4 has '2' in column 'label'"),
        ("a.csv", "prompt,Label,LABEL\nq,1,0\n", "a.csv, line 2 has two columns that could be 'label'"),
        ("a.csv", "word,meaning\ninput,x\nq,y\n", "a.csv, line 2 looks like the header"),
        ("a.json", '[\n{"prompt": "q"}\n{"prompt": "r"}]', "a.json, line 3, column 1 is not valid JSON"),
        ("a.json", '[\n{"prompt": "q"},', "a.json, line 2, column 17 is not valid JSON"),
        ("a.json", '\n{"prompt": ' + "[" * 100_000, "a.json, line 2 is nested over"),
    ],
    ids=range(6),
)
def test_a_doubt_names_the_file_the_line_and_the_cause(command, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    assert message in command(f"method: kto\ndata: {{train: {name}}}", status=1).err


def test_it_shows_where_a_row_branches(command, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"messages": turns("q", "a", "r", "b")}]))
    shown = (
        "<s><user>q\n<bot>⟦a\n</s>⟧\n─ the next turn's prompt differs from that, so it branches off after 7 tokens\n"
    )
    assert shown + "<user>r\n<bot>⟦b\n</s>⟧" in command("method: sft\ndata: a.json").out
