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

_COLD, _TRACED = 2, 3  # steps


class Profile:
    """Of this process's third to fifth steps or, in a run too short for that, its last. Without `run`, of none."""

    def __init__(self, run: Location | None, finished: int, steps: int) -> None:
        self.run, self.first, self._scratch = run, min(finished + _COLD + 1, steps), ""

    def __enter__(self) -> "Profile":
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if error is None:
            self._stop()
        elif self._scratch:
            jax.profiler.stop_trace()
            shutil.rmtree(self._scratch)

    @contextlib.contextmanager
    def step(self, number: int) -> Iterator[None]:
        if number == self.first + _TRACED:
            self._stop()
        if self.run and number == self.first:
            options, scratch = jax.profiler.ProfileOptions(), tempfile.mkdtemp(prefix="jaxrl-llm-profile-")
            options.python_tracer_level = 0  # an event for each call would slow the host, and bury the devices' events
            jax.profiler.start_trace(scratch, profiler_options=options)
            self._scratch = scratch
        with jax.profiler.StepTraceAnnotation("step", step_num=number):
            yield

    def _stop(self) -> None:
        if self.run and self._scratch:
            hosts.agreed(functools.partial(self._keep, self.run / f"profile/plugins/profile/step_{self.first}"))

    def _keep(self, session: Location) -> None:
        """XProf takes the files of one folder for the hosts of one session."""
        scratch, self._scratch = Path(self._scratch), ""
        try:
            jax.profiler.stop_trace()
            (trace,), target = scratch.rglob("*.xplane.pb"), session / f"process_{jax.process_index()}.xplane.pb"
            if isinstance(target, Path):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(trace, target)
            else:
                with bucket.writing(target):
                    bucket.client().put_file(str(trace), str(target))
        finally:
            shutil.rmtree(scratch)
