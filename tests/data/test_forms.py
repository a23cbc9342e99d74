"""Every published form, as the tokens that a method gets. Trained tokens stand in brackets."""

import itertools

import pytest
import tiny
import transformers
from chats import trained_runs

import jaxrl_llm as jr
from jaxrl_llm.config.data_config import DataConfig
from jaxrl_llm.data.chat_templates import Chat, Renderer
from jaxrl_llm.data.encoding import Encoder
from jaxrl_llm.data.examples import Order, digest

# Like Qwen3's: only turns after the last question keep their reasoning, and the last gets an empty one if it has none.
REWRITING = (
    "{% for tool in tools or [] %}{{ tool.function.name }}:{% endfor %}"
    "{% for m in messages %}{% if m.role != 'assistant' %}<user>{{ m.content }}</s>{% else %}<bot>bot:"
    "{% if 'user' in messages[loop.index:] | map(attribute='role') %}{{ m.content.split('?')[-1] }}"
    "{% else %}{{ '?' if loop.last and '?' not in m.content }}{{ m.content }}{% endif %}"
    "{% for call in m.tool_calls or [] %}call {{ call.function.name }}{% endfor %}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<bot>bot:{{ opening }}{% endif %}"
)
THINKING = (
    "{% for m in messages %}{{ '<bot>bot:' if m.role == 'assistant' else '<user>' }}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<bot>bot:think{% endif %}"
)


def turns(*said, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, turn, strict=True)) for turn in zip(itertools.cycle(roles), said)]


def sharegpt(*said, roles=("human", "gpt")):
    return turns(*said, keys=("from", "value"), roles=roles)


def reply(text):
    return turns(text, roles=["assistant"])


@pytest.fixture(scope="module")
def load(folder):
    tokenizers = {name: transformers.AutoTokenizer.from_pretrained(folder) for name in (None, REWRITING, THINKING)}
    for template in (REWRITING, THINKING):
        tokenizers[template].chat_template = template

    def examples(source, form, template=None, chat=True, encoder=None, **settings):
        data = DataConfig(source, **settings)
        render = Renderer(tokenizers[template], Chat(chat, template_args=data.template_args), (tiny.EOS,))
        own = Encoder(render, form, data.prompt, data.max_tokens or 1024, **(encoder or {}))
        return data.examples(data.sets(source, "data.train", "train"), own, 1024)

    return examples


def spelled(ids):
    return "".join(tiny.VOCAB[token] for token in ids).replace("\n", "/")


def marked(response):
    tokens = (f"[{spelled([i])}]" if on else spelled([i]) for i, on in zip(*response[:2], strict=True))
    return "".join(tokens).replace("][", "")


def shown(loaded):
    """Each example's prompt, and then its responses."""
    return [" | ".join([spelled(example.ids), *map(marked, example.given)]) for example in loaded[0]]


Q, QAR = "<s><user>q/<bot>", "<s><user>q/<bot>a/<user>r/<bot>"
PAIR = " | [yes/</s>] | [no/</s>]"
HH = "\n\nHuman: q\n\nAssistant: a\n\nHuman: r\n\nAssistant:"
LIST = {"prompt": "q", "completions": ["x", "y", "z"], "scores": [0.5, 0.25, 1]}
SCORED = {"prompt": "q", "chosen": "x", "rejected": "y", "score_chosen": 0.75, "score_rejected": "0,5"}
ONE = {"prompt": "q", "completion": "x"}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "so on", "label": 1}, "<s> | [so on</s>]"),
        ({"text": "<s>so on</s>"}, "<s> | [so on</s>]"),
        (ONE, Q + " | [x/</s>]"),
        ({"Prompt": "q", " Response ": 7}, Q + " | [7/</s>]"),
        ({"prompt": Q.replace("/", "\n"), "completion": "x"}, Q + " | [x</s>]"),
        ({"prompt": turns("q", "a", "r"), "completion": reply("x")}, QAR + " | [x/</s>]"),
        ({"prompt": turns("q", "so"), "completion": " on"}, Q + "so | [ on/</s>]"),
        ({"messages": turns("q", "a", "r", "x", "bye")}, Q + " | [a/</s>]<user>r/<bot>[x/</s>]"),
        ({"messages": str(turns("q", "x")), "prompt": "q"}, Q + " | [x/</s>]"),
        ({"messages": turns([{"type": "text", "text": "q", "index": None}], "x")}, Q + " | [x/</s>]"),
        ({"conversations": sharegpt("q", "x"), "system": "s"}, "<s><user>s/<user>q/<bot> | [x/</s>]"),
        ({"instruction": "q", "input": "", "output": "x", "text": "unread"}, Q + " | [x/</s>]"),
        ({"instruction": "q", "input": "i", "output": "x"}, "<s><user>q//i/<bot> | [x/</s>]"),
        ({"instruction": "r", "history": [["q", "a"]], "output": "x"}, QAR + " | [x/</s>]"),
        ({"input": turns("q"), "output": "x"}, Q + " | [x/</s>]"),
        ({"chosen": HH + " x", "rejected": HH + " y"}, QAR + " | [x/</s>]"),
        (LIST, Q + " | [z/</s>]"),
    ],
)
def test_demonstrations(load, row, expected):
    assert shown(load([row], "demonstrations")) == [expected]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "q", "chosen": "yes", "rejected": "no"}, Q),
        ({"prompt": turns("q"), "chosen": reply("yes"), "rejected": reply("no")}, Q),
        ({"prompt": "q", "chosen": turns("q", "yes"), "rejected": turns("q", "no")}, Q),
        ({"chosen": turns("q", "a", "r", "yes"), "rejected": turns("q", "a", "r", "no")}, QAR),
        ({"chosen": HH + " yes", "rejected": HH + " no"}, QAR),
        ({"prompt": HH, "chosen": " yes", "rejected": " no"}, QAR),
        ({"instruction": "q", "input": None, "output": "x", "chosen": "yes", "rejected": "no"}, Q),
        ({"conversations": sharegpt("q"), "chosen": {"from": "gpt", "value": "yes"}, "rejected": reply("no")}, Q),
        ({"prompt": "q", "responses": ["no", "so", "yes"], "rewards": "[-1, 0, 2.5]"}, Q),
    ],
)
def test_pairs(load, row, prompt):
    assert shown(load([row], "pairs")) == [prompt + PAIR]
    assert shown(load([row], "prompts")) == [prompt]


