"""What a checkpoint holds beside the run's state, for the launch that resumes from it.

Which checkpoint a run resumes from, or a model is loaded from, when some may be damaged.
"""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any

from jaxrl_llm.errors import ConfigError, Error, suggest
from jaxrl_llm.runs import commits, folder
from jaxrl_llm.runs.state import HostState
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import Location

EXTRAS = "extras.json"  # Checkpoints of format 1 have none.


@dataclasses.dataclass(frozen=True)
class Unfinished:
    """A step that made its update and then failed. A resume does the rest of it.

    Attributes:
        metrics: The step's line so far.
        samples: Its lines of samples.jsonl.
        kernels: Set if the batch that a lag samples ahead is missing: the kernels' state before the update. The
            checkpoint then also holds the weights that the batch is to be sampled from.
    """

    metrics: dict[str, Any]
    samples: list[dict[str, Any]]
    kernels: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Extras:
    """The content of a checkpoint's extras.json.

    Attributes:
        code: A digest of each of the user's functions, as they were when the step ran.
        unfinished: What is left to do of the checkpoint's step.
        unwritten: For each log, the lines that could not be written to it.
        sums: In a bucket, the dtype and checksum that each array had before it was sent.
    """

    code: dict[str, str] = dataclasses.field(default_factory=dict)
    unfinished: Unfinished | None = None
    unwritten: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    sums: dict[str, list[Any]] = dataclasses.field(default_factory=dict)

    def encode(self) -> bytes:
        content = dataclasses.asdict(self)
        if self.unfinished:  # As the log would have them, which is without secrets.
            content["unfinished"]["samples"] = [json.loads(folder.json_line(line)) for line in self.unfinished.samples]
        return json.dumps(content, default=folder.plain).encode()

    @classmethod
    def read(cls, run: Location, step: int) -> "Extras":
        found = json.loads(folder.read(commits.home(run, step) / EXTRAS) or "{}")
        if found.get("unfinished"):
            found["unfinished"] = Unfinished(**found["unfinished"])
        return cls(**found)

    def edited(self, code: dict[str, str]) -> list[str]:
        """Return the names of the functions whose digest in `code` is not the one that the step ran with."""
        return edited(self.code, code)


