"""How a run calls several rewards and puts their scores together."""

import asyncio
import threading
import types

import numpy as np
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.data.examples import Example
from jaxrl_llm.rewards.reporting import Noted
from jaxrl_llm.rewards.response_text import step_ends
from jaxrl_llm.rewards.scoring import Sample, Scorer, ScoringContext, TrainerState
from jaxrl_llm.rewards.specification import Gate, Reward
from jaxrl_llm.training.learner import Learner

TIMEOUT = 20  # seconds, which only a failing test waits


def scored(rewards, *groups, meanwhile=None):
    examples = [Example(p, "hi", [1], {"prompt": "hi"}, "") for p in range(len(groups))]
    samples = [Sample(examples[p], p, text, [], False, group, {}) for p, group in enumerate(groups) for text in group]
    found = Scorer(rewards, [examples], "prompt", True)(
        samples, ScoringContext(TrainerState(0, 1, 0), None, 0), meanwhile
    )
    return {name: [None if np.isnan(v.score) else v.score for v in verdicts] for name, verdicts in found.items()}


def number(responses):
    return [float(text) if text else None for text in responses]


@pytest.mark.parametrize(("otherwise", "floor"), [(0.0, 0), (-1.0, -1), (None, None), ("safety", 0.1)])
def test_a_gate_skips_the_call_and_gives_its_fallback_score(otherwise, floor):
    asked = []

    def helpful(responses):
        asked.extend(responses)
        return [7] * len(responses)

    rewards = [Reward("safety", number), Reward("helpful", helpful, gate=Gate("safety", 0.15, otherwise))]
    assert scored(rewards, ["0.9", "0.1"], ["", "0.2"])["helpful"] == [7, floor, None, 7]
    assert scored(rewards, ["0.1"])["helpful"] == [floor]
    assert asked == ["0.9", "0.2"]


def test_a_reward_can_name_its_groups_and_the_scores_before_it():
    def double(other_scores, group_ids):
        assert all(list(scores) == ["first"] for scores in other_scores)
        return [scores["first"] and 2 * scores["first"] + p for scores, p in zip(other_scores, group_ids, strict=True)]

    rewards = [Reward("first", number), Reward("double", double), Reward("last", number)]
    assert scored(rewards, ["1", ""], ["3"])["double"] == [2, None, 7]


def test_an_objects_own_check_and_parallel_mean_nothing_to_the_run():
    class Grader:
        parallel = 4

        def check(self, text):
            return threading.current_thread() is threading.main_thread()

        def __call__(self, responses):
            return list(map(self.check, responses))

    assert scored([Reward("mine", Grader())], ["a"]) == {"mine": [1]}


def test_a_note_of_none_is_no_note():
    assert Noted([(1.0, None), (None, None), (None, 404)]).notes == ["", "", "404"]


def test_a_reward_sees_only_the_part_that_it_reads():
    def longer(responses, rivals):
        return [len(ours) > len(theirs) for ours, theirs in zip(responses, rivals, strict=True)]

    rewards = [Reward(part, number, reads=part) for part in ("answer", "thinking")]
    found = scored(
        [*rewards, Reward("longer", longer, reads="answer")], ["<think>12345</think> 2", "<think>3</think>44"]
    )
    assert found == {"answer": [2, 44], "thinking": [12345, 3], "longer": [0.25, 0.75]}


def test_rewards_and_device_work_run_at_once_and_plain_functions_on_the_main_thread():
    """Nobody passes the barrier until two threads, one coroutine and the main thread are all at it."""
    barrier, loops, lone = threading.Barrier(4, timeout=TIMEOUT), set(), []

    def threaded(responses, group_ids):
        barrier.wait()
        assert len(set(group_ids)) == 1
        return number(responses)

    async def waiting(responses):
        loops.add(asyncio.get_running_loop())
        await asyncio.to_thread(barrier.wait)
        return number(responses)

    def plain(responses):
        lone.append(threading.current_thread())
        return number(responses)

    rewards = [Reward("threaded", threaded, threads=2), Reward("waiting", waiting), Reward("plain", plain)]
    for _ in range(2):
        found = scored(rewards, ["1", "2"], ["3", "4"], meanwhile=barrier.wait)
        assert list(found.values()) == [[1, 2, 3, 4]] * 3
    assert len(loops) == 1
    assert lone == [threading.main_thread()] * 2


def test_the_reference_is_computed_while_a_reward_waits_and_training_is_the_same(job, monkeypatch):
    computed, compute = threading.Event(), Learner.reference_logp
    monkeypatch.setattr(Learner, "reference_logp", lambda *a, **k: (compute(*a, **k), computed.set())[0])

    async def slow(responses):
        assert await asyncio.to_thread(computed.wait, TIMEOUT)
        return tiny.vowels(responses)

    job |= {"method": {"name": "grpo", "beta": 0.5}, "minibatches": 2}
    plain = jr.train(**job)
    assert not computed.is_set()
    np.testing.assert_array_equal(tiny.flat(jr.train(**job | {"reward": slow}).params), tiny.flat(plain.params))


