"""One sandbox, as the trainer holds it: a supervisor under bubblewrap that runs one job after another.

Running many jobs in sandboxes, on all cores.
"""

import contextlib
import dataclasses
import functools
import json
import marshal
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple

from jaxrl_llm.errors import ConfigError, RewardError, printable, suggest
from jaxrl_llm.rewards.sandbox import confinement
from jaxrl_llm.rewards.sandbox.confinement import compiled_filter
from jaxrl_llm.rewards.sandbox.inside.ending import Ending
from jaxrl_llm.runtime.worker_pool import cores

MOST_BYTES, MOST_FILES, MOST_THREADS = 16 << 20, 1024, 32
_GRACE = 60  # seconds after which a silent supervisor is broken
_ENVIRONMENT = {
    "HOME": "/tmp",
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "MALLOC_ARENA_MAX": "1",  # or each thread would reserve 64 MB
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_OPT_OUT = "To run generated code with your own files and network in its reach, set the reward's sandbox: unsafe."
_PROBE = """
import hashlib, importlib, statistics, threading
for name in {modules}:
    importlib.import_module(name)
if {isolated}:
    threading.stack_size(1 << 16)
    try:
        for _ in range({threads}):
            threading.Thread(target=threading.Event().wait, daemon=True).start()
    except RuntimeError:
        pass
    else:
        raise SystemExit("the limit on threads does not bind this user")
"""


@dataclasses.dataclass(frozen=True)
class Limits:
    timeout: float = 4.0  # seconds of processor time
    memory: int = 1024  # MB of address space
    packages: tuple[str, ...] = ()
    isolated: bool = True

    @classmethod
    def of(cls, timeout: float, memory: int, packages: tuple[str, ...] | str, sandbox: str) -> "Limits":
        """From a user's settings."""
        if sandbox not in (kinds := ("bubblewrap", "unsafe")):
            raise ConfigError(f"sandbox is {sandbox!r}. {suggest(sandbox, kinds)}")
        if not 0 < timeout <= 86_400:
            raise ConfigError(f"timeout is {timeout}. Set it to a positive number of seconds, up to a day.")
        if not 64 <= memory <= 1 << 20:
            raise ConfigError(f"memory is {memory}. Set it in MB, from 64 to {1 << 20}.")
        names = (packages,) if isinstance(packages, str) else tuple(packages)
        return cls(timeout, int(memory), names, isolated=sandbox != "unsafe")

    @property
    def patience(self) -> float:
        """Seconds by the clock: enough that a busy machine fails no one, and an end to code that sleeps."""
        return 3 * self.timeout + 1


class Result(NamedTuple):
    ending: Ending
    stdout: bytes
    stderr: str  # its last line


class Box:
    """Starts on first use, and afresh after a job that wrote to its folder. It dies with the thread that started it."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._control: socket.socket | None = None
        self._held, self._job = contextlib.ExitStack(), contextlib.ExitStack()

    def __enter__(self) -> "Box":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._control = None
        self._held.close()
        self._job.close()

    def start(self, role: str, job: dict[str, Any], stdin: bytes = b"", link: socket.socket | None = None) -> None:
        """`role` is program, library or test. The last two talk through `link`."""
        self._control = self._control or self._open()
        contents = (stdin, b"", b"", marshal.dumps((role, job)))
        self._files = [self._job.enter_context(_file(content)) for content in contents]
        with contextlib.suppress(ConnectionError):  # `wait` says why
            socket.send_fds(self._control, [b"."], [file.fileno() for file in filter(None, (*self._files, link))])

    def wait(self) -> Result:
        try:
            status, touched, broken = json.loads(self._replies.readline())
        except (OSError, ValueError):
            status, touched, broken = 1, True, _last_line(self._log) or "its supervisor died or fell silent"
        if broken:
            self.close()
            raise RewardError(f"the sandbox broke: {broken}")
        stdout, stderr = self._files[1:3]
        flooded = any(os.fstat(file.fileno()).st_size >= MOST_BYTES for file in (stdout, stderr))
        printed = b"" if flooded else os.pread(stdout.fileno(), os.fstat(stdout.fileno()).st_size, 0)
        result = Result(Ending.output if flooded else Ending(status), printed, _last_line(stderr))
        self._job.close()
        if touched:
            self.close()
        return result

    def run(self, source: str, stdin: bytes = b"") -> Result:
        self.start("program", {"readings": [source]}, stdin)
        return self.wait()

    def _open(self) -> socket.socket:
        limits, hold = self.limits, self._held.enter_context
        if limits.isolated:
            command, folder, environment = [*_bubblewrap(limits.packages), confinement.PYTHON], "/", {}
            paths, rules = [confinement.PACKAGES], compiled_filter()
        else:
            command, folder = [sys.executable], hold(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            environment = _ENVIRONMENT | {
                "HOME": folder,
                "TMPDIR": folder,
                "PYTHONPATH": str(confinement.INSIDE.parent),
            }
            environment |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ}
            paths, rules = sorted({str(path.parent) for path in confinement.package_files(limits.packages)}), b""
        ours, theirs = socket.socketpair()
        settings = {
            "control": theirs.fileno(),
            "timeout": limits.timeout,
            "patience": limits.patience,
            "memory": limits.memory << 20,
            "bytes": MOST_BYTES,
            "files": MOST_FILES,
            "threads": MOST_THREADS,
            "packages": paths,
            "filter": rules.hex(),
            # The kernel counts threads by user, and none of root's. So root lends each sandbox a user of its own.
            "user": (1 << 30) + secrets.randbelow(1 << 29) if limits.isolated and _is_root() else None,
        }
        self._log = hold(_file(b""))
        with theirs:
            process = subprocess.Popen(
                [*command, "-BPSs", "-m", "inside.supervisor", json.dumps(settings)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                cwd=folder,
                env=environment,
                start_new_session=True,  # away from the terminal, and its Ctrl-C
            )
        self._held.callback(_stop, process, ours)
        ours.settimeout(limits.patience + _GRACE)
        self._replies = hold(ours.makefile("rb"))
        return ours


def check(limits: Limits) -> None:
    """Refuses, with the remedy, unless code really runs under these limits here."""
    confinement.package_files(limits.packages)
    _probe(dataclasses.replace(limits, timeout=20), shutil.which("bwrap"))


@functools.cache
def _probe(limits: Limits, program: str | None) -> None:
    if limits.isolated and sys.platform != "linux":
        raise ConfigError(f"The sandbox for generated code needs Linux: use a virtual machine. {_OPT_OUT}")
    if limits.isolated and not program:
        raise ConfigError(
            "The sandbox for generated code needs bubblewrap, and bwrap is not on PATH. Install it: apt-get install "
            f"bubblewrap, dnf install bubblewrap, or conda install -c conda-forge bubblewrap. {_OPT_OUT}"
        )
    names = {name.lower().replace("-", "_") for name in limits.packages}
    modules = [
        path.stem for path in confinement.package_files(limits.packages) if path.name.removesuffix(".py") in names
    ]
    try:
        with Box(limits) as box:
            result = box.run(_PROBE.format(modules=modules, isolated=limits.isolated, threads=MOST_THREADS + 1))
    except OSError as error:
        raise ConfigError(
            f"The sandbox for generated code cannot start ({error}). It needs bwrap, ldd and libseccomp: apt-get "
            f"install bubblewrap libseccomp2, or dnf install bubblewrap libseccomp. {_OPT_OUT}"
        ) from error
    except RewardError as error:
        raise ConfigError(
            f"Generated code cannot be isolated here ({error}). bubblewrap must be allowed to make namespaces. On "
            "Ubuntu 24.04 or later, give bwrap an AppArmor profile that allows userns. In Docker, run as a user other "
            f"than root, with --security-opt seccomp=unconfined --security-opt apparmor=unconfined. {_OPT_OUT}"
        ) from error
    if result.ending:
        raise ConfigError(
            f"A trial program failed in the sandbox ({result.stderr or result.ending.name}). Raise the reward's memory "
            f"if {limits.memory} MB cannot hold Python and its packages. As root, make Python's files readable by "
            f"all, or run as another user. {_OPT_OUT if limits.isolated else ''}".strip()
        )


def _bubblewrap(packages: tuple[str, ...]) -> list[str]:
    program = shutil.which("bwrap") or "bwrap"
    command = [program, "--die-with-parent", "--new-session", "--as-pid-1", "--cap-drop", "ALL"]
    command += ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--hostname", "sandbox"]
    if _is_root():  # the supervisor keeps these, and each child loses them with its user
        command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--cap-add", "CAP_KILL"]
    else:
        command += ["--unshare-user"]
    places = {"PYTHONHOME": "/python", "PYTHONPATH": confinement.HARNESS, "LD_LIBRARY_PATH": confinement.LIBRARIES}
    command += [part for pair in (_ENVIRONMENT | places).items() for part in ("--setenv", *pair)]
    size = ["--size", str(MOST_BYTES)] if _can_size(program) else []
    return [*command, *confinement.mounts(packages), *size, "--tmpfs", "/tmp", "--remount-ro", "/", "--chdir", "/tmp"]


@functools.cache
def _can_size(program: str) -> bool:
    return b"--size" in subprocess.run([program, "--help"], capture_output=True).stdout


def _is_root() -> bool:
    """The machine's root, not that of a container with users of its own."""
    users = Path("/proc/self/uid_map")
    return os.geteuid() == 0 and (not users.exists() or users.read_text().split() == ["0", "0", str(2**32 - 1)])


def _stop(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    with control, contextlib.suppress(OSError):
        control.shutdown(socket.SHUT_RDWR)  # closing would not do, if the trainer has forked
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _file(content: bytes) -> IO[bytes]:
    """In memory where that is possible, so that no job is handed a file on a real disk."""
    memory = hasattr(os, "memfd_create")
    file = open(os.memfd_create("sandbox"), "w+b") if memory else tempfile.TemporaryFile()  # noqa: SIM115
    file.write(content)
    file.flush()
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    return file


def _last_line(file: IO[bytes]) -> str:
    tail = os.pread(file.fileno(), 500, max(os.fstat(file.fileno()).st_size - 500, 0))
    return printable(tail.decode(errors="replace").strip().rpartition("\n")[2])


_MOST_WORKERS = 32


def checked_limits(owner: str, timeout: float, memory: int, packages: tuple[str, ...], sandbox: str) -> Limits:
    """Refuses, in `owner`'s name, unless code really runs under these settings here."""
    try:
        check(limits := Limits.of(timeout, memory, packages, sandbox))
    except ConfigError as error:
        raise ConfigError(f"{owner}: {str(error).replace('the reward', owner)}") from error
    return limits


def in_boxes[T](
    work: Callable[..., T], jobs: Sequence[Any], limits: Limits, boxes: int = 1, workers: int | None = None
) -> list[T]:
    """`work(job, stop, *boxes)` for each job. After a failure or Ctrl-C, the event `stop` is set and no more start."""
    results, waiting, stop = dict[int, T](), enumerate(jobs), threading.Event()

    def worker() -> None:
        # The sandboxes inherit this. A scheduler signals the whole job, which has a step to finish.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            with contextlib.ExitStack() as held:
                own = [held.enter_context(Box(limits)) for _ in range(boxes)]
                for place, job in waiting:
                    if stop.is_set():
                        return
                    results[place] = work(job, stop, *own)
        except BaseException:
            stop.set()
            raise

    count = min(workers or min(cores(), _MOST_WORKERS), len(jobs) or 1)
    with ThreadPoolExecutor(count) as threads:
        try:
            for future in [threads.submit(worker) for _ in range(count)]:
                future.result()
        finally:
            stop.set()
    return [results[place] for place in range(len(jobs))]


def run_all(limits: Limits, sources: Sequence[str]) -> list[Result]:
    """Whole programs, for what they print. Each has a process of its own."""
    return in_boxes(lambda source, _, sandbox: sandbox.run(source), sources, limits)
