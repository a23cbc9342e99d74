"""Running several processes, usually one on each host, as one run.

Every process makes the same calls in the same order. So whatever only one process learns, such as a result or an error,
must be shared with the others. Most functions here are collectives, which every process must call.

Inside `only`, "every process" and "the first process" mean those of one group of hosts.
"""

import contextlib
import dataclasses
import json
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxrl_llm import errors
from jaxrl_llm.errors import ConfigError, Error, TrainingError, summary

Json = Any  # A value that `json.dumps` accepts.
PyTree = Any

_SHORT_MESSAGE = 252  # `gather` sends a message of up to this many bytes in one exchange.
_LARGE_ARRAY = 2**27  # `fetch` gathers an array of more bytes than this in parts.
_AGREED = "raised_on_every_host"  # `agreed` sets this attribute on the errors that it re-raises.
_RUNNING: set["BackgroundTask"] = set()
_GROUP: list[jax.sharding.Mesh] = []  # Inside `only`, one mesh with a row of devices for each process of the group.
_THREAD = threading.local()  # Its attribute `is_background` is set only in the thread of a `BackgroundTask`.


@dataclasses.dataclass(frozen=True)
class Distributed:
    """How the processes of a run find each other.

    With no coordinator, JAX detects the cluster, which may be TPU VMs, Slurm, MPI or Kubernetes.

    Attributes:
        coordinator: The `host:port` of process 0.
        processes: The number of processes.
        process: This process's index, from 0.
        timeout: Seconds without a heartbeat after which a process counts as lost, and all processes stop.
        start_timeout: Seconds to wait at the start for every process to connect.
    """

    coordinator: str | None = None
    processes: int | None = None
    process: int | None = None
    timeout: int = 100
    start_timeout: int = 300

    def __post_init__(self) -> None:
        is_set = [value is not None for value in (self.coordinator, self.processes, self.process)]
        if any(is_set) and not all(is_set):
            raise ConfigError("coordinator, processes and process go together. Set all three, or none to detect them.")
        if self.coordinator is not None and not self.coordinator.rpartition(":")[2].isdecimal():
            raise ConfigError(f"coordinator is {self.coordinator!r}. It must be host:port.")
        if self.process is not None and not 0 <= self.process < (self.processes or 0):
            raise ConfigError(f"process is {self.process}. It must be 0 or more, and below processes.")
        errors.at_least(self, timeout=1, start_timeout=1)

    def join(self) -> None:
        """Connect this process to the others, unless it is already connected."""
        compile_alike()
        if jax.distributed.is_initialized():
            return
        jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM, which the loop handles.
        loopback = (self.coordinator or "").startswith(("127.", "localhost:", "[::1]:"))
        try:
            jax.distributed.initialize(
                self.coordinator,
                self.processes,
                self.process,
                cluster_detection_method="deactivate" if self.coordinator else None,
                coordinator_bind_address=self.coordinator if loopback else None,  # The default is every interface.
                initialization_timeout=self.start_timeout,
                heartbeat_timeout_seconds=self.timeout,
                shutdown_timeout_seconds=self.timeout,
            )
        except (RuntimeError, ValueError) as error:
            raise ConfigError(
                f"distributed is set, but the processes could not connect ({summary(error)}). Outside a cluster that "
                "JAX knows, set distributed.coordinator, processes and process; and train before any other use of JAX."
            ) from error


def compile_alike() -> None:
    """Leave Python's call stacks out of compiled programs, so that every process compiles the very same program.

    A program's fingerprint covers those stacks, and an all-reduce on CPUs hangs if the processes' fingerprints differ.
    The stacks differ whenever two processes first reach a function by different calls.
    """
    jax.config.update("jax_traceback_in_locations_limit", 0)


