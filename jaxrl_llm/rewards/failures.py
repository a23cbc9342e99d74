"""What a response gets when a reward should have scored it and could not.

Leaving such a response out would give it an advantage of 0, which beats a wrong answer, so a policy could learn to
break its scorer. A failure therefore earns the reward's worst score, unless no response could have caused it.
"""

import itertools
import logging
import math
from collections.abc import Sequence

from jaxrl_llm.errors import RewardError
from jaxrl_llm.rewards.calling import Verdict
from jaxrl_llm.rewards.specification import Reward

# The judge's server broke, or the row's tests are at fault.
NOT_THE_RESPONSES_FAULT = ("failed", "rate_limited", "untestable")
IDENTICAL = "identical"  # the note of a response that ties, since all its rivals are the same text
_SCORED_UNASKED = ("no_answer", IDENTICAL)  # These scores need no judge, so they do not show that it works.
_OUTAGE_STEPS = 3
_OUTAGE_FAILURES = 16  # so that a few odd responses behind a strict gate are not taken for an outage


def is_responses_fault(score: float, note: str) -> bool:
    """Return whether this is a failure that the response may have caused. Any note not known to be innocent is."""
    return math.isnan(score) and bool(note) and note not in NOT_THE_RESPONSES_FAULT


def with_worst_scores(reward: Reward, verdicts: Sequence[Verdict], asked: Sequence[bool]) -> list[Verdict]:
    """Give the reward's worst score to each response that made it fail.

    If the reward scored nothing that it was asked, the reward itself is broken, and no response is blamed. The
    responses that were not judged then share its failure, so that a run does not train on those alone.

    Args:
        reward: The reward that gave the verdicts.
        verdicts: One for each response of the batch.
        asked: Whether the reward was called for each response, which a gate may have prevented.
    """
    if not _scored_any(verdicts, asked):
        failures = _failures(verdicts, asked)
        if not (failures and reward.counts):
            return list(verdicts)
        return [
            verdict if was_asked and math.isnan(verdict.score) else Verdict(math.nan, failures[0])
            for verdict, was_asked in zip(verdicts, asked, strict=True)
        ]
    scores = [verdict.score for verdict in verdicts if not math.isnan(verdict.score)]
    worst = max(1.0, *scores) if reward.lower_is_better else min(reward.spec.traits.lowest_score, *scores)
    return [
        verdict._replace(score=worst, steps=None) if is_responses_fault(verdict.score, verdict.note) else verdict
        for verdict in verdicts
    ]


class Outages:
    """Stops a run in which a reward only fails, though a gate or other rows' rewards keep giving some scores.

    A reward that has only ever returned a bare None gets a warning instead, since it may serve a rare set of a mix.
    """

    def __init__(self) -> None:
        self._failed_at: dict[str, list[int]] = {}  # by reward, the step of each failure since it last gave a score
        self._silent_at: dict[str, list[int]] = {}  # by reward, the step of each bare None
        self._settled: set[str] = set()  # the rewards that have given a score, or have had their warning

    def observe(self, reward: Reward, verdicts: Sequence[Verdict], asked: Sequence[bool], step: int) -> None:
        self._warn_if_silent(reward.name, verdicts, asked, step)
        if not reward.counts or _scored_any(verdicts, asked):
            self._failed_at.pop(reward.name, None)
            return
        notes = _failures(verdicts, asked)
        steps = self._failed_at.setdefault(reward.name, [])
        steps += [step] * len(notes)
        if notes and _has_lasted(steps):
            raise RewardError(
                f"Reward {reward.name} has failed on all of the last {len(steps)} responses, over {len(set(steps))} "
                f"steps, most recently with {notes[-1]!r}. Fix the reward or its judge, and run the same command "
                "again to resume."
            )

    def _warn_if_silent(self, name: str, verdicts: Sequence[Verdict], asked: Sequence[bool], step: int) -> None:
        if _scored_any(verdicts, asked):
            self._settled.add(name)
        if name in self._settled:
            return
        steps = self._silent_at.setdefault(name, [])
        steps += [step for v in itertools.compress(verdicts, asked) if math.isnan(v.score) and not v.note]
        if _has_lasted(steps):
            self._settled.add(name)
            logging.getLogger(__name__).warning(
                "Reward %s has returned None or NaN for all %d responses so far, so it has had no effect. "
                "Unless it is meant for rows that have not come up yet, check the reward and the columns it reads.",
                name,
                len(steps),
            )


def _has_lasted(steps: Sequence[int]) -> bool:
    """Return whether responses without a score, each given by its step, are too many to be chance."""
    return len(steps) >= _OUTAGE_FAILURES and len(set(steps)) >= _OUTAGE_STEPS


def _failures(verdicts: Sequence[Verdict], asked: Sequence[bool]) -> list[str]:
    """Return the note of each response that the reward was asked to score and could not."""
    return [v.note for v in itertools.compress(verdicts, asked) if v.note and math.isnan(v.score)]


def _scored_any(verdicts: Sequence[Verdict], asked: Sequence[bool]) -> bool:
    """Return whether the reward is seen to work."""
    return any(not math.isnan(v.score) and v.note not in _SCORED_UNASKED for v in itertools.compress(verdicts, asked))
