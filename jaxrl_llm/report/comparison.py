"""Comparing groups of seeds by their final held-out score, and saying which differences are within the noise.

`seed_groups` forms the groups, `row_scores` reads the held-out rows, and `paired_interval` has the statistics.
"""

import enum
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_llm.errors import printable
from jaxrl_llm.report.discovery import find_runs
from jaxrl_llm.report.paired_interval import Noise, half_width, row_noise, seed_noise
from jaxrl_llm.report.row_scores import Rows, mean_of, read_rows, score_table
from jaxrl_llm.report.run_logs import shown
from jaxrl_llm.report.seed_groups import LoggedRun, SeedGroup, group_by_seed, is_under, read_runs
from jaxrl_llm.runs.folder import INTERVAL_SUFFIXES, saved_config
from jaxrl_llm.storage import Location

ERROR_RATE = 0.05  # The chance that any interval of a comparison misses its true difference.
_MOST_GROUPS_IN_PAIRS = 4  # With more groups than this, each is compared with the first only.
_Z = statistics.NormalDist().inv_cdf(0.975)

RowReader = Callable[[Location, int], Rows]


class Verdict(enum.StrEnum):
    """What an interval says about the second group's score, against the first group's."""

    BETTER = "better"
    WORSE = "worse"
    WITHIN_NOISE = "within the noise"
    UNKNOWN = "undecided"


class Difference(NamedTuple):
    """The second group's mean held-out score minus the first group's."""

    first: str
    second: str
    metric: str
    scores: tuple[float, float]  # The two groups' means.
    value: float
    interval: tuple[float, float] | None
    verdict: Verdict
    basis: str  # What the interval covers, in a sentence or two.


class Comparison(NamedTuple):
    """The differences between groups of seeds."""

    differences: list[Difference]
    notes: list[str]  # Sentences on how to read the intervals, and on what was left out.


class _Side(NamedTuple):
    """The runs of one group that enter a comparison, and the step at which each is scored."""

    name: str
    runs: list[LoggedRun]
    steps: list[int]

    def values(self, metric: str) -> np.ndarray:
        """Return [S] a metric of each run, with NaN where it is missing or not finite."""
        return np.array([run.metrics.at(step, metric) for run, step in zip(self.runs, self.steps, strict=True)])


class _Measured(NamedTuple):
    """A difference whose interval waits for the number of differences."""

    sides: tuple[_Side, _Side]
    metric: str
    scores: tuple[float, float]
    of_seeds: list[Noise]
    of_rows: list[Noise]
    basis: str


class _NotComparable(Exception):
    """Two groups cannot be compared. The message says why, as the end of a sentence."""


def comparison_text(runs: Sequence[Location]) -> str:
    """Return, for a terminal, each group's held-out score and the differences between the groups.

    A folder in which no run has started is left out.
    """
    started = [str(run) for run in runs if saved_config(run)]
    if not started:
        return "No run has started, so there is nothing to compare."
    groups = group_by_seed(read_runs(find_runs(started)))
    comparison = compare(groups)

    width = max(len(group.name) for group in groups)
    blocks = [["The last held-out score of each seed:"]]
    blocks[0] += [f"  {group.name:<{width}}  {_last_scores(group)}" for group in groups]
    for difference in comparison.differences:
        interval = "" if difference.interval is None else " ({:+.3g} to {:+.3g})".format(*difference.interval)
        outcome = f"  {difference.metric} {difference.value:+.3g}{interval}: {difference.verdict}"
        blocks.append([f"{difference.second} against {difference.first}:", outcome, f"  {difference.basis}"])
    blocks.append(comparison.notes)
    return printable("\n\n".join("\n".join(block) for block in blocks if block))


def compare(groups: Sequence[SeedGroup]) -> Comparison:
    """Return the differences between the groups, with intervals that all hold at once with 95% confidence."""
    notes = [note for group in groups for note in _notes_on(group)]
    evaluated = [group for group in groups if any(run.metrics.score_name for run in group.runs)]
    pairs = list(itertools.combinations(evaluated, 2))
    if len(evaluated) > _MOST_GROUPS_IN_PAIRS:
        pairs = pairs[: len(evaluated) - 1]
        notes.append(f"With more than {_MOST_GROUPS_IN_PAIRS} groups, each is compared with the first only.")

    read = functools.cache(read_rows)
    measured: list[_Measured] = []
    for pair in pairs:
        try:
            sides = _aligned(pair, notes)
            measured += [_measure(sides, metric, read) for metric in _shared_metrics(sides, notes)]
        except _NotComparable as reason:
            notes.append(f"{pair[1].name} is not compared with {pair[0].name}, because {reason}.")

    if len(measured) == 1:
        notes.insert(0, "The interval has 95% confidence.")
    elif measured:
        notes.insert(0, f"The intervals are widened so that all {len(measured)} hold at once with 95% confidence.")
    differences = [_difference(each, ERROR_RATE / len(measured)) for each in measured]  # Bonferroni's correction.
    return Comparison(differences, list(dict.fromkeys(notes)))


