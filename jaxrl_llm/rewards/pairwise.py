"""Pairwise rewards. A function that names `rivals` says how likely each response is to be preferred to its rival."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrl_llm.data.records import Record
from jaxrl_llm.errors import RewardError
from jaxrl_llm.rewards.calling import Verdict
from jaxrl_llm.rewards.failures import IDENTICAL, is_responses_fault
from jaxrl_llm.rewards.logbook import numeric_means

Duel = Callable[[list[int], list[str], list[str]], list[Verdict]]  # (groups, responses, rivals) -> chances


def win_rates(
    name: str, duel: Duel, groups: Sequence[Sequence[str]], rivals: Sequence[Sequence[str]], worst: float = 0.0
) -> list[Verdict]:
    """Each response's mean chance against its group's rivals. An equal text counts a half, unasked.

    Each two texts are judged in both orders, once, so that a judge's taste for the first cancels. A response has the
    first note of its duels, and numbers that were logged are averaged over them.

    A duel that either text may have broken counts as `worst` for both, so that spoiling a loss gains nothing. A duel
    that a service failed is left out. If no duel has a verdict, the judge is broken, and no text is blamed.
    """
    asked = [(p, a, b) for p, group in enumerate(groups) for a in group for b in rivals[p] if a != b]
    asked = list(dict.fromkeys([*asked, *((p, b, a) for p, a, b in asked)]))
    found = dict(zip(asked, duel(*map(list, zip(*asked, strict=True))) if asked else (), strict=True))  # type: ignore[arg-type]
    if wrong := [verdict.score for verdict in found.values() if verdict.score < 0 or verdict.score > 1]:
        raise RewardError(f"Reward {name} takes rivals and returned {wrong[0]:g}. It must return chances, from 0 to 1.")

    judge_works = any(not np.isnan(verdict.score) for verdict in found.values())

    def chance(verdict: Verdict, shown_first: bool) -> float:
        if judge_works and is_responses_fault(verdict.score, verdict.note):
            return worst
        return verdict.score if shown_first else 1 - verdict.score

    def rate(p: int, a: str) -> Verdict:
        duels = [(found[p, a, b], found[p, b, a]) for b in rivals[p] if a != b]
        if rivals[p] and not duels:
            return Verdict(0.5, IDENTICAL)
        each = np.array([[chance(first, True), chance(second, False)] for first, second in duels]).reshape(-1, 2)
        each = each[~np.isnan(each).all(-1)]
        ties, note = rivals[p].count(a), next((v.note for both in duels for v in both if v.note), "")
        score = float(np.nanmean(each, -1).sum() + ties / 2) / (len(each) + ties) if len(each) else np.nan
        logged = [first.logged for first, _ in duels if first.logged]
        return Verdict(score, note, logged=logged[0] | numeric_means(logged) if logged else None)

    return [rate(p, response) for p, group in enumerate(groups) for response in group]


def own_answer(record: Record) -> list[str]:
    """The row's own response, if it has one, for a held-out response to be compared with."""
    content: Any = record.single() or next((answer.content for answer in record.pair()), None)
    return [] if content is None else [content if isinstance(content, str) else str(content[-1]["content"])]
