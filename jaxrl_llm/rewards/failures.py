"""What happens when a reward should have scored a response and could not. `scoring` applies this after each reward.

Leaving such a response out would give it an advantage of 0, which beats a wrong answer, so a policy could learn to
break its reward. A failure therefore gets the reward's worst score, unless no response could have caused it.

Throughout, `results` has one item for each response of the batch, and `called` says whether the reward was called for
that response, which a gate may have prevented.
"""

import itertools
import logging
import math
from collections.abc import Sequence

from jaxrl_llm.errors import RewardError
from jaxrl_llm.rewards.calling import RewardResult
from jaxrl_llm.rewards.specification import Reward

# These notes mean that the judge's server broke, or that the row's tests are at fault.
NOT_THE_RESPONSES_FAULT = ("failed", "rate_limited", "untestable")
# A pairwise reward gives this note to a response that ties because all its opponents have the same text.
IDENTICAL = "identical"
# Scores with these notes need no judge, so they do not show that the judge works.
_SCORED_WITHOUT_JUDGE = ("no_answer", IDENTICAL)
# An outage needs both counts, so that a few odd responses behind a strict gate are not mistaken for one.
_OUTAGE_STEPS = 3
_OUTAGE_FAILURES = 16


def is_responses_fault(score: float, note: str) -> bool:
    """Return whether this is a failure that the response may have caused. An unknown note counts as one."""
    return math.isnan(score) and bool(note) and note not in NOT_THE_RESPONSES_FAULT


def with_worst_scores(reward: Reward, results: Sequence[RewardResult], called: Sequence[bool]) -> list[RewardResult]:
    """Return the results with the reward's worst score for each response that made the reward fail.

    If the reward scored none of the responses that it was called for, the reward itself is broken, and no response is
    blamed. The responses that it did not judge then share its failure, so that a run does not train on those alone.
    """
    if not _scored_any(results, called):
        notes = _failure_notes(results, called)
        if not (notes and reward.counts):
            return list(results)
        return [
            result if was_called and not result.has_score else RewardResult(math.nan, notes[0])
            for result, was_called in zip(results, called, strict=True)
        ]
    scores = [result.score for result in results if result.has_score]
    worst = max(1.0, *scores) if reward.lower_is_better else min(reward.spec.traits.lowest_score, *scores)
    return [
        result._replace(score=worst, steps=None) if is_responses_fault(result.score, result.note) else result
        for result in results
    ]


class OutageMonitor:
    """A monitor that stops a run in which a reward keeps failing, even if a gate or other rewards still give scores.

    A reward that has only ever returned a bare None gets a warning instead, because it may serve a rare dataset of a
    mix.
    """

    def __init__(self) -> None:
        self._failure_steps: dict[str, list[int]] = {}  # By reward, the step of each failure since its last score.
        self._none_steps: dict[str, list[int]] = {}  # By reward, the step of each bare None.
        self._needs_no_warning: set[str] = set()  # The rewards that have given a score or have had their warning.

    def observe(self, reward: Reward, results: Sequence[RewardResult], called: Sequence[bool], step: int) -> None:
        """Record a reward's results at `step`, and raise `RewardError` if it has been failing for too long."""
        self._warn_if_never_scored(reward.name, results, called, step)
        if not reward.counts or _scored_any(results, called):
            self._failure_steps.pop(reward.name, None)
            return
        notes = _failure_notes(results, called)
        steps = self._failure_steps.setdefault(reward.name, [])
        steps += [step] * len(notes)
        if notes and _is_outage(steps):
            raise RewardError(
                f"Reward {reward.name} has failed on all of the last {len(steps)} responses, over {len(set(steps))} "
                f"steps, most recently with {notes[-1]!r}. Fix the reward or its judge, and run the same command "
                "again to resume."
            )

    def _warn_if_never_scored(
        self, name: str, results: Sequence[RewardResult], called: Sequence[bool], step: int
    ) -> None:
        if _scored_any(results, called):
            self._needs_no_warning.add(name)
        if name in self._needs_no_warning:
            return
        steps = self._none_steps.setdefault(name, [])
        steps += [step for result in itertools.compress(results, called) if result.not_applicable]
        if _is_outage(steps):
            self._needs_no_warning.add(name)
            logging.getLogger(__name__).warning(
                "Reward %s has returned None or NaN for all %d responses so far, so it has had no effect. "
                "Unless it is meant for rows that have not come up yet, check the reward and the columns it reads.",
                name,
                len(steps),
            )


def _is_outage(steps: Sequence[int]) -> bool:
    """Return whether there are too many unscored responses to be chance. `steps` holds the step of each."""
    return len(steps) >= _OUTAGE_FAILURES and len(set(steps)) >= _OUTAGE_STEPS


def _failure_notes(results: Sequence[RewardResult], called: Sequence[bool]) -> list[str]:
    """Return the note of each response that the reward was called for and could not score."""
    return [result.note for result in itertools.compress(results, called) if result.failed]


def _scored_any(results: Sequence[RewardResult], called: Sequence[bool]) -> bool:
    """Return whether any result shows that the reward works."""
    called_for = itertools.compress(results, called)
    return any(result.has_score and result.note not in _SCORED_WITHOUT_JUDGE for result in called_for)
