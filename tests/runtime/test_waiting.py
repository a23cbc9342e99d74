"""A reward that hangs is named, and does not keep a run from stopping."""

import contextlib
import threading

import pytest

from jaxrl_llm.data.examples import Example
from jaxrl_llm.rewards.scoring import Sample, Scorer, ScoringContext, TrainerState
from jaxrl_llm.rewards.specification import Reward
from jaxrl_llm.runtime import waiting

PATIENCE = 20  # seconds, which only a failing test waits


@pytest.mark.parametrize("threads", [None, 1])
def test_a_hung_reward_is_named_and_then_abandoned_for_a_stop(threads, monkeypatch, caplog):
    monkeypatch.setattr(waiting, "FIRST_NOTICE", 0.05)
    monkeypatch.setattr(waiting, "GRACE", 0.1)
    release, workers = threading.Event(), []

    def stubborn(responses):
        workers.append(threading.current_thread())
        with contextlib.suppress(Exception):
            release.wait(PATIENCE)
        return [0]

    example = Example(0, "hi", [1], {"prompt": "hi"}, "")
    scorer = Scorer([Reward("stubborn", stubborn, threads=threads)], [[example]], "prompt", True)
    stopping = waiting.abandon_waits_when(lambda: "Still waiting for reward stubborn, after" in caplog.text)
    with stopping, pytest.raises(waiting.Abandoned, match="gave up on reward stubborn"):
        scorer([Sample(example, 0, "a", [], False, [], {})], ScoringContext(TrainerState(0, 1, 0), None, 0), None)
    release.set()
    assert workers[0] is threading.main_thread() or workers[0].daemon  # or the process could not exit


def test_no_wait_is_abandoned_without_a_stop_or_where_all_hosts_share_it(monkeypatch):
    monkeypatch.setattr(waiting, "GRACE", 0.02)
    with waiting.abandon_waits_when(lambda: False), waiting.waiting_for("this"):
        assert not threading.Event().wait(0.1)
    with waiting.abandon_waits_when(lambda: True), waiting.waiting_for("that", may_abandon=False):
        assert not threading.Event().wait(0.1)