def _last_scores(group: SeedGroup) -> str:
    """Return a group's line of the text's first table."""
    scored = [run for run in group.runs if run.metrics.score_name]
    if not scored:
        return "none"
    texts = []
    for run in scored:
        step = run.metrics.evaluated_steps[-1]
        place = "" if run.is_finished else f", step {step}"
        texts.append(f"{run.metrics.at(step, run.metrics.score_name):.4g} (seed {run.seed}{place})")
    return f"{scored[0].metrics.score_name} {', '.join(texts)}"


def _notes_on(group: SeedGroup) -> Iterator[str]:
    for run in group.repeats:
        yield f"{run.name} repeats seed {run.seed} with the same settings, so it is not counted."
    if not any(run.metrics.score_name for run in group.runs):
        yield f"{group.runs[0].name} has no held-out score. A run has one if data.eval is set."
    parents = [run.fork.path for run in group.runs if run.fork]
    if len(set(parents)) < len(parents):
        yield f"Runs of {group.name} were forked from one parent, so their seeds show only the noise after the fork."


def _aligned(pair: Sequence[SeedGroup], notes: list[str]) -> tuple[_Side, _Side]:
    """Return the runs to compare, and add a note on each run that is left out.

    If both groups have a finished run, the finished runs are compared at their ends. Otherwise the runs that have been
    evaluated since they began are compared at the last step at which all were evaluated.
    """
    trained = [[run for run in group.runs if any(run.metrics.evaluated_steps)] for group in pair]
    finished = [[run for run in runs if run.is_finished] for runs in trained]
    if not all(trained):
        raise _NotComparable("one of them has not been evaluated since its first step")
    if all(finished):
        chosen = finished
        steps = [[run.metrics.evaluated_steps[-1] for run in runs] for runs in chosen]
    else:
        chosen = trained
        shared = set.intersection(*(set(run.metrics.evaluated_steps) for runs in chosen for run in runs))
        if not any(shared):
            raise _NotComparable("their runs are unfinished, and were not evaluated at the same step")
        steps = [[max(shared)] * len(runs) for runs in chosen]

    for group, runs in zip(pair, chosen, strict=True):
        for run in group.runs:
            if run not in runs:
                notes.append(f"{run.name} has only reached step {run.step:,}, so it is left out.")
    return _Side(pair[0].name, chosen[0], steps[0]), _Side(pair[1].name, chosen[1], steps[1])


def _shared_metrics(sides: tuple[_Side, _Side], notes: list[str]) -> list[str]:
    """Return the held-out scores that mean the same in both groups: over all the sets, and then of each set."""
    first, second = (side.runs[0] for side in sides)

    def differ(*sections: str) -> bool:
        keys = first.settings.keys() | second.settings.keys()
        return any(first.settings.get(key) != second.settings.get(key) for key in keys if is_under(key, sections))

    # The rows' digest also covers their tokens, so other settings than `data.eval` may explain a change in it.
    if differ("data.eval") or (differ("record.held_out") and not differ("data", "model", "eval", "tools", "rollout")):
        raise _NotComparable("their held-out rows differ")
    name = first.metrics.score_name
    if name != second.metrics.score_name:
        raise _NotComparable(f"one is scored by {second.metrics.score_name} and the other by {name}")
    if name == "eval/loss" and differ("method"):
        raise _NotComparable("their methods differ, and so their held-out losses measure different things")

    logged = [metric for metric in first.metrics.columns if metric in second.metrics.columns]
    if name == "eval/reward" and differ("reward", "judge"):
        parts = [metric for metric in logged if metric.startswith("eval/reward/") and f"{metric}:low" in logged]
        if not parts:
            raise _NotComparable("they have no reward in common")
        notes.append("Groups whose rewards differ are compared on each reward that both have, and not on the total.")
        return parts
    sets = [
        metric.removesuffix("count") for metric in logged if metric.startswith("eval/") and metric.endswith("/count")
    ]
    of_sets = [prefix + name.removeprefix("eval/") for prefix in sets]
    return [name, *(metric for metric in of_sets if metric in logged and metric != name)]


