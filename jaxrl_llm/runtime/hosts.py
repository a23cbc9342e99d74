"""Several processes as one run. Each makes the same calls in the same order, so what one alone learns is shared."""

import contextlib
import dataclasses
import json
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxrl_llm import errors
from jaxrl_llm.errors import ConfigError, Error, TrainingError, summary

_SHORT_MESSAGE = 252  # bytes that one exchange carries
_LARGE_ARRAY = 2**27  # bytes
_AGREED = "raised_on_every_host"  # an attribute of the errors that `agreed` passes on
_RUNNING: set["Aside"] = set()
_THREAD = threading.local()  # empty but in an aside's own


@dataclasses.dataclass(frozen=True)
class Distributed:
    """How the processes find each other. With no coordinator, JAX asks the cluster: TPU VMs, Slurm, MPI, Kubernetes.

    Attributes:
        coordinator: `host:port` of process 0.
        processes: How many there are.
        process: This one's number, from 0.
        timeout: Seconds without a heartbeat after which a process counts as lost, and all stop.
        start_timeout: Seconds to wait at the start for every process to connect.
    """

    coordinator: str | None = None
    processes: int | None = None
    process: int | None = None
    timeout: int = 100
    start_timeout: int = 300

    def __post_init__(self) -> None:
        given = [value is not None for value in (self.coordinator, self.processes, self.process)]
        if any(given) and not all(given):
            raise ConfigError("coordinator, processes and process go together. Set all three, or none to detect them.")
        if self.coordinator is not None and not self.coordinator.rpartition(":")[2].isdecimal():
            raise ConfigError(f"coordinator is {self.coordinator!r}. It must be host:port.")
        if self.process is not None and not 0 <= self.process < (self.processes or 0):
            raise ConfigError(f"process is {self.process}. It must be 0 or more, and below processes.")
        errors.at_least(self, timeout=1, start_timeout=1)

    def join(self) -> None:
        """Connect, unless this process already has."""
        if jax.distributed.is_initialized():
            return
        jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM, which the loop handles
        loopback = (self.coordinator or "").startswith(("127.", "localhost:", "[::1]:"))
        try:
            jax.distributed.initialize(
                self.coordinator,
                self.processes,
                self.process,
                cluster_detection_method="deactivate" if self.coordinator else None,
                coordinator_bind_address=self.coordinator if loopback else None,  # the default is every interface
                initialization_timeout=self.start_timeout,
                heartbeat_timeout_seconds=self.timeout,
                shutdown_timeout_seconds=self.timeout,
            )
        except (RuntimeError, ValueError) as error:
            raise ConfigError(
                f"distributed is set, but the processes could not connect ({summary(error)}). Outside a cluster that "
                "JAX knows, set distributed.coordinator, processes and process; and train before any other use of JAX."
            ) from error


class Aside:
    """Work on a mesh's devices, done in another thread from `start` on. Leaving its `with` block waits for it.

    Collectives that two threads launch may reach two devices in different orders, and hang. So the work has its turn
    first: until it ends, any other thread that comes to those devices waits in `await_turn`.
    """

    def __init__(self, work: Callable[[], Any], mesh: jax.sharding.Mesh) -> None:
        self.work, self.devices, self.waited = work, set(mesh.devices.flat), 0.0  # seconds, by the thread that made it
        self._thread = ThreadPoolExecutor(1, "update", lambda: vars(_THREAD).update(aside=True))
        self._maker = threading.current_thread()
        self._future: Future[Any] | None = None
        self._settings: Any = [(setting, setting.value) for setting in (jax.default_matmul_precision, jax.debug_nans)]

    def __enter__(self) -> "Aside":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._thread.shutdown()
        finally:
            _RUNNING.discard(self)

    @property
    def started(self) -> bool:
        return self._future is not None

    def start(self) -> Future[Any]:
        if self._future is None:
            self._future = self._thread.submit(self._work)
            _RUNNING.add(self)
        return self._future

    def _work(self) -> Any:
        with contextlib.ExitStack() as stack:
            for setting, value in self._settings:  # which a `with` block sets for its own thread alone
                stack.enter_context(setting(value))
            return self.work()

    def succeeds(self) -> bool:
        """Wait for the work if it has started, and return whether it ended without an error."""
        return self._future is not None and self._future.exception() is None

    def result(self) -> Any:
        """It starts the work, if nothing has."""
        start = time.perf_counter()
        result = self.start().result()
        self.waited += (time.perf_counter() - start) * (threading.current_thread() is self._maker)
        return result


