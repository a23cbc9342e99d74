"""Having a model answer the held-out rows, and a rival too.

What several responses to a prompt are worth: if any one will do, by a vote, and by a reward's choice.

Held-out reward, from one or several responses to every row.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_llm.data.examples import Example
from jaxrl_llm.evaluation.results import Evaluation, Result, summarised, tally
from jaxrl_llm.evaluation.task import Rival, Task
from jaxrl_llm.models.model import Model
from jaxrl_llm.parts import traits_of
from jaxrl_llm.rewards.scoring import TrainerState
from jaxrl_llm.rewards.specification import Reward
from jaxrl_llm.rewards.verifiers.self_assessment import cluster
from jaxrl_llm.rollouts.actor import Actor, responses_as_read
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.rollouts.reward_arrays import logged_field, mean, response_metrics
from jaxrl_llm.runs.settings import Evaluating
from jaxrl_llm.runtime import hosts
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.sampler.sizes import Demand

_QUEUED = 16  # batches of rows that wait for the sampler's slots, so that none idles until the longest answer ends


class Answers(NamedTuple):
    """To some rows, scored."""

    ours: Batch
    theirs: Batch | None  # the rival's: one for each group of ours


class Answering:
    """A rival answers when this is made, and only its answers are kept. So make it before other weights load."""

    def __init__(self, task: Task) -> None:
        settings = task.settings.eval
        self.task, self.samples, self.grouped = task, settings.samples, traits_of(task.rollout).plain_sampling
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
        if self.task.episodes:
            return self.task.episodes.play(actor, examples)
        return actor.generate(examples, group_size=group_size)

    def _chunks(self, examples: list[Example]) -> Iterator[list[Example]]:
        size, copies = (self.size * _QUEUED, 1) if self.grouped else (self.size, self.samples)
        for start in range(0, len(examples), size):
            yield [example for example in examples[start : start + size] for _ in range(copies)]


def evaluation_demand(task: Task, eval_sets: dict[str, list[Example]]) -> Demand:
    """Return what evaluation decodes at once. Further rows wait for slots."""
    rows = _rows_at_once(task)
    samples = task.settings.eval.samples
    shape = (rows, samples) if traits_of(task.rollout).plain_sampling else (rows * samples, 1)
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


def chosen(
    settings: Evaluating, votes: list[str], worths: np.ndarray, correct: np.ndarray, ranks: np.ndarray
) -> list[float]:
    """The values of `settings.choices` for one prompt. A tie is worth the mean of what a fair coin would choose.

    Args:
        settings: Of the evaluation.
        votes: Each response, or nothing for one that was truncated.
        worths: What `worth` gives them.
        correct: Which of them are.
        ranks: Their scores by the reward that picks.
    """
    if np.isnan(worths).all():
        return [math.nan] * len(settings.choices)
    wrong, clusters = int((~correct).sum()), np.array(cluster(votes))
    passes = [1 - math.comb(wrong, k) / math.comb(len(votes), k) for k in settings.tries]  # arXiv:2107.03374, eq. 1
    support = (clusters[:, None] == clusters).sum(-1) * (clusters >= 0)
    ways = [support, np.nan_to_num(ranks, nan=-np.inf)] if settings.pick else [support]
    return passes + [mean(worths[way == way.max()]) for way in ways]


def worth(batch: Batch, settings: Evaluating, rewards: Sequence[Reward]) -> np.ndarray:
    """The sum of the rewards that say whether a response is right. It is NaN where one failed, or none applies."""
    if not (names := settings.verifiers(rewards)):  # the rollout scores by itself
        return batch.rewards
    weights = {} if settings.correct else {reward.name: reward.weight for reward in rewards}
    scores = np.stack([weights.get(name, 1.0) * batch.scores[name] for name in names])
    failed = [np.isnan(batch.scores[name]) & (batch.notes[name] != "") for name in names if name in batch.notes]
    return np.where(np.any(failed, 0) | np.isnan(scores).all(0), np.nan, np.nansum(scores, 0))


_CORRECT = 0.5  # a response is, if its reward is above this


class HeldOutReward:
    """Make it before the model's weights load: a rival answers at once, and then leaves the devices."""

    def __init__(self, task: Task) -> None:
        self.task, self.settings, self.answering = task, task.settings.eval, Answering(task)

    def __call__(self, model: Model, progress: TrainerState) -> Evaluation:
        answers = self.answering(model, progress)
        results = {name: self._results(name, each) for name, each in answers.items()}

        def plain(names: list[str]) -> dict[str, float]:
            metrics = response_metrics([each.ours for name in names for each in answers[name]])
            if self.task.rival:
                wins = np.ravel([result.record["wins"] for name in names for result in results[name]])
                metrics |= {"ties": mean(wins[~np.isnan(wins)] == 0.5), "undecided": int(np.isnan(wins).sum())}
            return metrics

        evaluation = summarised(self.task, results, plain)
        return evaluation._replace(accuracies=self._accuracies([r for each in results.values() for r in each]))

    def _results(self, name: str, answers: list[Answers]) -> list[Result]:
        task, settings, batches = self.task, self.settings, [each.ours for each in answers]
        rewards, truncated = self._by_row(b.rewards for b in batches), self._by_row(b.truncated for b in batches)
        responses = self._by_row(np.array(b.responses, object) for b in batches)
        scores = {own: self._by_row(b.scores[own] for b in batches) for own in batches[0].scores}
        notes = {own: self._by_row(b.notes[own] for b in batches) for own in batches[0].notes}
        logged = self._by_row(np.full(b.keep.shape, "") if b.logged is None else b.logged for b in batches)
        worths = self._by_row(worth(b, settings, task.scorer.rewards) for b in batches)
        correct, lengths = worths > _CORRECT, self._by_row(b.lengths for b in batches)
        columns = {"responses": responses, "rewards": rewards, "truncated": truncated, "lengths": lengths}
        if settings.correct or len(settings.verifiers(task.scorer.rewards)) <= 1:
            columns["correct"] = np.where(np.isnan(worths), None, correct)  # type: ignore[call-overload]
        values = {"reward": rewards} | {f"reward/{own}": x for own, x in scores.items()}

        if settings.choices:
            ranks = scores[settings.pick] if settings.pick else worths
            tokenizer = task.model.files.tokenizer
            votes = self._by_row(np.array(responses_as_read(tokenizer, batch), object) for batch in batches)
            rows = list(zip(np.where(truncated, "", votes).tolist(), worths, correct, ranks, strict=True))
            choices = np.array(hosts.divided(lambda own: [chosen(settings, *row) for row in own], rows))
            columns |= dict(zip(settings.choices, choices.T, strict=True))
            values |= {metric: columns[metric] for metric in settings.choices}
        if found := [duels(task, ours, theirs) for ours, theirs in answers if theirs]:
            columns |= {column: self._by_row(each[column] for each in found) for column in found[0]}
            values |= {"win_rate": columns["wins"], "rival_reward": columns["rival_rewards"]}
        episodes = [episode for b in batches for group in b.episodes or () for episode in group]

        def record(row: int) -> dict[str, Any]:
            line = {column: x[row].tolist() for column, x in columns.items()}
            line["scores"] = {own: x[row].tolist() for own, x in scores.items()}
            line |= {"notes": noted} if (noted := {n: x[row].tolist() for n, x in notes.items() if any(x[row])}) else {}
            line |= logged_field(logged[row].tolist())
            played = episodes[row * settings.samples : (row + 1) * settings.samples]
            return line | ({"messages": [episode.messages for episode in played]} if played else {})

        asked = [example for b in batches for example in b.examples][
            :: 1 if self.answering.grouped else settings.samples
        ]
        return [
            Result(
                example,
                {"prompt": asked[row].prompt} | record(row),
                {metric: tally(x[row]) for metric, x in values.items()},
                apart=bool(episodes),  # each has a seed of its own, whatever the data's prompt
            )
            for row, example in enumerate(task.eval_sets[name])
        ]

    def _by_row(self, arrays: Iterable[np.ndarray]) -> np.ndarray:
        """[rows, samples] from each batch's [P, G]."""
        return np.concatenate([np.reshape(array, (-1, self.settings.samples)) for array in arrays])

    def _accuracies(self, results: list[Result]) -> frozenset[str]:
        """A pairwise reward's zeros and ones are wins, and not right answers."""
        rewards = self.task.scorer.rewards
        values = {f"reward/{r.name}": [x.record["scores"][r.name] for x in results] for r in rewards if not r.pairwise}
        if not any(reward.pairwise and reward.weight for reward in rewards):
            values["reward"] = [result.record["rewards"] for result in results]
        return frozenset(name for name, x in values.items() if np.isin(np.nan_to_num(x), (0, 1)).all())
