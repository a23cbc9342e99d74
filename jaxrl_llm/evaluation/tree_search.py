"""Beam search and Monte Carlo tree search (MCTS) over a response's steps. A step is text up to a separator.

Axes are P prompts that are searched together, and W paths (candidate responses) for each prompt.
"""

import dataclasses
import math
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from jaxrl_llm.data.examples import Example
from jaxrl_llm.errors import ConfigError, whole_numbers
from jaxrl_llm.evaluation.searcher import Guide, Prefix, Searcher, row
from jaxrl_llm.models.model import Model
from jaxrl_llm.runs.folder import JsonObject
from jaxrl_llm.runs.run import Run
from jaxrl_llm.sampler.forking import Paths
from jaxrl_llm.storage.compilation_cache import kept_programs


@kept_programs()
def beam(
    model: Model | Run,
    prompts: Sequence[object],
    *,
    value: Guide,
    reward: Guide | None = None,
    width: int = 16,
    branches: int = 4,
    depth: int = 40,
    separator: str = "\n",
    batch_size: int = 4,
    seed: int = 0,
    **settings: object,
) -> list[JsonObject]:
    """Search by sampling `width` steps, keeping the best `width / branches` and extending each of those.

    This is the beam search of Snell et al. 2024, arXiv:2408.03314.

    Args:
        model: A model from `load`, or a run.
        prompts: Each prompt is text, messages, or a row with a "prompt" and columns for the rewards.
        value: The scorer of a partial response. It is a process or outcome reward model, or a function that is called
            as a reward is.
        reward: The scorer of a response that has stopped, in the same forms. By default it is `value`.
        width: The number of steps sampled in a round. A prompt is done when that many responses have ended.
        branches: The number of continuations of each response that is kept. With 1, nothing is pruned.
        depth: The maximum number of rounds. The last round runs each response to its end.
        separator: The text that ends a step.
        batch_size: The number of prompts that are searched at once.
        seed: The random seed of the sampling.
        **settings: The settings of `generate`, except that `temperature` is 1 by default.

    Returns:
        Each prompt's row, with its distinct `completions` that stopped, best first, and their `scores`.
    """
    whole_numbers(1, width=width, branches=branches, depth=depth)
    if width % branches:
        raise ConfigError(f"branches is {branches}. It must divide width, which is {width}.")
    if value is None:
        raise ConfigError("value is None, but a beam is pruned by it. Pass a process model or a function.")
    searcher = Searcher(model, prompts, value, reward, separator, batch_size, width, seed, settings)
    rows = []
    for examples, paths in searcher.chunks():
        # For each prompt, the (parent path, length) from which each path of the next round continues.
        plans = [[(0, 0)] * width for _ in examples]
        ended: list[list[Prefix]] = [[] for _ in examples]
        for turn in range(depth):
            paths, used = paths.branch(plans, width)
            steps = searcher.step(examples, paths, used, turn, np.full(len(examples), turn == depth - 1))
            for p, prefixes in enumerate(steps):
                ended[p] += [prefix for prefix in prefixes.values() if prefix.ended]
                live = sorted((_rank(prefix), w, len(prefix.ids)) for w, prefix in prefixes.items() if not prefix.ended)
                kept = live[: width // branches] if len(ended[p]) < width else []
                plans[p] = [(w, length) for _, w, length in kept] * branches
            if not any(plans):
                break
        rows += [row(example, sorted(responses, key=_rank)) for example, responses in zip(examples, ended, strict=True)]
    return rows


def _rank(prefix: Prefix) -> float:
    """Return a sort key that puts the highest score first, and unscored responses last."""
    return math.inf if math.isnan(prefix.score) else -prefix.score


@dataclasses.dataclass
class Node:
    """A step in the MCTS tree."""

    prefix: Prefix
    returns: list[float] = dataclasses.field(default_factory=list)  # Any first estimate, then each visit's outcome.
    children: list["Node"] = dataclasses.field(default_factory=list)

    @property
    def outcome(self) -> float:
        """Return the step's score, or 0 if it has none."""
        return 0.0 if math.isnan(self.prefix.score) else self.prefix.score

    def choose(self, exploration: float) -> "Node":
        """Return the child with the highest UCT bound. A child with no estimate comes first."""

        def bound(child: Node) -> float:
            if not child.returns:
                return math.inf
            bonus = math.sqrt(math.log(max(len(self.returns), 1)) / len(child.returns))
            return statistics.fmean(child.returns) + exploration * bonus

        return max(self.children, key=bound)

    def leaves(self, above: tuple[float, ...] = ()) -> Iterator[tuple[Prefix, float]]:
        """Yield each response that ended, with the mean Q of its steps. `above` holds Q for the steps down to here."""
        for child in self.children:
            q_values = (*above, statistics.fmean(child.returns or [child.outcome]))
            if child.prefix.ended:
                yield child.prefix, statistics.fmean(q_values)
            else:
                yield from child.leaves(q_values)


@kept_programs()
def mcts(
    model: Model | Run,
    prompts: Sequence[object],
    *,
    reward: Guide | None = None,
    value: Guide | None = None,
    descents: int = 16,
    branches: int = 8,
    depth: int = 16,
    exploration: float = 1.0,
    separator: str = "\n",
    batch_size: int = 4,
    seed: int = 0,
    **settings: object,
) -> list[JsonObject]:
    """Search by repeated UCT descents from the root to a finished response (Guan et al. 2025, arXiv:2501.04519).

        choose the step with the highest Q + exploration * sqrt(ln(its parent's visits) / its visits)

    Q is the mean score of the finished responses that were reached through a step. A response that is truncated or
    unscored counts as 0.

    Args:
        model: A model from `load`, or a run.
        prompts: Each prompt is text, messages, or a row with a "prompt" and columns for the rewards.
        reward: The scorer, from 0 to 1, of a response that has stopped. It is a reward model, or a function that is
            called as a reward is. By default it is `value`.
        value: The scorer of a partial response, in the same forms. Its score counts as a step's first visit. Without
            it, unvisited steps are tried first.
        descents: The number of descents for each prompt.
        branches: The number of steps sampled after each visited step. Equal steps are merged.
        depth: The maximum number of steps in a response. The last step runs to the response's end.
        exploration: The UCT constant. 1 here equals the paper's 2, because the paper's rewards are -1 and 1.
        separator: The text that ends a step.
        batch_size: The number of prompts that are searched at once.
        seed: The random seed of the sampling.
        **settings: The settings of `generate`, except that `temperature` is 1 by default.

    Returns:
        Each prompt's row, with its distinct `completions` that stopped and their `scores`. They are sorted by score,
        best first, and then by the mean Q of their steps.
    """
    whole_numbers(1, descents=descents, branches=branches, depth=depth)
    if not isinstance(exploration, int | float) or not exploration >= 0:
        raise ConfigError(f"exploration is {exploration!r}. It must be 0 or more.")
    if reward is None and value is None:
        raise ConfigError("Neither reward nor value is set, so nothing would guide the search. Pass either or both.")
    searcher = Searcher(model, prompts, value, reward, separator, batch_size, branches, seed, settings)
    rows = []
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
    """Run MCTS and return each prompt's root. Only the newest steps' KV cache is kept, so memory does not grow."""
    roots = [Node(Prefix([], "", False, False, math.nan)) for _ in examples]
    for descent in range(descents):
        routes = [[root] for root in roots]  # For each prompt, the nodes from its root down to its current node.
        for turn in range(descent * depth, (descent + 1) * depth + 1):
            # Select: follow UCT down to a node that has no children.
            for route in routes:
                while route[-1].children:
                    route.append(route[-1].choose(exploration))
            unfinished = np.array([not route[-1].prefix.ended for route in routes])
            if not unfinished.any():
                break

            # Expand: sample `branches` steps after each unfinished node.
            paths = _move_to(paths, [[] if route[-1].prefix.ended else route[-1].prefix.ids for route in routes])
            paths = paths.fork(np.zeros((len(routes), branches), np.int32))
            used = np.repeat(unfinished[:, None], branches, 1)
            is_last_step = np.array([len(route) == depth for route in routes])
            for route, prefixes in zip(routes, searcher.step(examples, paths, used, turn, is_last_step), strict=True):
                distinct = {tuple(prefix.ids): Node(prefix) for _, prefix in sorted(prefixes.items())}
                route[-1].children = list(distinct.values())
                if searcher.value:
                    for child in route[-1].children:
                        child.returns.append(child.outcome)

        # Back up: credit the outcome to every node on the route.
        for route in routes:
            for node in route:
                node.returns.append(route[-1].outcome)
    return roots


def _move_to(paths: Paths, prefixes: list[list[int]]) -> Paths:
    """Return one path for each prompt that holds the given token ids.

    It forks the path that shares the longest prefix with the ids, reusing its KV cache, and inserts the rest.
    """
    wanted = np.full((len(prefixes), 1, paths.room + 1), -1)  # [P, 1, room + 1], padded with -1.
    for p, ids in enumerate(prefixes):
        wanted[p, 0, : len(ids)] = ids
    lengths = np.array([[len(ids)] for ids in prefixes])  # [P, 1]
    matches = (paths.trail.tokens == wanted[..., :-1]) & (np.arange(paths.room) < paths.lengths[..., None])
    shared = matches.cumprod(-1).sum(-1)  # [P, W] the length of each path's common prefix.
    paths = paths.fork(shared.argmax(-1, keepdims=True), shared.max(-1, keepdims=True))
    missing = lengths - paths.lengths
    if missing.any():
        positions = paths.lengths[..., None] + np.arange(missing.max())
        paths.insert(np.take_along_axis(wanted, np.minimum(positions, paths.room), -1).clip(0), missing)
    return paths
