"""Environment classes as TRL's GRPOTrainer takes them, and runs whose data has no prompts."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
import yaml
from adapting import asking, opened, results, started
from transformers.utils import get_json_schema

import jaxrl_llm as jr
from jaxrl_llm.config.build_job import build_job
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import parse


class Counter:
    def reset(self, **kwargs):
        self.row = kwargs
        self.count = 0
        self.target = random.randint(1, 10**6) + int(np.random.randint(10**6))
        return f" count to {self.target}"

    def add(self, step: int) -> list[int]:
        """Add to the count.

        Args:
            step: How much to add.
        """
        self.count += self._positive(step)
        return (self.count,)

    async def read(self) -> int:
        """Read the count."""
        return self.count

    def _positive(self, step):
        if step < 0:
            raise ValueError("only up")
        return step

    @property
    def broken(self):
        raise AssertionError("a property was evaluated")

    def get_reward(self):
        self.asked = getattr(self, "asked", 0) + 1
        return 3.0 * self.asked


def test_the_public_methods_are_the_tools_with_the_schemas_that_transformers_gives():
    episodes = opened(Counter)
    assert episodes.tools == [get_json_schema(Counter().add), get_json_schema(Counter().read)]
    first, _ = started(episodes)
    second, _ = started(episodes)
    assert results(first, asking("add", step=2), asking("add", step=-1), asking("read")) == [
        "(2,)",
        "Error: ValueError: only up",
        "2",
    ]
    assert results(second, asking("read"), asking("add", step="2")) == [
        "0",
        "Error: add needs step to be of type integer",
    ]
    assert results(second, asking("get_reward"))[0].startswith("Error: there is no tool get_reward")
    assert first.step("No more.").observation is None


def test_listed_tools_come_before_the_methods():
    environment, _ = started(opened(Counter, ["calculator"]))
    assert [tool["function"]["name"] for tool in environment.tools] == ["calculator", "add", "read"]
    assert results(environment, asking("calculator", expression="6*7")) == ["42"]


def test_resets_text_is_appended_to_the_last_message_and_it_gets_the_row():
    episodes = opened(Counter)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Now"}]
    environment, prompt = started(episodes, messages, level=2)
    told = f" count to {environment.wrapped.target}"
    assert prompt == [messages[0], {"role": "user", "content": f"Now{told}"}]
    assert environment.wrapped.row == {"prompt": messages, "level": 2, "seed": 0}
    assert started(episodes, "Now")[1] == f"Now{told}"
    environment, prompt = started(episodes)
    assert (prompt, environment.wrapped.row) == (told, {"seed": 0})


def test_a_group_draws_one_task_from_the_global_generators_and_leaves_them_as_they_were():
    episodes = opened(Counter)
    before = random.getstate(), np.random.get_state()[1].tolist()
    with ThreadPoolExecutor(8) as threads:
        prompts = list(threads.map(lambda n: started(episodes, seed=n % 4)[1], range(64)))
    assert prompts == prompts[:4] * 16
    assert len(set(prompts)) == 4
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_a_step_that_returns_text_is_a_tool():
    class Maze:
        def reset(self, **kwargs):
            return None

        def step(self, action: str) -> str:
            """Move.

            Args:
                action: Where to go.
            """
            return f"went {action}"

    environment, prompt = started(opened(Maze), "Go.")
    assert (prompt, results(environment, asking("step", action="up"))) == ("Go.", ["went up"])
    with pytest.raises(jr.ConfigError, match="gave no text, and the data has no prompt"):
        started(opened(Maze))


class Misspelt:
    def reset(self): ...

    def stepp(self, action): ...


class Levelled(Counter):
    def reset(self, level, **kwargs):
        return f"level {level}"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"environment": Misspelt}, "has no step that returns a Step.*stepp"),
        ({"environment": Levelled, "data": None}, "data.train is not set, but the environment takes 'level'"),
        ({"environment": Levelled}, "takes 'level', which .* lacks"),
        ({"environment": Counter, "agent": tiny.vowels}, "agent is set, and so is environment"),
        ({"tools": "calculator", "agent": tiny.vowels}, "agent is set, and so is tools"),
        ({"environment": Counter, "episode": {"roles": ["a"]}}, "only an agent has roles"),
        ({"environment": {"name": "Gymnasium"}}, "Set exactly one"),
    ],
)
def test_a_fault_is_reported_before_weights_load(job, no_weights, keys, message):
    with pytest.raises(jr.ConfigError, match=message):
        jr.train(**job | keys)


@pytest.mark.parametrize(
    ("keys", "module", "extra"),
    [
        ({"environment": {"name": "Gymnasium", "id": "A-v0"}}, "gymnasium", "gymnasium"),
        ({"environment": {"name": "OpenEnv", "id": "a_env"}}, "openenv.core.env_server", "openenv"),
        ({"environment": {"name": "Verifiers", "id": "a"}}, "verifiers", "verifiers"),
        ({"tools": {"name": "mcp_server", "command": ["a"]}}, "mcp", "mcp"),
    ],
)
def test_a_missing_package_names_its_extra(job, monkeypatch, keys, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(jr.ConfigError, match=rf"pip install 'jaxrl-llm\[{extra}\]'"):
        jr.train(**job | keys)


@pytest.mark.slow
def test_it_trains_without_data_and_rewards_read_its_instances(job, tmp_path):
    targets = []

    def target(environments, prompts):
        targets.extend(environment.target for environment in environments)
        assert [f" count to {environment.target}" for environment in environments] == prompts
        return [1.0] * len(environments)

    keys = {"environment": Counter, "data": {"eval": 0.002}, "reward": target, "output": str(tmp_path), "batch_size": 2}
    run = jr.train(**job | keys)
    steps = [line for line in run.metrics if "reward/get_reward" in line]
    assert [(line["reward/get_reward"], line["reward"]) for line in steps] == [(3, 4), (3, 4)]  # It is asked once.
    assert sorted(map(targets.count, set(targets)))[-4:] == [4, 4, 4, 4]

    # The run's own config lists get_reward, which must not then be added again.
    saved = yaml.safe_load((tmp_path / "config.yaml").read_text())["reward"][1]
    for entry in (saved | {"weight": 2}, {"name": "get_reward", "weight": 2}):
        run = jr.train(**job | {"environment": Levelled, "data": [{"level": 1}], "reward": entry, "steps": 1})
        assert run.metrics[0]["reward"] == 6


def test_an_agents_rows_need_a_prompt_only_if_it_takes_one(job):
    def blind(base_url, level=0): ...

    def reading(base_url, prompt): ...

    def examples(agent, data):
        config = parse(job | {"agent": agent, "data": data})
        return build_job(config, RunStart.of(config))[0].examples

    assert len(examples(blind, None)) == 1000
    rows = [{"level": 1}, {"level": 2}, {"level": 3, "prompt": "own"}]
    first, second, third = examples(blind, rows)
    assert (first.row["level"], third.prompt) == (1, "own")
    assert first.prompt != second.prompt
    with pytest.raises(jr.ConfigError, match="prompt"):
        examples(reading, rows)
