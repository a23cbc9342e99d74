"""The `profile` key: a trace of a few warm steps, for XProf."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import Location, bucket

_WARM_UP_STEPS = 2
_TRACED_STEPS = 3


class Profiler:
    """Traces this launch's third to fifth steps into the folder `run`, or its last step if it has fewer.

    If `run` is None, it traces nothing. `finished` is the number of steps that earlier launches took.
    """

    def __init__(self, run: Location | None, finished: int, steps: int) -> None:
        self.run = run
        self.first = min(finished + _WARM_UP_STEPS + 1, steps)
        self._scratch = ""  # The folder of the trace that is in progress, if any is.

    def __enter__(self) -> "Profiler":
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if error is None:
            self._stop()
        elif self._scratch:
            jax.profiler.stop_trace()
            shutil.rmtree(self._scratch)

    @contextlib.contextmanager
    def step(self, number: int) -> Iterator[None]:
        """Mark the block as one step, and start or stop the trace if this is the step for that."""
        if number == self.first + _TRACED_STEPS:
            self._stop()
        if self.run and number == self.first:
            scratch = tempfile.mkdtemp(prefix="jaxrl-llm-profile-")
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # An event for each call would slow the host, and bury the devices' events.
            jax.profiler.start_trace(scratch, profiler_options=options)
            self._scratch = scratch
        with jax.profiler.StepTraceAnnotation("step", step_num=number):
            yield

    def _stop(self) -> None:
        if self.run and self._scratch:
            hosts.agreed(functools.partial(self._store, self.run / f"profile/plugins/profile/step_{self.first}"))

    def _store(self, folder: Location) -> None:
        """End the trace and copy it into `folder`. XProf shows the files of one folder as the hosts of one trace."""
        scratch = Path(self._scratch)
        self._scratch = ""
        try:
            jax.profiler.stop_trace()
            (trace,) = scratch.rglob("*.xplane.pb")
            target = folder / f"process_{jax.process_index()}.xplane.pb"
            if isinstance(target, Path):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(trace, target)
            else:
                with bucket.writing(target):
                    bucket.client().put_file(str(trace), str(target))
        finally:
            shutil.rmtree(scratch)
