"""Tests of the sandbox's guards. Each program here is bounded, and aims only at what its test has set up."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import jaxrl_llm
from jaxrl_llm.errors import ConfigError, RewardError
from jaxrl_llm.parts import traits_of
from jaxrl_llm.rewards import io_tests
from jaxrl_llm.rewards.sandbox import box
from jaxrl_llm.rewards.sandbox.box import Box, Limits

pytestmark = pytest.mark.slow

isolated = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
ONE_CASE = {"inputs": [[""]], "outputs": [["1"]]}
SLEEPER = "import signal, time\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\ntime.sleep(30)"
GREEDY = {
    "timeout": ["import time\nend = time.time() + 30\nwhile time.time() < end: pass", SLEEPER],
    "memory": ["x = bytearray(300 << 20)", "x = [bytes(1 << 20) for _ in range(300)]"],
    "processes": [
        "import os\nfor _ in range(20):\n    os.fork() or os._exit(0)",
        "import subprocess, sys\nsubprocess.run([sys.executable, '-c', ''])",
        "import threading as t, time\nt.stack_size(1 << 16)\nfor _ in range(50):\n"
        "    t.Thread(target=time.sleep, args=[5], daemon=True).start()",
    ],
    "output": ["for _ in range(20): print('x' * (1 << 20))", "import sys\nsys.stderr.write('x' * (20 << 20))"],
    "disk": [
        "open('a', 'wb').write(bytes(20 << 20))",
        "for n in range(20): open(str(n), 'wb').write(bytes(1 << 20))",
        "for n in range(2000): open(str(n), 'w').close()",
    ],
}


@pytest.fixture(scope="module")
def sandbox():
    with Box(Limits()) as opened:
        yield opened


def descendants(root):
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            parents[int(path.parent.name)] = int(path.read_text().rpartition(")")[2].split()[1])
        except OSError:
            continue
    found = [root]
    for process in found:
        found += [child for child, parent in parents.items() if parent == process]
    return found[1:]


def alive(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def eventually(condition):
    for _ in range(1000):
        if condition():
            return True
        time.sleep(0.02)
    return False


@isolated
def test_going_over_a_limit_costs_that_sample_alone():
    greedy = [(note, program) for note, programs in GREEDY.items() for program in programs]
    responses = [text for _, program in greedy for text in (f"{program}\nprint(1)", "print(1)")]
    columns = {name: value * len(responses) for name, value in ONE_CASE.items()}
    scores = io_tests(responses, **columns, timeout=0.4, memory=128)
    assert scores == [0.0, 1.0] * len(greedy)
    assert scores.notes[::2] == [note for note, _ in greedy]


@isolated
def test_files_and_environment_are_out_of_sight(tmp_path, monkeypatch):
    (canary := tmp_path / "canary").write_text("secret")
    monkeypatch.setenv("CANARY", "secret")
    paths = [str(canary), __file__, str(Path.home()), sys.prefix, "/etc", "/proc"]
    program = f"import os\nprint([p for p in {paths} if os.path.exists(p)], 'CANARY' in os.environ)"
    with Box(Limits()) as fresh:
        assert fresh.run(program).stdout == b"[] False\n"
        assert "FileNotFoundError" in fresh.run(f"open({str(canary)!r}, 'w').write('changed')").stderr
    assert canary.read_text() == "secret"


@isolated
def test_only_tmp_is_writable_and_only_the_standard_streams_are_open(sandbox):
    program = """
