"""Checks of a checkpoint's arrays: that the weights have not diverged, and that they travelled unchanged.

Saving a run's state in the background, and reading its arrays back. Orbax handles those.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import math
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from orbax.checkpoint import v1 as ocp

from jaxrl_llm.errors import Error, TrainingError, summary
from jaxrl_llm.models.network import Params
from jaxrl_llm.runs import commits, folder, oom
from jaxrl_llm.runs.recovery import EXTRAS, Extras, Unfinished
from jaxrl_llm.runs.state import HostState, State
from jaxrl_llm.runtime import hosts
from jaxrl_llm.runtime.waiting import waiting_for
from jaxrl_llm.storage import Location, bucket, disk, lease

MOST_GROWTH = 1e4  # of the largest weight since the launch, or since it was 1 if it was less


def largest_weight(state: State) -> float:
    """Return the largest magnitude in all the trained weights, or infinity if one is not finite."""
    others = [state.auxiliary[name]["params"] for name in ("critic", "rater") if name in state.auxiliary]
    return max(float(_largest(params)) for params in (state.params, *others))


def check_not_diverged(state: State, largest_at_launch: float) -> None:
    largest = largest_weight(state)
    if math.isinf(largest) or largest > MOST_GROWTH * max(largest_at_launch, 1.0):
        found = "some are not finite" if math.isinf(largest) else f"one has grown to {largest:.2g}"
        raise TrainingError(
            f"The weights have diverged by step {state.host.step}: {found}. They were not saved, and any earlier "
            "checkpoints are intact. Start a new run from one, with a lower optimizer.learning_rate."
        )


@jax.jit
def _largest(params: Any) -> jax.Array:
    each = [jnp.where(jnp.isfinite(x), jnp.abs(x), jnp.inf).max(initial=0) for x in jax.tree.leaves(params)]
    return jnp.stack(each).max()


def array_sums(arrays: Any) -> dict[str, list[Any]]:
    """Return each array's dtype and the sum of its bits, which is the same on any mesh. Every host calls it."""
    leaves = {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(arrays)
        if not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    }
    by_host = hosts.gather(_sums_on_this_host(list(leaves.values())))
    return {
        name: [leaf.dtype.name, sum(parts) % 2**32]
        for (name, leaf), *parts in zip(leaves.items(), *by_host, strict=True)
    }


def _sums_on_this_host(arrays: list[jax.Array]) -> list[int]:
    """Sum each shard where it is, with one call for each device, since the arrays may be on several meshes."""
    totals = [0] * len(arrays)
    by_device: dict[Any, list[tuple[int, jax.Array]]] = {}
    for place, array in enumerate(arrays):
        for shard in (shard for shard in array.addressable_shards if shard.replica_id == 0):
            if array.sharding.memory_kind == shard.device.default_memory().kind:
                by_device.setdefault(shard.device, []).append((place, shard.data))
            else:  # It is offloaded, and the device may have no room for it.
                bits = np.asarray(shard.data).reshape(-1).view(_bits_of(array))
                totals[place] += int(bits.sum(dtype=np.uint32))
    groups = list(by_device.values())
    results = jax.device_get([_sums([data for _, data in group]) for group in groups])
    for group, sums in zip(groups, results, strict=True):
        for (place, _), total in zip(group, sums, strict=True):
            totals[place] += int(total)
    return totals


@jax.jit
def _sums(shards: list[jax.Array]) -> jax.Array:
    numbers = [shard.astype(jnp.uint8) if shard.dtype == bool else shard for shard in shards]
    return jnp.stack([jax.lax.bitcast_convert_type(x, _bits_of(x)).sum(dtype=jnp.uint32) for x in numbers])


def _bits_of(array: jax.Array) -> np.dtype[Any]:
    return np.dtype(f"u{min(array.dtype.itemsize, 4)}")


_FLAT = ("optimizer", "auxiliary")
SAMPLER = "sampler"  # the weights that a lag's missing batch is to be sampled from


