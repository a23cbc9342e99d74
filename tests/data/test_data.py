"""Loading rows from files, hub datasets and Python objects, and the order in which training draws them."""

import datetime
import gzip
import json

import datasets
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.config.build_task import build_task
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import parse
from jaxrl_llm.data.examples import Order
from jaxrl_llm.data.tasks import right_city, who_lives_where

ROWS = [{"prompt": "café, 1", "answer": "007"}, {"prompt": 'two\n"lines"', "answer": "2024-01-02"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n"café, 1",007\n"two\n""lines""",2024-01-02\n'

OUTSET = RunStart(1, datetime.datetime(2001, 2, 3))


@pytest.fixture
def load(job, no_weights):
    def examples(source, **data):
        return build_task(parse(job | {"data": {"train": source, **data}}), OUTSET, training=True)[1]

    return examples


def spelled(example):
    return "".join(tiny.VOCAB[token] for token in example.ids)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL.encode()),
        ("a.jsonl", ("\n" + JSONL + "\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.JSONL.gz", gzip.compress(JSONL.encode(), mtime=0)),
        ("a.json", JSONL.encode()),
        ("a.json", json.dumps(ROWS, indent=2).encode()),
        ("a.csv", CSV.encode()),
        ("a.csv", CSV.replace('",', '", ').replace("t,a", "t, a").encode()),
        ("a.csv", ("Week 1\nMonday, 9:00, final\n\n" + CSV + ",\n").encode("utf-8-sig")),
        ("a.csv", 'prompt;answer;\ncafé, 1;007;\n"two\n""lines""";2024-01-02;\n'.encode()),
        ("a.tsv", 'prompt\tanswer\ncafé, 1\t007\n"two\n""lines"""\t2024-01-02'.encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_text_format_gives_the_same_rows(load, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert [example.row for example in load(tmp_path / name)] == ROWS


@pytest.mark.quick
@pytest.mark.parametrize("encoding", ["cp1251", "utf-16", "utf-16-le"])
def test_another_encoding_is_never_guessed(load, tmp_path, encoding):
    (tmp_path / "a.csv").write_bytes("prompt\nлишь\n".encode(encoding))
    with pytest.raises(jr.ConfigError, match=r"a\.csv.*set data\.encoding"):
        load(tmp_path / "a.csv")
    assert load(tmp_path / "a.csv", encoding=encoding)[0].prompt == "лишь"
    with pytest.raises(jr.ConfigError, match=r"data\.encoding is 'western'"):
        load(tmp_path / "a.csv", encoding="western")


def test_a_byte_order_mark_is_dropped_whatever_the_encoding_is_called(load, tmp_path):
    (tmp_path / "a.csv").write_bytes(CSV.encode("utf-8-sig"))
    assert [example.row for example in load(tmp_path / "a.csv", encoding="utf-8")] == ROWS


def test_a_row_of_one_column_may_equal_the_header(load, tmp_path):
    (tmp_path / "a.csv").write_text("prompt\na\nprompt\n")
    assert [example.prompt for example in load(tmp_path / "a.csv")] == ["a", "prompt"]


@pytest.mark.quick
def test_parquet_datasets_and_functions_give_the_same_rows(load, tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    splits = datasets.DatasetDict(train=dataset.select([0]), other=dataset)
    for source in (
        ROWS,
        dataset,
        dataset.with_format("numpy"),
        str(tmp_path / "a.parquet"),
        tmp_path / "saved",
        {"name": splits, "split": "other"},
        lambda: ROWS,
    ):
        assert [example.row for example in load(source)] == ROWS


def test_a_hub_name_goes_to_datasets_with_its_subset_and_split(load, monkeypatch):
    hub = {("someone/sums", "main"): datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS))}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, streaming: hub[name, subset])
    assert [example.row for example in load({"name": "someone/sums", "subset": "main"})] == ROWS
    with pytest.raises(jr.ConfigError, match=r"no split 'trian'\. Did you mean 'train'"):
        load({"name": "someone/sums", "subset": "main", "split": "trian"})
    with pytest.raises(jr.ConfigError, match="'someone/else', which cannot be loaded"):
        load("someone/else")


def test_the_nulls_that_arrow_adds_are_not_rendered(load):
    rows = [{"prompt": [{"role": "user", "content": "x", "arguments": given}]} for given in ({"a": 1}, {"b": 2})]
    template = "{% for key in messages[0].arguments %}{{ key }}{% endfor %}{{ messages[0].content }}"
    assert [spelled(e) for e in load(datasets.Dataset.from_list(rows), template=template)] == ["ax", "bx"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": "b",}\n', r"a.jsonl, line 3, column 16 is not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n{"promt": "b"}\n', r"line 2 has no column 'prompt'.*Did you mean 'promt'"),
        ("a.jsonl", b'{"prompt": null}\n', "line 1 has an empty cell in column 'prompt'"),
        ("a.jsonl", b'{"prompt": [{"from": "human"}]}\n', "'role' and 'content'"),
        ("a.jsonl", b'{"prompt": "\\ud83d"}\n', "line 1 cannot be tokenised"),
        ("a.jsonl", '{"prompt": "é"}\n'.encode() + b'{"prompt": "\xe9"}', "line 2 is not valid UTF-8"),
        ("a.json", b'["a"]', "item 1 is 'a'. Each row must be an object"),
        ("a.jsonl", b"", "has no rows"),
        ("a.csv", b"prompt,answer\na,1\nb,1,000\n", "line 3 has 3 values, but the header has 2"),
        ("a.csv", b'prompt,answer\n"a,1\nb,2\n', "line 2 is not valid CSV"),
        ("a.csv", b"a,1\nprompt,2\nb,3\n", "line 2 looks like the header, but line 1 above it"),
        ("a.csv", b"question\nwhy\ntext\nhow\n", "line 3 looks like the header, but line 1 above it"),
        ("a.csv", b"prompt,prompt\na,b\n", "twice"),
        ("a.jsonl.gz", gzip.compress(b"", mtime=0)[:10] + b"\xff" * 20, "cannot be read"),
        ("a.parquet", b"text", "cannot be loaded"),
        ("a.xlsx", b"", "format is not known"),
    ],
)
def test_a_bad_file_is_reported_with_its_line(load, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(jr.ConfigError, match=message):
        load(tmp_path / name)


@pytest.mark.parametrize(
    ("prompt", "data", "expected"),
    [
        ("hi", {}, "<s><user>hi\n<bot>"),
        ([{"role": "user", "content": "hi"}], {"chat": False}, "<s><user>hi\n<bot>"),
        ([{"role": "user", "content": "a"}, {"role": " Assistant ", "content": "b"}], {}, "<s><user>a\n<bot>b"),
        ([{"from": "human", "value": "a"}, {"from": "gpt ", "value": "b"}], {}, "<s><user>a\n<bot>b"),
        ("hi", {"chat": False}, "<s>hi"),
        ("<s>hi", {"chat": False}, "<s>hi"),
        ("<s><user>hi\n<bot>", {}, "<s><user>hi\n<bot>"),
        ("<user>hi\n<bot>so", {}, "<s><user>hi\n<bot>so"),
        ("what is <bot> for", {}, "<s><user>what is <unk>bot<unk> for\n<bot>"),
        ("hi", {"system": "be kind"}, "<s><user>be kind\n<user>hi\n<bot>"),
        (
            "<bot>hi",
            {"template": "<user>{{ messages|map(attribute='content')|join }}:", "system": "<bot>"},
            "<user><bot><unk>bot<unk>hi:",
        ),
        ("hi", {"template": "{{ strftime_now('%Y') }}{{ messages[0].content }}:"}, "2001hi:"),  # as when the run began
        ("hi", {"template_args": {"opening": "so"}}, "<s><user>hi\n<bot>so"),
        ("hi", {"template": "<s>q:{{ messages[0].content }} a:"}, "<s>q:hi a:"),
        ([{"role": "user", "content": "hi"}, {"role": "assistant", "content": "so"}], {}, "<s><user>hi\n<bot>so"),
    ],
)
def test_prompts_are_rendered_once_with_one_bos(load, prompt, data, expected):
    assert spelled(load([{"prompt": prompt}], **data)[0]) == expected


def test_a_variable_that_the_template_lacks_is_named(load, caplog):
    load([{"prompt": "hi"}], template_args={"opening": "so", "openning": "so"})
    assert caplog.text.count("has no effect") == caplog.text.count("data.template_args.openning has no effect") == 1


def test_a_long_prompt_is_dropped_and_counted_never_cut(load, caplog):
    rows = [{"prompt": "x" * 8}, {"prompt": "x" * 4}]
    assert [len(example.ids) for example in load(rows, max_prompt_tokens=8)] == [8]
    assert "Dropped 1 of the 2 prompts" in caplog.text
    with pytest.raises(jr.ConfigError, match=r"Every prompt of data\.train is over 1016 tokens"):
        load([{"prompt": "x" * 1020}])


def test_columns_can_be_renamed(load):
    assert load([{"q": "hi", "gold": 1}], prompt="q", rename={"gold": "answer"})[0].row == {"q": "hi", "answer": 1}
    with pytest.raises(jr.ConfigError, match="has already"):
        load([{"prompt": "hi", "gold": 1, "answer": 2}], rename={"gold": "answer"})


@pytest.mark.parametrize("name", ["1575_A. Another Sorting Problem", 7, None])
def test_rows_with_a_column_called_name_are_not_a_mix(load, name):
    assert load([{"name": name, "question": "hi"}], prompt="question")[0].row == {"name": name, "question": "hi"}


def test_a_mix_may_name_a_function_of_a_top_level_module_with_its_arguments(load):
    assert [e.row for e in load([{"name": "json:loads", "s": json.dumps(ROWS)}])] == ROWS


def test_a_column_of_numbers_and_text_is_all_text(load):
    rows = [{"Prompt": 1, "answer": answer} for answer in (7, "007", "1,000", 0.5, None)]
    assert [(spelled(e), e.row["answer"]) for e in load(rows, chat=False)] == [
        ("<s>1", answer) for answer in ("7", "007", "1,000", "0.5", None)
    ]


def test_each_epoch_is_a_new_order_of_every_example():
    def epochs(**settings):
        order = Order(list(range(20)), **settings)
        return [[order[i] for i in range(start, start + 20)] for start in (0, 20)]

    first, second = epochs(shuffle=True, seed=0)
    assert sorted(first) == sorted(second) == list(range(20))
    assert second != first != epochs(shuffle=True, seed=1)[0]
    assert epochs(shuffle=False, seed=0) == [list(range(20))] * 2


def test_the_quick_start_holds_its_test_facts_out_and_rewards_only_a_clean_answer():
    def facts(split):
        return {frozenset(row["prompt"].replace(". ", "|").split("|")[:2]) for row in who_lives_where(split)}

    assert len(facts("test")) == 128
    assert not facts("test") & facts("train")
    assert (
        sum(
            row["prompt"].index(row["city"]) < row["prompt"].index(row["other_city"]) for row in who_lives_where("test")
        )
        == 64
    )
    replies = ["In Rome.", "Rome or Paris", "Paris", "Romeo", "In Rome and"]
    assert right_city(replies, [False] * 4 + [True], ["Rome"] * 5, ["Paris"] * 5) == [1, 0, 0, 0, 0]
