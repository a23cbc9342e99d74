"""Tasksets, against verifiers 0.4. Nothing here starts a container or reaches beyond loopback."""

import os

import pytest
import tiny
from adapting import chat_endpoint, opened, tool_call, trained_by_command

import jaxrl_llm as jr
from jaxrl_llm.rollouts.adapters.services import closing_services
from jaxrl_llm.rollouts.tool_calls import awaited

pytest.importorskip("verifiers", minversion="0.4")
pytestmark = pytest.mark.environments

TASKS = """
import itertools
import verifiers.v1 as vf

class Data(vf.TaskData):
    answer: str

class Doubling(vf.Task[Data, vf.State, vf.TaskConfig]):
    @vf.reward(weight=2.0)
    async def right(self, trace) -> float:
        return float(trace.last_reply == self.data.answer)

    @vf.reward(weight=0.125)
    async def length(self, trace) -> float:
        return len(trace.last_reply or "")

class Tasks(vf.Taskset[Doubling, vf.TasksetConfig]):
    INFINITE = True
    kind = Doubling

    def load(self):
        for n in itertools.count():
            yield self.kind(Data(prompt=f"double {n}", system_prompt="be brief", answer=str(2 * n)), self.config.task)

__all__ = ["Tasks"]
"""
PACKAGES = {
    "doubling": "",
    "with_tools": '''
class Maths(vf.Toolset[vf.SharedToolsetConfig]):
    @vf.tool
    def double(self, number: int) -> int:
        """Double a number."""
        return 2 * number

Tasks.toolsets = classmethod(lambda cls, config: [Maths(vf.SharedToolsetConfig())])
if __name__ == "__main__":
    Maths.run()
''',
    "two_tries": """
class Config(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()

class TwoTries(vf.Env[Config]):
    async def run(self, task, agents):
        async with agents.player.interaction(task) as interaction:
            await interaction.turn()
            await interaction.turn("again")
        interaction.trace.record_reward("bonus", 10.0, 1.0)

__all__.append("TwoTries")
""",
    "runs_programs": """
class Checked(Doubling):
    @vf.reward
    async def passes(self, trace, runtime) -> float:
        return 0.0

Tasks.kind = Checked
""",
    "needs_container": "Doubling.NEEDS_CONTAINER = True",
}


@pytest.fixture(autouse=True)
def _installed(tmp_path, monkeypatch):
    for name, source in PACKAGES.items():
        (tmp_path / f"{name}.py").write_text(TASKS + source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}")
    with closing_services():
        yield


def source(name, **args):
    return {"name": "Verifiers", "id": name, "tasks": 4, "args": args}


def test_each_episode_uses_its_own_key_and_gets_the_tasks_rewards():
    agent = opened(source("doubling")).make
    prompt = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "double 3"}]
    assert agent.rows("train", "prompt")[3] == {"prompt": prompt, "answer": "6", "task_split": "train", "task_index": 3}
    with chat_endpoint("6", "seven", b"context_length_exceeded", b"other") as (url, requests):
        assert awaited(agent(url, "first", "policy", 3)) == 2 + 1 / 8
        assert awaited(agent(url, "second", "policy", 3)) == 5 / 8
        assert awaited(agent(url, "third", "policy", 3)) == 0
        with pytest.raises(RuntimeError, match="upstream 400"):
            awaited(agent(url, "fourth", "policy", 3))
    assert [request["key"] for request in requests] == [
        f"Bearer {key}" for key in ("first", "second", "third", "fourth")
    ]
    assert requests[0]["path"] == "/v1/chat/completions"
    assert requests[0]["messages"] == prompt
    assert "tools" not in requests[0]  # verifiers' default harness would offer a shell.


def test_the_tasksets_tools_are_offered_and_called():
    agent = opened(source("with-tools")).make
    replies = (tool_call("maths_double", number=21), tool_call("bash", command="true"), "2")
    with chat_endpoint(*replies) as (url, requests):
        assert awaited(agent(url, "key", "policy", 1)) == 2 + 1 / 8
    assert [tool["function"]["name"] for tool in requests[0]["tools"]] == ["maths_double"]
    told = [message["content"] for message in requests[2]["messages"] if message["role"] == "tool"]
    assert told == ["42", "Error: there is no tool bash. The tools are: maths_double"]


def test_an_environment_of_several_turns_keeps_its_history():
    agent = opened(source("two_tries")).make
    with chat_endpoint("1", "2") as (url, requests):
        assert awaited(agent(url, "key", "policy", 1)) == 10 + 2 + 1 / 8
    assert [message["content"] for message in requests[1]["messages"]] == ["be brief", "double 1", "1", "again"]


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (source("no-such-taskset"), "could not be loaded.*verifiers-classic"),
        (source("doubling", agent={"max_trns": 1}), "max_trns"),
        (source("doubling") | {"tasks": None}, "endless. Set environment.tasks"),
        (source("doubling", agent={"harness": {"id": "bash"}}), "without a sandbox.*agent.runtime.type to docker"),
        (source("doubling", agent={"runtime": {"type": "prime"}}), "a hosted sandbox"),
        (source("doubling", taskset={"task": {"judges": [{"id": "reference"}]}}), "judges.0 would call the hosted"),
        (source("doubling", id="user-sim"), "has 2 such agents"),
        (source("runs_programs"), "may be code that the policy wrote"),
        (source("needs_container"), "need a container"),
    ],
)
def test_what_would_leave_this_machine_or_run_unconfined_is_refused(environment, message):
    with pytest.raises(jr.ConfigError, match=message):
        opened(environment)


def test_a_task_may_use_this_machine_as_its_runtime_if_the_config_says_so():
    agent = opened(source("runs_programs", agent={"runtime": {"type": "subprocess"}})).make
    with chat_endpoint("0") as (url, _):
        assert awaited(agent(url, "key", "policy", 0)) == 2 + 1 / 8


def test_it_trains_on_its_own_tasks(folder, tmp_path):
    lines = trained_by_command(folder, tmp_path, environment=source("doubling"))
    assert [line["rollout/failed"] for line in lines] == [0, 0]
    assert lines[0]["grad_norm"] > 0
    sample = tiny.lines(tmp_path / "run/samples.jsonl")[0]
    assert sample["rewards"] == [len(response.strip()) / 8 for response in sample["responses"]]