class Checkpoints:
    """The writer. Leaving its `with` block waits for the last save.

    Old checkpoints are removed only after `trust_newest`, so weights that have diverged never push out sound ones.

    Args:
        run: The run folder.
        keep: How many of the newest checkpoints to keep.
        flush_logs: Is called before each commit, and returns the lines that could not be written.
        code: The digests of the user's functions.
    """

    def __init__(
        self, run: Location, keep: int, flush_logs: Callable[[], dict[str, list[str]]], code: dict[str, str]
    ) -> None:
        self.run, self.keep, self.flush_logs, self.code = run, keep, flush_logs, code
        self.newest = 0  # the step of the newest checkpoint, which may still be being written
        self.failed = False  # whether a save has
        self._best: int | None = None  # as of that checkpoint
        self._trusted = self._pruned = False
        self._largest_at_launch = 0.0
        self._saving: futures.Future[None] | None = None
        hosts.lead(self._clear_drafts)
        self._config = hosts.lead(lambda: folder.read(run / folder.CONFIG)) or b""

    def __enter__(self) -> "Checkpoints":
        logging.getLogger("absl").addFilter(_is_unexplained)  # for good, since a failed save's threads outlast it
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if error is None:
            self.wait()
        elif self._saving and self._saving.exception():  # the error that ended the run is the one to report
            self._give_up()

    def try_writing(self) -> None:
        """Write and remove a trial file as each host would a checkpoint, so that a failure costs no training."""
        trial = commits.draft(self.run, 0)
        if isinstance(trial, Path):
            hosts.agreed(functools.partial(self._try_on_disk, trial.with_name(f"{trial.name}-{jax.process_index()}")))
            return
        hosts.lead(lambda: lease.confirm(self.run))
        with self._writing(), _context():
            ocp.save_checkpointables(trial, {"trial": {"array": np.zeros(1)}})
        hosts.lead(self._clear_drafts)

    def _try_on_disk(self, trial: Path) -> None:
        with self._writing():
            trial.mkdir(parents=True, exist_ok=True)
            try:
                disk.write(trial / "trial", b"trial")
            finally:
                shutil.rmtree(trial)

    def start_from(self, state: State) -> None:
        """Note the state that this launch begins with."""
        self._note_newest(state.host)
        self._largest_at_launch = largest_weight(state)

    def trust_newest(self) -> None:
        """Note that the newest checkpoint's weights work, which lets older checkpoints go."""
        self._trusted = True

    def save(self, state: State, unfinished: Unfinished | None = None, sampler: Params | None = None) -> None:
        """Start saving, once the save before is on record. The last two arguments are those of a `SafePoint`."""
        host = state.host
        arrays = {"params": state.params, SAMPLER: sampler} | {name: _flat(getattr(state, name)) for name in _FLAT}
        arrays = {name: tree for name, tree in arrays.items() if tree}
        content = json.dumps({"format": folder.FORMAT} | dataclasses.asdict(host)).encode()
        self.wait()
        check_not_diverged(state, self._largest_at_launch)
        hosts.lead(lambda: lease.confirm(self.run))
        # A bucket's own checksums are of what arrived, and Orbax does not compare them with what it sent.
        extras = Extras(self.code, unfinished, sums={} if isinstance(self.run, Path) else array_sums(arrays))
        try:
            if isinstance(self.run, Path):  # On a disk that is quite full, Orbax would print a page of tracebacks.
                self.try_writing()
            with self._writing(), _context():
                if host.step == self.newest:
                    hosts.lead(lambda: commits.make_room(self.run, host.step))
                response = ocp.save_checkpointables_async(commits.draft(self.run, host.step), arrays)
        except Error:
            self._give_up()
            raise
        self._note_newest(host)
        self._saving = futures.Future()
        arguments = self._saving, response, host.step, content, extras
        threading.Thread(target=self._finish, args=arguments, name="checkpoint", daemon=True).start()

    def _note_newest(self, host: HostState) -> None:
        self.newest = host.step
        self._best = host.best["step"] if host.best else None
        self._trusted = self._pruned = False

    def check(self) -> None:
        """Raise, on every host, if the save that is under way has failed on one. It does not wait."""
        if saving := self._saving:
            try:
                ended = hosts.agreed(lambda: saving.done() and saving.result() is None)
            except Exception:
                self._give_up()
                raise
            self._saving = None if all(hosts.gather(ended)) else saving
        if self._trusted and not self._pruned and not self._saving:
            self._pruned = True
            hosts.lead(self._prune)

    def _prune(self) -> None:
        with self._writing():
            commits.prune(self.run, self.keep, self._best)

    def wait(self) -> None:
        """Wait for the save, in short spells, since inside Orbax a host would wait long for one that has failed."""
        self.check()
        if not self._saving:
            return
        with waiting_for(f"the checkpoint of step {self.newest} to be written", may_abandon=False):
            while self._saving:
                futures.wait([self._saving], timeout=1)
                self.check()

    def _finish(self, saving: futures.Future[None], response: Any, step: int, host: bytes, extras: Extras) -> None:
        try:
            with self._writing():
                response.result()
                if hosts.is_first():
                    content = dataclasses.replace(extras, unwritten=self.flush_logs()).encode()
                    commits.commit(self.run, step, {commits.HOST: host, EXTRAS: content, folder.CONFIG: self._config})
            saving.set_result(None)
        except BaseException as error:
            saving.set_exception(error)

    def _give_up(self) -> None:
        """Half a save must not keep a disk full. In a store it may be a newer run's by now, so a resume removes it."""
        self._saving = None
        self.failed = True
        if isinstance(self.run, Path) and hosts.is_first():
            self._clear_drafts()

    def _clear_drafts(self) -> None:
        with self._writing():
            commits.clear_drafts(self.run)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore and a store's clients raise many kinds
            if isinstance(error, Error) or oom.shortage(error):
                raise
            fix, steps = bucket.WRITE_ACCESS, None
            if isinstance(self.run, Path):
                fix = "Free some space" if disk.why_full(error) else "Check the folder and its permissions"
                steps = folder.saved_steps(self.run)
            point = "" if steps is None else f" from step {steps[-1]}" if steps else " from the start"
            raise TrainingError(
                f"A checkpoint could not be written to {self.run / 'checkpoints'} ({_reason(error)}). Any earlier "
                f"ones are intact. {fix}, then run the same command to resume{point}."
            ) from error