def await_turn(where: jax.sharding.Sharding | None = None) -> None:
    """Call before launching anything on these devices, by default all."""
    for aside in () if vars(_THREAD) else tuple(_RUNNING):
        if where is None or where.device_set & aside.devices:
            aside.result()


def is_first() -> bool:
    """Whether this is the process that writes and prints."""
    return jax.process_index() == 0


def warn(message: str, *values: object) -> None:
    """Log a warning that every process has, on the first alone."""
    if is_first():
        logging.getLogger(__name__).warning(message, *values)


def share(count: int) -> range:
    """This process's part of `count` things."""
    process, processes = jax.process_index(), jax.process_count()
    return range(count * process // processes, count * (process + 1) // processes)


def place(tree: Any, sharding: jax.sharding.Sharding) -> Any:
    """Onto the devices, from arrays that every process has alike. Each sends only what its own devices hold."""
    await_turn(sharding)
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)

    def one(x: Any) -> Any:
        if isinstance(x, jax.core.Tracer) or (isinstance(x, jax.Array) and not x.is_fully_addressable):
            return jax.device_put(x, sharding)
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(one(jax.random.key_data(x)))
        return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)

    return jax.tree.map(one, tree)


def fetch(array: Any) -> np.ndarray:
    """The whole of an array, on every process. It passes through each device's memory, so a large one goes in parts."""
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


def broadcast(value: Any) -> Any:
    """The first process's `value`, which must be JSON."""
    if jax.process_count() == 1:
        return value
    from jax.experimental import multihost_utils

    message = json.dumps(value).encode()
    size = gather(len(message))[0]
    packet = np.frombuffer(message[:size].ljust(size), np.uint8)
    return json.loads(np.asarray(multihost_utils.broadcast_one_to_all(packet), np.uint8).tobytes())


def gather(value: Any) -> list[Any]:
    """Every process's `value`, which must be JSON, in their order."""
    if jax.process_count() == 1:
        return [value]
    from jax.experimental import multihost_utils

    await_turn()
    message, room = json.dumps(value).encode(), _SHORT_MESSAGE
    while True:
        packet = len(message).to_bytes(4) + message[:room].ljust(room)
        packets = [row.tobytes() for row in multihost_utils.process_allgather(np.frombuffer(packet, np.uint8))]
        if (longest := max(int.from_bytes(packet[:4]) for packet in packets)) <= room:
            return [json.loads(packet[4:]) for packet in packets]
        room = 4 ** -(-longest.bit_length() // 2)  # few sizes, since each is compiled


def agreed[T](action: Callable[[], T]) -> T:
    """Run `action`. If it fails on any process it fails on all, so that none is left waiting for another."""
    if jax.process_count() == 1:
        return action()
    try:
        result = action()
    except Exception as error:
        gather([type(error).__name__, str(error) if isinstance(error, Error) else summary(error)])
        vars(error)[_AGREED] = True
        raise
    for process, failure in enumerate(gather(None)):
        if failure:
            kind = getattr(errors, failure[0]) if failure[0] in errors.__all__ else TrainingError
            raise kind(f"On process {process}: {failure[1]}")
    return result


def fails_everywhere(error: BaseException) -> bool:
    """Return whether every process is raising an error at this same point, so that all can still act together.

    Our own errors come from `agreed`, or from values that all hosts share. Running out of memory does neither.
    """
    if jax.process_count() == 1 or _AGREED in vars(error):
        return True
    cause = error.__cause__
    return isinstance(error, Error) and (cause is None or fails_everywhere(cause))


def divided(work: Callable[[list[Any]], Iterable[Any]], items: Sequence[Any]) -> list[Any]:
    """`work(items)`, where each process does its share. The results must be JSON."""
    own = [items[place] for place in share(len(items))]
    return [result for part in gather(agreed(lambda: list(work(own)) if own else [])) for result in part]


def lead[T](action: Callable[[], T], meanwhile: Iterable[object] = ()) -> T | None:
    """`agreed`, for what only the first process does. `meanwhile` holds steps of it in which all must take part."""

    def act() -> T | None:
        try:
            return action() if is_first() else None
        finally:
            for _ in meanwhile if jax.process_count() > 1 else ():
                pass

    return agreed(act)
