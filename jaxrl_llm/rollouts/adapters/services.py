"""This module keeps servers and connections open for as long as a run needs them, and closes them when it ends."""

import asyncio
import atexit
import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

from jaxrl_llm.rewards.calling import event_loop

# This holds the services that the current call of `jr.train`, `jr.evaluate` or `jr.generate` has created.
_created: contextvars.ContextVar[list["Service[Any]"]] = contextvars.ContextVar("created")


class Service[T]:
    """An async context manager that is entered on first use, and again on the first use after `close`.

    It is entered and left in one task of its own, because AnyIO's contexts require that.
    """

    def __init__(self, context: Callable[[], contextlib.AbstractAsyncContextManager[T]]) -> None:
        self._context = context
        self._running: tuple[asyncio.Task[None], asyncio.Future[T], asyncio.Event] | None = None
        _created.get([]).append(self)

    async def get(self) -> T:
        """Return the context's value. Call this on the package's event loop."""
        if self._running is None or self._running[0].done():
            value: asyncio.Future[T] = asyncio.get_running_loop().create_future()
            closing = asyncio.Event()
            self._running = (asyncio.create_task(self._hold(value, closing)), value, closing)
            atexit.unregister(self.close)
            atexit.register(self.close)
        return await asyncio.shield(self._running[1])

    async def discard(self, value: T) -> None:
        """Leave the context if it is still the one that gave `value`, so that the next use enters it again."""
        if self._running and self._running[1].done() and self._running[1].result() is value:
            await self._leave()

    def close(self) -> None:
        """Leave the context if it is open, and wait for that. Call this from outside the event loop."""
        atexit.unregister(self.close)
        if self._running:
            asyncio.run_coroutine_threadsafe(self._leave(), event_loop()).result()

    async def _leave(self) -> None:
        if self._running is None:
            return
        task, value, closing = self._running
        self._running = None
        closing.set()
        if not value.done():
            task.cancel()
        await asyncio.wait([task])

    async def _hold(self, value: asyncio.Future[T], closing: asyncio.Event) -> None:
        try:
            async with self._context() as entered:
                value.set_result(entered)
                await closing.wait()
        except Exception as error:  # After the start, the service's users see its failure in their own calls.
            if not value.done():
                value.set_exception(_innermost(error))
        finally:
            value.cancel()


@contextlib.contextmanager
def closing_services() -> Iterator[None]:
    """Close, at the end of the block, every service that was created in the block."""
    services: list[Service[Any]] = []
    token = _created.set(services)
    try:
        yield
    finally:
        _created.reset(token)
        for service in services:
            service.close()


def _innermost(error: BaseException) -> BaseException:
    """Return the first exception inside any groups, in which task groups wrap their errors."""
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
