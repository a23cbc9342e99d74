"""OpenEnv, against the real package: in this process, and through its own server on loopback."""

import contextlib
import json
import random
import re
import socket
import threading
from pathlib import Path

import pytest
import tiny
import uvicorn
from adapting import asking, opened, started, trained_by_command

import jaxrl_llm as jr
from jaxrl_llm.environments import Step

openenv = pytest.importorskip("openenv")
core = pytest.importorskip("openenv.core")
pytestmark = pytest.mark.environments


class Guess(core.Action):
    word: str


class Move(core.Action):
    row: int
    column: int


class Pick(core.Action):
    number: int


class Hint(core.Observation):
    text: str = ""
    left: int | None = None


class Words(core.Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = core.State()

    def reset(self, seed=None, word=None):
        self.word = word or str(random.Random(seed).randrange(1000))
        self.left = 2
        return Hint(text=f"say {self.word}", metadata={"secret": 1})

    def step(self, action: Guess):
        self.left -= 1
        right = action.word == self.word
        return Hint(
            text="no", left=self.left, reward=1.0 if right else len(action.word) / -8, done=right or not self.left
        )


class Board(Words):
    async def step_async(self, action, **_):
        return Hint(text=f"{action.row + action.column}", reward=True)

    def step(self, action: Move):
        raise AssertionError("step_async was passed over")


class Numbers(Words):
    def step(self, action: Pick):
        return Hint(text=f"{action.number + 1}")


class Shop(core.MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = core.State()

    def __init__(self):
        import fastmcp

        server = fastmcp.FastMCP("shop")

        @server.tool
        def buy(count: int) -> str:
            """Buy some apples."""
            if count < 0:
                raise ValueError("too few")
            self.bought += count
            return f"{self.bought} apples"

        super().__init__(server)

    def reset(self, **_):
        self.bought = 0
        return core.Observation(metadata={"status": "ready"})

    async def step_async(self, action, **_):
        observation = await super().step_async(action)
        if isinstance(action, core.CallToolAction):
            observation.reward = 0.5
            observation.done = self.bought >= 5
        return observation

    def _step_impl(self, action, **_):
        raise AssertionError("only tools are used")


ACTIONS = {Words: Guess, Board: Move, Numbers: Pick, Shop: core.CallToolAction}


@contextlib.contextmanager
def serving(kind, sessions):
    app = core.create_app(kind, ACTIONS[kind], Hint, max_concurrent_envs=sessions)
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield {"name": "OpenEnv", "url": f"http://127.0.0.1:{listener.getsockname()[1]}"}
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(params=["class", "url"])
def begin(request):
    """A function that starts an episode of an environment class, in this process or on a server."""
    with contextlib.ExitStack() as stack:

        def begin(kind, settings=None, **row):
            is_served = request.param == "url"
            source = stack.enter_context(serving(kind, 2)) if is_served else {"name": "OpenEnv", "make": kind}
            environment, prompt = started(opened(source | (settings or {})), **row)
            stack.callback(environment.close)
            return environment, prompt

        yield begin


def test_the_turn_is_the_actions_one_field(begin):
    environment, prompt = begin(Words, seed=5)
    word = str(random.Random(5).randrange(1000))
    assert prompt == f"say {word}"
    assert environment.step("abcd") == Step('{"text": "no", "left": 1}', -0.5)
    assert environment.step(f"<think>a</think> {word}") == Step(None, 1.0)


def test_columns_reach_reset_and_observation_chooses_the_fields(begin):
    environment, prompt = begin(Words, {"columns": "word", "observation": "text"}, prompt="Play.", word="cat")
    assert (prompt, environment.step("ab")) == ("Play.\n\nsay cat", Step("no", -0.25))


def test_an_action_of_several_fields_is_json(begin):
    environment, prompt = begin(Board)
    assert list(json.loads(prompt.partition("schema: ")[2])["properties"]) == ["row", "column"]
    assert environment.step('```json\n{"row": 1, "column": 2}\n```') == Step("3", 1)
    assert environment.step('{"row": 1}') == Step("Error: 'column' is a required property")
    for wrong in ("b4", "[" * 10**5, '{"row": 1, "column": 2, "metadata": {}}'):
        assert environment.step(wrong).observation.startswith("Error: ")


def test_a_field_that_is_a_number_is_parsed(begin):
    environment, _ = begin(Numbers)
    assert [environment.step("41"), environment.step("x")] == [Step("42"), Step("Error: 'x' is not of type 'integer'")]


def test_an_mcp_environments_tools_are_called_until_it_is_done(begin):
    environment, prompt = begin(Shop, prompt="Buy five.")
    assert prompt == "Buy five."
    assert [(tool["function"]["name"], tool["function"]["description"]) for tool in environment.tools] == [
        ("buy", "Buy some apples.")
    ]
    step = environment.step(asking("buy", count=2) + asking("buy", count=-1))
    assert (step.observation[0]["content"], step.reward) == ("2 apples", 1.0)
    assert step.calls[1].failed
    assert "too few" in step.calls[1].result
    step = environment.step(asking("buy", count=3) + asking("buy", count=3))
    assert (step.observation, step.reward) == (None, 0.5)
    assert [made.result for made in step.calls] == ["5 apples", "Error: the episode is over"]


def test_a_class_is_recognised_by_itself():
    assert started(opened(Words), seed=5)[1] == f"say {random.Random(5).randrange(1000)}"


def test_the_package_that_openenv_init_writes_loads_by_name(tmp_path, monkeypatch):
    """`openenv init` also locks dependencies, which needs a registry, so its template is filled in here."""
    template = Path(openenv.__file__).parent / "cli/templates/openenv_env"
    for source in template.rglob("*.py"):
        target = tmp_path / "echo_env" / str(source.relative_to(template)).replace("__ENV_NAME__", "echo_env")
        target.parent.mkdir(parents=True, exist_ok=True)
        text = source.read_text().replace("__ENV_NAME__", "echo_env")
        target.write_text(re.sub("__ENV_(CLASS|TITLE)_NAME__", "Echo", text))
    monkeypatch.syspath_prepend(tmp_path)
    environment, prompt = started(opened({"name": "OpenEnv", "id": "echo-env", "observation": "echoed_message"}))
    assert (prompt, environment.step("hello")) == ("Echo environment ready!", Step("hello", 0.5))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs one of"),
        ({"id": "no_such_env"}, "Install the environment's package"),
        ({"url": "file:///a"}, "must start with http"),
        ({"make": dict}, "not an OpenEnv Environment"),
        ({"make": Words, "action": "wrod"}, "Did you mean 'word'"),
        ({"make": Board, "action": "row"}, "also needs 'column'"),
        ({"make": Words, "observation": "txet"}, "Did you mean 'text'"),
    ],
)
def test_a_wrong_setting_is_reported(settings, message):
    with pytest.raises(jr.ConfigError, match=message):
        started(opened({"name": "OpenEnv"} | settings))


