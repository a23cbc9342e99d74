"""Warnings about a run that works but may not learn. Each names the setting to change, and is given once a launch."""

import logging
import math
import statistics
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxrl_llm.evaluation.results import prefixes
from jaxrl_llm.kernels import Origin
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.rollouts.reward_arrays import has_reward_variance
from jaxrl_llm.runtime import hosts
from jaxrl_llm.training.job import Job
from jaxrl_llm.training.metrics import Metrics
from jaxrl_llm.training.reward_hacking import LengthBias, held_out_decline, is_about_length

WINDOW = 5  # The number of steps over which each figure is averaged.
MOST = 0.5  # The share of the groups, or of the responses, above which a symptom is reported.
LOW_ENTROPY = 0.1  # In nats a token.
ENTROPY_LEFT = 0.25  # The share of its first value below which entropy has collapsed.
WIDE_GAP = 0.1  # In nats a token. Rounding to bfloat16 alone makes about 0.02.

History = list[Metrics]


class _FlatGroups(NamedTuple):
    """A step's groups in which every response had the same reward."""

    rewards: np.ndarray  # That reward, for each such group.
    out_of: int  # The number of groups in the step.


class Health:
    """Watches a run's metrics. Each check returns a warning, or None while all is well."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.method = job.method
        self.rollout = job.method.needs.rollout
        self.checks: list[Callable[[History], str | None]] = [self._no_gradient]
        if self.rollout.samples:
            self.checks += [self._equal_rewards, self._truncation, self._entropy_collapse, self._sampler_mismatch]
        if self.rollout.scores:
            self.checks += [self._held_out_decline, self._length_bias]
        # A cost or a penalty is meant to fall, and a length reward to follow length and to give way to other rewards.
        self.quality_rewards = [
            reward
            for reward in job.task.scorer.rewards
            if reward.weight >= 0 and not reward.cost and not is_about_length(reward.name)
        ]
        self.length_biases = [LengthBias(reward.name) for reward in self.quality_rewards if reward.weight]
        self.flat_groups: deque[_FlatGroups] = deque(maxlen=WINDOW)
        self.lowest_reward = np.inf
        self.highest_reward = -np.inf

    def observe(self, history: History, batch: Batch, advantages: np.ndarray | None) -> None:
        """Run the checks after a step, whose metrics are the last of `history`. `advantages` is [P, G]."""
        scored = ~np.isnan(batch.rewards)
        is_flat = ~has_reward_variance(batch) & scored.any(-1)
        if advantages is not None and not self.method.costs:  # Some methods learn from equal rewards.
            is_flat &= ~np.nan_to_num(advantages).any(-1)
        self.flat_groups.append(_FlatGroups(np.fmax.reduce(batch.rewards, -1)[is_flat], len(is_flat)))
        self.lowest_reward = batch.rewards[scored].min(initial=self.lowest_reward)
        self.highest_reward = batch.rewards[scored].max(initial=self.highest_reward)
        if self._length_bias in self.checks and hosts.is_first():
            self._observe_lengths(batch)

        step = history[-1]["step"]
        if step < WINDOW or not hosts.is_first():
            return
        for check in list(self.checks):
            message = check(history)
            if message:
                logging.getLogger(__name__).warning("Step %d: %s", step, message)
                self.checks.remove(check)

    def _observe_lengths(self, batch: Batch) -> None:
        """Compare each reward with the responses' lengths. A cut-off response may rightly score low, so is left out."""
        lengths = (batch.origin == Origin.SAMPLED).sum(-1)
        is_whole = (lengths > 0) & ~batch.truncated
        for bias in self.length_biases:
            if bias.reward_name in batch.scores:
                bias.observe(np.where(is_whole, batch.scores[bias.reward_name], np.nan), lengths)

    def _length_bias(self, _: History) -> str | None:
        return next((bias.warning for bias in self.length_biases if bias.warning), None)

    def _held_out_decline(self, history: History) -> str | None:
        task = self.job.task
        checks = ["reward"]
        if len(task.scorer.rewards) > 1:
            checks += [f"reward/{reward.name}" for reward in self.quality_rewards]
        if task.rival:
            checks.append("win_rate")
        names = [prefix + check for prefix in prefixes(list(task.eval_sets)) for check in checks]
        steps = task.settings.steps
        evaluations = 1 + math.ceil(steps / (task.settings.eval.every or steps))
        return held_out_decline(history, names, evaluations)

    def _no_gradient(self, history: History) -> str | None:
        if history[-1]["step"] > WINDOW:
            return None
        if any(line.get("grad_norm") or line.get("critic/grad_norm") for line in history):
            return None
        return f"No gradient in the first {WINDOW} steps. Check that the rewards differ, by the method's margins."

    def _equal_rewards(self, _: History) -> str | None:
        groups = sum(step.out_of for step in self.flat_groups)
        rewards = np.concatenate([step.rewards for step in self.flat_groups])
        compares_in_group = self.rollout.scores and self.job.group_size > 1 and not self.method.critic
        if not compares_in_group or len(self.flat_groups) < WINDOW or len(rewards) <= MOST * groups:
            return None

        rewards_have_varied = self.lowest_reward < self.highest_reward
        if rewards_have_varied and (rewards == self.highest_reward).mean() > MOST:
            fix = "Most had the best reward, so the model has learned these prompts. Give harder ones in data.train."
        else:
            opening = (
                "Raise" if rewards_have_varied else "If that reward is the best, give harder prompts. If not, raise"
            )
            fix = (
                f"{opening} rollout.group_size (now {self.job.group_size}) "
                f"or rollout.temperature (now {self.job.task.sampling.temperature:g}), give easier prompts, or add a "
                "reward for partial success."
            )
        return (
            f"In {len(rewards)} of the last {groups} groups every response had the same reward, so there was nothing "
            f"to learn from them. {fix}"
        )

    def _truncation(self, history: History) -> str | None:
        share = _mean(history[-WINDOW:], "truncated")
        if not share > MOST:
            return None
        turns = ", or episode.max_turns" if self.job.task.episodes else ""
        return (
            f"{share:.0%} of recent responses were cut off before they ended, and were scored unfinished. Raise "
            f"rollout.max_new_tokens (now {self.job.task.sampling.max_new_tokens}){turns}; or set rollout.stop, if "
            "the model runs on after its answer."
        )

    def _entropy_collapse(self, history: History) -> str | None:
        first = _mean(history[: WINDOW + 1 - history[0]["step"]], "entropy")  # The history may start at step 0 or 1.
        now = _mean(history[-WINDOW:], "entropy")
        if not now < min(LOW_ENTROPY, ENTROPY_LEFT * first):
            return None

        settings = self.job.method_settings
        fixes = [] if self.method.step else ["lower optimizer.learning_rate"]
        if "max_kl" in settings:
            fixes.append("lower method.max_kl")
        if "beta" in settings:
            fixes.append("raise method.beta")
        if "clip_high" in settings and self.job.updates.count > 1:  # With one update, no ratio reaches a bound.
            fixes.append("raise method.clip_high")
        fixes.append("add entropy_bonus to method.penalties")
        return (
            f"Entropy has collapsed from {first:.2g} to {now:.2g} nats a token, so the model hardly explores. "
            f"Unless it has solved the task, {', or '.join(fixes)}."
        )

    def _sampler_mismatch(self, history: History) -> str | None:
        job = self.job
        if job.task.sampling.truncation != job.updates.truncation:  # The gap is then that of top-k or top-p.
            return None
        gap = _mean(history[-WINDOW:], "sampler_gap")
        if not self.rollout.on_policy or not gap > WIDE_GAP:
            return None

        decoder = job.task.model.decoder
        fixes = []
        if job.rollouts.lag:
            fixes.append(f"lower rollout.lag (now {job.rollouts.lag})")
        if job.rollouts.dtype not in (None, decoder.dtype):
            fixes.append("leave out rollout.dtype")
        if decoder.architecture.experts and not job.updates.replay:
            fixes.append("set moe.replay to true")
        if decoder.dtype != "float32":
            fixes.append("set model.dtype to float32")
        carries_groups = self.method.refill and self.method.refill.carry
        may_use_old_samples = job.rollouts.lag or carries_groups or not self.rollout.plain_sampling
        if may_use_old_samples and not self.method.step:
            fixes.append("lower optimizer.learning_rate, so that older samples stay close to the policy")
        advice = ", or ".join(fixes) or "check the machine with jaxrl-llm doctor"
        return (
            f"The sampler and the learner disagree about the sampled tokens' log-probs, by {gap:.2g} on average, which "
            f"biases the gradient. To close the gap, {advice}."
        )


def _mean(lines: History, name: str) -> float:
    """Return a metric's mean over the lines that have it. If none has, return NaN, which passes no threshold."""
    values = [line[name] for line in lines if not np.isnan(line.get(name, np.nan))]
    return statistics.fmean(values) if values else np.nan
