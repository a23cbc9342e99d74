"""This module runs each episode's environment in a worker process, which is killed when a call runs over.

A thread cannot be stopped while it holds the global interpreter lock, and stopping it leaves its child processes
running. A worker has a process group of its own, so one signal ends all of its work.
`isolated_worker` is the other end.
"""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable
from typing import Any

import cloudpickle

from jaxrl_llm.data.transcripts import Environment, Observation, Step
from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.rollouts.adapters.isolated_worker import LENGTH, framed
from jaxrl_llm.rollouts.adapters.services import Service
from jaxrl_llm.rollouts.tool_calls import awaited


class Isolated:
    """An environment that runs in worker processes, so that `episode.timeout` can stop any code in it.

    Args:
        environment: The environment, with its settings. With `tools`, the default is `ToolCalls`.
    """

    def __init__(self, *, environment: Callable[[], Environment]) -> None:
        self.environment = environment
        # A file that a config names is run as a module that cannot be imported, so a worker is told where it is.
        modules = [(name, vars(module)) for name, module in list(sys.modules.items()) if hasattr(module, "__dict__")]
        files = {name: held["__file__"] for name, held in modules if held.get("__file__") and not held.get("__spec__")}
        try:
            self._setup = (sys.path, files, cloudpickle.dumps(environment))
        except Exception as error:  # Pickling runs the user's code, which may raise anything.
            raise ConfigError(
                f"The environment cannot be sent to a worker process ({summary(error)}). Define it in a file, and name "
                "it as file.py:name. An MCP server is a process already, and cannot be isolated."
            ) from None
        self._launcher = Service(_launcher)
        awaited(self._start())  # The launcher takes seconds to start, which must not count toward an episode's timeout.

    def __call__(self) -> "_Proxy":
        """Return one episode's environment, which takes a worker when it is reset."""
        return _Proxy(self._launcher, self._setup)

    async def _start(self) -> None:
        launcher = await self._launcher.get()
        launcher.idle.append(await launcher.worker(self._setup))


class _Worker:
    """The connection to one worker process."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader = reader
        self.writer = writer
        self.pid: int | None = None
        self.is_busy = False

    async def ask(self, *request: object) -> Any:
        """Return the worker's answer. If the call is cancelled or the worker dies, its process group is killed."""
        self.is_busy = True
        try:
            self.writer.write(framed(request))
            succeeded, answer = await self.receive()
        except (asyncio.IncompleteReadError, ConnectionError):
            self.kill()
            raise RuntimeError("the environment's worker process died") from None
        except BaseException:
            self.kill()
            raise
        self.is_busy = False
        if not succeeded:
            raise answer
        return answer

    async def receive(self) -> Any:
        (length,) = LENGTH.unpack(await self.reader.readexactly(LENGTH.size))
        return pickle.loads(await self.reader.readexactly(length))

    def kill(self) -> None:
        if self.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self.pid = None
        self.writer.close()


class _Launcher:
    """The process that forks workers, and the workers that no episode is using."""

    def __init__(self, control: socket.socket) -> None:
        self.control = control
        self.idle: list[_Worker] = []
        self._one_at_a_time = asyncio.Lock()  # Descriptors that wait in the control socket must not fill it.

    async def worker(self, setup: object) -> _Worker:
        """Return an idle worker, or else a new one."""
        while self.idle:
            worker = self.idle.pop()
            if not worker.reader.at_eof():
                return worker
            worker.kill()
        async with self._one_at_a_time:
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self.control, [b"w"], [theirs.fileno()])
            worker = _Worker(*await asyncio.open_unix_connection(sock=ours))
            try:
                worker.pid = await worker.receive()
            except BaseException:
                worker.kill()
                raise
        await worker.ask("load", setup)
        return worker


@contextlib.asynccontextmanager
async def _launcher() -> AsyncIterator[_Launcher]:
    """Start the launcher. It is a new interpreter, because a process that runs JAX's threads cannot be forked."""
    control, theirs = socket.socketpair()
    with theirs:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "jaxrl_llm.rollouts.adapters.isolated_worker"),
            stdin=theirs.fileno(),
            start_new_session=True,  # Ctrl-C is for the run, which saves a checkpoint first.
            env=os.environ | {"JAX_PLATFORMS": "cpu"},  # The accelerators belong to the training process.
        )
    launcher = _Launcher(control)
    try:
        yield launcher
    finally:
        control.close()  # The launcher then kills every worker. It does the same if this process is killed.
        await process.wait()
        for worker in launcher.idle:
            worker.writer.close()


class _Proxy:
    """One episode's environment, whose methods run in a worker."""

    def __init__(self, launcher: Service[_Launcher], setup: object) -> None:
        self._launcher = launcher
        self._setup = setup
        self._worker: _Worker | None = None
        self._reward: float | None = None
        self._closing = asyncio.Lock()

    async def reset(self, **offered: object) -> Observation | None:
        """Make the environment in a worker, and reset it with the values that it names."""
        self._worker = await (await self._launcher.get()).worker(self._setup)
        return await self._worker.ask("reset", offered)

    async def step(self, action: str) -> Step:
        """Return the environment's reply."""
        assert self._worker is not None
        return await self._worker.ask("step", action)

    async def close(self) -> None:
        """Close the environment, and leave its worker for another episode."""
        async with self._closing:
            worker = self._worker
            self._worker = None
            if worker is None:
                return
            if worker.is_busy:  # Its latest call ran over, or it died.
                worker.kill()
                return
            try:
                self._reward = await worker.ask("close")
            except BaseException:
                worker.kill()
                raise
            (await self._launcher.get()).idle.append(worker)

    async def get_reward(self) -> float | None:
        """Return the reward of an environment written for TRL, which its worker reports when it closes."""
        await self.close()
        return self._reward