def test_a_server_that_is_full_or_gone_is_reported(monkeypatch):
    monkeypatch.setattr("jaxrl_llm.rollouts.adapters.openenv_sessions._CAPACITY_WAIT", 0.05)
    with serving(Words, 1) as source:
        episodes = opened(source)
        first, _ = started(episodes)
        with pytest.raises(jr.ConfigError, match="Raise max_concurrent_envs"):
            started(episodes)
        first.close()
        started(episodes)[0].close()
    with pytest.raises(jr.ConfigError, match="no OpenEnv server answers"):
        opened(source)


def test_a_served_environment_trains_without_data_and_resumes(folder, tmp_path):
    with serving(Words, 8) as source:
        keys = {"environment": source | {"observation": "text"}, "episode": {"max_turn_tokens": 3}}
        trained_by_command(folder, tmp_path, **keys, steps=1)
        lines = trained_by_command(folder, tmp_path, **keys)
    assert [(line["rollout/turns"], line["rollout/failed"]) for line in lines] == [(2, 0), (2, 0)]
    assert lines[0]["grad_norm"] > 0
    sample = tiny.lines(tmp_path / "run/samples.jsonl")[0]
    turns = [[turn["content"].strip() for turn in messages[::2]] for messages in sample["messages"]]
    assert sample["rewards"] == [-sum(map(len, written)) / 8 for written in turns]
