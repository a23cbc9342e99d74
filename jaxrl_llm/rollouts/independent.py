"""Rollouts in which each response is sampled whole and apart."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from jaxrl_llm.rollouts.declarations import declare

if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.rollouts.actor import Actor
    from jaxrl_llm.rollouts.batch import Batch


@declare("routes")
def independent(actor: Actor, examples: list[Example]) -> Batch:
    """A group of independent responses to each prompt, each scored once."""
    return actor.score(actor.generate(examples))


@declare("baseline", "routes")
def against_greedy(actor: Actor, examples: list[Example]) -> Batch:
    """With the reward of each prompt's greedy decode as its `baseline`. That decode is not trained on."""
    batch = independent(actor, examples)
    greedy = actor.score(actor.generate(examples, group_size=1, greedy=True), _rivals(actor, batch))
    return batch.replace(baseline=np.broadcast_to(greedy.rewards, batch.rewards.shape))


@declare("baseline", "routes")
def against_reference(actor: Actor, examples: list[Example], reference: Actor) -> Batch:
    """With the reward of one of the reference's own responses as each response's `baseline`."""
    batch = independent(actor, examples)
    return batch.replace(baseline=reference.score(reference.generate(examples), _rivals(actor, batch)).rewards)


def _rivals(actor: Actor, batch: Batch) -> list[list[str]] | None:
    """Those that a pairwise reward set the batch against, so that a baseline is on the same scale."""
    return actor.texts(batch) if batch.keep.shape[1] > 1 else None


@declare(on_policy=False)
def from_reference(actor: Actor, examples: list[Example], reference: Actor) -> Batch:
    """The reference's responses, the same whenever a prompt comes up. Repeats of a text are dropped."""
    batch = reference.score(reference.generate(examples, keys=reference.lasting_keys(examples)))
    return batch.replace(
        keep=np.array([[texts.index(t) == g for g, t in enumerate(texts)] for texts in batch.responses])
    )


@declare(on_policy=False)
def from_round(actor: Actor, examples: list[Example], reference: Actor) -> Batch:
    """New responses of the reference, which with `resets` is the policy as the round began."""
    return independent(reference, examples)


@declare("routes", blends=True)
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
