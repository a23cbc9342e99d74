"""Compiling a run's programs before their first use, side by side, and counting compilations."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from types import MappingProxyType
from typing import Any, NamedTuple

import jax


class Program(NamedTuple):
    """A jitted function with the arguments that it will get. Arrays among them may be abstract."""

    name: str
    function: Any
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any] = MappingProxyType({})

    def trace(self) -> Any:
        return self.function.trace(*self.arguments, **self.keywords)

    def compile(self) -> Any:
        """Compile it. JAX then has it at hand for any call with the same shapes and shardings."""
        return self.trace().lower().compile()


def abstract(tree: Any, sharding: jax.sharding.Sharding) -> Any:
    """Return the shapes and dtypes of some arrays, as they would be with `sharding`."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def compiled_results(function: Any, *arguments: Any) -> Any:
    """Compile a call of a jitted function, and return the shapes and shardings of its results."""
    return Program("", function, arguments).compile().out_info


class Compiler:
    """Compiles programs on other threads. Leaving its `with` block drops those that have not started."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(os.cpu_count(), "compile")
        self._started: dict[Any, Future[Any]] = {}

    def __enter__(self) -> "Compiler":
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def start(self, programs: Iterable[Program]) -> list[Future[Any]]:
        """Queue the programs that are new. They are compiled for the calling thread's default device and precision."""
        settings: Any = [(setting, setting.value) for setting in (jax.default_device, jax.default_matmul_precision)]

        def compile_one(program: Program) -> Any:
            with contextlib.ExitStack() as stack:
                for setting, value in settings:
                    stack.enter_context(setting(value))
                return program.compile()

        futures = []
        for program in programs:
            key = (_signature(program), *(value for _, value in settings))
            if key not in self._started:
                self._started[key] = self._threads.submit(compile_one, program)
            futures.append(self._started[key])
        return futures


def _signature(program: Program) -> tuple[Any, ...]:
    leaves, tree = jax.tree.flatten((program.arguments, dict(program.keywords)))
    kinds = ((x.shape, x.dtype, getattr(x, "sharding", None)) if hasattr(x, "shape") else x for x in leaves)
    return program.function, tree, *kinds


@contextlib.contextmanager
def counting_compilations() -> Iterator[Callable[[], int]]:
    """Yield a function that says how many programs have been compiled, or loaded from a cache, within the block."""
    events: list[str] = []

    def listen(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield lambda: len(events)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
