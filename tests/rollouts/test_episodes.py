"""Episodes through `jr.train`, on the tiny model."""

import asyncio
import itertools
import json
import threading
import time

import agent_harnesses
import numpy as np
import pytest
import tiny
import yaml

import jaxrl_llm as jr
from jaxrl_llm.cli.main import main
from jaxrl_llm.environments import Call, Step
from jaxrl_llm.kernels import Origin
from jaxrl_llm.rollouts.environment_pool import Limits, run_in_threads
from jaxrl_llm.rollouts.tool_calls import awaited

pytestmark = pytest.mark.slow


class Echo:
    """It answers inline and in a message by turns, and pays 1, 2, 4."""

    def reset(self, answer):
        self.turn, self.answer = 0, answer

    def step(self, action):
        self.turn += 1
        seen = [f"<bot>{self.answer}", "th " * 6, None][self.turn - 1]
        return Step(seen, 2.0 ** (self.turn - 1), inline=self.turn == 1, calls=[Call("echo", {}, "")])


@pytest.fixture
def job(job):
    more = {"environment": Echo, "episode": {"max_turn_tokens": 3}, "steps": 1}
    return job | more | {"rollout": {"group_size": 4, "max_new_tokens": 48}}


def watched(job, **keys):
    run, batches = agent_harnesses.watched(job, **keys)
    return run, batches[0]


def test_each_token_is_computed_once_and_only_the_sampled_ones_are_trained(job, folder, fed):
    run, batch = watched(job, reward=[tiny.vowels, {"name": "tool_cost", "price": 0.5, "free": 1}])
    given = sum(len(example.ids) - 1 for example in batch.examples) + (batch.origin == Origin.INSERTED).sum()
    assert 0 < sum(fed) <= given
    assert run.metrics[0]["sampler_gap"] < 1e-5
    assert (run.metrics[0]["rollout/turns"], run.metrics[0]["reward/turn_rewards"]) == (3, 7)
    weights = tiny.read(folder)
    for p, g in np.ndindex(2, 4):
        ids, own = batch.tokens[p, g, : batch.lengths[p, g]].tolist(), batch.mask[p, g, : batch.lengths[p, g]]
        expected = tiny.logp(weights, batch.examples[p].ids, ids)
        np.testing.assert_allclose(batch.sampler_logp[p, g][batch.mask[p, g]], expected[own], atol=1e-4)
        inserted = "".join(tiny.VOCAB[token] for token in np.array(ids)[~own])
        assert inserted.endswith(f"<unk>bot<unk>{batch.examples[p].row['answer']}\n<user>{'th ' * 6}\n<bot>") or (
            tiny.EOS in ids
        )
        assert batch.step_rewards[p, g][batch.step_ends[p, g]].tolist() == [1, 1.5, 3.5]
        assert batch.extras["turns"][p, g][batch.step_ends[p, g]].tolist() == [0, 1, 2]
        assert batch.mask[p, g][batch.step_ends[p, g]].all()
    assert (batch.tokens != tiny.EOS).all(-1).any()

    gradient = jr.gradient_coefficient(
        jr.methods.grpo(beta=0.0), batch.sampler_logp, mask=batch.mask, rewards=batch.rewards
    )
    assert not gradient[batch.origin == Origin.INSERTED].any()
    assert gradient[batch.mask].any()


def test_a_slow_or_failing_environment_costs_one_episode(job, caplog):
    numbers, release, closed = iter(range(99)), threading.Event(), []

    class Fragile(Echo):
        def reset(self, answer):
            super().reset(answer)
            self.number = next(numbers)

        def step(self, action):
            if (self.number, self.turn) == (1, 1):
                release.wait()
            if self.number == 6:
                raise KeyError("lost")
            return super().step(action)

        def close(self):
            closed.append(self)

    try:
        run, batch = watched(job, environment=Fragile, episode={"max_turn_tokens": 3, "timeout": 1, "threads": 1})
    finally:
        release.set()
    assert not np.isnan(batch.rewards).any()
    assert (batch.rewards.ravel()[[1, 6]] == batch.rewards.min()).all()
    assert run.metrics[0]["rollout/failed"] == 2 / 8
    assert run.metrics[0]["grad_norm"] > 0
    assert "episode.timeout" in caplog.text
    assert "KeyError: 'lost' (" in caplog.text
    assert len(closed) == 1 + 8