import os
folders = ["/", "/dev", "/tmp", "/harness/inside", os.path.dirname(os.__file__)]
print([f for f in folders if not os.statvfs(f).f_flag & os.ST_RDONLY], [n for n in range(999) if os.path.exists(n)])
"""
    assert sandbox.run(program).stdout == b"['/tmp'] [0, 1, 2]\n"


@isolated
def test_a_server_on_loopback_cannot_be_reached(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = sandbox.run(f"import socket\nsocket.socket().connect({server.getsockname()})")
        assert "OSError" in result.stderr
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@isolated
@pytest.mark.parametrize(
    "attempt",
    [
        "os.memfd_create('a')",
        "mmap.mmap(-1, 4096)",
        "resource.setrlimit(resource.RLIMIT_AS, (-1, -1))",
        "os.setuid(0 if os.getuid() else 1)",
        "os.setpgid(0, 0)",
    ],
)
def test_the_ways_around_the_limits_are_closed(sandbox, attempt):
    program = f"import mmap, os, resource\ntry:\n    {attempt}\nexcept (OSError, ValueError):\n    print('refused')"
    assert sandbox.run(program).stdout == b"refused\n"


@isolated
def test_a_job_leaves_nothing_for_the_next(sandbox):
    assert not sandbox.run("import json, os\njson.mark = 1\nopen('note', 'w').close()\nos.chmod('note', 0)").ending
    assert sandbox.run("import json, os\nprint(os.listdir(), hasattr(json, 'mark'))").stdout == b"[] False\n"


@isolated
def test_chance_is_the_same_in_every_sandbox(sandbox):
    program = "import random\nprint(random.random(), hash('a'))"
    with Box(Limits()) as other:
        assert other.run(program).stdout == sandbox.run(program).stdout != b""


@isolated
def test_ordinary_programs_run(sandbox):
    program = """
import asyncio, atexit, datetime, hashlib, os, sys, tempfile, threading, time, uuid, zlib
from functools import cache
sys.setrecursionlimit(10**6)
depth = cache(lambda n: n and 1 + depth(n - 1))
with tempfile.TemporaryDirectory() as folder:
    open(folder + "/a", "w").close()
print(asyncio.run(asyncio.sleep(0, "é")), depth(50_000), len(str(10**5000)), os.fstat(0).st_size, open(0).read())
atexit.register(print, "last")
threading.stack_size(256 << 20)
threading.Thread(target=lambda: time.sleep(0.05) or print("thread")).start()
exit()
"""
    assert sandbox.run(program, b"abc") == (0, "é 50000 5001 3 abc\nthread\nlast\n".encode(), "")


@isolated
def test_packages_are_seen_only_if_named():
    responses = ["import numpy\nprint(int(numpy.ones(1).sum()))", "import pytest\nprint(1)"]
    columns = {name: value * 2 for name, value in ONE_CASE.items()}
    assert io_tests(responses, **columns) == [0.0, 0.0]
    assert io_tests(responses, **columns, packages=("numpy",)) == [1.0, 0.0]
    with pytest.raises(ConfigError, match="not installed"):
        io_tests(responses, **columns, packages=("no-such-package",))


@linux
@pytest.mark.parametrize("mode", [pytest.param("bubblewrap", marks=isolated), "unsafe"])
def test_nothing_outlives_a_killed_trainer(mode):
    script = f"""
from jaxrl_llm.rewards.sandbox.box import Box, Limits
box = Box(Limits(timeout=60, isolated={mode != "unsafe"}))
box.run("")
box.start("program", {{"sources": [{SLEEPER!r}]}})
print(flush=True)
box.wait()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as trainer:
        try:
            trainer.stdout.readline()
            assert eventually(lambda: len(descendants(trainer.pid)) == (2 if mode == "unsafe" else 3))
            started = descendants(trainer.pid)
        finally:
            trainer.kill()
    assert eventually(lambda: not any(map(alive, started)))


@isolated
def test_a_schedulers_signal_to_the_whole_job_lets_the_step_finish():
    traits_of(io_tests).check(**ONE_CASE)
    before = set(descendants(os.getpid()))
    with ThreadPoolExecutor(1) as thread:
        scores = thread.submit(io_tests, ["import time\ntime.sleep(1)\nprint(1)"], **ONE_CASE)
        eventually(lambda: scores.done() or len(set(descendants(os.getpid())) - before) == 3)
        for process in set(descendants(os.getpid())) - before:
            os.kill(process, signal.SIGTERM)
        assert scores.result() == [1.0]


@isolated
def test_nothing_outlives_a_call():
    before = set(descendants(os.getpid())), len(os.listdir("/proc/self/fd"))
    program = "import threading, time\nthreading.Thread(target=time.sleep, args=[30], daemon=True).start()\nprint(1)"
    assert io_tests([program], **ONE_CASE) == [1.0]
    assert set(descendants(os.getpid())) <= before[0]
    assert len(os.listdir("/proc/self/fd")) <= before[1]


