"""Having a model answer the held-out rows, and a rival too."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_llm.data.examples import Example
from jaxrl_llm.models.model import Model
from jaxrl_llm.rewards.scoring import TrainerState
from jaxrl_llm.rollouts import independent
from jaxrl_llm.rollouts.actor import Actor
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.rollouts.episodes import Episodes
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.sampler.sizes import Demand
from jaxrl_llm.train.job import Rival, Task

_QUEUED = 16  # batches of rows that wait for the sampler's slots, so that none idles until the longest answer ends


class Answers(NamedTuple):
    """To some rows, scored."""

    ours: Batch
    theirs: Batch | None  # the rival's: one for each group of ours


class Answering:
    """A rival answers when this is made, and only its answers are kept. So make it before other weights load."""

    def __init__(self, task: Task) -> None:
        settings = task.settings.eval
        self.task, self.samples, self.grouped = task, settings.samples, task.rollout is independent
        self.size = _rows_at_once(task)
        self.key = jax.random.fold_in(jax.random.key(task.settings.seed), 0)  # steps fold in their numbers, from 1
        self.theirs = self._of_rival(task.rival) if task.rival else {}

    def __call__(self, model: Model, progress: TrainerState) -> dict[str, list[Answers]]:
        """By set. Each row has `eval.samples` responses in a row: as one group, or else as so many groups of one."""
        task, answers = self.task, dict[str, list[Answers]]()
        sampler = evaluation_sampler(task, model)
        for name, examples in task.eval_sets.items():
            actor = Actor(sampler, task.scorer, 1, self.key, progress, chat=task.chat, judge=task.judge)
            chunks = list(self._chunks(examples))
            if task.rival:
                pairs = zip(chunks, self.theirs[name], strict=True)
                answers[name] = [self._beside(task.rival, actor, *pair) for pair in pairs]
            else:
                answers[name] = [Answers(self._alone(actor, chunk), None) for chunk in chunks]
        return answers

    def _alone(self, actor: Actor, examples: list[Example]) -> Batch:
        if not self.grouped:
            return self.task.rollout(actor, examples)
        pairwise = any(reward.pairwise for reward in actor.scorer.rewards)
        rivals = list(map(actor.scorer.own_answer, examples)) if pairwise else None
        return actor.score(self._unscored(actor, examples, self.samples), rivals)

    def _beside(self, rival: Rival, actor: Actor, examples: list[Example], theirs: Batch) -> Answers:
        """The rival is scored anew each time, since a reward may have changed: it may be trained, or ask the policy.

        It is set against itself, which a pairwise reward calls a tie unasked. `duels` makes up for that.
        """
        weightless = Sampler(Model({}, rival.model.decoder, rival.model.files), rival.sampling)
        scoring = dataclasses.replace(actor, sampler=weightless, exact=actor.model)
        texts = scoring.texts(theirs)
        ours = actor.score(self._unscored(actor, examples, self.samples), texts)
        return Answers(ours, scoring.score(theirs, texts))

    def _of_rival(self, rival: Rival) -> dict[str, list[Batch]]:
        """Its draws are its own, but for episodes, whose keys also seed the environments."""
        sampling = dataclasses.replace(rival.sampling, temperature=self.task.settings.eval.temperature)
        sampler = Sampler(rival.model.frozen(), sampling, evaluation_demand(self.task, rival.eval_sets))
        key, answers = jax.random.fold_in(self.key, 2**32 - 1) if self.grouped else self.key, {}
        for name, examples in rival.eval_sets.items():
            actor = Actor(sampler, self.task.scorer, 1, key, TrainerState(0, 0, 0.0), chat=rival.chat)
            answers[name] = [self._unscored(actor, chunk, 1) for chunk in self._chunks(examples)]
        return answers

    def _unscored(self, actor: Actor, examples: list[Example], group_size: int) -> Batch:
        if isinstance(self.task.rollout, Episodes):
            return self.task.rollout.play(actor, examples)
        return actor.generate(examples, group_size=group_size)

    def _chunks(self, examples: list[Example]) -> Iterator[list[Example]]:
        size, copies = (self.size * _QUEUED, 1) if self.grouped else (self.size, self.samples)
        for start in range(0, len(examples), size):
            yield [example for example in examples[start : start + size] for _ in range(copies)]


def evaluation_demand(task: Task, eval_sets: dict[str, list[Example]]) -> Demand:
    """Return what evaluation decodes at once. Further rows wait for slots."""
    rows = _rows_at_once(task)
    samples = task.settings.eval.samples
    shape = (rows, samples) if task.rollout is independent else (rows * samples, 1)
    longest = max(len(example.ids) for examples in eval_sets.values() for example in examples)
    return Demand(*shape, longest, task.sampling.max_new_tokens)


def evaluation_sampler(task: Task, model: Model) -> Sampler:
    """Return the sampler for the held-out rows, which shares the programs of training's."""
    sampling = dataclasses.replace(task.sampling, temperature=task.settings.eval.temperature)
    demand = evaluation_demand(task, task.eval_sets)
    return Sampler(model, sampling, demand, task.decoding, shared=task.demands, reserved=task.reserved)


def _rows_at_once(task: Task) -> int:
    settings = task.settings.eval
    return min(max(settings.batch_size // settings.samples, 1), max(map(len, task.eval_sets.values())))


def duels(task: Task, ours: Batch, theirs: Batch) -> dict[str, Any]:
    """For each of our responses [P, G]: the rival's, its reward beside ours, and 1, 0.5 or 0 for a win, tie or loss.

    Where a pairwise reward gave ours a chance, the rival has the rest, unless a gate barred either. A duel in which
    either has no reward is NaN.
    """
    rewards = np.broadcast_to(theirs.rewards, ours.rewards.shape).astype(float)
    for reward in (reward for reward in task.scorer.rewards if reward.pairwise):
        chance, even = ours.scores[reward.name], np.nan_to_num(theirs.scores[reward.name])
        gate = reward.gate
        met = (ours.scores[gate.name] > gate.above) & (theirs.scores[gate.name] > gate.above) if gate else True
        rewards -= reward.weight * np.where(np.isnan(chance), even, (chance - even) * met)
    texts = np.broadcast_to(np.array(theirs.responses, object), rewards.shape)
    same = (np.array(ours.responses, object) == texts) & (ours.truncated == theirs.truncated) & (not ours.episodes)
    tied = np.isclose(ours.rewards, rewards, rtol=2e-7, atol=0) | same  # rewards are float32
    wins = np.where(np.isnan(ours.rewards) | np.isnan(rewards), np.nan, np.where(tied, 0.5, ours.rewards > rewards))
    return {"rivals": texts, "rival_rewards": rewards, "wins": wins}
