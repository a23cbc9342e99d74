"""Saving the last step of a run that has failed, so that a resume equals an unbroken run."""

import copy
import dataclasses
import pickle
import weakref
from collections.abc import Callable
from typing import Any

import jax

from jaxrl_llm.errors import summary
from jaxrl_llm.models.network import Params
from jaxrl_llm.runs.checkpoint import Checkpoints
from jaxrl_llm.runs.logs import Logs
from jaxrl_llm.runs.recovery import Unfinished
from jaxrl_llm.runs.state import State
from jaxrl_llm.runtime import hosts
from jaxrl_llm.training.collector import Collected


def snapshot[T](value: T) -> Callable[[], T]:
    """Return a function that gives the value as it is now. Most snapshots are never read, so taking one is cheap."""
    try:
        content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)  # These bytes never leave the process's memory.
    except (pickle.PicklingError, AttributeError, TypeError):  # such as for a defaultdict of a lambda
        copied = copy.deepcopy(value)
        return lambda: copied
    return lambda: pickle.loads(content)


class SafePoint:
    """A moment from which the run can be resumed exactly.

    The host's state is copied, since collecting the next batch changes it. The arrays are too large to copy, so the
    point lasts only until an update replaces one of them.

    Attributes:
        unfinished: What is left to do of the step.
        sampler: The weights from which a missing batch is to be sampled.
    """

    def __init__(
        self, state: State, queue: list[Collected], unfinished: Unfinished | None = None, sampler: Params | None = None
    ) -> None:
        self.step = state.host.step
        self._host = snapshot(state.host)
        self.queue = list(queue)
        self.unfinished = unfinished
        self.sampler = sampler
        self._arrays = [weakref.ref(array) for array in _arrays(state)]

    def restored(self, state: State) -> State | None:
        """Return the state as it was at this point, or None if its arrays have changed since."""
        now = _arrays(state)
        if len(now) != len(self._arrays):
            return None
        if any(array.is_deleted() or array is not then() for array, then in zip(now, self._arrays, strict=True)):
            return None
        host = self._host()
        host.queue = [collected.text() for collected in self.queue]
        return dataclasses.replace(state, host=host)


def rescue(point: SafePoint | None, state: State, checkpoints: Checkpoints, logs: Logs) -> bool:
    """Save the run as it was at `point`, and return whether all its finished steps are now saved.

    It raises nothing of its own, since the error that ended the run is the one to report. Every host calls it.
    """
    if checkpoints.failed:
        return False
    try:
        if point and point.step > checkpoints.newest:
            if (restored := point.restored(state)) is None:
                message = "Step %d cannot be saved, since the next update had begun to change its weights."
                hosts.warn(message, point.step)
                return False
            if point.unfinished:
                logs.write(point.unfinished.metrics, point.unfinished.samples)
            checkpoints.save(restored, point.unfinished, point.sampler)
            checkpoints.wait()
            hosts.warn("Step %d is saved. The same command resumes from it.", point.step)
        checkpoints.wait()
    except Exception as error:
        hosts.warn("The last step could not be saved. %s", summary(error))
        return False
    return True


def _arrays(state: State) -> list[Any]:
    return jax.tree.leaves((state.params, state.optimizer, state.auxiliary))
