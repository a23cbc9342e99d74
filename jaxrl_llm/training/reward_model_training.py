"""Training the run's reward model beside the policy, on accepted responses and their spoiled rewrites."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl_llm.data.examples import Example
from jaxrl_llm.methods.method import Method
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.tuning import bucket
from jaxrl_llm.rewards.judges.comparisons import spoiled
from jaxrl_llm.rewards.response_text import answer_part
from jaxrl_llm.rewards.scoring import Occasion, Sample, Scorer
from jaxrl_llm.rewards.specification import READS, Reward
from jaxrl_llm.rollouts.batch import Batch, room_for
from jaxrl_llm.runs.model_source import ModelSource
from jaxrl_llm.runs.state import Frozen, HostState, State
from jaxrl_llm.runtime import hosts
from jaxrl_llm.training.learner import Learner
from jaxrl_llm.training.minibatches import Updates
from jaxrl_llm.training.optimizer import Optimizer, Optimizers
from jaxrl_llm.training.reference import filled, only_first

_IDLE_STEPS = 10


@dataclasses.dataclass(frozen=True)
class RaterJob:
    reward: Reward
    source: ModelSource
    method: Method
    optimizer: Optimizer
    updates: Updates
    rules: Scorer  # the run's other rewards
    judge: Any  # which writes the rewrites
    max_new_tokens: int  # of a response


class RaterLearner:
    def __init__(self, job: RaterJob) -> None:
        self.job, self.idle = job, 0
        self.learner = Learner(job.source.decoder, job.method, Optimizers(job.optimizer), job.updates)

    def abstract(self) -> dict[str, Any]:
        return dict(zip(("params", "optimizer"), self.learner.policy.abstract, strict=True))

    def start(self) -> dict[str, Any]:
        params = self.job.source.read()
        return {"params": params, "optimizer": self.learner.policy.init(params)}

    def serve(self, saved: dict[str, Any]) -> None:
        """From now on the reward is the model that `saved` holds, as it changes."""
        base = self.job.source.read_base()
        self.job.reward.model.model = lambda: self.job.source.model(saved["params"], base)

    @property
    def model(self) -> Model:
        return self.job.reward.model.model()

    def step(self, saved: dict[str, Any], batch: Batch, occasion: Occasion) -> dict[str, float]:
        """One update on a pair from each group that has one. With none, nothing changes."""
        pairs = self._pairs(batch, occasion)
        self.idle = 0 if pairs else self.idle + 1
        if self.idle == _IDLE_STEPS:
            logging.getLogger(__name__).warning(
                "The reward model has had no pair for %d steps. One needs a response to which every other reward gives "
                "over 0.5, and a rewrite of it to which one does not.",
                self.idle,
            )
        if not pairs:
            return {"rater/pairs": 0}
        given = Batch.given(filled(pairs, len(batch.examples)), (2, bucket(room_for(pairs)[1], 64)))
        state = State(saved["params"], saved["optimizer"], HostState(step=occasion.trainer_state.global_step))
        found = self.learner.step(state, Frozen(self.model.base), only_first(given, len(pairs)), jax.random.key(0))
        saved.update(params=state.params, optimizer=state.optimizer)
        return {"rater/pairs": len(pairs), "rater/loss": found["loss"], "rater/accuracy": found["accuracy"]}

    def _pairs(self, batch: Batch, occasion: Occasion) -> list[Example]:
        """The first response that the rules accept, and a rewrite of it that they reject."""
        rules, tokenizer = self.job.rules, occasion.policy.tokenizer
        scores = np.stack([batch.scores[rule.name] for rule in rules.rewards], -1)
        accepted: Any = (scores > 0.5).any(-1) & ~(scores <= 0.5).any(-1)
        right = [(batch.examples[p], batch.responses[p][row.argmax()]) for p, row in enumerate(accepted) if row.any()]
        judge, room = self.job.judge.at(occasion.policy, occasion.seed), self.job.max_new_tokens * 5 // 4
        rewrite = functools.partial(spoiled, judge, rule=None, max_new_tokens=room)
        both = [
            (example, text, text[: text.rfind(answer_part(text))] + wrong)  # the thinking must not tell them apart
            for (example, text), wrong in zip(right, self._spread(rewrite, right), strict=True)
            if wrong
        ]
        samples = [
            Sample(example, number, text, tokenizer.encode(text, add_special_tokens=False), False, [], {})
            for number, (example, _, text) in enumerate(both)
        ]
        verdicts = rules(samples, occasion, None).values()
        both = [each for n, each in enumerate(both) if any(own[n].score <= 0.5 for own in verdicts)]
        read = READS[self.job.reward.reads]
        return self.job.reward.model.pairs([(rules.record(example), read(a), read(b)) for example, a, b in both])

    def _spread(self, rewrite: Callable[..., Any], right: list[tuple[Example, str]]) -> list[str | None]:
        def of(items: list[tuple[Example, str]]) -> list[str | None]:
            return list(rewrite([example.prompt for example, _ in items], [text for _, text in items])) if items else []

        return of(right) if self.job.judge.on_mesh else hosts.divided(of, right)
