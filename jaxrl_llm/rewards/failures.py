"""What a response gets when a reward should have scored it and could not.

Leaving such a response out would give it an advantage of 0, which beats a wrong answer, so a policy could learn to
break its scorer. A failure therefore earns the reward's worst score, unless no response could have caused it.
"""

import math
from collections.abc import Sequence

from jaxrl_llm.parts import unbind
from jaxrl_llm.rewards.calling import Verdict
from jaxrl_llm.rewards.entries import Reward

# The judge's server broke, or the row's tests are at fault.
NOT_THE_RESPONSES_FAULT = ("failed", "rate_limited", "untestable")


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
    answered = (verdict for verdict, was_asked in zip(verdicts, asked, strict=True) if was_asked)
    if all(math.isnan(verdict.score) or verdict.note == "no_answer" for verdict in answered):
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
