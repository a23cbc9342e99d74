"""Classic environments, against verifiers 0.3."""

import signal

import pytest
import tiny
from adapting import chat_endpoint, opened, tool_call, trained_by_command

import jaxrl_llm as jr
from jaxrl_llm.rollouts.tool_calls import awaited

pytest.importorskip("verifiers.legacy")
pytestmark = pytest.mark.environments

PACKAGE = '''
import verifiers as vf
from datasets import Dataset

def double(number: int) -> int:
    """Double a number.

    Args:
        number: The number.
    """
    return 2 * number

def right(completion, answer):
    return float(bool(completion) and completion[-1]["content"] == answer)

def length(completion):
    return len(completion[-1]["content"] or "") if completion else 0

def ranked(completions):
    return list(range(len(completions)))

class Rented(vf.SandboxEnv):
    def __init__(self, **keys):  # SandboxEnv's own constructor would make a client of the hosted service.
        vf.StatefulToolEnv.__init__(self, **keys)

    teardown_sandboxes = teardown_sandbox_client = None

def load_environment(kind="single", rows=4):
    def data(start):
        numbers = range(start, start + rows)
        return Dataset.from_list([{"question": f"double {n}", "answer": str(2 * n)} for n in numbers])

    rubric = vf.Rubric([ranked]) if kind == "group" else vf.Rubric([right, length], weights=[2.0, 0.125])
    keys = {"dataset": data(0), "eval_dataset": data(50), "rubric": rubric, "system_prompt": "be brief"}
    if kind == "rented":
        return vf.EnvGroup([Rented(**keys)])
    return vf.ToolEnv(tools=[double], **keys) if kind == "tools" else vf.SingleTurnEnv(**keys)
'''
SOURCE = {"name": "Verifiers", "id": "someone/classic-doubling"}


@pytest.fixture(autouse=True)
def _installed(tmp_path, monkeypatch):
    (tmp_path / "classic_doubling.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(tmp_path)


def test_it_plays_a_task_with_its_own_tools_and_rubric_and_leaves_signals_alone():
    handler = signal.getsignal(signal.SIGTERM)
    agent = opened(SOURCE | {"args": {"kind": "tools"}, "tasks": 3}).make
    assert signal.getsignal(signal.SIGTERM) is handler
    assert [row["answer"] for row in agent.rows("train", "prompt")] == ["0", "2", "4"]
    with chat_endpoint(tool_call("double", number=51), "102") as (url, requests):
        assert awaited(agent(url, "secret", "policy", 1, "eval")) == 2 + 3 / 8
    assert [message.get("content") for message in requests[1]["messages"]] == ["be brief", "double 51", None, "102"]
    assert {(request["key"], request["model"]) for request in requests} == {("Bearer secret", "policy")}


def test_an_episode_that_runs_out_of_tokens_is_scored_and_another_error_fails_it():
    agent = opened(SOURCE | {"args": {"kind": "tools"}}).make
    with chat_endpoint(tool_call("double", number=1), b"context_length_exceeded", "", b"other") as (url, _):
        assert awaited(agent(url, "secret", "policy", 1)) == 0
        assert awaited(agent(url, "secret", "policy", 1)) == 0  # The reply is empty.
        with pytest.raises(RuntimeError, match="ModelError"):
            awaited(agent(url, "secret", "policy", 1))


@pytest.mark.parametrize(
    ("settings", "keys", "message"),
    [
        ({"id": "no-such-environment"}, {}, "No module named 'no_such_environment'.*Install its package"),
        ({"args": {"knid": 1}}, {}, "unexpected keyword argument 'knid'"),
        ({"args": {"kind": "group"}}, {}, "scores whole groups"),
        ({"args": {"kind": "rented"}}, {}, "is a SandboxEnv, which runs on a hosted service"),
        ({}, {"data": tiny.ROWS}, "brings its own data"),
        ({}, {"tools": "calculator"}, "Leave tools out"),
    ],
)
def test_a_fault_is_reported_before_weights_load(job, no_weights, settings, keys, message):
    with pytest.raises(jr.ConfigError, match=message):
        jr.train(**job | {"data": None, "environment": SOURCE | settings} | keys)


def test_it_trains_on_its_own_dataset_and_evaluates_on_its_other(folder, tmp_path):
    lines = trained_by_command(folder, tmp_path, environment=SOURCE, data={"eval": "environment"})
    steps = [line for line in lines if "grad_norm" in line]
    assert [line["rollout/failed"] for line in steps] == [0, 0]
    assert steps[0]["grad_norm"] > 0
    assert lines[-1]["eval/reward"] > 0
    sample = tiny.lines(tmp_path / "run/samples.jsonl")[0]
    assert sample["rewards"] == [len(response) / 8 for response in sample["responses"]]