def restore(run: Location, abstract: State) -> State:
    """The whole state, placed as the abstract one says, on whatever mesh it was saved. Its `host` is the saved one."""
    flat = {name: _flat(getattr(abstract, name)) for name in _FLAT}
    items = _load(run, abstract.host.step, {"params": abstract.params} | {k: v for k, v in flat.items() if v})

    def restored(name: str) -> Any:
        return jax.tree.map_with_path(
            lambda path, leaf: items[name][_name(path)] if leaf.size else _empty(leaf), getattr(abstract, name)
        )

    return dataclasses.replace(abstract, params=items["params"], **{name: restored(name) for name in _FLAT})


def read_params(run: Location, step: int, abstract: Params) -> Params:
    return _load(run, step, {"params": abstract})["params"]


def read_sampler(run: Location, step: int, like: Params) -> Params:
    """Return the weights that a lag's missing batch is to be sampled from, placed as `like` is."""
    abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), like)
    sampler: Params = _load(run, step, {SAMPLER: abstract})[SAMPLER]
    return sampler


def _load(run: Location, step: int, abstract: dict[str, Any]) -> dict[str, Any]:
    path = commits.home(run, step)
    try:
        arrays: dict[str, Any] = ocp.load_checkpointables(path, abstract)
    except Exception as error:  # Orbax and TensorStore raise many kinds
        raise Error(
            f"The checkpoint {path} is not damaged, but cannot be loaded ({_reason(error)}). Check the connection to "
            "it, and that the model and the optimizer's version are those that it was written with."
        ) from error
    if sent := hosts.agreed(lambda: Extras.read(run, step).sums):
        for name, (dtype, total) in array_sums(arrays).items():
            if name in sent and sent[name][0] == dtype and sent[name][1] != total:
                raise Error(
                    f"In the checkpoint {path}, {name} does not match its checksum: it was damaged on its way to or "
                    "from the bucket. Try again. If that fails too, move the checkpoint out of its folder, and the "
                    "one before it will be used."
                )
    return arrays


def _context() -> ocp.Context:
    context = ocp.Context()
    context.asynchronous.create_directories_asynchronously = False  # or a failure there is a long wait
    return context


def _is_unexplained(record: logging.LogRecord) -> bool:
    """Orbax logs a traceback for each write that meets a full disk, which would bury our own message."""
    error = record.exc_info and record.exc_info[1]
    return not (error and disk.why_full(error) and "orbax" in record.pathname)


def _reason(error: Exception) -> str:
    """Orbax's own errors spell out the whole state."""
    return disk.why_full(error) or summary(list(disk.causes(error))[-1])[:300]


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="-") or "state"


def _flat(tree: Any) -> dict[str, Any]:
    """The arrays by name, so that the format holds none of Optax's classes. Orbax refuses empty ones."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree) if leaf.size}


def _empty(leaf: jax.ShapeDtypeStruct) -> jax.Array:
    return jax.numpy.zeros(leaf.shape, leaf.dtype, device=leaf.sharding)
