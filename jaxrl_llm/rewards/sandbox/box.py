"""The trainer's side of the sandbox: starting sandboxes, sending them jobs, and checking that they work here.

A `Box` is one sandbox: a supervisor process under bubblewrap that runs one job after another. `in_boxes` spreads many
jobs over all cores. This module and its imports keep to Python 3.11's syntax, because a test runs them as an ordinary
user with the system's Python.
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
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, TYPE_CHECKING, Literal, NamedTuple, TypeVar

from jaxrl_llm.errors import ConfigError, RewardError, printable, suggest
from jaxrl_llm.rewards.sandbox import confinement
from jaxrl_llm.rewards.sandbox.confinement import compiled_filter
from jaxrl_llm.rewards.sandbox.inside.ending import Ending
from jaxrl_llm.runtime.worker_pool import cores

if TYPE_CHECKING:
    from jaxrl_llm.rewards.sandbox.inside.supervisor import Settings

ResultT = TypeVar("ResultT")

MAX_BYTES = 16 << 20  # The limit on each output stream, on each file, and on the whole of /tmp.
MAX_FILES = 1024
MAX_THREADS = 32
_MAX_DEFAULT_WORKERS = 32
_GRACE_SECONDS = 60  # A supervisor that is silent for this long after a job's deadline is broken.
_SANDBOX_KINDS = ("bubblewrap", "unsafe")
_ENVIRONMENT = {
    "HOME": "/tmp",
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "MALLOC_ARENA_MAX": "1",  # Otherwise each thread would reserve 64 MB.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_OPT_OUT = "To run generated code with your own files and network in its reach, set the reward's sandbox: unsafe."
# A trial program, which imports the chosen packages and checks that the limit on threads is enforced.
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
    """What a job in a sandbox may use."""

    timeout: float = 4.0  # In seconds of CPU time.
    memory: int = 1024  # In MB of address space.
    packages: tuple[str, ...] = ()  # The installed packages that the job may import.
    isolated: bool = True  # False runs the job without bubblewrap and seccomp.

    @classmethod
    def of(cls, timeout: float, memory: int, packages: tuple[str, ...] | str, sandbox: str) -> "Limits":
        """Return the limits for a user's settings, or raise `ConfigError` if a setting is out of range."""
        if sandbox not in _SANDBOX_KINDS:
            raise ConfigError(
                f"sandbox is {sandbox!r}, which is no kind of sandbox. {suggest(sandbox, _SANDBOX_KINDS)}"
            )
        if not 0 < timeout <= 86_400:
            raise ConfigError(
                f"timeout is {timeout}, which is out of range. Set it to a positive number of seconds, up to a day."
            )
        if not 64 <= memory <= 1 << 20:
            raise ConfigError(f"memory is {memory}, which is out of range. Set it in MB, from 64 to {1 << 20}.")
        names = (packages,) if isinstance(packages, str) else tuple(packages)
        return cls(timeout, int(memory), names, isolated=sandbox != "unsafe")

    @property
    def wall_timeout(self) -> float:
        """Return the limit in wall-clock seconds. It stops code that sleeps, and is generous for a busy machine."""
        return 3 * self.timeout + 1


class Result(NamedTuple):
    """How a job ended, and what it printed."""

    ending: Ending
    stdout: bytes
    stderr: str  # Only the last line.