@pytest.mark.parametrize(
    ("form", "row", "expected"),
    [
        ("pairs", {"chosen": "sky is blue", "rejected": "sky is bad"}, "<s>sky is | [ blue</s>] | [ bad</s>]"),
        ("pairs", {"chosen": "yes", "rejected": "no"}, "<s> | [yes</s>] | [no</s>]"),
        ("pairs", {"prompt": "qa", "chosen": "b", "rejected": ""}, "<s>q | [ab</s>] | [a</s>]"),  # "ab" is one token
        ("answers", {"instruction": "q", "output": "x", "system": "s"}, "<s>s//q// | [x</s>]"),
        ("answers", {"messages": turns("q", "a", "r", "x")}, QAR + " | [x/</s>]"),
        ("text", {"messages": turns("q", "x")}, "<s> | [<user>q/<bot>x/</s>]"),
        ("text", {"text": "x", "label": 3}, "<s> | [x</s>]"),
        ("prompts", {"messages": turns("q", "a", "r", "x")}, QAR),
        ("prompts", {"prompt": "q", "messages": turns("r", "x"), "tools": ["saw"]}, "<s>q"),
    ],
)
def test_with_chat_off_only_messages_get_the_template(load, form, row, expected):
    assert shown(load([row], form, chat=False)) == [expected]


@pytest.mark.parametrize(
    ("form", "row", "expected"),
    [
        ("pairs", LIST, {"z": 1, "y": 0}),
        ("scored_pairs", LIST, {"z": 1, "y": 0.25}),
        ("scored_pairs", SCORED, {"x": 0.75, "y": 0.5}),
        ("lists", LIST, {"z": 1, "x": 0.5, "y": 0.25}),
        ("lists", LIST | {"scores": None}, {"x": 1, "y": 0.5, "z": 0}),
        ("rated_lists", SCORED, {"x": 0.75, "y": 0.5}),
        ("rewards", ONE | {"score": "-1,000.5"}, {"x": -1000.5}),
        ("ratings", ONE | {"label": "yes"}, {"x": 1}),
        ("ratings_or_demonstrations", ONE, {"x": 1}),
        ("labels", SCORED, {"x": 1, "y": 0}),
        ("labels", {"messages": turns("q", "x"), "label": False, "score": 7}, {"x": 0}),
        ("labels", ONE | {"completion": '{"value": 1}', "label": 1}, {'{"value": 1}': 1}),
        ("labels_or_negatives", ONE, {"x": 0}),
        ("negatives", SCORED, {"y": 0}),
    ],
)
def test_rewards(load, form, row, expected):
    assert [(r.text, r.reward) for r in load([row], form)[0][0].given] == list(expected.items())


def test_a_reward_model_reads_the_last_token_or_each_labelled_step(load):
    assert shown(load([SCORED], "pairs", encoder={"classifier": True})) == [Q + " | x[/] | y[/]"]
    row = {"prompt": "q", "completions": ["x", "y", "z", "w"], "labels": [True, None, "no", None]}
    assert shown(loaded := load([row], "steps")) == [Q + " | x[/]y/z[/]"]
    assert loaded[0][0].given[0].labels.tolist() == [1, 0]


def test_a_template_that_rewrites_earlier_turns_gives_each_a_branch(load):
    (example,), _ = load([{"messages": turns("q", "why?a", "r", "x")}], "demonstrations", REWRITING)
    assert [tuple(map(spelled, run)) for run in trained_runs(example)] == [
        ("<user>q</s><bot>bot:", "why?a</s>"),
        ("<user>q</s><bot>bot:a</s><user>r</s><bot>bot:", "?x</s>"),
    ]
    assert example.length == len(example.ids) + 13  # The longer branch has "a</s><user>r</s><bot>bot:?x</s>".


