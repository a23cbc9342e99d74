"""Beam search over steps."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl_llm.errors import ConfigError, whole_numbers
from jaxrl_llm.models.model import Model
from jaxrl_llm.search.searcher import Prefix, Searcher, row
from jaxrl_llm.storage.programs import kept_programs
from jaxrl_llm.train.run import Run


@kept_programs()
def beam(
    model: Model | Run,
    prompts: Sequence[Any],
    *,
    value: Any,
    reward: Any = None,
    width: int = 16,
    branches: int = 4,
    depth: int = 40,
    separator: str = "\n",
    batch_size: int = 4,
    seed: int = 0,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Sample `width` steps, keep the best `width / branches`, and extend each (Snell et al. 2024, arXiv:2408.03314).

    Args:
        model: From `load`, or a run.
        prompts: Each is text, messages, or a row with a "prompt" and columns for the rewards.
        value: Scores a response so far: a process or reward model, or a function that is called as a reward is.
        reward: The same, for a response that has stopped. By default `value`.
        width: The steps sampled in a round. A prompt is done when as many responses have ended.
        branches: The ways in which each that is kept goes on. With 1, none is pruned.
        depth: The most rounds. The last runs to the end.
        separator: Ends a step.
        batch_size: The prompts searched at once.
        seed: Of the sampling.
        **settings: Those of `generate`, but `temperature` is 1 by default.

    Returns:
        Each prompt's row, with its distinct `completions` that stopped, best first, and their `scores`.
    """
    whole_numbers(1, width=width, branches=branches, depth=depth)
    if width % branches:
        raise ConfigError(f"branches is {branches}. It must divide width, which is {width}.")
    if value is None:
        raise ConfigError("value is None, but a beam is pruned by it. Pass a process model or a function.")
    searcher, rows = Searcher(model, prompts, value, reward, separator, batch_size, width, seed, settings), []
    for examples, paths in searcher.chunks():
        plans = [[(0, 0)] * width for _ in examples]
        ended: list[list[Prefix]] = [[] for _ in examples]
        for turn in range(depth):
            paths, used = paths.branch(plans, width)
            steps = searcher.step(examples, paths, used, turn, np.full(len(examples), turn == depth - 1))
            for p, found in enumerate(steps):
                ended[p] += [prefix for prefix in found.values() if prefix.ended]
                live = sorted((_rank(prefix), w, len(prefix.ids)) for w, prefix in found.items() if not prefix.ended)
                kept = live[: width // branches] if len(ended[p]) < width else []
                plans[p] = [(w, length) for _, w, length in kept] * branches
            if not any(plans):
                break
        rows += [row(example, sorted(own, key=_rank)) for example, own in zip(examples, ended, strict=True)]
    return rows


def _rank(prefix: Prefix) -> float:
    return math.inf if math.isnan(prefix.score) else -prefix.score