def test_environments_step_at_once_and_the_clock_starts_with_the_work():
    meeting = threading.Barrier(4)
    assert sorted(run_in_threads(lambda _: meeting.wait(30), range(4), Limits()).values()) == [0, 1, 2, 3]
    queued = run_in_threads(lambda n: time.sleep(60) if n == 0 else n, range(3), Limits(timeout=0.5, threads=1))
    assert isinstance(queued.pop(0), TimeoutError)
    assert queued == {1: 1, 2: 2}


def test_an_environment_that_always_fails_stops_the_run(job):
    class Broken(Echo):
        def step(self, action):
            return 1 / 0

    with pytest.raises(jr.TrainingError, match=r"Every episode of 3 batches.*ZeroDivisionError"):
        jr.train(**job | {"environment": Broken, "steps": 5})


def test_the_limits_cut_an_episode_off(job):
    _, batch = watched(job, episode={"max_turn_tokens": 3, "max_turns": 2})
    assert batch.truncated.all()
    assert {(len(e.turns), e.turns[-1].observation) for group in batch.episodes for e in group} == {(2, None)}

    class Wordy(Echo):
        def step(self, action):
            return Step("a" + "x" * 99 + "z")

    _, batch = watched(job, environment=Wordy)
    assert batch.truncated.all()
    assert not (batch.origin == Origin.INSERTED).any()
    _, batch = watched(job, environment=Wordy, episode={"max_turn_tokens": 3, "max_observation_tokens": 4})
    assert batch.episodes[0][0].turns[0].observation == "axx [...] z"


def test_reset_gives_a_group_one_prompt_from_its_seed(job):
    class Asking(Echo):
        async def reset(self, prompt, seed):
            super().reset("0")
            return f"{prompt} {seed}"

    first, again = (watched(job, environment=Asking)[1].examples for _ in range(2))
    seeds = [int(example.prompt.split()[-1]) for example in first]
    assert len(set(seeds)) == 2
    assert [e.prompt for e in again] == [e.prompt for e in first]
    assert "".join(tiny.VOCAB[token] for token in first[0].ids) == f"<s><user>{first[0].prompt}\n<bot>"

    class Fickle(Echo):
        def reset(self):
            return str(id(self))

    with pytest.raises(jr.ConfigError, match="different prompts"):
        jr.train(**job | {"environment": Fickle})


def test_self_correction_is_trained_evaluated_logged_and_used(job, tmp_path):
    environment = {"name": "SelfCorrection", "reward": tiny.vowels, "bonus": 2.0, "instruction": "again?"}
    keys = {"environment": environment, "reward": None, "data": {"train": tiny.ROWS, "eval": tiny.ROWS[:2]}}
    run, batch = watched(job | keys, output=tmp_path)
    for episode, reward in zip(batch.episodes[0], batch.rewards[0], strict=True):
        first, second = tiny.vowels([turn.text for turn in episode.turns])
        assert reward == pytest.approx(first + second + 2 * (second - first), abs=1e-6)
        assert [m["content"] for m in episode.messages] == [episode.turns[0].text, "again?", episode.turns[1].text]
    assert tiny.lines(tmp_path / "samples.jsonl")[0]["messages"][0] == batch.episodes[0][0].messages
    assert [entry["name"] for entry in yaml.safe_load((tmp_path / "config.yaml").read_text())["reward"]] == [
        "turn_rewards"
    ]
    evaluated = jr.evaluate(**job | keys | {"model": run})
    assert evaluated["eval/reward"] == run.metrics[-1]["eval/reward"]
    assert evaluated["eval/rollout/turns"] == 2
    prompts = [row["prompt"] for row in tiny.ROWS[:2]]
    played = run.generate(prompts, episodes=True)
    assert np.mean([sum(t.reward for t in e.turns) for e in played]) == pytest.approx(evaluated["eval/reward"])
    alone = jr.generate(run, prompts, environment=environment, episode=job["episode"], max_new_tokens=48)
    assert alone == run.generate(prompts)


