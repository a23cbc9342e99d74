"""The rollouts that are guided by demonstrations and rubrics, on a scripted sampler and then through the loop."""

import dataclasses
import itertools
import json
import logging

import jax
import numpy as np
import observing
import pytest
import tiny
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_llm as jr
from jaxrl_llm.config.build_job import build_job
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import parse
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.kernels import Origin
from jaxrl_llm.parts import spec_of
from jaxrl_llm.rewards.scoring import TrainerState
from jaxrl_llm.rollouts.actor import Actor
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.sampler.programs import Samples

TEXT = "cdefgijklmnopqrsuvw"  # with the template's line break, 20 tokens before the end token
ROW = {"prompt": "go", "completion": TEXT}


class Scripted(Sampler):
    """Writes `script(prompt's text, place in the group)` and an end token, and notes each call's prompts."""

    def generate(self, prompts, keys, budgets=None, hook=None):
        tokenizer, limit = self.model.tokenizer, self.sampling.max_new_tokens
        self.calls.append([tokenizer.decode(list(prompt)) for prompt in prompts])
        tokens, lengths = np.zeros((*keys.shape, limit), np.int32), np.zeros(keys.shape, np.int32)
        for (p, g), budget in np.ndenumerate(np.broadcast_to(limit if budgets is None else budgets, keys.shape)):
            ids = [*tokenizer.encode(self.script(self.calls[-1][p], g), add_special_tokens=False), tiny.EOS][:budget]
            tokens[p, g, : len(ids)], lengths[p, g] = ids, len(ids)
        drawn = np.float32(np.arange(limit) < lengths[..., None])
        return Samples(tokens, -drawn, drawn, lengths, (tokens == tiny.EOS).any(-1))


def ones(responses):
    return [float("1" in text) for text in responses]


@pytest.fixture
def roll(job, model):
    """One rollout of a method over all the rows, and the prompts of each call to the sampler."""

    def roll(method, rows, script=lambda *_: "0", limit=24, size=4, progress=0.0, **keys):
        settings = {"method": method, "data": {"train": rows}, "reward": ones}
        config = parse(job | settings | {"rollout": {"group_size": size, "max_new_tokens": limit}} | keys)
        built = build_job(config, RunStart.of(config))[0]
        sampler, task = Scripted(model, built.task.sampling), built.task
        sampler.script, sampler.calls = script, []
        actor = Actor(sampler, task.training, size, jax.random.key(0), TrainerState(0, 1, 0.0), chat=task.chat)
        memory = {"memory": {}} if "memory" in spec_of(built.method.rollout).parameters else {}
        return built.method.rollout(
            dataclasses.replace(actor, progress=progress), built.examples, **memory
        ), sampler.calls

    return roll


def spelled(batch, p, g, kind):
    return "".join(tiny.VOCAB[token] for token in batch.tokens[p, g][batch.origin[p, g] == kind])


def said(role, content):
    return {"role": role, "content": content}


def test_a_demonstration_in_any_form_takes_the_groups_last_place_and_is_scored(roll):
    rows = [
        {"prompt": "go", "completion": "x 1"},
        {"messages": [said("user", "hi"), said("assistant", "no"), said("user", "go"), said("assistant", "x 1")]},
        {"instruction": "go", "output": "x 1"},
        {"prompt": "go", "chosen": "x 1", "rejected": "y"},
        {"prompt": "go", "completions": ["y", "x 1"], "scores": [0, 1]},
    ]
    batch, (prompts,) = roll("luffy", rows)
    assert all(prompt.endswith("<user>go\n<bot>") for prompt in prompts)
    assert batch.responses == [["0", "0", "0", "x 1\n"]] * 5
    assert [spelled(batch, p, 3, Origin.DEMONSTRATION) for p in range(5)] == ["x 1\n</s>"] * 5
    assert_array_equal(batch.rewards, [[0, 0, 0, 1]] * 5)
    assert batch.tokens.shape == (5, 4, 24)
    assert not batch.truncated.any()
    assert (np.nanmean(batch.metrics["own_reward"]), np.nanmean(batch.metrics["guided_reward"])) == (0, 1)


def test_what_a_template_writes_after_the_end_token_is_left_off(roll):
    template = tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content }}</s>")
    batch, _ = roll("luffy", [ROW], data={"train": [ROW], "template": template})
    assert spelled(batch, 0, 3, Origin.DEMONSTRATION) == TEXT + "</s>"