@isolated
def test_a_broken_sandbox_is_an_error_not_a_zero(monkeypatch):
    assert io_tests(["print(1)"], **ONE_CASE) == [1.0]
    before = set(descendants(os.getpid()))
    with Box(Limits()) as doomed:
        doomed.run("")
        supervisor = [process for process in descendants(os.getpid()) if process not in before][-1]
        os.kill(supervisor, signal.SIGKILL)
        with pytest.raises(RewardError, match="the sandbox broke"):
            doomed.run("")
    monkeypatch.setattr(box, "compiled_filter", lambda: b"\xff" * 8)
    with pytest.raises(RewardError, match="refused the seccomp filter"):
        io_tests(["print(1)"], **ONE_CASE)


@isolated
def test_an_old_bubblewrap_still_limits_the_disk(monkeypatch):
    monkeypatch.setattr(box, "_can_limit_tmpfs", lambda _: False)
    assert io_tests([GREEDY["disk"][1]], **ONE_CASE).notes == ["disk"]


@linux
def test_without_isolation_it_refuses_unless_told_otherwise(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}")
    with pytest.raises(ConfigError, match=r"apt-get install bubblewrap.*sandbox: unsafe"):
        traits_of(io_tests).check(**ONE_CASE)
    with pytest.raises(ConfigError, match="bubblewrap"):
        io_tests([f"open({str(tmp_path / 'ran')!r}, 'w')"], **ONE_CASE)
    assert not (tmp_path / "ran").exists()
    traits_of(io_tests).check(**ONE_CASE, sandbox="unsafe")
    responses = ["print(1)", GREEDY["timeout"][0], GREEDY["memory"][0], GREEDY["output"][0]]
    columns = {name: value * 4 for name, value in ONE_CASE.items()}
    scores = io_tests(responses, **columns, sandbox="unsafe", timeout=0.3, memory=128)
    assert (scores, scores.notes) == ([1.0, 0.0, 0.0, 0.0], ["", "timeout", "memory", "output"])


@linux
def test_a_bubblewrap_that_may_not_make_namespaces_is_quoted(tmp_path, monkeypatch):
    (fake := tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2\nexit 1\n")
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with pytest.raises(ConfigError, match=r"bwrap: No permissions.*AppArmor.*sandbox: unsafe"):
        traits_of(io_tests).check(**ONE_CASE)


@isolated
@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run as an ordinary user")
def test_the_guards_hold_for_an_ordinary_user():
    """This uses the system's Python, which may be 3.11, because other users may be unable to read root's Python."""
    python, nobody = "/usr/bin/python3", {"user": 65534, "group": 65534, "extra_groups": [], "cwd": "/"}
    trial = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", python, "-P", "-c", ""]
    if subprocess.run(trial, capture_output=True, **nobody).returncode:
        pytest.skip("an ordinary user has no namespaces here, or no Python 3.11")
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        os.chmod(home, 0o755)
        shutil.copytree(Path(jaxrl_llm.__file__).parent, package := Path(home, "jaxrl_llm"))
        # These two files import the rest of the package, which needs a newer Python and third-party packages.
        for name in ("__init__.py", "rewards/__init__.py"):
            (package / name).write_text("")
        programs = [programs[0] for programs in GREEDY.values()] + [
            GREEDY["processes"][2],
            f"import os\nos.stat({home!r})",
        ]
        programs += ["import os\nos.getppid() == 1 and os.kill(1, 9)", "import os\nos.chmod('.', 0)", "open('a', 'w')"]
        script = f"""
from jaxrl_llm.rewards.sandbox.box import Box, Limits, check
check(Limits())
with Box(Limits(timeout=0.3, memory=128)) as box:
    print(*(box.run(program).ending.name for program in {programs}))
"""
        printed = subprocess.check_output([python, "-c", script], env={"PYTHONPATH": home}, text=True, **nobody)
    assert printed.split() == [*GREEDY, "processes", "error", "ok", "ok", "ok"]
