"""Breaking a reward never pays, a reward of weight 0 changes nothing, and a batch without a score trains nothing."""

import numpy as np
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.transcripts import Episode, Turn
from jaxrl_llm.judges import Function
from jaxrl_llm.rewards import Noted, rating
from jaxrl_llm.rewards.scoring import Sample, Scorer, ScoringContext, TrainerState
from jaxrl_llm.rewards.specification import Gate, Reward
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.rollouts.reward_arrays import with_verdicts

EXAMPLE = Example(0, "hi", [1], {"prompt": "hi"}, "")


def scored(rewards, texts, episodes=None):
    """Return one group's batch, scored as in a run."""
    played = zip(texts, episodes or [None] * len(texts), strict=True)
    samples = [Sample(EXAMPLE, 0, text, [], False, texts, {}, episode) for text, episode in played]
    found = Scorer(rewards, [[EXAMPLE]], "prompt", True)(samples, ScoringContext(TrainerState(0, 1, 0), None, 0), None)
    tokens = np.zeros((1, len(texts), 1), np.int32)
    unused = dict.fromkeys(["origin", "sampler_logp", "sampler_entropy", "truncated"])
    return with_verdicts(Batch.sampled([EXAMPLE], tokens, 0, responses=[texts], **unused), rewards, found, None)


def totals(*arguments):
    return [None if np.isnan(x) else x for x in scored(*arguments).rewards[0].tolist()]


def as_written(responses):
    """Return each response as its own score if it is a number, and otherwise as the note of a failure."""
    return Noted((None, text) if text[0].isalpha() else (float(text), "") for text in responses)


def constant(responses):
    return [1.0] * len(responses)


@pytest.mark.parametrize(
    ("texts", "settings", "expected"),
    [
        (["1", "0", "timeout"], {}, [1, 0, 0]),
        (["1", "1", "unreadable"], {}, [1, 1, 0]),  # not as good as the others, though none of them is wrong
        (["2", "-3", "too_long"], {}, [2, -3, -3]),
        (["0", "4", "timeout"], {"weight": -1}, [0, -4, -4]),
        (["0", "0", "timeout"], {"weight": -1}, [0, 0, -1]),
        (["1", "0", "rate_limited", "failed"], {}, [1, 0, None, None]),
        (["unreadable", "unreadable"], {}, [None, None]),  # the reward is broken
    ],
)
def test_a_response_that_breaks_its_reward_gets_the_worst_score_unless_a_service_failed(texts, settings, expected):
    assert totals([Reward("mine", as_written, **settings)], texts) == expected


def test_an_unreadable_verdict_has_no_better_advantage_than_the_lowest_rating():
    def judge(conversations):
        return [next(x for x in ("10", "3", "hm") if f"say {x}" in turns[0]["content"]) for turns in conversations]

    reward = Reward("rating", jr.bind(rating, judge=Function(judge)))
    rewards = scored([reward], ["say 10", "say 3", "say hm"]).rewards
    np.testing.assert_allclose(rewards, [[1, (3 - 5.5) / 4.5, -1]], rtol=1e-6)


def test_a_gate_passes_its_failure_on():
    rewards = [
        Reward("gate", as_written, 0),
        Reward("paid", constant, gate=Gate("gate", -1, -2.0)),
        Reward("c", constant),
    ]
    assert totals(rewards, ["1", "-1", "timeout", "failed"]) == [2, -1, -1, None]


def test_a_judge_that_is_down_stops_the_run_though_a_gate_still_scores_some_responses():
    def down(responses):
        return Noted([(None, "failed")] * len(responses))

    scorer = Scorer([Reward("form", as_written), Reward("down", down, gate=Gate("form"))], [[EXAMPLE]], "prompt", True)
    samples = [Sample(EXAMPLE, 0, text, [], False, [], {}) for text in "01" * 8]
    for step in (0, 0, 1):
        scorer(samples, ScoringContext(TrainerState(step, 9, 0), None, 0), None)
    with pytest.raises(jr.RewardError, match="down has failed on all of the last 32 responses, over 3 steps"):
        scorer(samples, ScoringContext(TrainerState(2, 9, 0), None, 0), None)


@pytest.mark.parametrize(
    ("note", "weight", "expected"),
    [
        ("unreadable", 1, [2.5 / 4, 1.5 / 4, 1.5 / 4, 0.5 / 4]),  # "2" gets what honest losses would give it
        ("unreadable", -1, [-3.5 / 4, -2.5 / 4, -3.5 / 4, -0.5 / 4]),
        ("failed", 1, [2.5 / 3, 1.5 / 3, 1.5 / 2, 0.5 / 4]),
    ],
)
def test_a_response_gains_nothing_by_breaking_the_comparisons_that_it_would_lose(note, weight, expected):
    def larger(responses, rivals):
        return Noted((None, note) if min(a, b) == "2" else (a > b, "") for a, b in zip(responses, rivals, strict=True))

    assert totals([Reward("larger", larger, weight)], ["4", "3", "2", "1"]) == pytest.approx(expected)


