"""Starting the background rewards on each group of episodes as soon as that group ends."""

import collections
import functools
import itertools
import threading
from concurrent.futures import Future

from jaxrl_llm.rewards.calling import RewardResult
from jaxrl_llm.rewards.scoring import Sample, Scorer, ScoringContext
from jaxrl_llm.rewards.specification import Reward
from jaxrl_llm.runtime.waiting import in_daemon_thread

_Job = tuple[list[Sample], Future[list[RewardResult]]]


class EarlyScores:
    """The background rewards that need neither an earlier reward nor opponents, at work on a batch's finished groups.

    An `async` reward gets one call for each group, and so does a reward with `threads`, up to that many at once. Any
    other reward has one call at a time, on all the groups that are waiting. `groups` is the size of the batch.

    Attributes:
        futures: By reward and then by group, the results for the group's responses.
    """

    def __init__(self, scorer: Scorer, context: ScoringContext, groups: int) -> None:
        first_stage = scorer.stages[0] if scorer.stages else []
        self.rewards = [reward for reward in first_stage if reward.in_background and not reward.pairwise]
        self.futures: dict[str, dict[int, Future[list[RewardResult]]]] = {reward.name: {} for reward in self.rewards}
        self._score = functools.partial(scorer.score, context)
        self._waiting: dict[str, collections.deque[_Job]] = collections.defaultdict(collections.deque)
        self._slots = {
            reward.name: threading.Semaphore(reward.threads or (groups if _is_concurrent(reward) else 1))
            for reward in self.rewards
        }

    def start(self, samples: list[Sample]) -> None:
        """Start scoring one group's responses."""
        for reward in self.rewards:
            future: Future[list[RewardResult]] = Future()
            self.futures[reward.name][samples[0].group] = future
            self._waiting[reward.name].append((samples, future))
            in_daemon_thread(functools.partial(self._work, reward), "reward")

    def _work(self, reward: Reward) -> None:
        waiting = self._waiting[reward.name]
        with self._slots[reward.name]:
            jobs = [waiting.popleft() for _ in range(1 if _is_concurrent(reward) else len(waiting))]
            try:
                results = iter(self._score(reward, [sample for samples, _ in jobs for sample in samples]))
            except BaseException as error:
                for _, future in jobs:
                    future.set_exception(error)
                return
        for samples, future in jobs:
            future.set_result(list(itertools.islice(results, len(samples))))


def _is_concurrent(reward: Reward) -> bool:
    """Return whether calls of a reward may overlap. A judge's limit on requests in flight holds within one call."""
    return bool(reward.threads or (reward.spec.is_async and not reward.judge))
