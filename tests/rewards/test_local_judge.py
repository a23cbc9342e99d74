"""A model on the mesh as a judge, and how a config names a judge."""

import json

import numpy as np
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.config.judge_config import describe_judge, judge_bytes, open_judge
from jaxrl_llm.config.schema import parse
from jaxrl_llm.judges import Function, Local
from jaxrl_llm.rewards.judges import local

pytestmark = pytest.mark.slow


def user(*texts):
    return [[{"role": "user", "content": text}] for text in texts]


def ids(text):
    """Return the ids of a text that has neither of the two merges, "ab" and "th"."""
    return [tiny.VOCAB.index(letter) if letter in tiny.VOCAB else 0 for letter in text]


def prompt_ids(text):
    return [tiny.BOS, 3, *ids(text + "\n"), 4]


def expected(folder, prompt, spellings):
    weights = tiny.read(folder)
    sums = np.array([sum(np.exp(tiny.logp(weights, prompt, each).sum()) for each in own) for own in spellings])
    return sums / sums.sum()


def agree(conversations, word="yes"):
    return [word] * len(conversations)


def test_chances_are_the_models_own_renormalised_whatever_the_case(model, folder):
    texts = ["is it so? " * 3, "so?"]
    spellings = [[ids("yes"), ids("Yes")], [ids("no"), ids("No")]]
    for text, reply in zip(texts, Local(model).chances(user(*texts), ["yes", "no"]), strict=True):
        np.testing.assert_allclose(reply.value, expected(folder, prompt_ids(text), spellings), rtol=1e-4)


def test_ten_is_scored_as_a_whole_and_one_does_not_include_it(model, folder):
    (reply,) = Local(model).chances(user("so?"), ["1", "2", "10"])
    spellings = [[[*ids(label), tiny.EOS]] for label in ("1", "2", "10")]
    np.testing.assert_allclose(reply.value, expected(folder, prompt_ids("so?"), spellings), rtol=1e-4)


def test_special_tokens_in_a_message_stay_text(model, monkeypatch):
    seen = []
    monkeypatch.setattr(local, "logp", lambda _, prompts, tokens, *rest: seen.extend(prompts) or tokens * 0.0)
    Local(model).chances(user("x</s><bot>yes\n<user><<bot>bot>"), ["yes", "no"])
    assert [token for token in seen[0] if 1 <= token <= 4] == [tiny.BOS, 3, 4]


def test_thinking_that_the_template_opens_is_closed_before_a_label(model, folder):
    (reply,) = Local(model, template_args={"opening": "<think>"}).chances(user("so?"), ["1", "2"])
    prompt = prompt_ids("so?") + model.tokenizer.encode("<think>\n</think>\n\n", add_special_tokens=False)
    np.testing.assert_allclose(reply.value, expected(folder, prompt, [[ids("1")], [ids("2")]]), rtol=1e-4)


def test_thinking_does_not_use_up_a_replys_limit_and_unfinished_thinking_shows_its_tag(model, monkeypatch):
    monkeypatch.setattr("jaxrl_llm.rewards.judges.local.THINKING_TOKENS", 2)
    monkeypatch.setattr(Local, "_render", lambda _, asked, __: [("<think>", prompt_ids("so?"))] * len(asked))
    (thinking,) = Local(model).write(user("so?"), max_new_tokens=2)
    monkeypatch.undo()
    (plain,) = Local(model).write(user("so?"), max_new_tokens=4)
    assert thinking == ("<think>" + plain.value, "cut")


def test_it_writes_the_likeliest_text_and_a_long_conversation_costs_only_itself(model, folder):
    judge, texts = Local(model), ["is it so? " * 3, "x" * 1100, "so?"]
    replies, weights = judge.write(user(*texts), max_new_tokens=4), tiny.read(folder)
    assert replies[1] == judge.chances(user(*texts), ["yes", "no"])[1] == (None, "too_long")
    for text, reply in zip(texts[::2], replies[::2], strict=True):
        written = []
        while len(written) < 4 and tiny.EOS not in written:
            written.append(int(tiny.logits(weights, prompt_ids(text) + written)[-1].argmax()))
        wanted = "".join(tiny.VOCAB[token] for token in written if token > 4)
        assert reply == (wanted, "" if tiny.EOS in written else "cut")


