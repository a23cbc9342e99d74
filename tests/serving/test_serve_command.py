"""`jaxrl-llm serve` as a user runs it, and the episodes that `jaxrl-llm generate` prints."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import tiny
from served import user

import jaxrl_llm as jr
from jaxrl_llm.cli import serve_command
from jaxrl_llm.cli.episode_flags import episode_text
from jaxrl_llm.cli.main import main
from jaxrl_llm.data.transcripts import Call, Episode, Turn

PLAYERS = """
import openai

import jaxrl_llm as jr


class Countdown:
    def __init__(self, prize=1.0):
        self.prize = prize

    def reset(self, left):
        self.left = left

    def step(self, action):
        self.left -= 1
        if self.left < 0:
            raise ValueError("below zero")
        return jr.environments.Step(f"{self.left} left" if self.left else None, self.prize)


def agent(base_url, api_key, model, prompt, prize):
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        client.chat.completions.create(model=model, messages=[{"role": "user", "content": "hi"}], max_tokens=3)
    return prize
"""


@contextlib.contextmanager
def serving(model, *flags, **variables):
    """The command's process, its three lines of output, and its URL."""
    command = [sys.executable, "-m", "jaxrl_llm", "serve", str(model), "--port=0", *flags]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"} | variables
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            lines = "".join(process.stdout.readline() for _ in range(3))
            assert lines, process.stderr.read()
            yield process, lines, re.search(r"http://127\.0\.0\.1:\d+/v1", lines)[0]
        finally:
            process.kill()


@pytest.mark.slow
def test_a_served_run_answers_as_generate_does(job, tmp_path):
    data = {"train": tiny.ROWS, "system": "be kind", "template_args": {"opening": "so "}}
    jr.train(**job | {"data": data, "steps": 1, "output": tmp_path / "run"})
    model = jr.load(tmp_path / "run", mesh={"fsdp": 1})
    prompts = [row["prompt"] for row in tiny.ROWS]
    expected = jr.generate(model, prompts, system="be kind", template_args={"opening": "so "}, max_new_tokens=12)
    flags = ["--max-tokens=64", "--slots=2"]
    with serving(tmp_path / "run", *flags, JAXRL_LLM_API_KEY="open-sesame") as (process, lines, url):
        assert "64 tokens" in lines
        assert "open-sesame" not in lines
        client = openai.OpenAI(base_url=url, api_key="open-sesame", max_retries=0)
        [name] = [each.id for each in client.models.list()]

        def ask(prompt, **settings):
            return client.chat.completions.create(model=name, messages=[user(prompt)], max_tokens=12, **settings)

        with ThreadPoolExecutor(6) as pool:
            answers = list(pool.map(lambda prompt: ask(prompt, temperature=0), prompts))
        assert [answer.choices[0].message.content for answer in answers] == expected
        chunks = ask(prompts[0], temperature=0, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected[0]

        first, again = (ask("hi", seed=-1, n=3, logprobs=True).choices for _ in range(2))
        assert [each.message for each in first] == [each.message for each in again]
        assert len({each.message.content for each in first}) == 3
        ids = model.tokenizer.encode("<user>be kind\n<user>hi\n<bot>so ")
        tokens = [tiny.VOCAB.index(each.token) for each in first[0].logprobs.content]
        logp = tiny.logp(tiny.read(tmp_path / "run" / "model"), ids, tokens)
        np.testing.assert_allclose([each.logprob for each in first[0].logprobs.content], logp, atol=1e-4)

        with pytest.raises(openai.BadRequestError, match="64 tokens"):
            ask("x" * 64)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").models.list()
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
        assert "Traceback" not in process.stderr.read()


@pytest.mark.parametrize("is_loopback", [True, False])
def test_a_key_is_made_only_off_loopback(folder, monkeypatch, capsys, is_loopback):
    """The server stays on loopback and decodes nothing. It is only told that its address is a public one."""
    accepted = []

    def try_keys(_):
        url, printed = re.search(r"(http\S+)\n.*\nAPI key: (\S+)", capsys.readouterr().out).groups()
        for key in (printed, "other"):
            client = openai.OpenAI(base_url=url, api_key=key)
            with client, contextlib.suppress(openai.AuthenticationError):
                accepted.append(client.models.list().data[0].id)

    monkeypatch.delenv(serve_command.KEY_VARIABLE, raising=False)
    monkeypatch.setattr(serve_command, "is_loopback", lambda _: is_loopback)
    monkeypatch.setattr(serve_command.RequestQueue, "warm_up", lambda _: None)
    monkeypatch.setattr(serve_command.RequestQueue, "run", try_keys)
    assert main(["serve", str(folder), "--port=0", "--slots=1", "--max-tokens=64"]) == 0
    assert accepted == [str(folder)] * (2 if is_loopback else 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve", "--slots=0"], "--slots is 0"),
        (["serve", "--api-key="], "--api-key cannot be sent"),
        (["serve", "--port=70000"], "Cannot listen on 127.0.0.1, port 70000"),
        (["generate", "hi", "--agent=a.py:f", "--column=answer"], "Write KEY=VALUE"),
        (["generate", "hi", "--max-turns=2"], "Add --tool, --environment or --agent"),
        (["generate", "hi", "--agent=a.py:f", "--tool=calculator"], "--agent cannot go with"),
        (["generate", "hi", "--environment={name: ["], "not valid YAML"),
    ],
)
def test_a_bad_flag_is_refused_before_the_weights_load(folder, no_weights, capsys, arguments, message):
    assert main([arguments[0], str(folder), *arguments[1:]]) == 1
    assert message in capsys.readouterr().err


def test_a_busy_port_is_refused_before_the_weights_load(folder, no_weights, capsys):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert main(["serve", str(folder), f"--port={busy.getsockname()[1]}"]) == 1
    assert "Address already in use" in capsys.readouterr().err


def test_an_episode_is_printed_turn_by_turn():
    results = [{"role": "tool", "content": "3"}, {"role": "user", "content": "Go on."}]
    turns = [Turn("add\nthem", results, 0.5, [Call("add", {"a": 1}, "3")]), Turn("3", reward=0.25)]
    assert episode_text(Episode(turns, [], "a timeout")).splitlines() == [
        *("Turn 1", "    add", "    them", "Call", '    add {"a": 1} -> 3', "Observation", "    user: Go on."),
        *("Reward 0.5", "", "Turn 2", "    3", "Reward 0.25", ""),
        *("Turns: 2. Calls: 1. Reward: 0.75.", "The episode failed with a timeout"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "status", "ending"),
    [
        (["--environment={name: 'players.py:Countdown', prize: 2}", "--column=left=2"], 0, "2. Calls: 0. Reward: 4."),
        (["--environment=players.py:Countdown", "--column=left=2", "--max-turns=1"], 0, "1. Calls: 0. Reward: 1."),
        (["--environment=players.py:Countdown", "--column=left=0"], 1, "ValueError: below zero"),
        (["--agent=players.py:agent", "--column=prize=0.5"], 0, "1. Calls: 0. Reward: 0.5."),
    ],
)
def test_generate_plays_an_episode(folder, tmp_path, monkeypatch, capsys, flags, status, ending):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "players.py").write_text(PLAYERS)
    stops = [f"--stop={letter}" for letter in tiny.LETTERS]
    assert main(["generate", str(folder), "hi", "--max-new-tokens=48", *stops, *flags]) == status
    assert ending in capsys.readouterr().out.splitlines()[-1]
