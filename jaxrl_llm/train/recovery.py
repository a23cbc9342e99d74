"""Which checkpoint a run resumes from, or a model is loaded from, when some may be damaged."""

import functools
import json
from collections.abc import Callable

from jaxrl_llm import hosts
from jaxrl_llm.errors import ConfigError, Error, suggest
from jaxrl_llm.storage import Location
from jaxrl_llm.train import commits, folder
from jaxrl_llm.train.extras import EXTRAS
from jaxrl_llm.train.state import HostState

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