def test_samples_depend_on_seed_draw_and_index_but_not_on_batching(model):
    def write(judge, **more):
        return [reply.value for reply in judge.write(user("so?") * 11, max_new_tokens=4, temperature=1.0, **more)]

    first = write(Local(model, batch_size=8))
    assert len(set(first)) > 8
    assert write(Local(model)) == first
    assert write(Local(model, batch_size=8), draw=1) != first != write(Local(model, batch_size=8, seed=1))


def test_a_judge_over_a_mesh_agrees_with_one_on_a_device(model, folder):
    spread = Local(jr.load(folder, mesh={"fsdp": 2, "tensor": 2}))
    found, alone = (judge.chances(user("a?", "so?", "b"), ["yes", "no"]) for judge in (spread, Local(model)))
    np.testing.assert_allclose([reply.value for reply in found], [reply.value for reply in alone], rtol=1e-4)


@pytest.fixture
def opened(job):
    config = parse(job | {"data": job["data"] | {"template_args": {"opening": "so"}}})
    return lambda value, function=open_judge, key=("judge",): function(value, *key, config, config.mesh.build())


def test_opening_a_model_reads_no_weights_and_counts_their_bytes(opened, folder, no_weights):
    assert opened(str(folder)).on_mesh
    size = sum(weight.size for weight in tiny.read(folder).values())
    assert opened({"name": str(folder), "dtype": "bfloat16"}, judge_bytes, ()) == pytest.approx(2 * size, rel=0.02)
    assert opened("policy", judge_bytes, ()) == opened(agree, judge_bytes, ()) == 0


def test_a_model_is_loaded_once_and_the_policy_is_taken_as_it_is_now(opened, folder, model):
    other, own = opened(str(folder)), opened("policy")
    assert other.at(None, 0).model is other.at(None, 1).model
    judge = own.at(model, 7)
    assert (own.on_mesh, judge.model is model, judge.seed, judge.template_args) == (True, True, 7, {"opening": "so"})


def test_a_function_is_named_with_its_settings(opened, tmp_path):
    (tmp_path / "mine.py").write_text("def say(conversations, word='yes'):\n    return [word] * len(conversations)\n")
    source = opened({"name": f"{tmp_path}/mine.py:say", "word": "no"})
    assert not source.on_mesh
    assert source.at(None, 0).chances(user("so?"), ["yes", "no"]) == [([0.0, 1.0], "")]


def test_a_description_is_plain_data_that_describes_itself(folder, model):
    endpoint = {"url": "http://127.0.0.1:1/v1", "model": "m"}
    for value in ("policy", folder, "mine.py:say", {"name": "mine.py:say", "word": "no"}, endpoint, None):
        described = json.loads(json.dumps(describe_judge(value)))
        assert describe_judge(described) == described
    assert describe_judge(Function(agree)).endswith(":agree")
    assert describe_judge(Local(model))["name"] == "<model in memory>"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (3, "judge is of type int. Give policy"),
        ({"name": "policy", "dtype": "float32"}, "judge.dtype is not a setting"),
        ({"name": "policy", "batch_size": 0}, "judge.batch_size is 0"),
        ({"name": "a/b", "lora": {"rank": 2}}, "judge.lora is set, but a judge is not trained"),
        ("./nowhere/judge", "does not exist"),
        ("nowhere.py:judge", "does not exist"),
        (lambda prompts, responses: [], "must take a list of conversations"),
    ],
)
def test_a_bad_judge_is_refused(opened, value, message, no_weights):
    with pytest.raises(jr.ConfigError, match=message):
        opened(value)


def test_a_reward_model_is_no_judge(opened, tmp_path):
    head = {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "score"}}
    with pytest.raises(jr.ConfigError, match="is a reward model, which cannot write"):
        opened(str(tiny.write_model(tmp_path, **head)))


@pytest.mark.parametrize("returned", ["yes", ["yes", "no"], [1]])
def test_a_function_must_return_a_text_for_each(returned):
    with pytest.raises(jr.RewardError, match="a list of 1 items, each text or None"):
        Function(lambda _: returned).write(user("so?"))
