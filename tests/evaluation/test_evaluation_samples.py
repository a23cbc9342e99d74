"""Evaluation with several responses to each prompt."""

import itertools

import pytest
import tiny

import jaxrl_llm as jr

SAID = {  # the right answer is "yes"
    "0": ["no", "yes", "no", "maybe"],  # the vote is wrong, and the longest too
    "1": ["yes", "yes", "no", ""],  # both are right
    "2": ["no", "no", "no", "no"],
    "3": ["yes", "no", "", ""],  # the vote ties, since no answer is no vote
}
SEVERAL = {"samples": 4, "temperature": 1.0, "batch_size": 8}


def right(responses):
    return [float(text == "yes") for text in responses]


def longest(responses):
    return [len(text) or None for text in responses]


@pytest.fixture
def held_out(job):
    return job | {"data": {"train": tiny.ROWS, "eval": tiny.ROWS[:4]}, "eval": SEVERAL}


def test_pass_at_k_the_vote_and_the_pick_match_a_count_and_a_rollout_that_evaluates_gets_groups_of_one(held_out):
    scripts = {answer: itertools.cycle(texts) for answer, texts in SAID.items()}

    @jr.rollouts.declare(evaluates=True)
    def scripted(actor, examples):
        batch, texts = actor.generate(examples), [[next(scripts[e.row["answer"]])] for e in examples]
        assert batch.keep.shape == (8, 1)
        return actor.score(batch.replace(responses=texts, truncated=batch.truncated & False))

    keys = {"reward": [right, {"name": longest, "weight": 0}], "method": jr.methods.grpo().replace(rollout=scripted)}
    found = jr.evaluate(**held_out | keys | {"eval": SEVERAL | {"pick": "longest"}})
    expected = {"count": 4, "reward": 4 / 16, "pass@1": 4 / 16, "pass@2": (3 / 6 + 5 / 6 + 0 + 3 / 6) / 4}
    expected |= {"pass@4": 3 / 4, "majority@4": (0 + 1 + 0 + 0.5) / 4, "best@4": (0 + 1 + 0 + 1) / 4}
    assert {name: found[f"eval/{name}"] for name in expected} == pytest.approx(expected)


def test_a_reward_for_form_makes_no_answer_right(held_out, tmp_path):
    def form(responses):
        return [1.0] * len(responses)

    def first(answer):
        return [float(own == "0") for own in answer]

    held_out["reward"] = [form, {"name": first, "weight": 0.1}]
    found = jr.evaluate(**held_out | {"eval": SEVERAL | {"correct": "first"}})
    assert [found[f"eval/{name}"] for name in ("pass@1", "pass@4", "majority@4")] == [1 / 4] * 3
    jr.evaluate(**held_out | {"eval": {"batch_size": 8}}, into=tmp_path / "rows.jsonl")
    assert "correct" not in tiny.lines(tmp_path / "rows.jsonl")[0]


def test_a_run_samples_each_prompt_together_and_shows_every_set(held_out, capsys):
    seen = []

    def odd(completion_ids, answer):
        seen.extend(zip(answer, map(tuple, completion_ids), strict=True))
        return [sum(ids) % 2 for ids in completion_ids]

    def total(completion_ids):
        return list(map(sum, completion_ids))

    data = {"train": tiny.ROWS, "eval": {"a": tiny.ROWS[:3], "b": tiny.ROWS[3:4]}}
    keys = {"data": data, "reward": [odd, {"name": total, "weight": 0}], "steps": 1, "log": {"quiet": False}}
    found = jr.train(**held_out | keys | {"eval": SEVERAL | {"pick": "total"}}).metrics[0]
    sums = [[sum(ids) for own, ids in seen[:16] if own == answer] for answer in "0123"]
    assert len(set(seen[:16])) == 16
    assert (found["eval/count"], found["eval/a/count"]) == (4, 3)
    assert found["eval/reward"] == sum(x % 2 for own in sums for x in own) / 16
    assert found["eval/pass@4"] == sum(any(x % 2 for x in own) for own in sums) / 4
    assert found["eval/a/best@4"] == pytest.approx(sum(max(own) % 2 for own in sums[:3]) / 3)
    assert f"pass@4 {found['eval/pass@4']:.1%} ({found['eval/pass@4:low']:.1%} to " in capsys.readouterr().out


@pytest.mark.quick
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"eval": {"samples": 4}}, "eval.samples is 4.*Set eval.temperature"),
        ({"eval": {"samples": 0}}, "eval.samples is 0"),
        ({"eval": {"pick": "vowels"}}, "Raise eval.samples"),
        ({"eval": SEVERAL | {"pick": "vowel"}}, "no reward.*vowels"),
        ({"eval": SEVERAL | {"pick": "vowels"}}, "no other reward"),
        ({"reward": [right, longest]}, "Set eval.correct to one or more of: right, longest"),
        ({"eval": {"correct": "vowel"}}, "eval.correct names 'vowel'.*vowels"),
        ({"reward": "cluster_share", "eval": SEVERAL | {"against": "any"}}, "gives the baseline model only one"),
        ({"rollout": {"top_k": 1}}, "top_k at 1"),
        ({"reward": None, "method": "sft", "rollout": {}, "data": {"eval": [{"text": "a b"}]}}, "no reward to score"),
    ],
)
def test_settings_that_could_show_nothing_are_refused_before_weights_load(held_out, no_weights, keys, message):
    with pytest.raises(jr.ConfigError, match=message):
        jr.evaluate(**held_out | keys)