class Box:
    """One sandbox, which runs one job at a time.

    The sandbox starts on first use, and starts afresh after a job that changed its folder. It dies with the thread
    that started it.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._control: socket.socket | None = None
        self._sandbox_resources = contextlib.ExitStack()
        self._job_resources = contextlib.ExitStack()

    def __enter__(self) -> "Box":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the sandbox and release its files. A later job starts a new sandbox."""
        self._control = None
        self._sandbox_resources.close()
        self._job_resources.close()

    def start(
        self,
        role: Literal["program", "library", "test"],
        job: Mapping[str, object],
        stdin: bytes = b"",
        link: socket.socket | None = None,
    ) -> None:
        """Start a job, without waiting for it to end.

        Args:
            role: "program" runs generated code as a script. "library" imports generated code and answers the calls
                of a "test", which runs in another sandbox.
            job: The keyword arguments of the role's function in `inside.supervisor`.
            link: One end of the socket pair that joins a library to its test.
        """
        self._control = self._control or self._start_supervisor()
        contents = (stdin, b"", b"", marshal.dumps((role, dict(job))))  # These are stdin, stdout, stderr and the job.
        self._files = [self._job_resources.enter_context(_memory_file(content)) for content in contents]
        descriptors = [file.fileno() for file in self._files]
        if link is not None:
            descriptors.append(link.fileno())
        with contextlib.suppress(ConnectionError):  # `wait` reports why the supervisor has gone.
            socket.send_fds(self._control, [b"."], descriptors)

    def wait(self) -> Result:
        """Return the result of the started job. Raise `RewardError` if the sandbox itself failed."""
        try:
            status, folder_changed, failure = json.loads(self._replies.readline())
        except (OSError, ValueError):
            status = Ending.error
            folder_changed = True
            failure = _last_line(self._log) or "its supervisor died or fell silent"
        if failure:
            self.close()
            raise RewardError(f"the sandbox broke: {failure}")

        stdout, stderr = self._files[1:3]
        if any(os.fstat(file.fileno()).st_size >= MAX_BYTES for file in (stdout, stderr)):
            result = Result(Ending.output, b"", _last_line(stderr))
        else:
            printed = os.pread(stdout.fileno(), os.fstat(stdout.fileno()).st_size, 0)
            result = Result(Ending(status), printed, _last_line(stderr))
        self._job_resources.close()
        if folder_changed:
            self.close()
        return result

    def run(self, source: str, stdin: bytes = b"") -> Result:
        """Run a whole program, and return its result."""
        self.start("program", {"sources": [source]}, stdin)
        return self.wait()

    def _start_supervisor(self) -> socket.socket:
        """Start the sandbox's first process, and return the socket that sends it jobs."""
        limits = self.limits
        hold = self._sandbox_resources.enter_context
        if limits.isolated:
            command = [*_bubblewrap_command(limits.packages), confinement.PYTHON]
            folder = "/"
            environment = {}
            package_paths = [confinement.PACKAGES]
            seccomp_filter = compiled_filter()
        else:
            command = [sys.executable]
            folder = hold(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            environment = _ENVIRONMENT | {
                "HOME": folder,
                "TMPDIR": folder,
                "PYTHONPATH": str(confinement.INSIDE.parent),
            }
            environment |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ}
            package_paths = sorted({str(path.parent) for path in confinement.package_files(limits.packages)})
            seccomp_filter = b""

        trainer_end, supervisor_end = socket.socketpair()
        settings: Settings = {
            "control": supervisor_end.fileno(),
            "timeout": limits.timeout,
            "wall_timeout": limits.wall_timeout,
            "memory": limits.memory << 20,
            "bytes": MAX_BYTES,
            "files": MAX_FILES,
            "threads": MAX_THREADS,
            "packages": package_paths,
            "filter": seccomp_filter.hex(),
            # The kernel limits threads by user, and does not limit root. So under root each sandbox gets its own user.
            "user": (1 << 30) + secrets.randbelow(1 << 29) if limits.isolated and _is_root() else None,
        }
        self._log = hold(_memory_file(b""))
        with supervisor_end:
            process = subprocess.Popen(
                [*command, "-BPSs", "-m", "inside.supervisor", json.dumps(settings)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                pass_fds=[supervisor_end.fileno()],
                cwd=folder,
                env=environment,
                start_new_session=True,  # This detaches the sandbox from the terminal and its Ctrl-C.
            )
        self._sandbox_resources.callback(_stop_supervisor, process, trainer_end)
        trainer_end.settimeout(limits.wall_timeout + _GRACE_SECONDS)
        self._replies = hold(trainer_end.makefile("rb"))
        return trainer_end


def in_boxes(  # noqa: UP047
    work: Callable[..., ResultT], jobs: Sequence[object], limits: Limits, boxes: int = 1, workers: int | None = None
) -> list[ResultT]:
    """Return `work(job, stop, *sandboxes)` for each job, on threads that each own `boxes` sandboxes.

    After a failure or Ctrl-C, the event `stop` is set and no more jobs start.
    """
    results: dict[int, ResultT] = {}
    waiting = enumerate(jobs)  # All threads draw from this one iterator.
    stop = threading.Event()

    def worker() -> None:
        # A scheduler sends SIGTERM to all of a run's processes, but the run has a step to finish first.
        # The sandboxes inherit this signal mask.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            with contextlib.ExitStack() as stack:
                sandboxes = [stack.enter_context(Box(limits)) for _ in range(boxes)]
                for index, job in waiting:
                    if stop.is_set():
                        return
                    results[index] = work(job, stop, *sandboxes)
        except BaseException:
            stop.set()
            raise

    thread_count = min(workers or min(cores(), _MAX_DEFAULT_WORKERS), len(jobs) or 1)
    with ThreadPoolExecutor(thread_count) as threads:
        try:
            for future in [threads.submit(worker) for _ in range(thread_count)]:
                future.result()
        finally:
            stop.set()
    return [results[index] for index in range(len(jobs))]


def run_all(limits: Limits, sources: Sequence[str]) -> list[Result]:
    """Run whole programs in parallel, each in its own process, and return their results."""
    return in_boxes(lambda source, _, sandbox: sandbox.run(source), sources, limits)


def check(limits: Limits) -> None:
    """Raise `ConfigError`, with the remedy, unless a trial program runs under these limits on this machine."""
    confinement.package_files(limits.packages)
    _probe(dataclasses.replace(limits, timeout=20), shutil.which("bwrap"))


def checked_limits(owner: str, timeout: float, memory: int, packages: tuple[str, ...], sandbox: str) -> Limits:
    """Return the limits for these settings after `check`. An error names `owner` as the part that has the settings."""
    try:
        limits = Limits.of(timeout, memory, packages, sandbox)
        check(limits)
    except ConfigError as error:
        raise ConfigError(f"{owner}: {str(error).replace('the reward', owner)}") from error
    return limits


@functools.cache
def _probe(limits: Limits, bwrap_path: str | None) -> None:
    """Run the trial program. A success is cached for these limits and this bubblewrap."""
    if limits.isolated and sys.platform != "linux":
        raise ConfigError(
            f"The sandbox for generated code needs Linux, and this is {sys.platform}. Use a virtual machine. {_OPT_OUT}"
        )
    if limits.isolated and not bwrap_path:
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
            result = box.run(_PROBE.format(modules=modules, isolated=limits.isolated, threads=MAX_THREADS + 1))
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
    if result.ending is not Ending.ok:
        raise ConfigError(
            f"A trial program failed in the sandbox ({result.stderr or result.ending.name}). Raise the reward's memory "
            f"if {limits.memory} MB cannot hold Python and its packages. As root, make Python's files readable by "
            f"all, or run as another user. {_OPT_OUT if limits.isolated else ''}".strip()
        )


def _bubblewrap_command(packages: tuple[str, ...]) -> list[str]:
    """Return bubblewrap and its arguments, which the sandboxed command then follows."""
    program = shutil.which("bwrap") or "bwrap"
    command = [program, "--die-with-parent", "--new-session", "--as-pid-1", "--cap-drop", "ALL"]
    command += ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--hostname", "sandbox"]
    if _is_root():
        # The supervisor keeps these capabilities. Each child loses them when it changes its user.
        command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--cap-add", "CAP_KILL"]
    else:
        command += ["--unshare-user"]
    paths = {"PYTHONHOME": "/python", "PYTHONPATH": confinement.HARNESS, "LD_LIBRARY_PATH": confinement.LIBRARIES}
    for name, value in (_ENVIRONMENT | paths).items():
        command += ["--setenv", name, value]
    command += confinement.mounts(packages)
    if _can_limit_tmpfs(program):
        command += ["--size", str(MAX_BYTES)]
    return [*command, "--tmpfs", "/tmp", "--remount-ro", "/", "--chdir", "/tmp"]


@functools.cache
def _can_limit_tmpfs(program: str) -> bool:
    """Return whether this bubblewrap has `--size`, which came in version 0.7."""
    return b"--size" in subprocess.run([program, "--help"], capture_output=True).stdout


def _is_root() -> bool:
    """Return whether this process is the machine's root, and not merely root in a container's user namespace."""
    uid_map = Path("/proc/self/uid_map")
    return os.geteuid() == 0 and (not uid_map.exists() or uid_map.read_text().split() == ["0", "0", str(2**32 - 1)])


def _stop_supervisor(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    """Hang up on the supervisor, which makes it exit, and kill it if it is still there after 5 seconds."""
    with control, contextlib.suppress(OSError):
        control.shutdown(socket.SHUT_RDWR)  # Closing is not enough if a fork of the trainer holds the socket too.
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _memory_file(content: bytes) -> IO[bytes]:
    """Return a file that holds `content`. It is in memory where possible, so that no job gets a file on a real disk."""
    has_memfd = hasattr(os, "memfd_create")
    file = open(os.memfd_create("sandbox"), "w+b") if has_memfd else tempfile.TemporaryFile()  # noqa: SIM115
    file.write(content)
    file.flush()
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    return file


def _last_line(file: IO[bytes]) -> str:
    """Return the printable last line of the file's last 500 bytes."""
    tail = os.pread(file.fileno(), 500, max(os.fstat(file.fileno()).st_size - 500, 0))
    return printable(tail.decode(errors="replace").strip().rpartition("\n")[2])