def _measure(sides: tuple[_Side, _Side], metric: str, read: RowReader) -> _Measured:
    """Return two groups' scores on one metric, and the noise in their difference."""
    first, second = (side.values(metric) for side in sides)
    for side in sides:
        for run, value in zip(side.runs, side.values(metric), strict=True):
            if math.isnan(value):
                raise _NotComparable(f"{run.name} has no finite {shown(metric, 200)}")

    table = _rows_of(sides, metric, read)
    if table is None:
        of_rows = _logged_row_noise(sides, metric)
        covered = "are not paired, which widens the interval" if of_rows else "add noise that the interval leaves out"
        rows = f" The held-out rows have no usable results in evaluations.jsonl, so they {covered}."
        over = ""
    else:
        by_side = np.split(table, [len(first)])
        first, second = (scores.mean(1) for scores in by_side)
        of_rows = [row_noise(*by_side)]
        rows = ""
        over = f", over {table.shape[1]:,} paired held-out prompts"

    paired = [run.seed for run in sides[0].runs] == [run.seed for run in sides[1].runs]
    of_seeds = seed_noise(first, second, paired)
    if len(first) == len(second) == 1:
        seeds = "One seed"
    elif paired:
        seeds = f"{len(first)} paired seeds"
    else:
        seeds = f"{len(second)} against {len(first)} unpaired seeds"
    steps = " against ".join(dict.fromkeys(f"step {side.steps[0]:,}" for side in reversed(sides)))
    basis = f"{seeds} at {steps}{over}.{rows}"
    if not of_seeds:
        basis += " With a single seed, seed noise cannot be estimated and is not in the interval. Run more seeds."
    return _Measured(sides, metric, (float(first.mean()), float(second.mean())), of_seeds, of_rows, basis)


def _rows_of(sides: tuple[_Side, _Side], metric: str, read: RowReader) -> np.ndarray | None:
    """Return [runs, R] the scores of both sides' rows, or None unless every run's rows add up to its logged metric."""
    name = metric.removeprefix("eval/")
    set_name = None
    if "/" in name and not name.startswith("reward/"):
        set_name, _, name = name.rpartition("/")
    runs = []
    for side in sides:
        for run, step, logged in zip(side.runs, side.steps, side.values(metric), strict=True):
            rows = {key: row for key, row in read(run.folder, step).items() if set_name in (None, row.set_name)}
            if not math.isclose(mean_of(rows, name), logged, rel_tol=1e-4, abs_tol=1e-6):
                return None
            runs.append(rows)
    return score_table(runs, name)


def _logged_row_noise(sides: tuple[_Side, _Side], metric: str) -> list[Noise]:
    """Return each side's noise from its rows, going by the runs' own 95% intervals. It is empty if any has none."""
    noises = []
    for side in sides:
        low, high = (side.values(metric + end) for end in INTERVAL_SUFFIXES)
        rows = np.fmin(side.values("eval/count"), side.values(f"{metric.rpartition('/')[0]}/count")).min()
        variance = float(np.mean(((high - low) / (2 * _Z)) ** 2))
        if math.isnan(variance) or not rows > 1:
            return []
        noises.append(Noise(variance, int(rows) - 1))
    return noises


def _difference(measured: _Measured, error_rate: float) -> Difference:
    """Return a difference with its interval. One that the rows' noise cannot explain is undecided without seeds."""
    value = measured.scores[1] - measured.scores[0]
    noises = measured.of_seeds + measured.of_rows
    reach = half_width(noises, error_rate)
    basis = measured.basis
    if abs(value) <= reach:
        verdict = Verdict.WITHIN_NOISE
    elif not measured.of_seeds:
        verdict = Verdict.UNKNOWN
    else:
        lower_is_better = measured.sides[0].runs[0].metrics.score_name == "eval/loss"
        verdict = Verdict.BETTER if (value < 0) == lower_is_better else Verdict.WORSE
        if any(noise.degrees_of_freedom == 1 for noise in measured.of_seeds):
            basis += " Two seeds can agree by chance if some seeds collapse, so confirm this with a third."
    first, second = (side.name for side in measured.sides)
    interval = (value - reach, value + reach) if noises else None
    metric = shown(measured.metric, 200)
    return Difference(first, second, metric, measured.scores, value, interval, verdict, basis)
