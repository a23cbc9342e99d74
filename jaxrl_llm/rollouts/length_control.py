"""This module holds the rollouts that control how long a response is.

`with_budget` asks for a number of tokens in the prompt. `with_interruption` cuts the thinking short. In shapes, `P`
is prompts and `G` is responses per prompt.
"""

import jax
import numpy as np

from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.image_tokens import readable
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits
from jaxrl_llm.rollouts.actor import PROMPT_TAIL_TOKENS, Actor
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.rollouts.groups import independent
from jaxrl_llm.rollouts.trees import batch_of


def _check_budgets(least: int | None, most: int | None, instruction: str, max_new_tokens: int) -> None:
    smallest = 1 if least is None else least
    largest = max_new_tokens if most is None else most
    if not 1 <= smallest <= largest <= max_new_tokens:
        raise ConfigError(
            f"with_budget's least is {least} and most {most}, which is not a range of possible lengths. They must rise "
            f"from 1 to at most rollout.max_new_tokens, which is {max_new_tokens}."
        )
    if "{}" not in instruction:
        raise ConfigError(
            f"method.rollout's instruction is {instruction!r}, which has no placeholder for the budget. "
            "Put {} where the number goes."
        )


@traits(standard_ranges=True, gives=("budgets", "routes"), check=_check_budgets, added_prompt_tokens=64)
def with_budget(
    actor: Actor,
    examples: list[Example],
    *,
    least: int | None = None,
    most: int | None = None,
    instruction: str = "Think for {} tokens.",
) -> Batch:
    """End each prompt with a request for a number of tokens, and give kernels those numbers as `budgets`.

    Each budget is drawn uniformly from `least` to `most`. By default `most` is `rollout.max_new_tokens`, and `least` is
    a fortieth of `most`.
    """
    most = most or actor.sampler.sampling.max_new_tokens
    least = least or most // 40 or 1
    budgets = np.asarray(jax.random.randint(actor.keys(1, 1)[0, 0], [len(examples)], least, most + 1))
    instructed = [
        actor.with_note(example, instruction.replace("{}", str(budget)))
        for example, budget in zip(examples, budgets, strict=True)
    ]
    return independent(actor, instructed).replace(budgets=budgets.astype(np.float32))


def _check_interruption(least: float, most: float, opening: str, closing: str) -> None:
    if not 0 < least <= most < 1:
        raise ConfigError(
            f"method.rollout's least is {least} and most {most}. They are fractions of the token limit, so they must "
            "rise from above 0 to below 1."
        )
    if not opening or not closing or opening == closing:
        raise ConfigError(
            f"method.rollout's opening is {opening!r} and closing {closing!r}, which cannot mark where thinking starts "
            "and ends. Give two different tags."
        )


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
    """Interrupt responses that are still thinking when their budget runs out (Khatri et al. 2025, arXiv:2510.13786).

    `text` and `closing` are inserted into such a response, which then answers. The available tokens are the token limit
    minus the inserted ones. The budget is a fraction of them, drawn uniformly from `least` to `most`, and the answer
    may take the fraction 1 - `most`.

    A response is thinking if it, or the end of its prompt, has an `opening` that is not closed. Any other response is
    exactly what `independent` would have sampled.
    """
    keys = actor.keys(len(examples))
    tokenizer = actor.sampler.model.tokenizer
    notice = tokenizer.encode(text + closing, add_special_tokens=False)
    available = actor.sampler.sampling.max_new_tokens - len(notice)
    answer_tokens = max(round((1 - most) * available), 1)
    interrupted = np.zeros(keys.shape, bool)  # [P, G]
    if available <= answer_tokens or not notice:
        return actor.score(actor.generate(examples, keys=keys)).replace(metrics={"interrupted": interrupted})

    largest_budget = available - answer_tokens
    smallest_budget = np.clip(round(least * available), 1, largest_budget)
    budgets = actor.random(keys).integers(smallest_budget, largest_budget + 1, keys.shape)
    paths = actor.sampler.paths([example.ids for example in examples]).fork(np.zeros(keys.shape, int))
    paths.grow(keys, budgets)

    prompt_endings = [readable(tokenizer, example.ids[-PROMPT_TAIL_TOKENS:]).rstrip() for example in examples]
    for p, g in np.argwhere(~paths.stopped):
        written = tokenizer.decode(paths.trail.tokens[p, g, : paths.lengths[p, g]].tolist())
        if prompt_endings[p].endswith(opening):
            written = opening + written
        interrupted[p, g] = written.rfind(opening) > written.rfind(closing)
    if interrupted.any():
        paths.insert(np.tile(notice, (*interrupted.shape, 1)), interrupted * len(notice))
    # A token depends only on its key and its position, so the pause does not change an uninterrupted response.
    paths.grow(keys, np.where(interrupted, answer_tokens, paths.room))
    return actor.score(batch_of(actor, examples, paths)).replace(metrics={"interrupted": interrupted})
