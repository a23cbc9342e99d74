"""Evaluates a model by the rewards of its responses to the held-out rows.

`HeldOutGenerator` samples and scores the responses, and those of any baseline model (`eval.against`). `HeldOutReward`
turns them into each row's result, which includes pass@k, the majority vote, best-of-n and the win rate.

Axes are P prompts in a batch, G responses to each, R rows in a held-out set and S samples of each row (`eval.samples`).
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxrl_llm.data.examples import Example
from jaxrl_llm.evaluation.results import Evaluation, Result, summarised, tally
from jaxrl_llm.evaluation.task import BaselineModel, Task
from jaxrl_llm.models.model import Model
from jaxrl_llm.parts import traits_of
from jaxrl_llm.rewards.scoring import TrainerState
from jaxrl_llm.rewards.specification import Reward
from jaxrl_llm.rewards.verifiers.self_assessment import cluster
from jaxrl_llm.rollouts.actor import Actor, responses_as_read
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.rollouts.reward_arrays import logged_field, mean, response_metrics
from jaxrl_llm.runs.folder import JsonObject
from jaxrl_llm.runs.settings import Evaluating
from jaxrl_llm.runtime import hosts
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.sampler.sizes import Demand

# For continuous batching, this many batches of rows wait in the sampler, so no slot idles until the longest row ends.
_QUEUED_BATCHES = 16
_CORRECT_ABOVE = 0.5  # A response counts as correct if its verifiers' score is above this.


class Answers(NamedTuple):
    """The scored responses to one chunk of rows."""

    policy: Batch
    baseline: Batch | None  # The baseline model's responses, one for each of the policy's groups.


class HeldOutReward:
    """The evaluation of a model by its rewards on the held-out sets.

    Make it before the model's weights load, because a baseline model answers at once and then frees its memory.
    """

    def __init__(self, task: Task) -> None:
        self.task = task
        self.settings = task.settings.eval
        self.generator = HeldOutGenerator(task)

    def __call__(self, model: Model, progress: TrainerState) -> Evaluation:
        """Evaluate `model` on every held-out set."""
        answers = self.generator(model, progress)
        results = {name: self._results(name, chunks) for name, chunks in answers.items()}

        def metrics_without_intervals(names: list[str]) -> dict[str, float]:
            metrics = response_metrics([chunk.policy for name in names for chunk in answers[name]])
            if self.task.rival:
                wins = np.ravel([result.record["wins"] for name in names for result in results[name]])
                metrics |= {"ties": mean(wins[~np.isnan(wins)] == 0.5), "undecided": int(np.isnan(wins).sum())}
            return metrics

        evaluation = summarised(self.task, results, metrics_without_intervals)
        all_results = [result for name in results for result in results[name]]
        return evaluation._replace(accuracies=self._accuracies(all_results))

    def _results(self, set_name: str, answers: list[Answers]) -> list[Result]:
        """Return the result of each row of one held-out set."""
        batches = [chunk.policy for chunk in answers]
        scores = {name: self._by_row(batch.scores[name] for batch in batches) for name in batches[0].scores}
        notes = {name: self._by_row(batch.notes[name] for batch in batches) for name in batches[0].notes}
        logged = self._by_row(
            np.full(batch.keep.shape, "") if batch.logged is None else batch.logged for batch in batches
        )
        columns = self._columns(answers, scores)

        by_metric = {"reward": columns["rewards"]} | {f"reward/{name}": array for name, array in scores.items()}
        by_metric |= {metric: columns[metric] for metric in self.settings.choices}
        if "wins" in columns:
            by_metric |= {"win_rate": columns["wins"], "rival_reward": columns["rival_rewards"]}
        rival_scores = {name: columns.pop(key) for name in scores if (key := f"rival_scores/{name}") in columns}
        by_metric |= {f"rival_reward/{name}": array for name, array in rival_scores.items()}

        samples = self.settings.samples
        episodes = [episode for batch in batches for group in batch.episodes or () for episode in group]
        asked = [example for batch in batches for example in batch.examples]
        if not self.generator.grouped:
            asked = asked[::samples]

        results = []
        for row, example in enumerate(self.task.eval_sets[set_name]):
            record: JsonObject = {"prompt": asked[row].prompt}
            record |= {name: array[row].tolist() for name, array in columns.items()}
            record["scores"] = {name: array[row].tolist() for name, array in scores.items()}
            if rival_scores:
                record["rival_scores"] = {name: array[row].tolist() for name, array in rival_scores.items()}
            row_notes = {name: array[row].tolist() for name, array in notes.items() if any(array[row])}
            if row_notes:
                record["notes"] = row_notes
            record |= logged_field(logged[row].tolist())
            row_episodes = episodes[row * samples : (row + 1) * samples]
            if row_episodes:
                record["messages"] = [episode.messages for episode in row_episodes]
            tallies = {metric: tally(array[row]) for metric, array in by_metric.items()}
            # Each episode has its own seed, so episodes are independent even when their rows share a prompt.
            results.append(Result(example, record, tallies, apart=bool(episodes)))
        return results

    def _columns(self, answers: list[Answers], scores: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the results file's columns for one set, given each reward's [R, S] `scores`.

        The columns of `settings.choices` are [R], and the others are [R, S].
        """
        task = self.task
        settings = self.settings
        batches = [chunk.policy for chunk in answers]
        columns = {
            "responses": self._by_row(np.array(batch.responses, object) for batch in batches),
            "rewards": self._by_row(batch.rewards for batch in batches),
            "truncated": self._by_row(batch.truncated for batch in batches),
            "lengths": self._by_row(batch.lengths for batch in batches),
        }
        verified = self._by_row(_verifier_scores(batch, settings, task.scorer.rewards) for batch in batches)
        correct = verified > _CORRECT_ABOVE
        if settings.correct or len(settings.verifiers(task.scorer.rewards)) <= 1:
            columns["correct"] = np.where(np.isnan(verified), np.array(None), correct)

        if settings.choices:
            pick_scores = scores[settings.pick] if settings.pick else verified
            tokenizer = task.model.files.tokenizer
            texts = self._by_row(np.array(responses_as_read(tokenizer, batch), object) for batch in batches)
            votes = np.where(columns["truncated"], "", texts).tolist()
            rows = list(zip(votes, verified, correct, pick_scores, strict=True))
            values = hosts.divided(lambda share: [_multi_sample_metrics(settings, *row) for row in share], rows)
            columns |= dict(zip(settings.choices, np.array(values).T, strict=True))

        comparisons = [_compare(task, policy, baseline) for policy, baseline in answers if baseline]
        if comparisons:
            columns |= {name: self._by_row(chunk[name] for chunk in comparisons) for name in comparisons[0]}
        return columns

    def _by_row(self, arrays: Iterable[np.ndarray]) -> np.ndarray:
        """Join each batch's [P, G] array into one [R, S] array."""
        return np.concatenate([np.reshape(array, (-1, self.settings.samples)) for array in arrays])

    def _accuracies(self, results: list[Result]) -> frozenset[str]:
        """Return the reward metrics whose values are all 0 or 1, but not pairwise ones, where a 1 is only a win."""
        rewards = self.task.scorer.rewards
        by_metric = {}
        for reward in rewards:
            if not reward.pairwise:
                by_metric[f"reward/{reward.name}"] = [result.record["scores"][reward.name] for result in results]
        if not any(reward.pairwise and reward.weight for reward in rewards):
            by_metric["reward"] = [result.record["rewards"] for result in results]
        return frozenset(name for name, values in by_metric.items() if np.isin(np.nan_to_num(values), (0, 1)).all())


