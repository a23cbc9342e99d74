"""Held-out reward, from one or several responses to every row."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxrl_llm import hosts
from jaxrl_llm.models.model import Model
from jaxrl_llm.rewards.scoring import TrainerState
from jaxrl_llm.rollouts.actor import responses_as_read
from jaxrl_llm.rollouts.logged import logged_field
from jaxrl_llm.train.evaluation.answering import Answering, Answers, duels
from jaxrl_llm.train.evaluation.choosing import chosen, worth
from jaxrl_llm.train.evaluation.results import Evaluation, Result, summarised, tally
from jaxrl_llm.train.job import Task
from jaxrl_llm.train.metrics import mean, response_metrics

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
