"""Beam search over steps.

Monte Carlo tree search over steps.
"""

import dataclasses
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxrl_llm.data.examples import Example
from jaxrl_llm.errors import ConfigError, whole_numbers
from jaxrl_llm.evaluation.searcher import Prefix, Searcher, row
from jaxrl_llm.models.model import Model
from jaxrl_llm.runs.run import Run
from jaxrl_llm.sampler.forking import Paths
from jaxrl_llm.storage.compilation_cache import kept_programs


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


@dataclasses.dataclass
class Node:
    prefix: Prefix
    returns: list[float] = dataclasses.field(default_factory=list)  # its first estimate, if any, and each visit's
    children: list["Node"] = dataclasses.field(default_factory=list)

    @property
    def outcome(self) -> float:
        return 0.0 if math.isnan(self.prefix.score) else self.prefix.score

    def choose(self, exploration: float) -> "Node":
        """By UCT. A child with no estimate comes first."""

        def bound(child: Node) -> float:
            if not child.returns:
                return math.inf
            bonus = math.sqrt(math.log(max(len(self.returns), 1)) / len(child.returns))
            return statistics.fmean(child.returns) + exploration * bonus

        return max(self.children, key=bound)

    def leaves(self, above: tuple[float, ...] = ()) -> Iterator[tuple[Prefix, float]]:
        """The responses that ended, each with the mean of Q along it."""
        for child in self.children:
            along = (*above, statistics.fmean(child.returns or [child.outcome]))
            yield from [(child.prefix, statistics.fmean(along))] if child.prefix.ended else child.leaves(along)


@kept_programs()
def mcts(
    model: Model | Run,
    prompts: Sequence[Any],
    *,
    reward: Any = None,
    value: Any = None,
    descents: int = 16,
    branches: int = 8,
    depth: int = 16,
    exploration: float = 1.0,
    separator: str = "\n",
    batch_size: int = 4,
    seed: int = 0,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Descend from the root to an ending, again and again, by UCT (Guan et al. 2025, arXiv:2501.04519).

        choose the step with the highest Q + exploration * sqrt(ln(its parent's visits) / its visits)

    Q is the mean score of the endings that were reached through a step. One that is truncated or unscored counts as 0.

    Args:
        model: From `load`, or a run.
        prompts: Each is text, messages, or a row with a "prompt" and columns for the rewards.
        reward: Scores a response that has stopped, from 0 to 1: a reward model, or a function that is called as a
            reward is. By default `value`.
        value: The same, for a response so far. Its score counts as a step's first visit. Without it, steps that have
            had none go first.
        descents: For each prompt.
        branches: The steps sampled after each that is visited. Equal ones are merged.
        depth: The most steps. The last runs to the end.
        exploration: 1 is the paper's 2, since its rewards are -1 and 1.
        separator: Ends a step.
        batch_size: The prompts searched at once.
        seed: Of the sampling.
        **settings: Those of `generate`, but `temperature` is 1 by default.

    Returns:
        Each prompt's row, with its distinct `completions` that stopped and their `scores`: best first, and then by the
        mean of Q along them.
    """
    whole_numbers(1, descents=descents, branches=branches, depth=depth)
    if not isinstance(exploration, int | float) or not exploration >= 0:
        raise ConfigError(f"exploration is {exploration!r}. It must be 0 or more.")
    if reward is None and value is None:
        raise ConfigError("Neither reward nor value is set, so nothing would guide the search. Pass either or both.")
    searcher, rows = Searcher(model, prompts, value, reward, separator, batch_size, branches, seed, settings), []
    for examples, paths in searcher.chunks():
        roots = grow_trees(searcher, examples, paths, descents, branches, depth, exploration)
        for example, root in zip(examples, roots, strict=True):
            leaves = [(prefix, q) for prefix, q in root.leaves() if not math.isnan(prefix.score)]
            ranked = sorted(leaves, key=lambda leaf: (-leaf[0].score, -leaf[1]))
            rows.append(row(example, [prefix for prefix, _ in ranked]))
    return rows


def grow_trees(
    searcher: Searcher,
    examples: list[Example],
    paths: Paths,
    descents: int,
    branches: int,
    depth: int,
    exploration: float,
) -> list[Node]:
    """Each prompt's root. Only the newest steps' cache is kept, so memory does not grow with the trees."""
    roots = [Node(Prefix([], "", False, False, math.nan)) for _ in examples]
    for descent in range(descents):
        lines = [[root] for root in roots]
        for turn in range(descent * depth, (descent + 1) * depth + 1):
            for line in lines:
                while line[-1].children:
                    line.append(line[-1].choose(exploration))
            if not (going := np.array([not line[-1].prefix.ended for line in lines])).any():
                break
            paths = _at(paths, [line[-1].prefix.ids * go for line, go in zip(lines, going.tolist(), strict=True)])
            paths = paths.fork(np.zeros((len(lines), branches), np.int32))
            used, last = np.repeat(going[:, None], branches, 1), np.array([len(line) == depth for line in lines])
            for line, found in zip(lines, searcher.step(examples, paths, used, turn, last), strict=True):
                distinct = {tuple(prefix.ids): Node(prefix) for _, prefix in sorted(found.items())}
                line[-1].children = list(distinct.values())
                for child in line[-1].children if searcher.value else ():
                    child.returns.append(child.outcome)
        for line in lines:
            for node in line:
                node.returns.append(line[-1].outcome)
    return roots


def _at(paths: Paths, prefixes: list[list[int]]) -> Paths:
    """A path for each prefix: the most of it that a path has, and then the rest."""
    wanted, lengths = np.full((len(prefixes), 1, paths.room + 1), -1), np.array([[len(ids)] for ids in prefixes])
    for own, ids in zip(wanted[:, 0], prefixes, strict=True):
        own[: len(ids)] = ids
    same = (paths.trail.tokens == wanted[..., :-1]) & (np.arange(paths.room) < paths.lengths[..., None])
    common = same.cumprod(-1).sum(-1)
    paths = paths.fork(common.argmax(-1, keepdims=True), common.max(-1, keepdims=True))
    if (counts := lengths - paths.lengths).any():
        places = paths.lengths[..., None] + np.arange(counts.max())
        paths.insert(np.take_along_axis(wanted, np.minimum(places, paths.room), -1).clip(0), counts)
    return paths