def test_a_pair_keeps_its_episodes_and_generate_needs_the_columns(job):
    run, batch = watched(job)
    pair = batch.best_and_worst()
    assert pair.episodes[1] == [batch.episodes[1][g] for g in (batch.rewards[1].argmax(), batch.rewards[1].argmin())]
    with pytest.raises(jr.ConfigError, match="Pass columns"):
        run.generate("a")
    episodes = run.generate(["a", "b"], columns={"answer": "9"}, episodes=True)
    assert episodes[0].turns[0].observation == "<bot>9"


def test_the_commands_offer_the_tools(folder, tmp_path, capsys):
    (tmp_path / "rows.json").write_text(json.dumps(tiny.ROWS))
    keys = {"model": str(folder), "data": str(tmp_path / "rows.json"), "reward": "exact_match", "tools": "calculator"}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(keys))
    assert main(["data", str(tmp_path / "job.yaml")]) == 0
    assert "ompute an arithmetic expression" in capsys.readouterr().out
    assert main(["generate", str(folder), "a", "--tool", "calculater"]) == 1
    assert "Did you mean 'calculator'" in capsys.readouterr().err


def undocumented(x: int):
    return x


def unset(x: int, *, key: str):
    """Nothing.

    Args:
        x: Any.
    """


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tools": ["calculater"], "environment": None}, "Did you mean 'calculator'"),
        ({"tools": [undocumented], "environment": None}, "Give it a docstring"),
        ({"tools": [unset], "environment": None}, "key is keyword-only"),
        ({"tools": ["calculator"] * 2, "environment": None}, "Two tools are named calculator"),
        ({"tools": [{"name": "calculator", "digits": 0}], "environment": None}, "digits is 0"),
        ({"tools": "calculator"}, "takes none"),
        ({"tools": "calculator", "environment": None, "data": {"train": tiny.ROWS, "chat": False}}, "chat template"),
        ({"environment": "Tagged"}, "Set tools"),
        ({"environment": Echo()}, "Give its class"),
        ({"environment": json.JSONDecoder}, "must have reset and step"),
        ({"environment": None}, "episode is set"),
        ({"episode": {"timeout": 0}}, "episode.timeout is 0"),
        ({"environment": None, "episode": None, "reward": "tool_cost"}, "reads episodes"),
        ({"environment": None, "episode": None, "method": "hierarchical_tools"}, "Set tools or environment"),
        ({"reward": {"name": "tool_cost", "prices": {"a": -1}}}, "0 or more"),
        ({"method": "remax"}, "rollout is independent"),
        ({"data": {"train": [{"prompt": "a", "answr": "1"}]}}, "takes 'answer'.*Did you mean 'answr'"),
        ({"environment": {"name": "SelfCorrection", "bonus": 1}}, "Set its reward"),
    ],
)
def test_mistakes_are_refused_before_weights_load(job, no_weights, keys, message):
    with pytest.raises(jr.ConfigError, match=message):
        jr.train(**job | keys)


def test_a_gym_tuple_is_refused(job):
    class Gym(Echo):
        def step(self, action):
            return "a", 1.0, False

    with pytest.raises(jr.ConfigError, match=r"must return jr\.environments\.Step"):
        jr.train(**job | {"environment": Gym})


def test_a_coroutine_that_runs_over_is_cancelled():
    released = threading.Event()

    async def slow():
        try:
            await asyncio.sleep(600)
        finally:
            released.set()

    assert isinstance(run_in_threads(lambda _: awaited(slow()), [0], Limits(timeout=0.01))[0], TimeoutError)
    assert released.wait(20)


def test_rewards_never_see_a_failed_episode_and_every_turn_gets_the_rows_template_arguments(job, model):
    resets, seen = itertools.count(), []

    class Fragile:
        def reset(self):
            assert next(resets)

        def step(self, action):
            return jr.environments.Step("x")

    def last(completions, completion_ids):
        seen.extend(map(model.tokenizer.decode, completion_ids))
        return [len(turns[-1]["content"]) for turns in completions]

    rows = [{"prompt": [{"role": "user", "content": "hi"}], "chat_template_kwargs": {"opening": "zzz"}}]
    limits = {"max_turns": 2, "max_turn_tokens": 2}
    run = jr.train(**job | {"data": rows, "environment": Fragile, "episode": limits, "reward": last, "steps": 1})
    assert run.metrics[0]["unscored"] == 1
    assert ["<bot>zzz" in text for text in seen] == [True] * 7
