"""A rollout that tells each prompt how many tokens to use.

A rollout that tells a response when its time for thinking is up (Khatri et al. 2025, arXiv:2510.13786).
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits
from jaxrl_llm.rollouts.groups import independent
from jaxrl_llm.rollouts.trees import batch_of

if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.rollouts.actor import Actor
    from jaxrl_llm.rollouts.batch import Batch


def _check_budgets(least: int | None, most: int | None, instruction: str, max_new_tokens: int) -> None:
    top = max_new_tokens if most is None else most
    if not 1 <= (1 if least is None else least) <= top <= max_new_tokens:
        raise ConfigError(
            f"The budgets' least is {least} and most {most}. They must rise from 1 to at most rollout.max_new_tokens, "
            f"which is {max_new_tokens}."
        )
    if "{}" not in instruction:
        raise ConfigError(f"method.rollout's instruction is {instruction!r}. Put {{}} where the number goes.")


@traits(standard_ranges=True, gives=("budgets", "routes"), check=_check_budgets, added_prompt_tokens=64)
def with_budget(
    actor: Actor,
    examples: list[Example],
    *,
    least: int | None = None,
    most: int | None = None,
    instruction: str = "Think for {} tokens.",
) -> Batch:
    """Each prompt ends with a request for a number of tokens, drawn evenly from `least` to `most`: its `budgets`."""
    most = most or actor.sampler.sampling.max_new_tokens
    budgets = np.asarray(
        jax.random.randint(actor.keys(1, 1)[0, 0], [len(examples)], least or most // 40 or 1, most + 1)
    )
    asked = [actor.with_note(e, instruction.replace("{}", str(n))) for e, n in zip(examples, budgets, strict=True)]
    return independent(actor, asked).replace(budgets=budgets.astype(np.float32))


if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.rollouts.actor import Actor
    from jaxrl_llm.rollouts.batch import Batch


def _check_interruption(least: float, most: float, opening: str, closing: str) -> None:
    if not 0 < least <= most < 1:
        raise ConfigError(f"method.rollout's least is {least} and most {most}. They must rise from above 0 to below 1.")
    if not opening or not closing or opening == closing:
        raise ConfigError(f"method.rollout's opening is {opening!r} and closing {closing!r}. Give two different tags.")


@traits(standard_ranges=True, gives=("routes",), check=_check_interruption)
def with_interruption(
    actor: Actor,
    examples: list[Example],
    *,
    least: float = 5 / 7,
    most: float = 6 / 7,
    text: str = "\n\nMy time for thinking has run out, so I will answer now.\n",
    opening: str = "<think>",
    closing: str = "</think>",
) -> Batch:
    """A response that is still thinking at its budget gets `text` and `closing` inserted, and then answers.

    The room is the token limit less those. The budget is drawn evenly from a share `least` to `most` of it, and the
    answer may take 1 - `most`. A response is thinking if it, or the end of its prompt, has opened a block that is
    not closed. Any other is just what `independent` would have sampled.
    """
    keys, tokenizer = actor.keys(len(examples)), actor.sampler.model.tokenizer
    notice = tokenizer.encode(text + closing, add_special_tokens=False)
    room, late = actor.sampler.sampling.max_new_tokens - len(notice), np.zeros(keys.shape, bool)
    if room <= (answer := max(round((1 - most) * room), 1)) or not notice:
        return actor.score(actor.generate(examples, keys=keys)).replace(metrics={"interrupted": late})
    random = actor.random(keys)
    paths = actor.sampler.paths([example.ids for example in examples]).fork(np.zeros(keys.shape, int))
    paths.grow(keys, random.integers(np.clip(round(least * room), 1, room - answer), room - answer + 1, keys.shape))
    opened = [tokenizer.decode(list(example.ids[-32:])).rstrip().endswith(opening) for example in examples]
    for p, g in np.argwhere(~paths.stopped):
        written = opening * opened[p] + tokenizer.decode(paths.trail.tokens[p, g, : paths.lengths[p, g]].tolist())
        late[p, g] = written.rfind(opening) > written.rfind(closing)
    if late.any():
        paths.insert(np.tile(notice, (*late.shape, 1)), late * len(notice))
    paths.grow(keys, np.where(late, answer, paths.room))  # a token depends on its key and place, and not on the pause
    return actor.score(batch_of(actor, examples, paths)).replace(metrics={"interrupted": late})
