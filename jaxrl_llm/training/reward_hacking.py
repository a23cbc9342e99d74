"""Two signs that a policy is exploiting its reward: a held-out score that falls, and a reward that only follows length.

Axes: P prompts, G responses to each.
"""

import math
import re
import statistics
from collections.abc import Sequence

import numpy as np

from jaxrl_llm.runs.folder import INTERVAL_SUFFIXES
from jaxrl_llm.training.metrics import Metrics

FALSE_ALARMS = 0.01  # A bound on the chance that a run's held-out scores seem to fall when none does.
FEWEST_STEPS = 3  # In each of the two spans of steps whose training rewards are compared.
MOST_STEPS = 20  # In each of those spans.
RISE = 2.0  # The standard errors by which the training reward must have risen.

FEWEST_GROUPS = 30  # Length is judged once there are this many groups with different scores...
FEWEST_PAIRS = 200  # ...and this many pairs of responses in those groups.
FEWEST_SCORES = 5  # A reward with fewer different scores gives verdicts, such as right, wrong and malformed.
AGREEMENT = 0.85  # The share of pairs that length must rank as the reward does. It is an R^2 of about 0.8.

_NORMAL = statistics.NormalDist()
_ABOUT_LENGTH = re.compile(r"length|brief|brevity|concise|short|terse|overlong|repetition|cost|(?<![a-z])len(?![a-z])")


def is_about_length(reward_name: str) -> bool:
    """Return whether a reward's label says that it is meant to follow length.

    >>> [is_about_length(name) for name in ("brevity", "neg_len", "excellence")]
    [True, True, False]
    """
    return bool(_ABOUT_LENGTH.search(reward_name.lower()))


def held_out_decline(history: Sequence[Metrics], names: Sequence[str], evaluations: int) -> str | None:
    """Return a warning if a held-out score has fallen since an earlier evaluation, while the training reward rose.

    Args:
        history: The run's metrics so far. Only an evaluation on its last line is tested.
        names: The held-out metrics to watch. Each has an interval, and is better when higher.
        evaluations: The number of evaluations in the whole run. Every pair of them is a chance of a false alarm, so a
            fall must be larger in a run that has more (Bonferroni's correction).
    """
    now = history[-1]
    tests = len(names) * math.comb(max(evaluations, 2), 2)
    low, high = INTERVAL_SUFFIXES
    for name in (name for name in names if name + high in now):
        widening = _NORMAL.inv_cdf(1 - FALSE_ALARMS / tests) / _NORMAL.inv_cdf(0.975)
        for index, then in enumerate(history[:-1]):
            if name + low not in then:
                continue
            noise = math.hypot(then[name] - then[name + low], now[name + high] - now[name])
            if not then[name] - now[name] > widening * noise:  # This also skips NaN.
                continue
            rise = _rise([line.get("reward", math.nan) for line in history[index + 1 :]])
            if rise:
                return (
                    f"This may be reward hacking. Since step {then['step']} the training reward has risen from "
                    f"{rise[0]:.3g} to {rise[1]:.3g}, but the held-out {name} has fallen from {then[name]:.3g} to "
                    f"{now[name]:.3g}, which is beyond its noise. The model may be exploiting a flaw in the reward, or "
                    "memorising its prompts. Read its recent responses, and set checkpoint.best to keep the best step."
                )
    return None


def _rise(rewards: Sequence[float]) -> tuple[float, float] | None:
    """Return the mean of the first and of the last steps' rewards, if the last are higher beyond their noise."""
    known = [reward for reward in rewards if math.isfinite(reward)]
    span = min(len(known) // 2, MOST_STEPS)
    if span < FEWEST_STEPS:
        return None
    first = np.array(known[:span])
    last = np.array(known[-span:])
    noise = math.sqrt((first.var(ddof=1) + last.var(ddof=1)) / span)
    return (first.mean(), last.mean()) if last.mean() - first.mean() > RISE * noise else None


class LengthBias:
    """Watches whether length alone ranks the responses of a group as one reward does.

    Only responses to the same prompt are compared, since only their differences are learned from.

    Attributes:
        warning: The warning, once length has explained the reward.
    """

    def __init__(self, reward_name: str) -> None:
        self.reward_name = reward_name
        self.warning: str | None = None
        self._start_again()

    def observe(self, scores: np.ndarray, lengths: np.ndarray) -> None:
        """Take a step's `scores` and `lengths`, both [P, G]. A response whose score is NaN is left out."""
        if self.warning:
            return
        better = scores[:, :, None] > scores[:, None, :]  # [P, G, G], and false where either score is NaN.
        longer = lengths[:, :, None] > lengths[:, None, :]
        as_long = lengths[:, :, None] == lengths[:, None, :]
        pairs = better.sum((1, 2))
        longer_wins = (better & longer).sum((1, 2)) + (better & as_long).sum((1, 2)) / 2
        self._shares += (longer_wins[pairs > 0] / pairs[pairs > 0]).tolist()
        self._pairs += int(pairs.sum())
        if len(self._scores) < FEWEST_SCORES:
            self._scores.update(scores[~np.isnan(scores)].tolist())

        if len(self._shares) >= FEWEST_GROUPS and self._pairs >= FEWEST_PAIRS:
            self.warning = self._judged()
            self._start_again()

    def _start_again(self) -> None:
        self._shares: list[float] = []  # For each group, the share of its pairs in which the longer scored higher.
        self._pairs = 0
        self._scores: set[float] = set()

    def _judged(self) -> str | None:
        longer_wins = statistics.fmean(self._shares)
        agreement = max(longer_wins, 1 - longer_wins)
        if agreement < AGREEMENT or len(self._scores) < FEWEST_SCORES:
            return None
        winner = "longer" if longer_wins > 0.5 else "shorter"
        return (
            f"This may be reward hacking. Length alone explains the reward {self.reward_name}: of two responses to the "
            f"same prompt, the {winner} one scored higher {agreement:.0%} of the time, over {len(self._shares)} "
            "groups. The model can raise this reward by changing its length, without answering better. Check what the "
            'reward measures. If it is meant to measure length, put "length" in its label.'
        )