@pytest.mark.parametrize("answer", ["x", "thin ice", "o"])  # the last two are also in the turn's opening
def test_no_answer_token_is_lost_where_the_prompt_is_no_prefix(load, answer):
    row = ONE | {"completion": answer}
    assert shown(load([row], "demonstrations", THINKING)) == [f"<user>q</s><bot>bot:think | [{answer}</s>]"]


@pytest.mark.parametrize(
    ("form", "row", "message"),
    [
        ("pairs", ONE, "has no columns 'chosen' and 'rejected'"),
        ("pairs", {"question": "q", "chosen": "x", "rejected": "y"}, "no column 'prompt'.*question"),
        ("pairs", {"chosen": turns("q", "x"), "rejected": turns("r", "x")}, "share no prompt"),
        ("pairs", SCORED | {"chosen": "[{'role': 'user'}\n {'role': 'user'}]"}, "'chosen'.*not valid JSON"),
        ("answers", ONE | {"tools": '[{"name": '}, "'tools'.*not valid JSON"),
        ("answers", {"messages": turns([{"type": "audio"}], "x")}, "must have a 'text'"),
        ("answers", {"text": "q", "output": "x"}, "no column 'prompt'.*text"),
        ("labels", ONE, "no column 'label' or 'score'"),
        ("labels", ONE | {"label": ""}, "an empty cell in column 'label'"),
        ("rewards", ONE | {"reward": " "}, "an empty cell in column 'reward'"),
        ("answers", ONE | {"completion": None}, "an empty cell in column 'completion'"),
        ("labels", ONE | {"label": "maybe"}, "'maybe' in column 'label'"),
        ("rewards", ONE | {"score": "1,000"}, "could be 1000 or 1.000"),
        ("rewards", ONE | {"score": "nan"}, "finite"),
        ("ratings", ONE | {"score": 7}, "needs scores from 0 to 1"),
        ("lists", LIST | {"scores": [1]}, "one for each of the 3"),
    ],
)
def test_a_row_that_cannot_be_read_is_named(load, form, row, message):
    with pytest.raises(jr.ConfigError, match=f"data.train, row 1 .*{message}"):
        load([row], form)


@pytest.mark.parametrize(
    ("form", "row", "reason"),
    [
        ("answers", ONE | {"label": 0}, "being labelled bad"),
        ("answers", ONE | {"completion": " "}, "having an empty response"),
        ("answers", {"messages": turns("q", "")}, "having an empty response"),
        ("answers", {"messages": turns("q")}, "having no assistant turn"),
        ("answers", LIST | {"scores": [False] * 3}, "having no response that scores other than 0"),
        ("lists", LIST | {"scores": [1] * 3}, "having no two responses that differ in score"),
        ("negatives", ONE | {"label": 1}, "being labelled good"),
        ("pairs", SCORED | {"rejected": "yy"}, "being over 8 tokens"),  # by one
        ("demonstrations", {"messages": turns("q", "a", "r", "x")}, "being over 8 tokens"),
    ],
)
def test_a_row_that_is_left_out_is_counted(load, caplog, form, row, reason):
    assert [example.index for example in load([SCORED, row, SCORED], form, max_tokens=8)[0]] == [0, 1]
    assert f"Dropped 1 of the 3 rows of data.train for {reason}; the first is data.train, row 2" in caplog.text


@pytest.mark.parametrize("form", ["text", "demonstrations"])
def test_a_long_text_is_split_and_each_token_trained_on_once(load, caplog, form):
    loaded = load([{"text": "012"}, {"text": "0123456789"}], form, max_tokens=5)
    assert shown(loaded) == ["<s> | [012</s>]", "<s> | [0123]", "3 | [4567]", "7 | [89</s>]"]
    assert "1 of the 2 texts of data.train are over 5 tokens, and were split" in caplog.text
    assert digest(loaded[0]) != digest(load([{"text": "012"}, {"text": "0123456780"}], form, max_tokens=5)[0])


def test_a_mix_draws_by_weight_and_each_set_has_its_own_columns(load):
    def copies(row):
        return [{"prompt": row["n"] + end} for end in "xy"] if row["n"] != "c" else None

    sets = [
        {"name": [{1: str(n)} for n in range(10)], "rename": {1: "prompt"}, "map": None, "weight": 0.25},
        {"name": [{"n": "b"}, {"n": "c"}], "weight": 0.75},
    ]
    examples, shares = load(sets, "prompts", map=copies)
    assert [(e.index, e.prompt) for e in examples] == list(enumerate([*"0123456789", "bx", "by"]))
    order = Order(examples, True, 0, shares)
    for start in (0, 40, 10**9):
        drawn = sorted(order[start + n].prompt for n in range(40))
        assert drawn == [*"0123456789", *["bx"] * 15, *["by"] * 15]
    assert load([[ONE], [ONE]], "prompts")[1] == ()
    with pytest.raises(jr.ConfigError, match=r"Only some sets of data\.train have a weight"):
        load([sets[0], [ONE]], "prompts")
    with pytest.raises(jr.ConfigError, match=r"data\.map raised KeyError: 'n' on data\.train\[1\], row 1"):
        load([[{"n": "b"}], [ONE]], "prompts", map=copies)
