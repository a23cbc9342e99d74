"""Grouping the runs that differ only in their seed, and naming each group by the settings that tell it apart."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxrl_llm.report.curves import MetricsLog
from jaxrl_llm.report.discovery import FoundRun, flat_settings
from jaxrl_llm.report.run_logs import shown
from jaxrl_llm.runs.folder import open_file
from jaxrl_llm.storage import Location

# The keys that change what is logged, where it is kept or how fast it is computed, but no score beyond its rounding.
NO_EFFECT = (
    *("output", "checkpoint", "log", "profile", "eval.every", "eval.batch_size", "eval.results"),
    *("mesh", "rollout.mesh", "rollout.devices", "rollout.slots", "rollout.cache_tokens"),
    *("microbatch_tokens", "offload", "model.attention", "model.remat", "reference.attention"),
    *("judge.concurrency", "judge.retries", "judge.api_key_env", "episode.threads", "data.cache"),
)
_DIGESTS = ("record.data", "record.code")  # They tell apart runs whose rows or code differ under the same names.
_FORK = "fork"  # The made-up setting that says where a fork branched off.
_KEYS_IN_A_NAME = 3  # A name has more only if it needs them to be unique.
_LONGEST_VALUE = 60  # In characters, in a name.

Settings = Mapping[str, str]  # Values as text, by dotted key.


class Fork(NamedTuple):
    """Where a run branched off from another."""

    step: int
    path: str  # The parent's folder, as the fork recorded it.
    parent: str | None  # The parent's name, if it is among the runs.


@dataclasses.dataclass(frozen=True, eq=False)
class LoggedRun:
    """A run, with its settings and its metrics."""

    name: str
    folder: Location
    settings: Settings
    metrics: MetricsLog
    fork: Fork | None

    @property
    def seed(self) -> str:
        """Return the run's seed, as text."""
        return self.settings.get("seed", "0")

    @property
    def step(self) -> int:
        """Return the last step that the run has logged."""
        return int(self.metrics.steps.max(initial=0))

    @property
    def is_finished(self) -> bool:
        """Return whether the run has reached the step that its config asks for."""
        planned = self.settings.get("steps", "")
        return not planned.isdecimal() or self.step >= int(planned)


class SeedGroup(NamedTuple):
    """Runs that differ only in their seed."""

    name: str
    runs: list[LoggedRun]  # One for each seed, in the order of the seeds.
    repeats: list[LoggedRun]  # Further runs of those seeds. A run is exact, so they are no new evidence.


def read_runs(found: Mapping[str, FoundRun]) -> list[LoggedRun]:
    """Read the settings and the metrics of the runs that `find_runs` found."""
    runs = []
    for name, run in found.items():
        fork = _fork_of(run, found)
        with open_file(run.folder / "metrics.jsonl") as log:
            metrics = MetricsLog(log, fork.step if fork else -1)
        runs.append(LoggedRun(shown(name), run.folder, flat_settings(run.config), metrics, fork))
    return runs


def group_by_seed(runs: Sequence[LoggedRun]) -> list[SeedGroup]:
    """Return the groups of runs whose settings differ only in the seed, in the order of their first runs."""
    settings = _deciding_settings(runs)
    members = defaultdict[frozenset[tuple[str, str]], list[LoggedRun]](list)
    for run in runs:
        members[frozenset(settings[run.name].items())].append(run)

    names = _names([settings[alike[0].name] for alike in members.values()])
    groups = []
    for name, alike in zip(names, members.values(), strict=True):
        by_seed: dict[str, LoggedRun] = {}
        for run in sorted(alike, key=lambda run: (len(run.seed), run.seed, -run.step)):
            by_seed.setdefault(run.seed, run)
        repeats = [run for run in alike if by_seed[run.seed] is not run]
        groups.append(SeedGroup(name, list(by_seed.values()), repeats))
    return groups


def is_under(key: str, sections: Iterable[str]) -> bool:
    """Return whether a dotted key is one of `sections`, or lies inside one."""
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def _fork_of(run: FoundRun, found: Mapping[str, FoundRun]) -> Fork | None:
    """Return where a run was forked. A parent that has been moved is known by its folder's name and its start time."""
    record = run.config["record"]
    origin = record.get("parent")
    if not isinstance(origin, dict) or type(origin.get("step")) is not int or not 0 <= origin["step"] < 2**53:
        return None
    path = str(origin.get("run")).rstrip("/")
    others = {shown(name): other for name, other in found.items() if other is not run}
    in_place = [name for name, other in others.items() if str(other.folder) == path]
    moved = [
        name
        for name, other in others.items()
        if other.folder.name == path.rpartition("/")[2]
        and other.config["record"].get("started") == record.get("started")
    ]
    return Fork(origin["step"], shown(path, 200), next(iter(in_place + moved), None))


def _deciding_settings(runs: Sequence[LoggedRun]) -> dict[str, Settings]:
    """Return, by each run's name, all that decides its results except its seed.

    A fork's results also depend on how its parent was trained. Forks are therefore alike only if they branched off at
    the same step, from parents that are alike.
    """
    by_name = {run.name: run for run in runs}
    decided: dict[str, Settings] = {}

    def decide(run: LoggedRun) -> Settings:
        if run.name in decided:
            return decided[run.name]
        own = {
            key: value
            for key, value in run.settings.items()
            if is_under(key, _DIGESTS) or not is_under(key, ("seed", "record", *NO_EFFECT))
        }
        decided[run.name] = own  # This ends the recursion if damaged configs name each other as parents.
        if run.fork:
            origin = run.fork.path
            if run.fork.parent:
                of_parent = decide(by_name[run.fork.parent])
                origin = next(name for name, settings in decided.items() if settings == of_parent)
            own[_FORK] = f"{origin}@{run.fork.step}"
        return own

    return {run.name: decide(run) for run in runs}


def _names(groups: Sequence[Settings]) -> list[str]:
    """Return a name for each group, such as "method.name=dapo", from the settings that differ between the groups."""
    if len(groups) == 1:
        return ["all runs"]

    def distinct(keys: Sequence[str]) -> int:
        return len({tuple(group.get(key) for key in keys) for group in groups})

    def follows_from_its_name(key: str) -> bool:
        """Return whether a key differs only with its section's name, as a method's defaults do."""
        name = f"{key.rpartition('.')[0]}.name"
        return key != name and distinct([name, key]) == distinct([name])

    differing = [key for key in dict.fromkeys(key for group in groups for key in group) if distinct([key]) > 1]
    differing = [key for key in differing if not follows_from_its_name(key)]
    differing.sort(key=lambda key: (is_under(key, _DIGESTS), not key.endswith(".name")))
    needed: list[str] = []
    for key in differing:
        if distinct([*needed, key]) > distinct(needed):
            needed.append(key)
    spare = [key for key in differing if key not in needed and not is_under(key, _DIGESTS)]
    room = max(_KEYS_IN_A_NAME - len(needed), 0)
    ending = " …" if spare[room:] else ""

    def name(group: Settings) -> str:
        pairs = [f"{key}={shown(group[key], _LONGEST_VALUE)}" for key in needed + spare[:room] if key in group]
        return " ".join(" ".join(pairs or [f"no {needed[0]}"]).split()) + ending

    names = list(map(name, groups))
    # Long values are cut, so two names may still be equal.
    return [f"{text} ({number})" if names.count(text) > 1 else text for number, text in enumerate(names, 1)]
