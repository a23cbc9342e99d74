"""What a reward receives in a run, how its scores are logged, and the errors that a broken reward raises."""

import numpy as np
import pytest
import tiny

import jaxrl_llm as jr


def test_a_reward_receives_what_trl_would_pass_and_more(job):
    seen = {}
    chat = [{"role": "user", "content": "hi"}]

    def everything(**given):
        seen.update(given)
        return [0] * 8

    def vandal(prompts, tag):
        prompts[4].append("junk")
        tag.clear()
        return [0] * 8

    rows = [{"prompt": "hi", "tag": 1}, {"prompt": chat, "tag": 2}]
    jr.train(**job | {"data": {"train": rows, "shuffle": False}, "reward": [vandal, everything]})
    assert seen["prompts"] == ["hi"] * 4 + [[{"role": "user", "content": "hi"}]] * 4
    assert seen["tag"] == [1] * 4 + [2] * 4
    assert seen["completions"][:4] == seen["responses"][:4]
    assert seen["completions"][4:] == [[{"role": "assistant", "content": text}] for text in seen["responses"][4:]]
    assert (seen["trainer_state"].global_step, seen["trainer_state"].max_steps) == (1, 2)
    for ids, text, truncated in zip(seen["completion_ids"], seen["responses"], seen["truncated"], strict=True):
        assert text == "".join(tiny.VOCAB[token] for token in ids if token >= 5)
        assert truncated == (ids[-1] != tiny.EOS)


def test_rewards_are_weighted_logged_by_name_and_none_is_counted(job):
    def some(responses):
        return [1, None, 0, np.nan] * 2

    async def other(responses, bonus):
        return np.array([bonus, bonus, bonus, np.nan] * 2)

    rewards = [some, {"name": other, "weight": 0.5, "bonus": 4}]
    metrics = jr.train(**job | {"reward": rewards, "steps": 1}).metrics[0]
    assert (metrics["reward/some"], metrics["reward/other"], metrics["unscored"]) == (0.5, 4, 2)
    assert metrics["reward"] == pytest.approx((3 + 2 + 2) / 3)
    assert 0 < metrics["grad_norm"] < np.inf


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda: 1 / 0, r"judge raised ZeroDivisionError.*test_scoring.py, line"),
        (lambda: [1.0] * 3, r"judge returned .*\(3 items\) for 8 completions"),
        (lambda: 1.0, "judge returned 1.0"),
        (lambda: None, "judge returned None"),
        (lambda: ["1"] * 8, "judge returned"),
        (lambda: np.ones((8, 2)), "judge returned"),
        (lambda: [float("inf")] * 8, "finite number"),
    ],
)
def test_a_broken_reward_stops_the_run_with_its_name(job, result, message):
    def judge(responses):
        return result()

    with pytest.raises(jr.RewardError, match=message):
        jr.train(**job | {"reward": judge})


def test_a_column_cannot_shadow_what_the_run_supplies(job, no_weights):
    with pytest.raises(jr.ConfigError, match=r"column 'responses'.*data\.rename"):
        jr.train(**job | {"data": [{"prompt": "hi", "responses": "old"}]})


def test_a_column_that_only_the_held_out_set_lacks_is_named(job, no_weights):
    data = {"train": tiny.ROWS, "eval": [{"prompt": "hi", "answers": "1"}]}
    with pytest.raises(jr.ConfigError, match=r"data\.eval, row 1.*Did you mean 'answers'"):
        jr.train(**job | {"data": data, "reward": "exact_match"})
