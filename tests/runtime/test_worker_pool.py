"""The pool of worker processes, with jobs that hang, crash or print."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxrl_llm.runtime import worker_pool

SCRIPT = """
import os
def double(x):
    print("noise")
    return 2 * x
def pid(_):
    return os.getpid()
def spin(forever):
    while forever:
        pass
    return "done"
def leave():
    os._exit(3)
"""


@pytest.fixture
def workers(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    workers = worker_pool.Pool(tmp_path / "script.py")
    yield workers
    workers.close()


def test_threads_get_their_own_replies_from_a_bounded_number_of_workers(workers):
    def work(first):
        jobs = [(first + n % 20,) for n in range(30)]
        assert workers.map("double", jobs, 5) == [(2 * x, "") for (x,) in jobs]
        return {pid for pid, _ in workers.map("pid", jobs, 5)}

    with ThreadPoolExecutor(12) as threads:
        assert len(set().union(*threads.map(work, range(0, 1200, 100)))) <= worker_pool._WORKERS


def test_a_hang_or_a_crash_costs_one_job(workers):
    assert workers.map("spin", [(True,), (False,)], 0.5) == [(None, "timeout"), ("done", "")]
    assert workers.call("leave", (), 5) == (None, "crashed")
    assert workers.call("double", (2,), 5) == (4, "")


def test_a_worker_that_died_while_idle_is_replaced(workers):
    workers.call("double", (1,), 5)
    worker = workers.idle.get()
    worker.kill()
    worker.wait()
    workers.idle.put(worker)
    assert workers.call("double", (2,), 5) == (4, "")


def test_a_worker_that_cannot_start_is_an_error_and_not_a_score(workers, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.raises(RuntimeError, match="could not start"):
        workers.call("double", (1,), 5)
