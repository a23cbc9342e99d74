"""Compiling a run's programs in parallel before their first use, and counting compilations."""

import contextlib
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
from jax.stages import Compiled, Traced

PyTree = Any


class Program(NamedTuple):
    """A jitted function with the arguments that it will get. Arrays among them may be abstract."""

    name: str
    function: Any
    arguments: tuple[object, ...]
    keywords: Mapping[str, object] = MappingProxyType({})

    def trace(self) -> Traced:
        """Trace the function with its arguments."""
        return self.function.trace(*self.arguments, **self.keywords)

    def compile(self) -> Compiled:
        """Compile the program. JAX then reuses the result for any call with the same shapes and shardings."""
        return self.trace().lower().compile()


def abstract(tree: PyTree, sharding: jax.sharding.Sharding) -> PyTree:
    """Return the shapes and dtypes of some arrays, as they would be with `sharding`."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)


def compiled_results(function: Any, *arguments: object) -> PyTree:
    """Compile a call of a jitted function, and return the shapes and shardings of its results."""
    return Program("", function, arguments).compile().out_info


class Compiler:
    """A pool of threads that compile programs. Leaving its `with` block cancels those that have not started."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(os.cpu_count(), "compile")
        self._started: dict[Hashable, Future[Compiled]] = {}

    def __enter__(self) -> "Compiler":
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def start(self, programs: Iterable[Program]) -> list[Future[Compiled]]:
        """Queue the programs that have not been queued before, and return a future for each program.

        The programs are compiled with the calling thread's default device and matmul precision.
        """
        settings: Any = [(setting, setting.value) for setting in (jax.default_device, jax.default_matmul_precision)]

        def compile_one(program: Program) -> Compiled:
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


def _signature(program: Program) -> tuple[Hashable, ...]:
    """Return a key that is equal for programs with the same function, shapes, dtypes, shardings and static values."""
    leaves, structure = jax.tree.flatten((program.arguments, dict(program.keywords)))
    key: list[Hashable] = [program.function, structure]
    for leaf in leaves:
        is_array = hasattr(leaf, "shape")
        key.append((leaf.shape, leaf.dtype, getattr(leaf, "sharding", None)) if is_array else leaf)
    return tuple(key)


@contextlib.contextmanager
def counting_compilations() -> Iterator[Callable[[], int]]:
    """Yield a function that says how many programs have been compiled, or loaded from a cache, within the block."""
    events: list[str] = []

    def listen(event: str, duration_secs: float, **_: object) -> None:
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield lambda: len(events)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
