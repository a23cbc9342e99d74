"""Saves a run's state in the background, and reads its arrays back.

Orbax writes and reads the arrays, and `commits.py` turns a finished write into a checkpoint. This file also makes two
checks on the arrays: that the weights have not diverged, and that a trip to a bucket and back has not changed them.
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

import jax
import jax.numpy as jnp
import numpy as np
from orbax.checkpoint import v1 as ocp

from jaxrl_llm.errors import Error, TrainingError, summary
from jaxrl_llm.models.network import Params
from jaxrl_llm.runs import commits, folder, oom
from jaxrl_llm.runs.array_writer import orbax_context, start_writing
from jaxrl_llm.runs.recovery import EXTRAS, ArraySum, Extras, Unfinished
from jaxrl_llm.runs.state import HostState, PyTree, State
from jaxrl_llm.runtime import hosts
from jaxrl_llm.runtime.waiting import waiting_for
from jaxrl_llm.storage import Location, bucket, disk, lease

# The weights have diverged once the largest has grown by this factor since the launch. Growth counts from at least 1.
MAX_GROWTH = 1e4
SAMPLER = "sampler"  # The stored name of the weights from which a lagged run's missing batch is to be sampled.
_FLATTENED = ("optimizer", "auxiliary")  # The fields of `State` that are stored as flat dicts of arrays.


class Checkpoints:
    """The writer of a run's checkpoints. Leaving its `with` block waits for the last save.

    Old checkpoints are removed only after `trust_newest`, so weights that have diverged never push out sound ones.

    Args:
        run: The run folder.
        keep: How many of the newest checkpoints to keep.
        flush_logs: A function that is called before each commit. It returns the log lines that could not be written.
        code: The digests of the user's functions.
    """

    def __init__(
        self, run: Location, keep: int, flush_logs: Callable[[], dict[str, list[str]]], code: dict[str, str]
    ) -> None:
        self.run = run
        self.keep = keep
        self.flush_logs = flush_logs
        self.code = code
        self.newest = 0  # The step of the newest checkpoint, which may still be being written.
        self.failed = False  # Whether a save has failed.
        self._best: int | None = None  # The best step, as of the newest checkpoint.
        self._trusted = False
        self._pruned = False
        self._largest_at_launch = 0.0
        self._saving: futures.Future[None] | None = None
        hosts.lead(self._clear_drafts)
        self._config = hosts.lead(lambda: folder.read(run / folder.CONFIG)) or b""

    def __enter__(self) -> "Checkpoints":
        # The filter is never removed, because the threads of a failed save outlast this block.
        logging.getLogger("absl").addFilter(_should_log)
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if error is None:
            self.wait()
        elif self._saving and self._saving.exception():  # The error to report is the one that ended the run.
            self._abandon_save()

    def try_writing(self) -> None:
        """Write and remove a trial file as each host would a checkpoint, so that a failure costs no training."""
        trial = commits.draft(self.run, 0)
        if isinstance(trial, Path):
            hosts.agreed(functools.partial(self._try_on_disk, trial.with_name(f"{trial.name}-{jax.process_index()}")))
            return
        hosts.lead(lambda: lease.confirm(self.run))
        with self._explaining_write_errors():
            start_writing(trial, {"trial": {"array": np.zeros(1)}})()
        hosts.lead(self._clear_drafts)

    def _try_on_disk(self, trial: Path) -> None:
        with self._explaining_write_errors():
            trial.mkdir(parents=True, exist_ok=True)
            try:
                disk.write(trial / "trial", b"trial")
            finally:
                shutil.rmtree(trial)

    def start_from(self, state: State) -> None:
        """Record the state that this launch begins with, against which divergence is measured."""
        self._note_newest(state.host)
        self._largest_at_launch = largest_weight(state)

    def trust_newest(self) -> None:
        """Record that the newest checkpoint's weights work, which allows older checkpoints to be removed."""
        self._trusted = True

    def save(self, state: State, unfinished: Unfinished | None = None, sampler: Params | None = None) -> None:
        """Wait until the previous save is committed, then start to save `state` in the background.

        Args:
            state: The state to save.
            unfinished: The step's log lines so far, if the step made its update and then failed.
            sampler: The weights from which a resume must sample the batch that a lagged run is missing.
        """
        host = state.host
        arrays = stored_trees(state) | ({SAMPLER: sampler} if sampler else {})
        host_json = json.dumps({"format": folder.FORMAT} | dataclasses.asdict(host)).encode()
        self.wait()
        check_not_diverged(state, self._largest_at_launch)
        hosts.lead(lambda: lease.confirm(self.run))
        # A bucket's own checksums cover the bytes that arrived, and Orbax does not compare them with what it sent.
        extras = Extras(self.code, unfinished, sums={} if isinstance(self.run, Path) else array_sums(arrays))
        try:
            if isinstance(self.run, Path):  # On a completely full disk, Orbax would print a page of tracebacks.
                self.try_writing()
            with self._explaining_write_errors():
                if host.step == self.newest:
                    hosts.lead(lambda: commits.make_room(self.run, host.step))
                wait_for_arrays = start_writing(commits.draft(self.run, host.step), arrays)
        except Error:
            self._abandon_save()
            raise
        self._note_newest(host)
        self._saving = futures.Future()
        arguments = (self._saving, wait_for_arrays, host.step, host_json, extras)
        threading.Thread(target=self._commit_when_written, args=arguments, name="checkpoint", daemon=True).start()

    def _note_newest(self, host: HostState) -> None:
        self.newest = host.step
        self._best = host.best["step"] if host.best else None
        self._trusted = False
        self._pruned = False

    def check(self) -> None:
        """Raise on every host if the current save has failed on any host. Do not wait for the save.

        Once the newest checkpoint is committed and trusted, this also removes the old checkpoints.
        """
        saving = self._saving
        if saving:
            try:
                ended = hosts.agreed(lambda: saving.done() and saving.result() is None)
            except Exception:
                self._abandon_save()
                raise
            self._saving = None if all(hosts.gather(ended)) else saving
        if self._trusted and not self._pruned and not self._saving:
            self._pruned = True
            hosts.lead(self._prune)

    def _prune(self) -> None:
        with self._explaining_write_errors():
            commits.prune(self.run, self.keep, self._best)

    def wait(self) -> None:
        """Wait for the current save. It polls, because inside Orbax a host would wait long for a failed host."""
        self.check()
        if not self._saving:
            return
        with waiting_for(f"the checkpoint of step {self.newest} to be written", may_abandon=False):
            while self._saving:
                futures.wait([self._saving], timeout=1)
                self.check()

    def _commit_when_written(
        self,
        saving: futures.Future[None],
        wait_for_arrays: Callable[[], object],
        step: int,
        host_json: bytes,
        extras: Extras,
    ) -> None:
        """Wait for Orbax, flush the logs and commit. This runs in a thread, and reports through `saving`."""
        try:
            with self._explaining_write_errors():
                wait_for_arrays()
                if hosts.is_first():
                    extras_json = dataclasses.replace(extras, unwritten=self.flush_logs()).encode()
                    files = {commits.HOST: host_json, EXTRAS: extras_json, folder.CONFIG: self._config}
                    commits.commit(self.run, step, files)
            saving.set_result(None)
        except BaseException as error:
            saving.set_exception(error)

    def _abandon_save(self) -> None:
        """Mark the save as failed, and remove its draft from a local disk, which the draft may have filled.

        In a bucket the draft may belong to a newer run by now, so it is left for a resume to remove.
        """
        self._saving = None
        self.failed = True
        if isinstance(self.run, Path) and hosts.is_first():
            self._clear_drafts()

    def _clear_drafts(self) -> None:
        with self._explaining_write_errors():
            commits.clear_drafts(self.run)

    @contextlib.contextmanager
    def _explaining_write_errors(self) -> Iterator[None]:
        """Turn a failure to write into a `TrainingError` that says how to resume."""
        try:
            yield
        except Exception as error:  # TensorStore and the buckets' clients raise many kinds of error.
            if isinstance(error, Error) or oom.shortage(error):
                raise
            if isinstance(self.run, Path):
                fix = "Free some space" if disk.why_full(error) else "Check the folder and its permissions"
                steps = folder.saved_steps(self.run)
                resume_point = f" from step {steps[-1]}" if steps else " from the start"
            else:
                fix = bucket.WRITE_ACCESS
                resume_point = ""
            raise TrainingError(
                f"A checkpoint could not be written to {self.run / 'checkpoints'} ({_reason(error)}). Any earlier "
                f"ones are intact. {fix}, then run the same command to resume{resume_point}."
            ) from error