def test_a_column_may_hold_text_a_number_messages_or_nothing(roll):
    cells = ["x 1", [said("assistant", "x 1")], None, " ", [], [said("assistant", "")]]
    rows = [{"prompt": "go", "Worked": cell} for cell in cells] + [{"prompt": "go"}, {"prompt": "go", "Worked": 12}]
    batch, _ = roll({"name": "luffy", "column": "worked"}, rows)
    assert [group[-1] for group in batch.responses] == ["x 1\n"] * 2 + ["0"] * 5 + ["12\n"]
    assert batch.metrics["demonstrations"].tolist() == [True] * 2 + [False] * 5 + [True]
    assert batch.keep.all()


def test_without_a_column_a_blank_response_drops_its_row_and_a_missing_one_is_refused(roll, caplog):
    assert len(roll("luffy", [ROW, ROW | {"completion": " "}])[0].examples) == 1
    assert "Dropped 1 of the 2 rows of data.train for having an empty response" in caplog.text
    with pytest.raises(ConfigError, match="has no response to imitate"):
        roll("luffy", [ROW, {"prompt": "go"}])


@pytest.mark.parametrize("name", ["luffy", "prefix_rft", "bread"])
def test_a_demonstration_over_the_limit_is_not_used_and_warns_once(name, roll, caplog):
    longer = ROW | {"completion": TEXT + "x"}
    with caplog.at_level(logging.WARNING):
        batch, _ = roll(name, [ROW, longer, longer], limit=21)
    assert batch.metrics["demonstrations"].tolist() == [True, False, False]
    assert batch.responses[1:] == [["0"] * 4] * 2
    assert batch.keep[1:].all()
    assert caplog.text.count("has 22 tokens, but rollout.max_new_tokens is 21") == 1


def test_gsm8ks_worked_answer_is_both_the_demonstration_and_the_gold(roll, real_data, model):
    with (real_data / "gsm8k/train.jsonl").open() as lines:
        rows = [json.loads(line) for line in itertools.islice(lines, 2)]

    def ends_alike(responses, answer):  # the tiny vocabulary has no "#"
        return [float(text.split()[-1] == gold.split()[-1]) for text, gold in zip(responses, answer, strict=True)]

    data, method = {"train": rows, "prompt": "question"}, {"name": "luffy", "column": "answer"}
    batch, _ = roll(method, rows, limit=256, data=data, reward=ends_alike)
    assert_array_equal(batch.rewards, [[0, 0, 0, 1]] * 2)
    for p, row in enumerate(rows):
        expected = [*model.tokenizer.encode(row["answer"] + "\n", add_special_tokens=False), tiny.EOS]
        assert batch.tokens[p, 3][batch.mask[p, 3]].tolist() == expected


@pytest.mark.parametrize(("progress", "shortest"), [(0.0, 19), (0.25, 17), (0.5, 10), (1.0, 1)])
def test_a_prefix_runs_from_a_floor_that_falls_by_a_cosine_to_95_percent(progress, shortest, roll):
    batch, (longer, plain) = roll("prefix_rft", [ROW] * 200, size=2, progress=progress)
    lengths = (batch.origin == Origin.DEMONSTRATION).sum(-1)
    assert (lengths[:, 0].max(), lengths[:, 1].min(), lengths[:, 1].max()) == (0, shortest, 19)  # of 21 tokens
    assert set(plain) == {"<s><user>go\n<bot>"}
    assert longer == [plain[0] + TEXT[:n] for n in lengths[:, 1]]
    assert batch.responses == [["0", TEXT[:n] + "0"] for n in lengths[:, 1]]
    assert_array_equal(batch.sampler_logp != 0, batch.origin == Origin.SAMPLED)


def test_a_prefix_counts_toward_the_limit(roll):
    batch, _ = roll("prefix_rft", [ROW], lambda *_: "0" * 9)
    assert (batch.responses[0][-1], batch.truncated[0].tolist()) == (TEXT + "0" * 5, [False] * 3 + [True])