class BackgroundTask:
    """Work on a mesh's devices that runs in another thread once it is started. Leaving the `with` block waits for it.

    Collectives that two threads launch may reach two devices in different orders, and then hang. So the background work
    goes first: until it ends, any other thread that wants those devices waits in `await_turn`.
    """

    def __init__(self, work: Callable[[], Any], mesh: jax.sharding.Mesh) -> None:
        self.work = work
        self.devices = set(mesh.devices.flat)
        self.waited = 0.0  # The seconds for which the thread that made this task has waited for its result.
        self._thread = ThreadPoolExecutor(1, "update", lambda: setattr(_THREAD, "is_background", True))
        self._creator = threading.current_thread()
        self._future: Future[Any] | None = None
        self._settings: Any = [(setting, setting.value) for setting in (jax.default_matmul_precision, jax.debug_nans)]

    def __enter__(self) -> "BackgroundTask":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._thread.shutdown()
        finally:
            _RUNNING.discard(self)

    @property
    def started(self) -> bool:
        """Return whether the work has been started."""
        return self._future is not None

    def start(self) -> Future[Any]:
        """Start the work unless it has been started, and return its future."""
        if self._future is None:
            self._future = self._thread.submit(self._work)
            _RUNNING.add(self)
        return self._future

    def _work(self) -> Any:
        with contextlib.ExitStack() as stack:
            for setting, value in self._settings:  # JAX's context managers apply only to their own thread.
                stack.enter_context(setting(value))
            return self.work()

    def succeeds(self) -> bool:
        """Wait for the work if it has started, and return whether it ended without an error."""
        return self._future is not None and self._future.exception() is None

    def result(self) -> Any:
        """Wait for the work and return its result. This starts the work if it has not been started."""
        start = time.perf_counter()
        result = self.start().result()
        if threading.current_thread() is self._creator:
            self.waited += time.perf_counter() - start
        return result


def await_turn(where: jax.sharding.Sharding | None = None) -> None:
    """Wait for background tasks on the devices of `where`, or on any device. Call this before using those devices."""
    if getattr(_THREAD, "is_background", False):
        return
    for task in tuple(_RUNNING):
        if where is None or where.device_set & task.devices:
            task.result()


@contextlib.contextmanager
def only(mesh: jax.sharding.Mesh) -> Iterator[None]:
    """Within the block, let the processes of `mesh` act as the whole run, in all threads. Only they may enter it."""
    rows = [[device for device in jax.devices() if device.process_index == process] for process in processes_of(mesh)]
    _GROUP.append(jax.sharding.Mesh(np.array(rows), ("processes", "devices")))
    try:
        yield
    finally:
        _GROUP.pop()


def processes_of(mesh: jax.sharding.Mesh) -> list[int]:
    """Return the indices of the processes that hold a mesh's devices, in order."""
    return sorted({device.process_index for device in mesh.devices.flat})


def members() -> list[int]:
    """Return the indices of the processes that take part in collectives, which outside `only` are all of them."""
    return processes_of(_GROUP[-1]) if _GROUP else list(range(jax.process_count()))


def is_alone() -> bool:
    """Return whether no other process takes part in collectives."""
    return len(members()) == 1


def is_first() -> bool:
    """Return whether this is the first process, which is the process that writes files and prints."""
    return jax.process_index() == members()[0]


def warn(message: str, *values: object) -> None:
    """Log a warning on the first process only. Use this for a warning that every process would give."""
    if is_first():
        logging.getLogger(__name__).warning(message, *values)


def rank() -> int:
    """Return this process's place among those that take part in collectives."""
    return members().index(jax.process_index())


def share(count: int) -> range:
    """Return the indices of this process's share of `count` items."""
    process = rank()
    processes = len(members())
    return range(count * process // processes, count * (process + 1) // processes)


def place(tree: PyTree, sharding: jax.sharding.Sharding) -> PyTree:
    """Return arrays on the devices. Every process must have the same arrays, and sends only its own devices' shards."""
    await_turn(sharding)
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)

    def place_leaf(leaf: jax.Array | np.ndarray) -> jax.Array:
        if isinstance(leaf, jax.core.Tracer) or (isinstance(leaf, jax.Array) and not leaf.is_fully_addressable):
            return jax.device_put(leaf, sharding)
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(place_leaf(jax.random.key_data(leaf)))
        return jax.make_array_from_callback(leaf.shape, sharding, np.asarray(leaf).__getitem__)

    return jax.tree.map(place_leaf, tree)


