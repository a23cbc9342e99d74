"""What a rollout part acts through: it may generate and score as often as it likes."""

import dataclasses
import time

import numpy as np
from jax import Array

from jaxrl_llm.data.examples import Example
from jaxrl_llm.rewards.scoring import Scorer, TrainerState
from jaxrl_llm.rollouts.batch import Batch, Origin
from jaxrl_llm.sampler.generate import Sampler, sample_keys


@dataclasses.dataclass
class Actor:
    """One step's policy. For trees and turns, `sampler` offers the slots and `keys` the randomness."""

    sampler: Sampler
    scorer: Scorer
    group_size: int
    key: Array
    trainer_state: TrainerState
    groups_drawn: int = 0
    seconds_scoring: float = 0.0

    def keys(self, groups: int) -> Array:
        """[groups, G] PRNG keys that no earlier call has given."""
        self.groups_drawn += groups
        return sample_keys(self.key, np.arange(self.groups_drawn - groups, self.groups_drawn), self.group_size)

    def generate(self, examples: list[Example], budgets: np.ndarray | None = None) -> Batch:
        """Continue each example's ids G times, each for at most its budget [P, G] of tokens."""
        samples = self.sampler.generate([example.ids for example in examples], self.keys(len(examples)), budgets)
        sampled = np.arange(samples.tokens.shape[-1]) < samples.lengths[..., None]
        return Batch(
            examples=examples,
            tokens=samples.tokens,
            origin=np.where(sampled, Origin.SAMPLED, Origin.PADDING).astype(np.int8),
            version=np.full(sampled.shape, self.trainer_state.global_step, np.int32),
            sampler_logp=samples.logp,
            sampler_entropy=samples.entropy,
            truncated=~samples.stopped,
            group_ids=np.indices(samples.lengths.shape, np.int32)[0],
            keep=np.ones(samples.lengths.shape, bool),
            responses=self.sampler.texts(samples),
            rewards=np.full(samples.lengths.shape, np.nan, np.float32),
        )

    def score(self, batch: Batch) -> Batch:
        start, shape, lengths = time.perf_counter(), batch.keep.shape, batch.lengths
        places = list(np.ndindex(shape))
        rewards, scores = self.scorer(
            examples=[batch.examples[p] for p, _ in places],
            responses=[batch.responses[p][g] for p, g in places],
            completion_ids=[batch.tokens[place][: lengths[place]].tolist() for place in places],
            truncated=batch.truncated.ravel().tolist(),
            trainer_state=self.trainer_state,
        )
        self.seconds_scoring += time.perf_counter() - start
        return batch.replace(rewards=rewards.reshape(shape), scores={n: s.reshape(shape) for n, s in scores.items()})
