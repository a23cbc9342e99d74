"""Episodes that do not wait for one another, and partial rollouts."""

import itertools
import json
import random
import threading
import time

import numpy as np
import pytest
import tiny
from agent_harnesses import score, watched

import jaxrl_llm as jr
from jaxrl_llm.environments import Step
from jaxrl_llm.runs import commits

pytestmark = pytest.mark.slow


class Chat:
    """Three turns, with observations of uneven lengths."""

    def reset(self, answer):
        self.answer, self.turn = answer, 0

    def step(self, action):
        self.turn += 1
        return Step(None if self.turn == 3 else "x" * score(action) + self.answer, score(action))


class Jittery(Chat):
    def step(self, action):
        time.sleep(random.SystemRandom().choice([0, 0, 0.01, 0.05]))
        return super().step(action)


@pytest.fixture
def episodes(job):
    keys = {"reward": None, "environment": Chat, "episode": {"max_turn_tokens": 3}, "steps": 1}
    return (
        job
        | keys
        | {"rollout": {"group_size": 4, "max_new_tokens": 48}, "data": {"train": tiny.ROWS, "shuffle": False}}
    )


def test_a_group_is_played_and_scored_while_another_waits_for_its_tool(episodes):
    scored = threading.Event()

    class Blocked(Chat):
        def step(self, action):
            assert self.answer == "1" or scored.wait(60)
            return super().step(action)

    async def reward(answer, group_ids):
        assert (answer, group_ids) in ((["0"] * 4, [0] * 4), (["1"] * 4, [1] * 4))
        scored.set()
        return [10 * int(each) for each in answer]

    run, (batch,) = watched(episodes, environment=Blocked, reward=reward)
    assert run.metrics[0]["rollout/failed"] == 0
    assert batch.scores["reward"].tolist() == [[0] * 4, [10] * 4]


@pytest.mark.parametrize(
    ("family", "rollout", "is_lockstep"),
    [
        (None, {}, False),
        (None, {"cache_tokens": 1280}, False),  # This holds two of the six groups.
        (("qwen3_moe", tiny.EXPERTS), {}, False),
        (("qwen3_5_text", tiny.TWO_LAYER_HYBRID | tiny.EXTRA_TOKEN), {}, True),
    ],
    ids=["dense", "small cache", "experts", "recurrent"],
)
def test_the_tools_timing_changes_no_bit(episodes, tmp_path, caplog, family, rollout, is_lockstep):
    if family:
        episodes["model"] = str(tiny.write_family(tmp_path, family[0], **family[1]))
    episodes |= {"batch_size": 6, "rollout": episodes["rollout"] | rollout}
    (first, (batch,)), *others = (watched(episodes, environment=kind) for kind in (Chat, Jittery, Jittery))
    for run, (other,) in others:
        np.testing.assert_array_equal(other.sampler_logp, batch.sampler_logp)
        np.testing.assert_array_equal(tiny.flat(run.params), tiny.flat(first.params))
    assert first.metrics[0]["sampler_gap"] < 1e-4
    assert ("take their turns together" in caplog.text) == is_lockstep


def test_a_tool_that_runs_over_is_stopped(episodes):
    numbers = itertools.count()
    stopped = threading.Event()

    class Spinning(Chat):
        def step(self, action):
            if next(numbers):
                return super().step(action)
            try:
                while True:
                    time.sleep(0.01)
            finally:
                stopped.set()

    run = jr.train(**episodes | {"environment": Spinning, "episode": {"max_turn_tokens": 3, "timeout": 2}})
    assert run.metrics[0]["rollout/failed"] == 1 / 8
    assert stopped.wait(30)


@pytest.fixture
def partial(job):
    rollout = {"group_size": 4, "max_new_tokens": 48, "staleness": 2}
    return job | {"rollout": rollout, "steps": 6, "data": {"train": tiny.ROWS, "shuffle": False}}


def test_each_token_keeps_the_version_and_log_prob_of_the_weights_that_drew_it(partial, folder, tmp_path):
    def save(metrics, run):
        run.save(tmp_path / str(run.step))

    run, batches = watched(partial, callbacks=save)
    weights = [tiny.read(folder), *(tiny.read(tmp_path / str(step)) for step in range(1, 6))]
    spans = []
    for step, batch in enumerate(batches):
        for p, g in np.ndindex(2, 4):
            length = batch.lengths[p, g]
            versions = batch.version[p, g, :length]
            assert step - 2 <= versions.min() <= versions.max() <= step
            spans.append(len(set(versions)))
            for version in set(versions):
                expected = tiny.logp(weights[version], batch.examples[p].ids, batch.tokens[p, g, :length])
                drawn = versions == version
                np.testing.assert_allclose(batch.sampler_logp[p, g, :length][drawn], expected[drawn], atol=1e-4)
    assert max(spans) > 1
    assert max(line["rollout/staleness"] for line in run.metrics) > 0
    trained = np.bincount([example.index for batch in batches for example in batch.examples])
    assert trained.min() >= 1  # No prompt is dropped for being slow.