def fetch(array: object) -> np.ndarray:
    """Return a whole array in host memory, on every process.

    The array passes through each device's memory, so a large array is gathered in parts.
    """
    if not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    from jax.experimental import multihost_utils

    await_turn()
    if array.nbytes <= _LARGE_ARRAY:
        return multihost_utils.process_allgather(array, tiled=True)
    axis = int(np.argmax(array.sharding.shard_shape(array.shape)))
    step = max(1, array.shape[axis] * _LARGE_ARRAY // array.nbytes)
    spans = [(start, min(step, array.shape[axis] - start)) for start in range(0, array.shape[axis], step)]
    parts = (jax.lax.dynamic_slice_in_dim(array, *span, axis) for span in spans)
    return np.concatenate([multihost_utils.process_allgather(part, tiled=True) for part in parts], axis)


def broadcast(value: Json) -> Json:
    """Return the first process's `value` on every process. The value must be JSON-serialisable."""
    if is_alone():
        return value
    if _GROUP:
        return gather(value if is_first() else None)[0]
    from jax.experimental import multihost_utils

    message = json.dumps(value).encode()
    size = gather(len(message))[0]
    packet = np.frombuffer(message[:size].ljust(size), np.uint8)
    return json.loads(np.asarray(multihost_utils.broadcast_one_to_all(packet), np.uint8).tobytes())


def gather(value: Json) -> list[Json]:
    """Return every process's `value`, in the order of the processes. The values must be JSON-serialisable."""
    if is_alone():
        return [value]
    await_turn()
    message = json.dumps(value).encode()
    capacity = _SHORT_MESSAGE
    while True:
        # A packet is the message's length in 4 bytes, and then as much of the message as fits.
        packet = len(message).to_bytes(4) + message[:capacity].ljust(capacity)
        packets = [row.tobytes() for row in _all_gather(np.frombuffer(packet, np.uint8))]
        longest = max(int.from_bytes(packet[:4]) for packet in packets)
        if longest <= capacity:
            return [json.loads(packet[4:]) for packet in packets]
        # Each packet size needs its own compilation, so the size is rounded up to a power of 4.
        capacity = 4 ** -(-longest.bit_length() // 2)


def _all_gather(packet: np.ndarray) -> np.ndarray:
    """Return [processes, N] every process's [N] `packet`."""
    from jax.experimental import multihost_utils

    if not _GROUP:
        return multihost_utils.process_allgather(packet)
    mesh = _GROUP[-1]
    shape = (mesh.shape["processes"], len(packet))
    rows = jax.make_array_from_callback(shape, jax.NamedSharding(mesh, jax.P("processes")), lambda _: packet[None])
    return multihost_utils.process_allgather(rows, tiled=True)


def agreed[T](action: Callable[[], T]) -> T:
    """Return the result of `action`. If it fails on any process, raise on all, so that none is left waiting."""
    if is_alone():
        return action()
    try:
        result = action()
    except _FailedElsewhere as failed:
        raise failed.error from None
    except Exception as error:
        gather([type(error).__name__, str(error) if isinstance(error, Error) else summary(error)])
        vars(error)[_AGREED] = True
        raise
    if failure := _first_failure(gather(None)):
        raise failure
    return result


class _FailedElsewhere(Exception):
    """Carries the error of a process that has already left `agreed`, which must then not be waited for again."""

    def __init__(self, error: Error) -> None:
        self.error = error


def exchange(value: Json) -> list[Json]:
    """Return every process's `value`, as `gather` does, from inside the action of `agreed`.

    If the action has failed on another process before reaching this call, `agreed` raises that error here too.
    """
    messages = gather({"value": value})
    if failure := _first_failure(messages):
        raise _FailedElsewhere(failure)
    return [message["value"] for message in messages]


def _first_failure(messages: list[Json]) -> Error | None:
    """Return the first error that a process has reported from `agreed`, or None. A report is a list."""
    for process, message in zip(members(), messages, strict=True):
        if isinstance(message, list):
            type_name, text = message
            return error_type(type_name)(f"On process {process}: {text}")
    return None


def error_type(name: str) -> type[Error]:
    """Return the class in which to raise an error that another process had, given the name of that error's class."""
    return getattr(errors, name) if name in errors.__all__ else TrainingError


def fails_everywhere(error: BaseException) -> bool:
    """Return whether every process is raising an error at this same point, so that collectives are still safe.

    This package's errors come from `agreed`, or from values that all hosts share. An OOM error may occur on one host
    only.
    """
    if is_alone() or _AGREED in vars(error):
        return True
    cause = error.__cause__
    return isinstance(error, Error) and (cause is None or fails_everywhere(cause))


def divided[T](work: Callable[[list[T]], Iterable[Json]], items: Sequence[T]) -> list[Json]:
    """Return `work(items)`, with each process working on its share. The results must be JSON-serialisable."""
    local_items = [items[index] for index in share(len(items))]
    local_results = agreed(lambda: list(work(local_items)) if local_items else [])
    return [result for results in gather(local_results) for result in results]


def lead[T](action: Callable[[], T], meanwhile: Iterable[object] = ()) -> T | None:
    """Run `action` on the first process and return its result, or None elsewhere. A failure raises on all.

    `meanwhile` is an iterator that `action` consumes, and whose steps are collectives. Every process runs it to its
    end, even if `action` fails.
    """

    def act() -> T | None:
        try:
            return action() if is_first() else None
        finally:
            if not is_alone():
                for _ in meanwhile:
                    pass

    return agreed(act)