def edited(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """Return the names of the functions whose code or arguments differ."""
    return _differing(old, new, 1)


def warn_of_other_values(old: dict[str, str], new: dict[str, str], when: str) -> None:
    """Name the unedited functions that read other values than `when`. A timestamp and a threshold look alike here."""
    if names := [name for name in _differing(old, new, 2) if name not in edited(old, new)]:
        message = (
            "The code of %s is the same, but a value that it reads is not what it was when %s. That work is kept. If "
            "the value changes what is learned, choose another output folder."
        )
        hosts.warn(message, " and ".join(names), when)


def _differing(old: dict[str, str], new: dict[str, str], part: int) -> list[str]:
    """Compare one part of digests, which read PYTHON:CODE:VALUES. Those of two versions of Python do not compare."""
    pairs = {name: (old[name].split(":"), new[name].split(":")) for name in new if name in old}
    return [name for name, (a, b) in pairs.items() if a[0] == b[0] and len(a) == len(b) and a[part] != b[part]]


_WEIGHTS = (commits.HOST, EXTRAS, "params/", "_CHECKPOINT_METADATA", "orbax.checkpoint", "commit_success.txt")


def resume_point(run: Location) -> HostState | None:
    """That of the newest sound checkpoint, if there is any. Newer ones are set aside. Every host calls it."""
    if not (steps := _agreed_steps(run)):
        return None
    step, flaws = _newest_sound(run, steps, functools.partial(_agreed_damage, run, needed=commits.EVERYTHING))
    host = hosts.agreed(lambda: read_host(run, step))

    def fall_back() -> None:
        folder.measure_logs(run, step)  # a damaged line should not wait for the weights
        for damaged, flaw in flaws.items():
            message = "The checkpoint %s is damaged: %s. It is now %s, and the run goes back to step %d."
            hosts.warn(message, commits.home(run, damaged), flaw, commits.set_aside(run, damaged).name, step)

    hosts.lead(fall_back)
    if host.best and host.best["step"] not in steps:  # a better one replaced it, and has been lost
        hosts.warn("The best checkpoint, of step %d, is gone. The best of the coming steps is kept.", host.best["step"])
        host.best = None
    return host


def reaches_beyond(run: Location, last: int) -> int | None:
    """The newest sound checkpoint after step `last`. One host may call it alone."""
    later = [step for step in folder.saved_steps(run) if step > last]
    return next((step for step in reversed(later) if not commits.damage(run, step)), None)


def named_step(run: Location, wanted: int | str | None) -> int | None:
    """The step meant by a number or "best". None stands for the newest. No weights are read."""
    if not (steps := folder.saved_steps(run)):
        raise ConfigError(f"{run} holds no checkpoint yet. Let the run reach checkpoint.every steps.")
    choices = {str(step): step for step in steps}
    if wanted is None or str(wanted) in choices:
        return choices.get(str(wanted))
    step, flaws = _newest_sound(run, steps, functools.partial(commits.damage, run, needed=(commits.HOST,)))
    _warn_of(run, flaws, f"The best as of step {step}")
    if (best := read_host(run, step).best) and best["step"] in steps:
        choices["best"] = best["step"]
    if str(wanted) not in choices:
        raise ConfigError(f"{run} has no checkpoint {wanted!r}. {suggest(wanted, choices)}")
    return choices[str(wanted)]


def step_to_load(run: Location, named: int | None) -> int:
    """One whose weights are sound. Nothing is renamed, since the folder may be another's. Every host calls it."""
    check, step = functools.partial(_agreed_damage, run, needed=_WEIGHTS), named
    if step is None:
        step, flaws = _newest_sound(run, _agreed_steps(run), check)
        _warn_of(run, flaws, f"Step {step}")
    elif flaw := check(step):
        others = suggest("", set(folder.saved_steps(run)) - {step})
        raise Error(f"The checkpoint {commits.home(run, step)} is damaged: {flaw}. {others or 'There is no other.'}")
    hosts.agreed(functools.partial(read_host, run, step))  # which checks the format
    return step


def read_host(run: Location, step: int) -> HostState:
    host = json.loads(folder.read(commits.home(run, step) / commits.HOST))
    folder.check_format(host.pop("format"), run)
    if unknown := host.keys() - vars(HostState()).keys():
        raise ConfigError(f"{run} was saved by a newer version, which keeps {min(unknown)!r}. Upgrade jaxrl-llm.")
    return HostState(**host)


def _agreed_steps(run: Location) -> list[int]:
    return hosts.gather(hosts.lead(lambda: folder.saved_steps(run)))[0]


def _agreed_damage(run: Location, step: int, needed: tuple[str, ...]) -> str | None:
    """Each host reads a share of the files."""
    return next(filter(None, hosts.gather(hosts.agreed(lambda: commits.damage(run, step, needed, hosts.share)))), None)


def _newest_sound(run: Location, steps: list[int], check: Callable[[int], str | None]) -> tuple[int, dict[int, str]]:
    """The newest step in which `check` finds nothing, and what it found in the newer ones."""
    flaws: dict[int, str] = {}
    for step in reversed(steps):
        if not (flaw := check(step)):
            return step, flaws
        flaws[step] = flaw
    raise Error(
        f"Every checkpoint in {run / 'checkpoints'} is damaged:\n"
        + "".join(f"  step {step}: {flaw}\n" for step, flaw in flaws.items())
        + "They and the logs were left as they are. Restore one from a copy, or train again in another output folder."
    )


def _warn_of(run: Location, flaws: dict[int, str], substitute: str) -> None:
    for step, flaw in flaws.items():
        hosts.warn("The checkpoint %s is damaged: %s. %s is used instead.", commits.home(run, step), flaw, substitute)