def stored_trees(state: State) -> dict[str, Params]:
    """Return the state's arrays as a checkpoint names them."""
    trees = {"params": state.params} | {name: _flatten(getattr(state, name)) for name in _FLATTENED}
    return {name: tree for name, tree in trees.items() if tree}


def stored_shapes(run: Location, step: int) -> dict[str, PyTree]:
    """Return a checkpoint's trees with a record in place of each array, which has its `shape`. No array is read."""
    path = commits.checkpoint_folder(run, step)
    with _explaining_load_errors(path), orbax_context():
        return dict(ocp.checkpointables_metadata(path).metadata)


def read_part(run: Location, step: int, name: str, abstract: Params) -> Params:
    """Return the arrays that `abstract` names of one of a checkpoint's trees, which may hold other arrays too."""
    return _load(run, step, {name: abstract}, partial=True)[name]


def restore(run: Location, abstract: State) -> State:
    """Return the state at step `abstract.host.step`, sharded as `abstract` is, whatever mesh it was saved from.

    `abstract.host` must be the checkpoint's own host state. It is passed on unchanged.
    """
    loaded = _load(run, abstract.host.step, stored_trees(abstract))

    def unflatten(name: str) -> PyTree:
        def array_at(path: tuple[object, ...], leaf: jax.ShapeDtypeStruct) -> PyTree:
            return loaded[name][stored_name(path)] if leaf.size else _empty_array(leaf)

        return jax.tree.map_with_path(array_at, getattr(abstract, name))

    return dataclasses.replace(abstract, params=loaded["params"], **{name: unflatten(name) for name in _FLATTENED})


