"""Saving the last finished step of a run that has failed, so that a resume equals an unbroken run."""

import copy
import dataclasses
import pickle
import weakref
from collections.abc import Callable

import jax

from jaxrl_llm.errors import summary
from jaxrl_llm.models.network import Params
from jaxrl_llm.runs.checkpoint import Checkpoints
from jaxrl_llm.runs.logs import Logs
from jaxrl_llm.runs.recovery import Unfinished
from jaxrl_llm.runs.state import State
from jaxrl_llm.runtime import hosts
from jaxrl_llm.training.step import Collected


class Rescue:
    """Keeps the latest point from which the run can be resumed exactly, and saves it if the run fails.

    `state` and `queue` are the loop's own, which it changes in place. A run without a folder is not `enabled`.
    """

    def __init__(self, state: State, queue: list[Collected], enabled: bool) -> None:
        self.state = state
        self.queue = queue
        self.enabled = enabled
        self.point: SafePoint | None = None

    def mark(self, unfinished: Unfinished | None = None, sampler: Params | None = None) -> None:
        """Note that a failure from here on can save the state as it is now. `SafePoint` explains the arguments."""
        if self.enabled:
            self.point = SafePoint(self.state, self.queue, unfinished, sampler)

    def save(self, checkpoints: Checkpoints, logs: Logs) -> bool:
        """Save the run as it was at the last mark, and return whether all its finished steps are now saved.

        It raises nothing of its own, since the error that ended the run is the one to report. Every host calls it.
        """
        if checkpoints.failed:
            return False
        point = self.point
        try:
            if point and point.step > checkpoints.newest:
                restored = point.restored(self.state)
                if restored is None:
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


class SafePoint:
    """A moment from which the run can be resumed exactly.

    The host's state is copied, since collecting the next batch changes it. The arrays are too large to copy, so the
    point lasts only until an update replaces one of them.

    Attributes:
        unfinished: What is left to do of the step.
        sampler: The weights from which a lagged run is to sample the batch that is missing from its queue.
    """

    def __init__(
        self, state: State, queue: list[Collected], unfinished: Unfinished | None, sampler: Params | None
    ) -> None:
        self.step = state.host.step
        self.queue = list(queue)
        self.unfinished = unfinished
        self.sampler = sampler
        self._host = snapshot(state.host)
        self._arrays = [weakref.ref(array) for array in _arrays(state)]

    def restored(self, state: State) -> State | None:
        """Return the state as it was at this point, or None if its arrays have changed since."""
        now = _arrays(state)
        if len(now) != len(self._arrays):
            return None
        if any(array.is_deleted() or array is not then() for array, then in zip(now, self._arrays, strict=True)):
            return None
        host = self._host()
        host.queue = [collected.to_json() for collected in self.queue]
        return dataclasses.replace(state, host=host)


def snapshot[T](value: T) -> Callable[[], T]:
    """Return a function that gives the value as it is now. Most snapshots are never read, so taking one is cheap."""
    try:
        content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)  # These bytes never leave the process's memory.
    except (pickle.PicklingError, AttributeError, TypeError):  # For example, a defaultdict of a lambda.
        copied = copy.deepcopy(value)
        return lambda: copied
    return lambda: pickle.loads(content)


def _arrays(state: State) -> list[jax.Array]:
    return jax.tree.leaves((state.params, state.optimizer, state.auxiliary))