class HeldOutGenerator:
    """The sampler and scorer of responses to the held-out rows.

    A baseline model answers when this object is made, and only its responses are kept. So make the object before any
    other weights load.
    """

    def __init__(self, task: Task) -> None:
        self.task = task
        self.samples = task.settings.eval.samples
        self.grouped = traits_of(task.rollout).plain_sampling  # Whether a row's samples form one group.
        self.rows_at_once = _rows_at_once(task)
        self.key = jax.random.fold_in(jax.random.key(task.settings.seed), 0)  # Training steps fold in 1, 2 and so on.
        self.baseline_batches = self._sample_baseline(task.rival) if task.rival else {}

    def __call__(self, model: Model, progress: TrainerState) -> dict[str, list[Answers]]:
        """Return each set's responses. A row's S responses are adjacent, as one group or as S groups of one."""
        task = self.task
        sampler = evaluation_sampler(task, model)
        answers: dict[str, list[Answers]] = {}
        for name, examples in task.eval_sets.items():
            actor = Actor(sampler, task.scorer, 1, self.key, progress, chat=task.chat, judge=task.judge)
            chunks = list(self._chunks(examples))
            if task.rival:
                pairs = zip(chunks, self.baseline_batches[name], strict=True)
                answers[name] = [self._answer_against(task.rival, actor, chunk, batch) for chunk, batch in pairs]
            else:
                answers[name] = [Answers(self._answer(actor, chunk), None) for chunk in chunks]
        return answers

    def _answer(self, actor: Actor, examples: list[Example]) -> Batch:
        """Sample and score responses. A pairwise reward compares each response with its row's own answer."""
        if not self.grouped:
            return self.task.rollout(actor, examples)
        pairwise = any(reward.pairwise for reward in actor.scorer.rewards)
        opponents = list(map(actor.scorer.own_answer, examples)) if pairwise else None
        return actor.score(self._sample(actor, examples, self.samples), opponents)

    def _answer_against(
        self, baseline: BaselineModel, actor: Actor, examples: list[Example], unscored: Batch
    ) -> Answers:
        """Sample the policy's responses, and score them and the baseline's `unscored` responses.

        The baseline is scored again at each evaluation, because a reward may be trained or may consult the policy. A
        pairwise reward compares the baseline with itself, which is a tie without asking. `_compare` corrects for that.
        """
        weightless = Sampler(Model({}, baseline.model.decoder, baseline.model.files), baseline.sampling)
        baseline_actor = dataclasses.replace(actor, sampler=weightless, exact=actor.model)
        baseline_texts = baseline_actor.texts(unscored)
        policy = actor.score(self._sample(actor, examples, self.samples), baseline_texts)
        return Answers(policy, baseline_actor.score(unscored, baseline_texts))

    def _sample_baseline(self, baseline: BaselineModel) -> dict[str, list[Batch]]:
        """Return the baseline model's unscored responses to each set."""
        sampling = dataclasses.replace(baseline.sampling, temperature=self.task.settings.eval.temperature)
        sampler = Sampler(baseline.model.frozen(), sampling, evaluation_demand(self.task, baseline.eval_sets))
        # The baseline has its own random key, except in episodes, where the key also seeds the environments.
        key = jax.random.fold_in(self.key, 2**32 - 1) if self.grouped else self.key
        batches = {}
        for name, examples in baseline.eval_sets.items():
            actor = Actor(sampler, self.task.scorer, 1, key, TrainerState(0, 0, 0.0), chat=baseline.chat)
            batches[name] = [self._sample(actor, chunk, 1) for chunk in self._chunks(examples)]
        return batches

    def _sample(self, actor: Actor, examples: list[Example], group_size: int) -> Batch:
        """Return unscored responses or episodes."""
        if self.task.episodes:
            return self.task.episodes.play(actor, examples)
        return actor.generate(examples, group_size=group_size)

    def _chunks(self, examples: list[Example]) -> Iterator[list[Example]]:
        """Yield the examples of each call of the rollout. Without groups, each example is repeated S times."""
        size = self.rows_at_once * _QUEUED_BATCHES if self.grouped else self.rows_at_once
        repeats = 1 if self.grouped else self.samples
        for start in range(0, len(examples), size):
            yield [example for example in examples[start : start + size] for _ in range(repeats)]