def read_params(run: Location, step: int, abstract: Params) -> Params:
    """Return a checkpoint's trained weights, with the shapes, dtypes and shardings of `abstract`."""
    return _load(run, step, {"params": abstract})["params"]


def read_sampler(run: Location, step: int, abstract: Params) -> Params:
    """Return the weights from which a lagged run's missing batch is to be sampled, sharded as `abstract` is."""
    return _load(run, step, {SAMPLER: abstract})[SAMPLER]


def _load(run: Location, step: int, abstract: dict[str, Params], partial: bool = False) -> dict[str, Params]:
    """Load the named trees of a checkpoint, and compare them with any checksums that were taken before the upload."""
    path = commits.checkpoint_folder(run, step)
    context = orbax_context()
    context.pytree.loading.partial_load = partial
    with _explaining_load_errors(path), context:
        arrays: dict[str, Params] = ocp.load_checkpointables(path, abstract)
    sent = hosts.agreed(lambda: Extras.read(run, step).sums)
    if sent:
        for name, (dtype, total) in array_sums(arrays).items():
            if name in sent and sent[name][0] == dtype and sent[name][1] != total:
                raise Error(
                    f"In the checkpoint {path}, {name} does not match its checksum: it was damaged on its way to or "
                    "from the bucket. Try again. If that fails too, move the checkpoint out of its folder, and the "
                    "one before it will be used."
                )
    return arrays


@contextlib.contextmanager
def _explaining_load_errors(path: Location) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore raise many kinds of error.
        raise Error(
            f"The checkpoint {path} is not damaged, but cannot be loaded ({_reason(error)}). Check the connection to "
            "it, and that the model and the optimizer's version are those that it was written with."
        ) from error


