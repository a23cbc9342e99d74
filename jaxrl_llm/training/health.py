"""Warnings about a run that works but may not learn. Each names the setting to change, and is given once a launch."""

import logging
import statistics
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl_llm.methods import PRESETS
from jaxrl_llm.parts import spec_of
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.rollouts.reward_arrays import spread
from jaxrl_llm.runtime import hosts
from jaxrl_llm.training.job import Job

WINDOW = 5  # steps that each figure is averaged over
MOST = 0.5  # of the groups, or of the responses
LOW_ENTROPY, ENTROPY_LEFT = 0.1, 0.25  # nats a token, and the share of what it was at first
WIDE_GAP = 0.1  # nats a token; bfloat16 alone makes about 0.02

History = list[dict[str, Any]]


class Health:
    def __init__(self, job: Job) -> None:
        self.job, self.method, self.declared = job, job.method, job.method.needs.rollout
        self.checks: list[Callable[[History], str | None]] = [self._no_gradient]
        if self.declared.samples:
            self.checks += [self._no_spread, self._cut_off, self._collapsed, self._disagreeing]
        self.flat: deque[tuple[int, np.ndarray]] = deque(maxlen=WINDOW)  # a step's groups, and the flat ones' rewards
        self.lowest, self.highest = np.inf, -np.inf  # rewards

    def observe(self, history: History, batch: Batch, advantages: np.ndarray | None) -> None:
        """After each step, whose metrics are the last of `history`."""
        scored = ~np.isnan(batch.rewards)
        flat, rewards = ~spread(batch) & scored.any(-1), batch.rewards[scored]
        if advantages is not None and not self.method.costs:  # some methods learn from equal rewards
            flat &= ~np.nan_to_num(advantages).any(-1)
        self.flat.append((len(flat), np.fmax.reduce(batch.rewards, -1)[flat]))
        self.lowest, self.highest = rewards.min(initial=self.lowest), rewards.max(initial=self.highest)
        if history[-1]["step"] < WINDOW or not hosts.is_first():
            return
        for check in list(self.checks):
            if message := check(history):
                logging.getLogger(__name__).warning("Step %d: %s", history[-1]["step"], message)
                self.checks.remove(check)

    def _no_gradient(self, history: History) -> str | None:
        if history[-1]["step"] > WINDOW or any(x.get("grad_norm") or x.get("critic/grad_norm") for x in history):
            return None
        return f"No gradient in the first {WINDOW} steps. Check that the rewards differ, by the method's margins."

    def _no_spread(self, _: History) -> str | None:
        groups, rewards = sum(count for count, _ in self.flat), np.concatenate([own for _, own in self.flat])
        compares = self.declared.scores and self.job.group_size > 1 and not self.method.critic
        if not compares or len(self.flat) < WINDOW or len(rewards) <= MOST * groups:
            return None
        if self.lowest < self.highest and (rewards == self.highest).mean() > MOST:
            fix = "Most had the best reward, so the model has learned these prompts. Give harder ones in data.train."
        else:
            unless = "If that reward is the best, give harder prompts. If not, raise"
            fix = (
                f"{'Raise' if self.lowest < self.highest else unless} rollout.group_size (now {self.job.group_size}) "
                f"or rollout.temperature (now {self.job.task.sampling.temperature:g}), give easier prompts, or add a "
                "reward for partial success."
            )
        return (
            f"In {len(rewards)} of the last {groups} groups every response had the same reward, so there was nothing "
            f"to learn from them. {fix}"
        )

    def _cut_off(self, history: History) -> str | None:
        if not (share := _mean(history[-WINDOW:], "truncated")) > MOST:
            return None
        turns = ", or episode.max_turns" if self.job.task.episodes else ""
        return (
            f"{share:.0%} of recent responses were cut off before they ended, and were scored unfinished. Raise "
            f"rollout.max_new_tokens (now {self.job.task.sampling.max_new_tokens}){turns}; or set rollout.stop, if "
            "the model runs on after its answer."
        )

    def _collapsed(self, history: History) -> str | None:
        first, now = _mean(history[: WINDOW + 1 - history[0]["step"]], "entropy"), _mean(history[-WINDOW:], "entropy")
        if not now < min(LOW_ENTROPY, ENTROPY_LEFT * first):
            return None
        preset = PRESETS.get(self.method.name)
        settings = spec_of(preset).parameters if preset else {}
        clips = "clip_high" in settings and self.job.updates.count > 1  # with one update no ratio reaches a bound
        fixes = {
            "lower optimizer.learning_rate": not self.method.step,
            "lower method.max_kl": "max_kl" in settings,
            "raise method.beta": "beta" in settings,
            "raise method.clip_high": clips,
            "add entropy_bonus to method.penalties": True,
        }
        return (
            f"Entropy has collapsed from {first:.2g} to {now:.2g} nats a token, so the model hardly explores. "
            f"Unless it has solved the task, {', or '.join(fix for fix, helps in fixes.items() if helps)}."
        )

    def _disagreeing(self, history: History) -> str | None:
        rollouts, decoder = self.job.rollouts, self.job.task.model.decoder
        if self.job.task.sampling.truncation != self.job.updates.truncation:  # The gap is then that of top-k or top-p.
            return None
        if not self.declared.on_policy or not (gap := _mean(history[-WINDOW:], "sampler_gap")) > WIDE_GAP:
            return None
        own_rollout = not self.method.needs.rollout.plain_sampling  # which may keep samples from earlier steps
        fixes = {
            f"lower rollout.lag (now {rollouts.lag})": rollouts.lag,
            "leave out rollout.dtype": rollouts.dtype not in (None, decoder.dtype),
            "set moe.replay to true": decoder.architecture.experts and not self.job.updates.replay,
            "set model.dtype to float32": decoder.dtype != "float32",
            "lower optimizer.learning_rate, so that older samples stay close to the policy": (
                (rollouts.lag or (self.method.refill and self.method.refill.carry) or own_rollout)
                and not self.method.step
            ),
        }
        fixes["check the machine with jaxrl-llm doctor"] = not any(fixes.values())
        return (
            f"The sampler and the learner disagree about the sampled tokens' log-probs, by {gap:.2g} on average, which "
            f"biases the gradient. To close the gap, {', or '.join(fix for fix, helps in fixes.items() if helps)}."
        )


def _mean(lines: History, name: str) -> float:
    """NaN, which passes no threshold, if no line has the metric."""
    return statistics.fmean([line[name] for line in lines if not np.isnan(line.get(name, np.nan))] or [np.nan])