def evaluation_demand(task: Task, eval_sets: dict[str, list[Example]]) -> Demand:
    """Return what evaluation decodes at once. Further rows wait for slots."""
    rows = _rows_at_once(task)
    samples = task.settings.eval.samples
    shape = (rows, samples) if traits_of(task.rollout).plain_sampling else (rows * samples, 1)
    longest = max(len(example.ids) for examples in eval_sets.values() for example in examples)
    return Demand(*shape, longest, task.sampling.max_new_tokens)


def evaluation_sampler(task: Task, model: Model) -> Sampler:
    """Return the sampler for the held-out rows, which shares compiled programs with training's sampler."""
    sampling = dataclasses.replace(task.sampling, temperature=task.settings.eval.temperature)
    demand = evaluation_demand(task, task.eval_sets)
    return Sampler(model, sampling, demand, task.decoding, shared=task.demands, reserved=task.reserved)


def _rows_at_once(task: Task) -> int:
    """Return how many rows are decoded at once, given that `eval.batch_size` counts responses."""
    settings = task.settings.eval
    return min(max(settings.batch_size // settings.samples, 1), max(map(len, task.eval_sets.values())))


def _compare(task: Task, policy: Batch, baseline: Batch) -> dict[str, np.ndarray]:
    """Compare each of the policy's responses with the baseline's response to the same prompt.

    Where a pairwise reward gave the policy a chance p of winning, the baseline gets 1 - p, unless a gate barred either
    response.

    Returns:
        Some [P, G] columns of the results file. "rivals" is the baseline's text, "rival_rewards" is its reward in this
        comparison, and "rival_scores/NAME" is its score from one reward. "wins" is 1, 0.5 or 0 for a win, a tie or a
        loss, and NaN if either response has no reward.
    """
    rewards = np.broadcast_to(baseline.rewards, policy.rewards.shape).astype(float)
    scores = {name: np.broadcast_to(array, rewards.shape) for name, array in baseline.scores.items()}
    for reward in task.scorer.rewards:
        if not reward.pairwise:
            continue
        chance = policy.scores[reward.name]
        tie_score = np.nan_to_num(baseline.scores[reward.name])
        gate = reward.gate
        both_pass: np.ndarray | bool = True
        if gate:
            both_pass = (policy.scores[gate.name] > gate.above) & (baseline.scores[gate.name] > gate.above)
        rewards -= reward.weight * np.where(np.isnan(chance), tie_score, (chance - tie_score) * both_pass)
        scores[reward.name] = baseline.scores[reward.name] - (chance - tie_score) * both_pass
    texts = np.broadcast_to(np.array(baseline.responses, object), rewards.shape)
    same_text = np.array(policy.responses, object) == texts
    identical = same_text & (policy.truncated == baseline.truncated) & (not policy.episodes)
    tied = np.isclose(policy.rewards, rewards, rtol=2e-7, atol=0) | identical  # The tolerance is float32's rounding.
    undecided = np.isnan(policy.rewards) | np.isnan(rewards)
    wins = np.where(undecided, np.nan, np.where(tied, 0.5, policy.rewards > rewards))
    by_reward = {f"rival_scores/{name}": array for name, array in scores.items()}
    return {"rivals": texts, "rival_rewards": rewards, "wins": wins} | by_reward


def _multi_sample_metrics(
    settings: Evaluating, votes: list[str], scores: np.ndarray, correct: np.ndarray, pick_scores: np.ndarray
) -> list[float]:
    """Return one row's values of `settings.choices`: each pass@k, the majority vote's score and best-of-n's score.

    Where several responses tie for the choice, the value is the mean of their scores, as if one were drawn at random.

    Args:
        settings: The evaluation's settings.
        votes: The text of each response, which is empty if the response was truncated.
        scores: [S] each response's score from `_verifier_scores`.
        correct: [S] whether each response is correct.
        pick_scores: [S] each response's score from the reward that `eval.pick` names.
    """
    if np.isnan(scores).all():
        return [math.nan] * len(settings.choices)
    wrong = int((~correct).sum())
    passes = [1 - math.comb(wrong, k) / math.comb(len(votes), k) for k in settings.tries]  # arXiv:2107.03374, eq. 1
    clusters = np.array(cluster(votes))
    support = (clusters[:, None] == clusters).sum(-1) * (clusters >= 0)  # [S] the votes for each response's answer.
    rankings = [support, np.nan_to_num(pick_scores, nan=-np.inf)] if settings.pick else [support]
    return passes + [mean(scores[ranking == ranking.max()]) for ranking in rankings]


def _verifier_scores(batch: Batch, settings: Evaluating, rewards: Sequence[Reward]) -> np.ndarray:
    """Return [P, G] the sum of the rewards that say whether a response is right.

    The sum is NaN where one of those rewards failed, or where none of them applies.
    """
    names = settings.verifiers(rewards)
    if not names:  # The rollout scores its responses itself.
        return batch.rewards
    weights = {} if settings.correct else {reward.name: reward.weight for reward in rewards}
    scores = np.stack([weights.get(name, 1.0) * batch.scores[name] for name in names])
    failed = [np.isnan(batch.scores[name]) & (batch.notes[name] != "") for name in names if name in batch.notes]
    return np.where(np.any(failed, 0) | np.isnan(scores).all(0), np.nan, np.nansum(scores, 0))
