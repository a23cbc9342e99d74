"""What a response gets when a reward should have scored it and could not.

Leaving such a response out would give it an advantage of 0, which beats a wrong answer, so a policy could learn to
break its scorer. A failure therefore earns the reward's worst score, unless no response could have caused it.
"""

import itertools
import math
from collections.abc import Sequence

from jaxrl_llm.errors import RewardError
from jaxrl_llm.parts import unbind
from jaxrl_llm.rewards.calling import Verdict
from jaxrl_llm.rewards.entries import Reward

# The judge's server broke, or the row's tests are at fault.
NOT_THE_RESPONSES_FAULT = ("failed", "rate_limited", "untestable")
_OUTAGE_STEPS = 3
_OUTAGE_FAILURES = 16  # so that a few odd responses behind a strict gate are not taken for an outage


def is_responses_fault(score: float, note: str) -> bool:
    """Return whether this is a failure that the response may have caused. Any note not known to be innocent is."""
    return math.isnan(score) and bool(note) and note not in NOT_THE_RESPONSES_FAULT


def with_worst_scores(reward: Reward, verdicts: Sequence[Verdict], asked: Sequence[bool]) -> list[Verdict]:
    """Give the reward's worst score to each response that made it fail.

    If the reward scored nothing that it was asked, the reward itself is broken, and no response is blamed.

    Args:
        reward: The reward that gave the verdicts.
        verdicts: One for each response of the batch.
        asked: Whether the reward was called for each response, which a gate may have prevented.
    """
    if not _scored_any(verdicts, asked):
        return list(verdicts)
    scores = [verdict.score for verdict in verdicts if not math.isnan(verdict.score)]
    if reward.lower_is_better:
        worst = max(1.0, *scores)
    else:
        worst = min(getattr(unbind(reward.function)[0], "lowest_score", 0.0), *scores)
    return [
        verdict._replace(score=worst, steps=None) if is_responses_fault(verdict.score, verdict.note) else verdict
        for verdict in verdicts
    ]


class Outages:
    """Stops a run in which a reward only fails, though a gate or other rows' rewards keep giving some scores."""

    def __init__(self) -> None:
        self._failed_at: dict[str, list[int]] = {}  # by reward, the step of each failure since it last gave a score

    def observe(self, reward: Reward, verdicts: Sequence[Verdict], asked: Sequence[bool], step: int) -> None:
        if not reward.counts or _scored_any(verdicts, asked):
            self._failed_at.pop(reward.name, None)
            return
        notes = [v.note for v in itertools.compress(verdicts, asked) if v.note and math.isnan(v.score)]
        steps = self._failed_at.setdefault(reward.name, [])
        steps += [step] * len(notes)
        if notes and len(steps) >= _OUTAGE_FAILURES and len(set(steps)) >= _OUTAGE_STEPS:
            raise RewardError(
                f"Reward {reward.name} has failed on all of the last {len(steps)} responses, over {len(set(steps))} "
                f"steps, most recently with {notes[-1]!r}. Fix the reward or its judge, and run the same command "
                "again to resume."
            )


def _scored_any(verdicts: Sequence[Verdict], asked: Sequence[bool]) -> bool:
    """Return whether the reward is seen to work. A response with no answer is scored without asking any judge."""
    return any(not math.isnan(v.score) and v.note != "no_answer" for v in itertools.compress(verdicts, asked))
