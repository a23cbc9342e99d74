"""The supervisor is the first process of a sandbox. It forks one confined child for each job, and watches the child.

A job arrives as open files that only the child reads, so no child inherits a trace of an earlier job. When the control
socket closes, the supervisor exits, and the kernel kills every process that is left in its namespace.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import marshal
import os
import random
import resource
import select
import signal
import site
import socket
import struct
import sys
import time
from collections.abc import Callable
from typing import TypedDict

from . import candidate, tester
from .ending import Ending, cause, end

# The supervisor imports these common modules once, so that each child starts with them.
_PRELOADED = ("bisect", "copy", "functools", "heapq", "itertools", "math", "re", "string", "threading")
_ROLES: dict[str, Callable[..., None]] = {"program": candidate.run, "library": candidate.serve, "test": tester.run}
_POLL_SECONDS = 0.02
_LINUX = sys.platform == "linux"
_PR_SET_SECCOMP = 22
_SECCOMP_MODE_FILTER = 2


class Settings(TypedDict):
    """The supervisor's command-line argument, which the trainer passes as JSON."""

    control: int  # The descriptor of the socket on which jobs arrive.
    timeout: float  # In seconds of CPU time.
    wall_timeout: float  # In wall-clock seconds.
    memory: int  # In bytes of address space.
    bytes: int  # The limit on each file, and on the whole working folder.
    files: int  # The limit on the number of files in the working folder.
    threads: int
    packages: list[str]  # The folders to add to `sys.path`.
    filter: str  # The seccomp filter in hexadecimal. It is empty when the sandbox is not isolated.
    user: int | None  # The user and group id that each child takes, if the supervisor is root.