def largest_weight(state: State) -> float:
    """Return the largest magnitude in all the trained weights, or infinity if one is not finite."""
    others = [state.auxiliary[name]["params"] for name in ("critic", "rater") if name in state.auxiliary]
    return max(float(_largest(params)) for params in (state.params, *others))


def check_not_diverged(state: State, largest_at_launch: float) -> None:
    """Raise `TrainingError` if a weight is not finite, or has grown by more than `MAX_GROWTH` since the launch."""
    largest = largest_weight(state)
    if math.isinf(largest) or largest > MAX_GROWTH * max(largest_at_launch, 1.0):
        symptom = "some are not finite" if math.isinf(largest) else f"one has grown to {largest:.2g}"
        raise TrainingError(
            f"The weights have diverged by step {state.host.step}: {symptom}. They were not saved, and any earlier "
            "checkpoints are intact. Fork the run from an earlier checkpoint, with a lower optimizer.learning_rate."
        )


@jax.jit
def _largest(params: Params) -> jax.Array:
    """Return the largest magnitude as a scalar. NaN counts as infinity."""
    leaves = jax.tree.leaves(params)
    maxima = [jnp.where(jnp.isfinite(leaf), jnp.abs(leaf), jnp.inf).max(initial=0) for leaf in leaves]
    return jnp.stack(maxima).max()


def array_sums(arrays: PyTree) -> dict[str, ArraySum]:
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
    by_device: dict[object, list[tuple[int, jax.Array]]] = {}
    for index, array in enumerate(arrays):
        for shard in (shard for shard in array.addressable_shards if shard.replica_id == 0):
            if array.sharding.memory_kind == shard.device.default_memory().kind:
                by_device.setdefault(shard.device, []).append((index, shard.data))
            else:  # It is offloaded, and the device may have no room for it.
                bits = np.asarray(shard.data).reshape(-1).view(_unsigned_dtype(array))
                totals[index] += int(bits.sum(dtype=np.uint32))
    groups = list(by_device.values())
    results = jax.device_get([_sum_bits([data for _, data in group]) for group in groups])
    for group, sums in zip(groups, results, strict=True):
        for (index, _), total in zip(group, sums, strict=True):
            totals[index] += int(total)
    return totals


@jax.jit
def _sum_bits(shards: list[jax.Array]) -> jax.Array:
    """Return, for each of N shards, the sum of its bits modulo 2**32, as [N] uint32."""
    numbers = [shard.astype(jnp.uint8) if shard.dtype == bool else shard for shard in shards]
    bits = (jax.lax.bitcast_convert_type(shard, _unsigned_dtype(shard)) for shard in numbers)
    return jnp.stack([shard.sum(dtype=jnp.uint32) for shard in bits])


def _unsigned_dtype(array: jax.Array) -> np.dtype[np.unsignedinteger]:
    """Return the unsigned integer dtype, of at most 32 bits, as which an array's bits are summed."""
    return np.dtype(f"u{min(array.dtype.itemsize, 4)}")


def _should_log(record: logging.LogRecord) -> bool:
    """Return False for the traceback that Orbax logs at each write to a full disk, which would bury our message."""
    error = record.exc_info and record.exc_info[1]
    return not (error and disk.why_full(error) and "orbax" in record.pathname)


def _reason(error: Exception) -> str:
    """Return the root cause in brief. Orbax's own errors spell out the whole state."""
    return disk.why_full(error) or summary(list(disk.causes(error))[-1])[:300]


def stored_name(path: tuple[object, ...]) -> str:
    """Return the name under which a checkpoint stores the array at a path in the optimizer's or the auxiliary state."""
    return jax.tree_util.keystr(path, simple=True, separator="-") or "state"


def _flatten(tree: PyTree) -> Params:
    """Return the arrays by name, so that no Optax class is stored. Leave out empty arrays, which Orbax refuses."""
    return {stored_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree) if leaf.size}


def _empty_array(leaf: jax.ShapeDtypeStruct) -> jax.Array:
    return jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding)