def mixed_at(prompt, g):
    """The prompt names the number of pieces, of two tokens each, at which some responses pass. With more, all do."""
    needed, hint = prompt.removeprefix("<s><user>").split("\n<bot>")
    return str(int(len(hint) // 2 > int(needed) or (len(hint) // 2 == int(needed) and g == 0)))


def test_a_group_that_is_mixed_only_at_six_pieces_is_found_within_four_probes(roll):
    batch, calls = roll("bread", [ROW | {"prompt": "6"}], mixed_at)
    assert [len(prompt.partition("<bot>")[2]) // 2 for (prompt,) in calls] == [0, 5, 7, 6]
    assert batch.responses == [[TEXT[:12] + end for end in "1000"]]
    assert (spelled(batch, 0, 0, Origin.INSERTED), spelled(batch, 0, 0, Origin.SAMPLED)) == (TEXT[:12], "1</s>")
    assert batch.mask.sum() == 8


def test_each_prompt_bisects_on_its_own_and_is_dropped_if_only_the_whole_text_helps(roll):
    batch, calls = roll("bread", [ROW | {"prompt": str(n)} for n in range(11)], mixed_at)
    assert (batch.origin == Origin.INSERTED).sum(-1)[:, 0].tolist() == [*range(0, 19, 2), 0]
    assert_array_equal(batch.rewards, [[1, 0, 0, 0]] * 10 + [[0] * 4])
    assert_array_equal(batch.keep, [[True] * 4] * 10 + [[False] * 4])
    assert_array_equal(batch.group_ids, np.indices((11, 4))[0])
    assert [example.prompt for example in batch.examples] == list(map(str, range(11)))
    assert (len(calls), batch.metrics["probes"].tolist()) == (5, [0, 3, 2, 3, 4, 1, 3, 2, 3, 4, 4])
    assert batch.metrics["own_reward"].sum() == 1


def test_a_hint_is_dropped_if_it_takes_a_group_from_all_wrong_to_all_right(roll):
    batch, _ = roll("bread", [ROW], lambda prompt, _: str(int("cdefgi" in prompt)))
    assert not batch.keep.any()


@pytest.mark.parametrize("reward", [1.0, None])
def test_a_group_that_passes_or_has_no_score_gets_no_hint(reward, roll):
    batch, calls = roll("bread", [ROW], reward=lambda responses: [reward] * len(responses))
    assert (len(calls), batch.keep.all()) == (1, True)


RUBRIC = {"prompt": "go", "rubric": [f"z{letter}" for letter in "cdefgijklm"]}


def scaffolded(roll, rows, asked=None, **keys):
    def judge(conversations):
        (asked if asked is not None else []).extend(turns[-1]["content"] for turns in conversations)
        return ["yes"] * len(conversations)

    return roll("ruscarl", rows, lambda prompt, _: str(prompt.count("z")), reward=None, judge=judge, size=8, **keys)


def test_at_the_midpoint_the_first_response_sees_five_of_ten_criteria_and_the_last_none(roll):
    asked = []
    batch, (prompts,) = scaffolded(roll, [RUBRIC, RUBRIC, {"prompt": "go"}], asked, progress=0.2)
    assert batch.responses == [list("54432110")] * 2 + [["0"] * 8]  # 5 * (7 - i) / 7
    assert batch.metrics["criteria"][0].tolist() == [5, 4, 4, 3, 2, 1, 1, 0]
    assert len({prompts[1], prompts[2], prompts[9], prompts[10]}) == 4
    assert {"".join(tiny.VOCAB[token] for token in example.ids) for example in batch.examples} == {prompts[7]}
    assert len(set(asked)) == 6 * 10  # every criterion, of each different response
    assert all("<request>\ngo\n</request>" in question for question in asked)
    assert_array_equal(batch.group_ids, np.indices((3, 8))[0])


def test_all_the_criteria_are_shown_at_first_and_in_the_end_a_group_shares_its_prompt(roll):
    assert scaffolded(roll, [RUBRIC])[0].responses == [["10", "9", "7", "6", "4", "3", "1", "0"]]
    assert scaffolded(roll, [RUBRIC], progress=0.3)[1] == [["<s><user>go\n<bot>"]]


def test_criteria_that_do_not_fit_the_context_are_left_out(roll):
    batch, _ = scaffolded(roll, [{"prompt": "go", "rubric": ["z" + "e" * 300] * 5}])
    assert batch.responses == [list("22222110")]  # each is 305 tokens, and 1,000 are free


@pytest.mark.parametrize(
    ("method", "row", "message"),
    [
        ("luffy", ROW, "shortest demonstration has 21 tokens, but rollout.max_new_tokens is 8"),
        ({"name": "luffy", "column": "complexion"}, ROW, "No row has a demonstration in 'complexion'.*completion"),
        ({"name": "luffy", "column": "x"}, ROW | {"x": [said("user", "a")]}, "has no assistant turn in 'x'"),
        ({"name": "luffy", "column": "x"}, ROW | {"x": {"a": 1}}, "column 'x'"),
        ({"name": "luffy", "gamma": 0.0}, ROW, "gamma is 0"),
        ({"name": "grpo", "rollout": "with_hints"}, ROW, "Set method.form to answers"),
        ({"name": "hpt", "gate": 2.0}, ROW, "gate is 2.0"),
        ({"name": "prefix_rft", "least": 0.99}, ROW, "least is 0.99 and most 0.95"),
        ({"name": "bread", "pieces": 1}, ROW, "pieces is 1"),
        ({"name": "grpo", "rollout": "with_criteria"}, ROW, "No row has criteria in 'rubric'"),
        ({"name": "grpo", "rollout": {"name": "with_criteria", "midpoint": 20}}, RUBRIC, "midpoint is 20"),
        ({"name": "grpo", "rollout": {"name": "with_criteria", "instruction": "x"}}, RUBRIC, "where the criteria go"),
    ],
)
def test_bad_input_is_refused_before_weights_load(method, row, message, job, no_weights):
    with pytest.raises(ConfigError, match=message):
        jr.train(**job | {"method": method, "data": {"train": [row]}})


@pytest.mark.presets
def test_hpt_on_a_batch_that_all_fails_takes_the_step_of_sft(job, model):
    rows = [row | {"completion": "a e i"[: 1 + n]} for n, row in enumerate(tiny.ROWS[:4])]
    job |= observing.SGD | {"data": {"train": rows, "shuffle": False}, "batch_size": 4, "minibatches": 1}
    hybrid = jr.train(**job | {"method": "hpt", "reward": lambda responses: [0.0] * len(responses)})
    supervised = jr.train(**job | {"method": "sft", "reward": None, "rollout": {}})
    tiny.assert_close(observing.change(model, hybrid), observing.change(model, supervised), 1e-4)
    assert hybrid.metrics[0]["kept"] == 0.25


@pytest.mark.presets
def test_ruscarl_takes_its_gradient_on_the_plain_prompt(job, model):
    method = jr.methods.ruscarl(beta=0.0).replace(rollout=jr.bind(jr.rollouts.with_criteria, instruction="{}"))
    data = {"train": [row | {"rubric": ["a", "e", "i"]} for row in tiny.ROWS]}
    run, (batch,) = observing.observed(job, method.replace(reward=None), data=data, batch_size=2)
    plain = [model.tokenizer.encode(f"<user>{example.prompt}\n<bot>") for example in batch.examples]
    assert [list(example.ids) for example in batch.examples] == plain
    rewards = batch.rewards.astype(float)
    advantage = (rewards - rewards.mean(-1, keepdims=True)) / (rewards.std(-1, ddof=1, keepdims=True) + 1e-6)

    def loss(model):
        logp, mask = observing.scored(model, batch, 1.0)
        return -(advantage * logp.sum(-1) / mask.sum(-1)).mean(), logp

    gradient, logp = jax.grad(loss, has_aux=True)(model)
    tiny.assert_close(observing.change(model, run), tiny.flat(gradient.params), 1e-4)
    gaps = abs(logp[..., :8] - batch.sampler_logp[..., : logp.shape[-1]]).max(-1)
    assert (gaps[:, :3] > 0.01).all()
    assert_allclose(gaps[:, 3], 0, atol=1e-4)


def test_a_start_from_the_answer_shrinks_as_it_is_told(roll):
    lengths = [
        (
            roll({"name": "mixer", "column": "completion"} | keys, [ROW], limit=16)[0].origin == Origin.DEMONSTRATION
        ).sum()
        for keys in ({"shrink": 5}, {"start": 2})
    ]
    assert lengths == [4 * (16 - 5), 4 * 2]