class Supervisor:
    """The loop that receives jobs, forks a child for each, and enforces the limits on time and disk space."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.isolated = bool(settings["filter"])
        self.control = socket.socket(fileno=os.dup(settings["control"]))  # `select` needs a low descriptor number.
        os.close(settings["control"])
        # A child's exit writes to this pipe, which wakes `watch` at once.
        self.wakeup_read, self.wakeup_write = os.pipe()
        os.set_blocking(self.wakeup_write, False)
        signal.set_wakeup_fd(self.wakeup_write, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # From inside its namespace, process 1 gets only the signals that it handles. So drop Python's handler.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if self.isolated:
            os.chmod(".", 0o1777)
            self.filter = bytes.fromhex(settings["filter"])
            self.prctl = ctypes.CDLL(None, use_errno=True).prctl
        self.folder = os.open(".", os.O_RDONLY)
        self.initial_folder_state = self.folder_state()

    def serve(self) -> list[int]:
        """Run jobs until the trainer hangs up. This returns only in a child, with the job's file and any link.

        The reply to a job holds its ending, whether it changed the working folder, and any error in confining it.
        """
        while files := socket.recv_fds(self.control, 1, 5)[1]:
            error_read, error_write = os.pipe()
            child = os.fork()
            if child == 0:
                try:
                    os.close(error_read)
                    self.confine(files)
                except BaseException as error:
                    os.write(error_write, repr(error).encode())
                    os._exit(1)
                os.close(error_write)
                return files[3:]
            for file in (error_write, *files):
                os.close(file)
            confinement_error = os.read(error_read, 4096).decode()
            os.close(error_read)
            ending = self.watch(child)
            folder_changed = self.folder_state() != self.initial_folder_state
            self.control.sendall(json.dumps([ending, folder_changed, confinement_error]).encode() + b"\n")
        os._exit(0)

    def confine(self, files: list[int]) -> None:
        """Give this child its standard streams, close the supervisor's files, and apply the user, limits and filter."""
        os.setsid()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for stream, file in enumerate(files[:3]):
            os.dup2(file, stream)
        for file in (*files[:3], self.control.detach(), self.wakeup_read, self.wakeup_write, self.folder):
            os.close(file)
        user = self.settings["user"]
        if user:
            os.setgroups([])
            os.setgid(user)
            os.setuid(user)
        limits = {resource.RLIMIT_FSIZE: self.settings["bytes"], resource.RLIMIT_NOFILE: 64, resource.RLIMIT_CORE: 0}
        if _LINUX:
            limits[resource.RLIMIT_AS] = self.settings["memory"]
            max_stack = resource.getrlimit(resource.RLIMIT_STACK)[1]
            resource.setrlimit(resource.RLIMIT_STACK, (max_stack, max_stack))
        if self.isolated:
            limits[resource.RLIMIT_NPROC] = self.settings["threads"]
        for kind, limit in limits.items():
            resource.setrlimit(kind, (limit, limit))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        if self.isolated:
            address = ctypes.cast(ctypes.c_char_p(self.filter), ctypes.c_void_p).value
            if self.prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, struct.pack("HP", len(self.filter) // 8, address)):
                raise OSError(ctypes.get_errno(), "the kernel refused the seccomp filter")

    def watch(self, child: int) -> Ending:
        """Wait for the child to end, kill it if it exceeds a limit, and return how it ended."""
        deadline = time.monotonic() + self.settings["wall_timeout"]
        exceeded: Ending | None = None
        while True:
            exited, wait_status = os.waitpid(child, os.WNOHANG)
            if exited:
                break
            ready = select.select([self.control.fileno(), self.wakeup_read], [], [], _POLL_SECONDS)[0]
            if self.wakeup_read in ready:
                os.read(self.wakeup_read, 4096)
            if self.control.fileno() in ready:  # The trainer has hung up.
                _kill_group(child)
                os._exit(0)
            if time.monotonic() > deadline or _cpu_seconds(child) > self.settings["timeout"]:
                exceeded = exceeded or Ending.timeout
            exceeded = exceeded or self.disk_full()
            if exceeded:
                _kill_group(child)
        _kill_group(child)  # Without isolation, the child may have left children of its own.
        status = os.waitstatus_to_exitcode(wait_status)
        endings: dict[int, Ending] = {-signal.SIGXFSZ: Ending.disk, **{ending: ending for ending in Ending}}
        return exceeded or self.disk_full() or endings.get(status, Ending.error)

    def disk_full(self) -> Ending | None:
        """Return `Ending.disk` if an isolated working folder holds too many bytes or files, and otherwise None.

        The size of the mount is not enough: it does not count empty files, and bubblewrap before 0.7 cannot set it.
        """
        disk = os.fstatvfs(self.folder)
        used_bytes = (disk.f_blocks - disk.f_bfree) * disk.f_frsize
        used_files = disk.f_files - disk.f_ffree
        full = used_bytes >= self.settings["bytes"] or used_files > self.settings["files"]
        return Ending.disk if self.isolated and full else None

    def folder_state(self) -> tuple[int, ...]:
        """Return a fingerprint of the working folder, which changes when a job changes its entries or its mode."""
        state = os.fstat(self.folder)
        return state.st_ctime_ns, state.st_mode, state.st_size


def _cpu_seconds(process: int) -> float:
    """Return the CPU time that a process has used, or 0 where that cannot be read."""
    if _LINUX:
        with contextlib.suppress(OSError):
            return time.clock_gettime(~process << 3 | 2)  # This is the clock id that clock_getcpuclockid would give.
    return 0.0


def _kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def main() -> None:
    """Prepare the interpreter, and serve jobs. Only a confined child gets past `serve`, and it runs one job."""
    settings = json.loads(sys.argv[1])
    sys.argv[:] = ["solution.py"]
    sys.path += settings["packages"]
    sys.set_int_max_str_digits(0)
    site.setquit()
    for name in _PRELOADED:
        importlib.import_module(name)
    candidate.allow_deep_memoisation()
    supervisor = Supervisor(settings)
    gc.freeze()  # Otherwise garbage collection in each child would copy every page of memory.
    job_file, *link = supervisor.serve()
    try:
        with open(job_file, "rb") as file:
            role, job = marshal.loads(file.read())
        random.seed(0)
        _ROLES[role](*link, **job)
    except Exception as error:
        end(cause(error), error)


if __name__ == "__main__":
    main()
