"""Environments and tools in worker processes."""

import os
import re
import subprocess
import sys
import threading

import psutil
import pytest
from adapting import asking, has_ended, opened, results, started

import jaxrl_llm as jr
from jaxrl_llm.rollouts.adapters.services import closing_services
from jaxrl_llm.rollouts.adapters.trl_classes import get_reward
from jaxrl_llm.rollouts.environment_pool import close_environment
from jaxrl_llm.rollouts.tool_calls import awaited

pytestmark = pytest.mark.slow

FILE = """
import os, re, subprocess, threading
from pathlib import Path
import jaxrl_llm as jr
from jaxrl_llm.environments import Step

LOCK = threading.Lock()  # It cannot be pickled, so the worker must run this file itself.

class Probe:
    def __init__(self, folder="."):
        self.folder = Path(folder)

    def reset(self, answer="0"):
        with LOCK:
            self.answer = answer
            self.turns = 0

    def step(self, action):
        self.turns += 1
        if action == "raise":
            raise KeyError("lost")
        if action == "misuse":
            raise jr.ConfigError("Fix it.")
        if action == "die":
            os._exit(1)
        if self.answer == "hang":
            child = subprocess.Popen(["sleep", "600"])
            (self.folder / f"{os.getpid()}-{child.pid}.pids").touch()
            re.match("(a+)+$", "a" * 99 + "b")  # This holds the interpreter's lock for ever.
        return Step(f"{os.getpid()} {self.turns}" if action == "who" else None, 1.0)

class ForTrl:
    def reset(self, **row):
        return "hello"

    def get_reward(self):
        return float(os.getpid())
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "probe.py").write_text(FILE)
    return tmp_path / "probe.py"


def test_each_episode_has_a_worker_which_is_reused_and_ended_with_the_run(file):
    def who(environment):
        return tuple(map(int, awaited(environment.step("who")).observation.split()))

    with closing_services():
        episodes = opened({"name": "Isolated", "environment": f"{file}:Probe"})
        first, second = started(episodes)[0], started(episodes)[0]
        (pid, _), (other, _) = who(first), who(second)
        assert len({pid, other, os.getpid()}) == 3
        assert who(first) == (pid, 2)
        with pytest.raises(RuntimeError, match=r"KeyError: 'lost' \(.*probe.py, line 21\)"):
            awaited(first.step("raise"))
        with pytest.raises(jr.ConfigError, match="Fix it"):
            awaited(first.step("misuse"))
        close_environment(first)
        third, _ = started(episodes)
        assert who(third) == (pid, 1)

        with pytest.raises(RuntimeError, match="worker process died"):
            awaited(third.step("die"))
        close_environment(third)
        fresh, _ = who(started(episodes)[0])
        assert fresh not in (pid, other)
    assert has_ended(other)
    assert has_ended(fresh)


def test_tools_that_are_closures_run_in_the_worker():
    offset = 1

    def pid() -> int:
        """Say which process this is."""
        return os.getpid() + offset

    with closing_services():
        environment, _ = started(opened("Isolated", [pid, "calculator"]))
        worker, product = results(environment, asking("pid"), asking("calculator", expression="6*7"))
    assert int(worker) - 1 != os.getpid()
    assert product == "42"


def test_an_environment_that_cannot_be_pickled_is_refused():
    lock = threading.Lock()

    def locked() -> bool:
        """Say whether the lock is held."""
        return lock.locked()

    with pytest.raises(jr.ConfigError, match="cannot be sent to a worker process"):
        opened("Isolated", [locked])


def test_a_step_that_holds_the_interpreter_is_killed_with_its_children(job, file, tmp_path):
    def check_ended(metrics):  # This runs before the run ends, and so before its launcher kills the workers.
        ended.extend(has_ended(int(pid)) for path in tmp_path.glob("*.pids") for pid in path.stem.split("-"))

    ended = []
    environment = {"name": "Isolated", "environment": {"name": f"{file}:Probe", "folder": str(tmp_path)}}
    rows = [{"prompt": "a", "answer": "hang"}, {"prompt": "b", "answer": "1"}]
    keys = {"environment": environment, "data": rows, "episode": {"timeout": 5}, "callbacks": check_ended}
    run = jr.train(**job | keys | {"steps": 1, "batch_size": 2})
    assert run.metrics[0]["rollout/failed"] == 0.5
    assert ended == [True] * 8


def test_get_reward_is_called_in_the_worker(file):
    with closing_services():
        episodes = opened({"name": "Isolated", "environment": f"{file}:ForTrl"})
        environment, prompt = started(episodes)
        close_environment(environment)
        (pid,) = awaited(get_reward([environment]))
        assert (prompt, episodes.has_get_reward) == ("hello", True)
        assert psutil.Process(int(pid)).parent().ppid() == os.getpid()


def test_workers_end_when_the_run_is_killed(file):
    code = (
        "import os, adapting as a\n"
        f"environment, _ = a.started(a.opened({{'name': 'Isolated', 'environment': '{file}:Probe'}}))\n"
        "print(a.awaited(environment.step('who')).observation, flush=True)\n"
        "os.kill(os.getpid(), 9)"
    )
    printed = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, timeout=120).stdout
    assert has_ended(int(re.match(r"\d+", printed)[0]))