@pytest.mark.parametrize("note", ["failed", "timeout"])
def test_ties_between_identical_responses_do_not_hide_a_dead_judge(note):
    def dead(responses, rivals):
        return Noted([(None, note)] * len(responses))

    scorer = Scorer([Reward("dead", dead)], [[EXAMPLE]], "prompt", True)
    groups = [["x", "x"], list("abcdef")]
    samples = [Sample(EXAMPLE, p, text, [], False, group, {}) for p, group in enumerate(groups) for text in group]
    for step in (0, 1):
        found = scorer(samples, ScoringContext(TrainerState(step, 9, 0), None, 0), None)
        assert all(np.isnan(verdict.score) and verdict.note == note for verdict in found["dead"])
    with pytest.raises(jr.RewardError, match="dead has failed on all of the last 18 responses"):
        scorer(samples, ScoringContext(TrainerState(2, 9, 0), None, 0), None)
    assert totals([Reward("dead", dead)], ["x", "x"]) == [0.5, 0.5]  # It was asked nothing, so it failed nothing.


@pytest.mark.parametrize(("weight", "expected"), [(1, [None] * 3), (0, [0, 0, 1])])
def test_a_gates_scores_are_not_trained_on_when_the_reward_behind_it_only_fails(weight, expected):
    def down(responses):
        return Noted([(None, "failed")] * len(responses))

    assert totals([Reward("form", as_written), Reward("down", down, weight, Gate("form"))], ["0", "0", "1"]) == expected


def test_a_reward_that_has_never_given_a_score_is_named_once(caplog):
    def never(responses):
        return [None] * len(responses)

    def at_first(responses, trainer_state):
        return [None if trainer_state.global_step else 1.0] * len(responses)

    scorer = Scorer([Reward("never", never), Reward("at_first", at_first)], [[EXAMPLE]], "prompt", True)
    warnings = []
    for step in range(6):
        scorer(
            [Sample(EXAMPLE, 0, "a", [], False, [], {})] * 8, ScoringContext(TrainerState(step, 9, 0), None, 0), None
        )
        warnings.append(len(caplog.records))
    assert warnings == [0, 0, 1, 1, 1, 1]
    assert "Reward never has returned None or NaN for all 24 responses" in caplog.text


def test_a_cost_that_fails_is_the_highest_cost_whatever_its_weight():
    batch = scored(
        [Reward("help", constant), Reward("harm", as_written, 0, cost=True)], ["0", "3", "timeout", "failed"]
    )
    np.testing.assert_array_equal(batch.scores["harm"], [[0, 3, 3, np.nan]])
    np.testing.assert_array_equal(batch.rewards, [[1, 1, 1, np.nan]])


def test_an_episode_that_broke_its_environment_is_the_worst_and_one_that_never_began_is_left_out():
    turn = Turn("x", None, None, [])
    episodes = [
        Episode([turn], [], ""),
        Episode([turn], [], ""),
        Episode([turn], [], "KeyError"),
        Episode([], [], "reset"),
    ]
    assert totals([Reward("mine", as_written)], ["1", "-1", "1", "1"], episodes) == [1, -1, -1, None]


def test_a_reward_of_weight_zero_changes_no_total_and_no_win_rate():
    def longer(responses, rivals):
        return [len(ours) > len(theirs) for ours, theirs in zip(responses, rivals, strict=True)]

    batch = scored([Reward("longer", longer), Reward("watch", as_written, 0)], ["1", "failed", "timeout", "22"])
    assert batch.rewards.tolist() == batch.win_rate.tolist() == [[0.125, 0.625, 0.875, 0.375]]


def test_a_reward_of_weight_zero_does_not_hide_wrong_answers_from_an_evaluation(job):
    def right(answer):
        return [float(gold == "0") for gold in answer]

    def watch(answer):
        return Noted((1.0, "") if gold == "0" else (None, "failed") for gold in answer)

    keys = {"data": {"train": tiny.ROWS, "eval": tiny.ROWS[:5]}, "reward": [right, {"name": watch, "weight": 0}]}
    assert jr.evaluate(**job | keys)["eval/reward"] == pytest.approx(0.2)


def dies_after_step_one(responses, trainer_state):
    return tiny.vowels(responses) if trainer_state.global_step == 0 else [np.nan] * len(responses)


def test_a_batch_with_no_score_makes_no_update_and_three_in_a_row_stop_the_run(job):
    weights = []
    keys = {
        "reward": dies_after_step_one,
        "steps": 9,
        "callbacks": [lambda _, run: weights.append(tiny.flat(run.params))],
    }
    with pytest.raises(jr.RewardError, match=r"steps 2 to 4.*dies_after_step_one returned None or NaN"):
        jr.train(**job | keys)
    assert len(weights) == 3
    np.testing.assert_array_equal(weights[2], weights[0])  # Adam's momentum would have moved them


def test_a_short_run_that_never_had_a_score_is_no_success(job):
    with pytest.raises(jr.RewardError, match="steps 1 to 2"):
        jr.train(**job | {"reward": lambda responses: [None] * len(responses)})
