"""The first process of a sandbox. It forks one confined child at a time, and watches it.

A job comes as open files, which only the child reads, so no child inherits a trace of an earlier one. When the control
socket closes the supervisor exits, and the kernel ends all that is left in its namespace.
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
from typing import Any

from . import candidate, tester
from .ending import Ending, cause, end

_PRELOADED = ("bisect", "copy", "functools", "heapq", "itertools", "math", "re", "string", "threading")
_ROLES: dict[str, Any] = {"program": candidate.run, "library": candidate.serve, "test": tester.run}
_POLL = 0.02
_LINUX = sys.platform == "linux"
_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 22, 2


class Supervisor:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings, self.isolated = settings, bool(settings["filter"])
        self.control = socket.socket(fileno=os.dup(settings["control"]))  # a low number, which `select` needs
        os.close(settings["control"])
        self.woken, self.wake = os.pipe()
        os.set_blocking(self.wake, False)
        signal.set_wakeup_fd(self.wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # from within, process 1 gets only the signals that it handles
        if self.isolated:
            os.chmod(".", 0o1777)
            self.filter, self.prctl = bytes.fromhex(settings["filter"]), ctypes.CDLL(None, use_errno=True).prctl
        self.folder = os.open(".", os.O_RDONLY)
        self.untouched = self.folder_state()

    def serve(self) -> list[int]:
        """Returns only in a child, with the job's files."""
        while files := socket.recv_fds(self.control, 1, 5)[1]:
            failures, failure = os.pipe()
            if not (child := os.fork()):
                try:
                    os.close(failures)
                    self.confine(files)
                except BaseException as error:
                    os.write(failure, repr(error).encode())
                    os._exit(1)
                os.close(failure)
                return files[3:]
            for file in (failure, *files):
                os.close(file)
            broken = os.read(failures, 4096).decode()
            os.close(failures)
            reply = [self.watch(child), self.folder_state() != self.untouched, broken]
            self.control.sendall(json.dumps(reply).encode() + b"\n")
        os._exit(0)

    def confine(self, files: list[int]) -> None:
        os.setsid()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for place, file in enumerate(files[:3]):
            os.dup2(file, place)
        for file in (*files[:3], self.control.detach(), self.woken, self.wake, self.folder):
            os.close(file)
        if user := self.settings["user"]:
            os.setgroups([])
            os.setgid(user)
            os.setuid(user)
        limits = {resource.RLIMIT_FSIZE: self.settings["bytes"], resource.RLIMIT_NOFILE: 64, resource.RLIMIT_CORE: 0}
        if _LINUX:
            limits[resource.RLIMIT_AS] = self.settings["memory"]
            deepest = resource.getrlimit(resource.RLIMIT_STACK)[1]
            resource.setrlimit(resource.RLIMIT_STACK, (deepest, deepest))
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
        deadline, verdict = time.monotonic() + self.settings["patience"], None
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            ready = select.select([self.control.fileno(), self.woken], [], [], _POLL)[0]
            if self.woken in ready:
                os.read(self.woken, 4096)
            if self.control.fileno() in ready:
                _kill(child)
                os._exit(0)
            if time.monotonic() > deadline or _processor_time(child) > self.settings["timeout"]:
                verdict = verdict or Ending.timeout
            if verdict := verdict or self.disk_full():
                _kill(child)
        _kill(child)  # without isolation it may have children
        status = os.waitstatus_to_exitcode(ended[1])
        known: dict[int, Ending] = {-signal.SIGXFSZ: Ending.disk, **{ending: ending for ending in Ending}}
        return verdict or self.disk_full() or known.get(status, Ending.error)

    def disk_full(self) -> Ending | None:
        """The mount's own size counts no empty files, and bubblewrap before 0.7 cannot set it."""
        disk = os.fstatvfs(self.folder)
        size, files = (disk.f_blocks - disk.f_bfree) * disk.f_frsize, disk.f_files - disk.f_ffree
        full = size >= self.settings["bytes"] or files > self.settings["files"]
        return Ending.disk if self.isolated and full else None

    def folder_state(self) -> tuple[int, ...]:
        state = os.fstat(self.folder)
        return state.st_ctime_ns, state.st_mode, state.st_size


def _processor_time(process: int) -> float:
    with contextlib.suppress(OSError):
        return time.clock_gettime(~process << 3 | 2) if _LINUX else 0.0  # the id that clock_getcpuclockid gives
    return 0.0


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def main() -> None:
    settings = json.loads(sys.argv[1])
    sys.argv[:] = ["solution.py"]
    sys.path += settings["packages"]
    sys.set_int_max_str_digits(0)
    site.setquit()
    for name in _PRELOADED:
        importlib.import_module(name)
    candidate.allow_deep_memoisation()
    supervisor = Supervisor(settings)
    gc.freeze()  # or each child would copy every page to collect it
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
