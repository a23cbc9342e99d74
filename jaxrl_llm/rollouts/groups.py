"""Rollouts in which each response is sampled whole and apart.

Rollouts that say which of a group's responses are alike, as `clusters`.

Rollouts that take responses from the data, as the method's `form` has read them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.verifiers.self_assessment import cluster
from jaxrl_llm.runtime import hosts

if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.rollouts.actor import Actor
    from jaxrl_llm.rollouts.batch import Batch


@traits(plain_sampling=True, gives=("routes",))
def independent(actor: Actor, examples: list[Example]) -> Batch:
    """A group of independent responses to each prompt, each scored once."""
    return actor.score(actor.generate(examples))


@traits(gives=("baseline", "routes"))
def against_greedy(actor: Actor, examples: list[Example]) -> Batch:
    """With the reward of each prompt's greedy decode as its `baseline`. That decode is not trained on."""
    batch = independent(actor, examples)
    greedy = actor.score(actor.generate(examples, group_size=1, greedy=True), _rivals(actor, batch))
    return batch.replace(baseline=np.broadcast_to(greedy.rewards, batch.rewards.shape))


@traits(gives=("baseline", "routes"))
def against_reference(actor: Actor, examples: list[Example], reference: Actor) -> Batch:
    """With the reward of one of the reference's own responses as each response's `baseline`."""
    batch = independent(actor, examples)
    return batch.replace(baseline=reference.score(reference.generate(examples), _rivals(actor, batch)).rewards)


def _rivals(actor: Actor, batch: Batch) -> list[list[str]] | None:
    """Those that a pairwise reward set the batch against, so that a baseline is on the same scale."""
    return actor.texts(batch) if batch.keep.shape[1] > 1 else None


@traits(gives=(), on_policy=False)
def from_reference(actor: Actor, examples: list[Example], reference: Actor) -> Batch:
    """The reference's responses, the same whenever a prompt comes up. Repeats of a text are dropped."""
    batch = reference.score(reference.generate(examples, keys=reference.lasting_keys(examples)))
    return batch.replace(
        keep=np.array([[texts.index(t) == g for g, t in enumerate(texts)] for texts in batch.responses])
    )


@traits(gives=(), on_policy=False)
def from_round(actor: Actor, examples: list[Example], reference: Actor) -> Batch:
    """New responses of the reference, which with `resets` is the policy as the round began."""
    return independent(reference, examples)


@traits(standard_ranges=True, gives=("routes",), blends_reference=True)
def against_blend(actor: Actor, examples: list[Example], reference: Actor, *, mix: float = 0.5) -> Batch:
    """With each response's chance of beating a rival as its `win_rate`. Rivals are not trained on.

    They are drawn token by token from (1 - mix) times the policy's logits plus `mix` times the reference's.
    """
    own, rivals = (
        actor.generate(examples),
        actor.generate(examples, sampler=actor.sampler.blended(reference.sampler, mix)),
    )
    batch = actor.score(own, actor.texts(rivals))
    if batch.win_rate is not None:
        return batch
    gaps = batch.rewards[..., None] - actor.score(rivals, actor.texts(own)).rewards[:, None]
    chances = np.ma.masked_invalid((1 + np.tanh(gaps / 2)) / 2)
    return batch.replace(win_rate=chances.mean(-1).filled(np.nan).astype(np.float32))


if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.rollouts.actor import Actor
    from jaxrl_llm.rollouts.batch import Batch


@traits(gives=("clusters", "routes"))
def by_answer(actor: Actor, examples: list[Example]) -> Batch:
    """By their final answers. A response that is truncated has none, and is alone."""
    batch = independent(actor, examples)

    def of_group(p: int) -> list[int]:
        return cluster(["" if cut else text for text, cut in zip(batch.responses[p], batch.truncated[p], strict=True)])

    clusters = hosts.divided(lambda own: map(of_group, own), range(len(examples)))
    return batch.replace(clusters=np.array(clusters, np.int32))


def _check(tags: tuple[str, ...]) -> None:
    if not tags or not all(tags):
        raise ConfigError(f"The formats' tags are {list(tags)}. Give one or more, none of them empty.")


@traits(standard_ranges=True, gives=("clusters", "routes"), check=_check)
def by_format(actor: Actor, examples: list[Example], *, tags: tuple[str, ...] = ("<think>",)) -> Batch:
    """By which of `tags` comes first in them. Those with none are alike too."""

    def kind(text: str) -> int:
        return min(((text.index(tag), n) for n, tag in enumerate(tags) if tag in text), default=(0, len(tags)))[1]

    batch = independent(actor, examples)
    return batch.replace(clusters=np.array([list(map(kind, group)) for group in batch.responses], np.int32))


if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.rollouts.actor import Actor
    from jaxrl_llm.rollouts.batch import Batch


@traits(gives=(), samples=False, scores=False)
def given(actor: Actor, examples: list[Example]) -> Batch:
    """The data's responses and rewards. Nothing is sampled."""
    return actor.given(examples)


@traits(gives=("routes",), scores=False)
def unscored(actor: Actor, examples: list[Example]) -> Batch:
    """Samples for a loss that reads no reward. Each has the reward 1, as a demonstration does."""
    batch = actor.generate(examples)
    return batch.replace(rewards=np.ones_like(batch.rewards))


@traits(standard_ranges=True, gives=(), scores=False)
def given_or_sampled(actor: Actor, examples: list[Example], *, on_policy: float = 0.5) -> Batch:
    """A batch is `unscored` samples with chance `on_policy`, and otherwise the data's."""
    sampled = jax.random.uniform(actor.keys(1, 1)[0, 0]) < on_policy
    return unscored(actor, examples).replace(routes=None) if sampled else given(actor, examples)


@traits(gives=(), scores=False, extra_responses=1)
def beside_given(actor: Actor, examples: list[Example]) -> Batch:
    """A group of `unscored` samples, and then the data's response."""
    return unscored(actor, examples).beside(actor.given(examples))


@traits(gives=(), extra_responses=1, on_policy=False)
def with_teacher(actor: Actor, examples: list[Example], reference: Actor) -> Batch:
    """A group of the reference's samples and then the data's response, all scored together."""
    return actor.score(reference.generate(examples).beside(actor.given(examples)))
