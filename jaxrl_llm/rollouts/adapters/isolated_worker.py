"""This module is the program behind `isolation`: a launcher, which forks a worker for each socket that it is sent.

The launcher imports the package once and starts no thread, so a worker starts at once and shares that memory.
"""

import contextlib
import io
import os
import pickle
import signal
import socket
import struct
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from jaxrl_llm.errors import Error, summary
from jaxrl_llm.parts import call
from jaxrl_llm.rollouts.adapters.trl_classes import TRL
from jaxrl_llm.rollouts.environment_pool import close_environment
from jaxrl_llm.rollouts.tool_calls import awaited

LENGTH = struct.Struct("!Q")  # Each message is its length and then a pickle.


def framed(message: object) -> bytes:
    """Return a message as it is sent."""
    body = cloudpickle.dumps(message)
    return LENGTH.pack(len(body)) + body


class _Unpickler(pickle.Unpickler):
    """An unpickler that runs a user's file when a pickle names the module that the file was run as."""

    def __init__(self, data: bytes, files: dict[str, str]) -> None:
        super().__init__(io.BytesIO(data))
        self._files = files

    def find_class(self, name: str, attribute: str) -> Any:
        if name in self._files and name not in sys.modules:
            module = sys.modules[name] = ModuleType(name)
            module.__file__ = self._files[name]
            exec(compile(Path(module.__file__).read_bytes(), module.__file__, "exec"), vars(module))
        return super().find_class(name, attribute)


class _Host:
    """A worker's state. Each method answers the request of the same name."""

    def __init__(self) -> None:
        self._environment: Any = None
        self._is_intact = False  # Whether the episode began, and its latest call returned.

    def load(self, setup: tuple[list[str], dict[str, str], bytes]) -> None:
        sys.path[:], files, pickled = setup
        self._make = _Unpickler(pickled, files).load()

    def reset(self, offered: dict[str, object]) -> object:
        self._is_intact = False
        self._environment = self._make()
        prompt = awaited(call(self._environment.reset, offered))
        self._is_intact = True
        return prompt

    def step(self, action: str) -> object:
        self._is_intact = False
        step = awaited(self._environment.step(action))
        self._is_intact = True
        return step

    def close(self) -> float | None:
        environment = self._environment
        self._environment = None
        if self._is_intact and isinstance(environment, TRL) and hasattr(environment.wrapped, "get_reward"):
            return awaited(environment.wrapped.get_reward())
        close_environment(environment)
        return None


def _serve(connection: socket.socket) -> None:
    """Answer requests until the connection closes."""
    host = _Host()
    requests = connection.makefile("rb")
    connection.sendall(framed(os.getpid()))
    while header := requests.read(LENGTH.size):
        method, *arguments = pickle.loads(requests.read(*LENGTH.unpack(header)))
        try:
            answer = framed((True, getattr(host, method)(*arguments)))
        except Error as error:
            answer = framed((False, error))
        except Exception as error:  # A user's exception may not survive pickling, so it is sent as text.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            answer = framed((False, RuntimeError(f"{summary(error)} ({frame.filename}, line {frame.lineno})")))
        sys.stdout.flush()
        connection.sendall(answer)


def _launch() -> None:
    """Fork workers until the control socket, which is standard input, closes. Then kill every worker's group."""
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    workers = set()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        pid = os.fork()
        if pid == 0:
            try:
                control.close()
                os.setsid()
                os.set_inheritable(descriptors[0], False)
                _serve(socket.socket(fileno=descriptors[0]))
            finally:
                os._exit(0)
        os.close(descriptors[0])
        workers.add(pid)
        while workers and (ended := os.waitpid(-1, os.WNOHANG)[0]):
            workers.discard(ended)
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


if __name__ == "__main__":
    _launch()