def test_partial_rollouts_of_one_turn_resume_bit_for_bit_with_the_correction(partial, tmp_path):
    whole = jr.train(**partial)
    jr.train(**partial | {"steps": 3, "output": tmp_path})
    host = json.loads((commits.checkpoint_folder(tmp_path, 3) / commits.HOST).read_text())
    assert json.loads(host["in_flight"])["groups"]
    resumed = jr.train(**partial | {"output": tmp_path})
    np.testing.assert_array_equal(tiny.flat(resumed.params), tiny.flat(whole.params))
    assert tiny.untimed(resumed.metrics) == tiny.untimed(whole.metrics)

    uncorrected = partial | {"rollout": partial["rollout"] | {"correction": False}}
    named = jr.train(**uncorrected | {"method": partial["method"] | {"corrections": "truncated_is"}})
    np.testing.assert_array_equal(tiny.flat(named.params), tiny.flat(whole.params))
    assert (tiny.flat(jr.train(**uncorrected).params) != tiny.flat(whole.params)).any()


def test_an_unfinished_episode_is_closed_and_a_resume_replays_its_turns(episodes, tmp_path):
    gate = threading.Event()
    waiting = threading.Semaphore(0)
    actions, closed = [], []

    class Slow(Chat):
        def step(self, action):
            if self.answer == "0" and self.turn == 1:
                actions.append(action)
                waiting.release()
                while not gate.is_set():
                    time.sleep(0.01)
            if self.answer == "1" and self.turn == 2 and not gate.is_set():
                assert waiting.acquire(timeout=60)  # So the step ends only once every slow episode is at its tool.
            return super().step(action) if self.answer < "3" or gate.is_set() else time.sleep(60)

        def close(self):
            closed.append(getattr(self, "answer", None))

    episodes |= {"environment": Slow, "output": tmp_path, "rollout": episodes["rollout"] | {"staleness": 1}}
    _, (batch,) = watched(episodes)
    assert sorted(example.index for example in batch.examples) == [1, 2]
    assert closed.count("0") == 4
    gate.set()
    run, (batch,) = watched(episodes, steps=2)
    p = [example.index for example in batch.examples].index(0)
    assert sorted(actions[:4]) == sorted(actions[4:8]) == sorted(each.turns[1].text for each in batch.episodes[p])
    by_turn = [set(batch.version[p][batch.mask[p] & (batch.extras["turns"][p] == turn)]) for turn in range(3)]
    assert by_turn == [{0}, {0}, {1}]
    assert run.metrics[-1]["rollout/failed"] == 0


def test_a_resume_copes_with_other_prompts_and_rewards_that_read_environments(episodes, tmp_path):
    launch = "a"
    began, closed = [], []

    class Dated(Chat):
        def reset(self, answer):
            super().reset(answer)
            began.append(self)
            self.launch = launch
            return f"say {launch} {answer}?"

        def close(self):
            time.sleep(0.05)
            closed.append(self)

    def fresh(environments):
        return [float(environment.launch == launch) for environment in environments]

    rollout = episodes["rollout"] | {"staleness": 2}
    episodes |= {"environment": Dated, "reward": fresh, "output": tmp_path, "rollout": rollout}
    watched(episodes, steps=2)
    assert set(began) <= set(closed)
    launch = "c"
    _, batches = watched(episodes, steps=4)
    assert {example.prompt[4] for batch in batches for example in batch.examples} == {"c"}
    assert all((batch.scores["fresh"] == 1).all() for batch in batches)
    assert min(batch.version[batch.mask].min() for batch in batches) == 2  # No token answers an old prompt.


@pytest.mark.parametrize(("method", "message"), [("remax", "cannot be paused"), ("sft", "responses from the data")])
def test_a_method_that_cannot_pause_is_refused(partial, no_weights, method, message):
    with pytest.raises(jr.ConfigError, match=message):
        jr.train(**partial | {"method": method, "rollout": {"staleness": 1}})