def test_a_services_failure_leaves_the_response_out_and_is_counted_by_its_note(job, tmp_path, caplog):
    def flaky(responses):
        return Noted([(1.0, ""), (None, "failed"), (None, ""), (0.0, "no_answer")] * 2)

    rewards = [{"name": flaky, "label": "maths"}, lambda responses: [10] * 8]
    (metrics,) = jr.train(**job | {"reward": rewards, "steps": 1, "output": tmp_path}).metrics
    assert metrics["reward"] == pytest.approx((11 + 10 + 10) / 3)
    assert [metrics[key] for key in ("reward/maths/failed", "reward/maths/no_answer", "unscored")] == [2, 2, 2]
    assert tiny.lines(tmp_path / "samples.jsonl")[0]["notes"] == {"maths": ["", "failed", "", "no_answer"]}
    assert caplog.text.count("could not score") == 1


def test_a_reward_of_weight_zero_gives_no_response_a_total(job):
    rewards = [lambda responses: [1, None] * 4, {"name": tiny.vowels, "weight": 0}]
    (metrics,) = jr.train(**job | {"reward": rewards, "steps": 1}).metrics
    assert (metrics["reward"], metrics["unscored"]) == (1, 4)


def test_a_judge_may_be_optional(job):
    run = jr.train(**job | {"reward": lambda responses, judge=3: [judge] * 8, "steps": 1})
    assert run.metrics[0]["reward"] == 3


def french(text):
    return "fr"


def test_a_setting_of_ours_is_never_a_column_and_may_name_a_function(job):
    rows = [row | {"span": "of the bridge"} for row in tiny.ROWS]
    reward = {"name": "language_consistency", "detector": f"{__file__}:french", "think_in": "fr"}
    assert jr.train(**job | {"data": rows, "reward": reward, "steps": 1}).metrics[0]["unscored"] == 0


def test_a_step_ends_on_the_token_that_completes_its_separator(model):
    ids = [tiny.VOCAB.index(token) for token in ("ab", "\n", "\n", "<bot>", "th", "e", "\n", "x", "\n", "</s>")]
    assert step_ends(model.tokenizer, ids, "ab\n\nthe\nx\n", "\n") == [1, 6, 9]
    assert step_ends(model.tokenizer, ids, "ab\n\nthe\nx\n", "t") == [4, 9]  # inside a token
    assert step_ends(model.tokenizer, ids[-1:], "", "\n") == [0]


def test_bytes_that_are_not_text_do_not_stop_the_search_for_steps():
    from tokenizers import Tokenizer, decoders, models

    backend = Tokenizer(
        models.BPE({name: n for n, name in enumerate(["a", "<0x0A>", "<0xF0>", "<0x9F>", "b", ";"])}, [])
    )
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    ids = [0, 1, 2, 3, 4, 5, 0]
    assert step_ends(types.SimpleNamespace(backend_tokenizer=backend), ids, backend.decode(ids), ";") == [5, 6]


def by_step(response_steps):
    return [[1.0] * 99] * len(response_steps)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"reward": [{"name": number, "gate": "exact_match"}, "exact_match"]}, "List that reward first"),
        (
            {"reward": [{"name": number, "label": "exact_match"}, {"name": "exact_match", "label": "exact_match"}]},
            "Two",
        ),
        ({"reward": {"name": number, "reads": "ansewr"}}, "one of: response, answer"),
        ({"reward": {"name": number, "threads": 0}}, "1 or more"),
        ({"reward": {"name": number, "step_separator": "."}}, "reads no steps"),
        ({"reward": {"name": by_step, "reads": "answer"}}, "scores steps"),
        ({"reward": {"name": number, "judge": "policy"}}, "asks none"),
        ({"reward": {"name": "math_answer", "timeout": -1}}, "positive number of seconds"),
        ({"reward": "rating"}, "rating needs a judge"),
        ({"reward": "spoiled"}, "not known"),
        ({"method": {"name": "grpo", "rollout": {"name": "with_budget", "least": 2.5}}}, "a whole number"),
        ({"reward": {"name": number, "weight": 0}}, "Every reward has weight 0"),
        ({"reward": {"name": number, "weight": float("inf")}}, "finite"),
        ({"reward": {"name": by_step, "step_separator": ""}}, "step_separator is empty"),
        ({"method": "empo", "reward": None, "rollout": {"group_size": 2}}, "No group of 2"),
        ({"method": {"name": "prime", "beta": 0}}, "beta above 0"),
        (
            {"method": {"name": "grpo", "prompts": "Levels"}, "data": [{"prompt": "a", "environment": "b"}]},
            "Set method.rollout to generated",
        ),
        ({"judge": "policy"}, "nothing asks it"),
        ({"method": "cot_ro"}, "needs a reward for each step"),
        ({"method": "safe_rlhf"}, "List the cost last"),
        ({"method": "co_optimized", "judge": "policy"}, "List one model"),
        ({"method": "ttrl"}, "only to evaluate"),
        ({"method": "ttrl", "reward": None, "data": {"train": tiny.ROWS, "eval": tiny.ROWS}}, "evaluation draws one"),
        ({"method": {"name": "lcpo", "most": 9}}, "at most rollout.max_new_tokens"),
        ({"method": {"name": "grpo", "shaping": "exact_length"}}, "with_budget"),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(keys, message, job, no_weights):
    with pytest.raises(jr.ConfigError, match=message):
        jr.train(**job | keys)


def test_a_step_reward_of_the_wrong_length_stops_the_run():
    with pytest.raises(jr.RewardError, match=r"\(99 items\) for 2 steps"):
        scored([Reward("steps", by_step)], ["a\nb"])
