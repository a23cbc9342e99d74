"""Agents that use the stock OpenAI client, trained on the tiny model."""

import contextlib
import json
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import openai
import pytest
import tiny
import yaml
from agent_harnesses import ask, forgetful, score, watched

import jaxrl_llm as jr
from jaxrl_llm.cli.main import main
from jaxrl_llm.environments import Step
from jaxrl_llm.kernels import Origin

pytestmark = pytest.mark.slow


@pytest.fixture
def job(job):
    keys = {"reward": None, "steps": 1, "rollout": {"group_size": 4, "max_new_tokens": 48}}
    return job | keys | {"episode": {"max_turn_tokens": 3}, "data": {"train": tiny.ROWS, "shuffle": False}}


def talker(base_url, api_key, model, prompt, answer):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "user", "content": prompt}]
    for _ in range(3):
        reply = client.chat.completions.create(model=model, messages=messages, temperature=0).choices[0].message
        messages += [reply, {"role": "user", "content": f"ab {answer}"}]
    return score(reply.content)


class Talk:
    def reset(self, answer):
        self.answer, self.turn = answer, 0

    def step(self, action):
        self.turn += 1
        text = action
        for special in tiny.VOCAB[:5]:
            text = text.replace(special, "")
        return Step(None, score(text)) if self.turn == 3 else Step(f"ab {self.answer}")


def test_an_agent_makes_the_same_update_as_a_built_in_episode(job):
    job |= {"steps": 2}
    (run, (batch, _)), (built_in, (expected, _)) = watched(job, agent=talker), watched(job, environment=Talk)
    for name in ("tokens", "origin", "sampler_logp", "rewards"):
        np.testing.assert_array_equal(getattr(batch, name), getattr(expected, name))
    assert batch.positions is None
    assert run.metrics[0]["grad_norm"] > 0
    assert run.metrics[0]["rollout/turns"] == 3
    np.testing.assert_array_equal(tiny.flat(run.params), tiny.flat(built_in.params))


def test_a_rewritten_history_branches_and_each_call_keeps_its_own_context(job, folder):
    calls = []
    run, (batch,) = watched(job, agent=jr.bind(forgetful, log=calls.append))
    assert batch.positions.min() < 0
    assert run.metrics[0]["sampler_gap"] < 1e-5
    weights = tiny.read(folder)
    expected = [tiny.logp(weights, prompt, tokens) for _, prompt, tokens in calls]
    assert len(calls) == 8 * 4
    np.testing.assert_allclose(np.sort(batch.sampler_logp[batch.mask]), np.sort(np.concatenate(expected)), atol=1e-4)


def test_routing_replay_follows_the_branches(job, tmp_path):
    folder = tiny.write_family(tmp_path, "qwen3_moe", **tiny.EXPERTS)
    run, (batch,) = watched(job, model=str(folder), agent=jr.bind(forgetful, log=lambda call: None))
    assert (batch.routes.responses[batch.mask] < 8).all()
    assert run.metrics[0]["sampler_gap"] < 1e-5  # Other experts would give other log-probs.


def test_each_role_has_a_group_and_a_reward_of_its_own(job, tmp_path):
    async def debate(base_url, api_key, prompt):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            claim = (await client.responses.create(model="solver", input=prompt)).output_text
            verdict = (await client.responses.create(model="critic", input=f"is {claim} ok?")).output_text
            with pytest.raises(openai.NotFoundError):
                await client.responses.create(model="other", input=prompt)
        return {"solver": score(claim), "critic": -score(verdict)}

    job["data"] |= {"eval": tiny.ROWS[:2]}
    job |= {"log": {"quiet": True, "samples": 4}, "output": tmp_path}
    run, (observed,) = watched(job, agent=debate, episode={"max_turn_tokens": 3, "roles": ["solver", "critic"]})
    rows = tiny.lines(tmp_path / "samples.jsonl")
    assert [row["prompt"] for row in rows] == [tiny.ROWS[n]["prompt"] for n in (0, 0, 1, 1)]
    rewards = np.array([[1], [-1], [1], [-1]]) * np.vectorize(score)([row["responses"] for row in rows])
    np.testing.assert_array_equal([row["rewards"] for row in rows], rewards)
    np.testing.assert_allclose(np.sum([row["advantages"] for row in rows], -1), 0, atol=1e-5)
    np.testing.assert_array_equal(observed.rewards, rewards[::2])
    assert run.metrics[-1]["rollout/reward/critic"] == pytest.approx(rewards[1::2].mean())
    assert run.metrics[-1]["eval/count"] == 2
    assert run.metrics[-1]["eval/reward"] >= 0
    assert run.metrics[-1]["sampler_gap"] < 1e-5


def test_an_agent_that_a_limit_cuts_off_is_truncated_and_gains_nothing(job):
    def chatty(base_url, api_key, prompt):
        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        while score(ask(client, prompt)) % 2:
            pass
        return -1.0

    run, (batch,) = watched(job, agent=chatty, episode={"max_turn_tokens": 3, "max_turns": 1})
    assert batch.truncated.any(-1).all()
    assert not batch.truncated.all(-1).any()
    assert (batch.rewards == -1).all()
    assert run.metrics[0]["rollout/failed"] == 0


def test_an_error_after_a_refusal_is_still_a_failure(job):
    def broken(base_url, api_key, prompt):
        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        with contextlib.suppress(openai.BadRequestError):
            while True:
                ask(client, prompt)
        raise KeyError("grader")

    with pytest.raises(jr.RewardError, match="broke_environment"):
        jr.train(**job | {"agent": broken, "episode": {"max_turn_tokens": 3, "max_turns": 1}})


def test_many_unruly_agents_cost_only_their_own_episodes(job, tmp_path):
    """256 at once. Each says its own number, so a token of another episode in its row would show."""
    numbers = iter(range(256))
    everyone = threading.Barrier(256)
    connections = []
    shared = openai.OpenAI(api_key="none", max_retries=0)

    def unruly(base_url, api_key):
        number = next(numbers)
        client = shared.with_options(base_url=base_url, api_key=api_key)
        connections.append(client)
        everyone.wait(120)
        messages = [{"role": "user", "content": f"i am {number}."}]
        if number % 8 == 1:
            with client.chat.completions.create(model="m", messages=messages, stream=True, logprobs=True) as stream:
                next(chunk for chunk in stream if chunk.choices[0].logprobs)
        if number % 8 == 2:
            with contextlib.suppress(openai.APITimeoutError):
                client.with_options(timeout=0.01).chat.completions.create(model="m", messages=messages)
        if number % 8 == 3:
            request = urllib.request.Request(
                f"{base_url}/chat/completions", b"{", {"Authorization": f"Bearer {api_key}"}
            )
            with pytest.raises(urllib.error.HTTPError, match="400"):
                urllib.request.urlopen(request)
        client.chat.completions.create(model="m", messages=messages, max_tokens=2)
        if number % 8 == 4:
            raise KeyError("lost")
        return float(number)

    keys = {"batch_size": 32, "rollout": {"group_size": 8, "max_new_tokens": 48}, "output": tmp_path}
    run, (batch,) = watched(job | keys, agent=unruly, episode={"max_turn_tokens": 12, "timeout": 120})
    assert run.metrics[0]["rollout/failed"] == 1 / 8
    assert sorted(batch.rewards[batch.rewards > 0]) == [n for n in range(1, 256) if n % 8 != 4]
    for index in zip(*np.nonzero(batch.rewards), strict=True):
        told = "".join(tiny.VOCAB[token] for token in batch.tokens[index][batch.origin[index] == Origin.INSERTED])
        assert told.startswith(f"i am {batch.rewards[index]:.0f}.\n<bot>")
    assert run.metrics[0]["sampler_gap"] < 1e-5
    failures = [cause for line in tiny.lines(tmp_path / "samples.jsonl") for cause in line.get("failures", ()) if cause]
    assert [cause.partition(" (")[0] for cause in failures] == ["KeyError: 'lost'"] * 32
    assert len({client.api_key for client in connections}) == 256
    with pytest.raises(openai.AuthenticationError):
        ask(connections[0], "again?")


def test_an_agent_that_runs_over_is_stopped_and_a_missing_reward_is_named(job):
    numbers = iter(range(8))
    stopped = threading.Event()
    shared = openai.OpenAI(api_key="none")

    def stubborn(base_url, api_key, prompt):
        ask(shared.with_options(base_url=base_url, api_key=api_key), prompt)
        if next(numbers):
            return 1
        try:
            while True:
                with contextlib.suppress(Exception):
                    time.sleep(0.01)
        finally:
            stopped.set()

    _, (batch,) = watched(job, agent=stubborn, episode={"max_turn_tokens": 3, "timeout": 3})
    assert sorted(batch.rewards.ravel()) == [0] + [1] * 7
    assert stopped.wait(30)
    with pytest.raises(jr.ConfigError, match="returned None, and the run has no reward"):
        jr.train(**job | {"agent": lambda base_url: None})


def test_an_agent_file_trains_from_the_command_line(job, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("rows.json").write_text(json.dumps(tiny.ROWS))
    Path("mine.py").write_text(
        "from openai import OpenAI\n\n"
        "def agent(base_url, api_key, model, prompt):\n"
        "    client = OpenAI(base_url=base_url, api_key=api_key)\n"
        "    client.chat.completions.create(model=model, messages=[{'role': 'user', 'content': prompt}], n=2)\n"
    )
    keys = {"data": "rows.json", "agent": "mine.py:agent", "reward": "exact_match", "log": {}, "output": "run"}
    Path("job.yaml").write_text(yaml.safe_dump(job | keys))
    assert main(["train", "job.yaml"]) == 0
    assert "turns 2.0  calls 0.0" in capsys.readouterr().out
    assert tiny.lines(tmp_path / "run/samples.jsonl")[0]["turns"] == [2] * 4


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (lambda prompt: 1, "no parameter base_url"),
        (lambda base_url, answr: 1, "takes 'answr'"),
    ],
)
def test_mistakes_are_refused_before_weights_load(job, no_weights, agent, message):
    with pytest.raises(jr.ConfigError, match=message):
        jr.train(**job | {"agent": agent})
