"""This module holds the rollouts whose responses branch, and share the KV cache of their common prefix.

In shapes, `P` is prompts, `G` is responses per prompt and `T` is tokens.
"""

import collections
import math

import numpy as np

from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.readers import Tokenizer
from jaxrl_llm.errors import ConfigError, whole_numbers
from jaxrl_llm.kernels import Origin
from jaxrl_llm.models.packing import Routes
from jaxrl_llm.models.tuning import bucket
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.response_text import characters_written, step_ends
from jaxrl_llm.rollouts.actor import Actor
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.sampler.forking import Paths

type Prefix = tuple[int, int]  # This is the index of a path in its group, and how many of the path's tokens to keep.

INTERRUPTION = "\n\nThat is enough thinking, so I will answer now.\n</think>\n\n"
_MAX_INTERRUPTION_BYTES = 128  # This also bounds the interruption's tokens.


def _check_branching(depth: int, branches: int, least: int, most: int | None) -> None:
    whole_numbers(1, "method.rollout's ", depth=depth, least=least)
    whole_numbers(2, "method.rollout's ", branches=branches)
    whole_numbers(least, "method.rollout's ", most=least if most is None else most)


@traits(standard_ranges=True, gives=("nodes", "routes"), check=_check_branching)
def branching(
    actor: Actor,
    examples: list[Example],
    *,
    depth: int = 14,
    branches: int = 2,
    least: int = 2,
    most: int | None = None,
) -> Batch:
    """Sample each group as the leaves of a tree, whose segments are the `nodes` (Li et al. 2025, arXiv:2508.17445).

    The token limit is divided into `depth` segments. Between `least` and `most` paths leave the root, and `most` is
    half the group by default. After each segment, every unfinished path splits `branches` ways until the group is full.
    If all paths finish before that, new paths start from random segments of the paths that stopped.
    """
    group_size = actor.group_size
    random = actor.random()
    paths = actor.sampler.paths([example.ids for example in examples])
    segment_tokens = math.ceil(paths.room / depth)
    tokens_sampled = np.zeros(len(examples))
    # One draw serves the whole batch, because a segment costs as much as its widest group.
    most = most or max(group_size // 2, least)
    trunks = random.integers(min(least, group_size), min(most, group_size) + 1)
    plans = [[(0, 0)] * trunks] * len(examples)
    groups_are_full = False
    while not (groups_are_full and paths.ended.all()):
        if not groups_are_full:
            width = min(bucket(max(map(len, plans)), 1), group_size)
            paths, in_use = paths.branch(plans, width)
        groups_are_full = bool(in_use.sum() == len(examples) * group_size)
        lengths_before = paths.lengths
        paths.grow(actor.keys(*in_use.shape), in_use * segment_tokens)
        tokens_sampled += (paths.lengths - lengths_before).sum(-1)
        groups = zip(in_use.sum(-1), paths.lengths, paths.stopped, paths.ended, strict=True)
        plans = []
        for count, lengths, stopped, ended in groups:
            plan = _plan_branches(lengths[:count], stopped[:count], ended[:count], segment_tokens, branches, random)
            plans.append(plan[:group_size])
    metrics = {"shared": 1 - tokens_sampled / paths.lengths.sum(-1)}
    return actor.score(batch_of(actor, examples, paths).replace(extras={"nodes": paths.trail.nodes}, metrics=metrics))


def _check_prefix_values(samples: int, separator: str, width: int | None) -> None:
    whole_numbers(1, "method.rollout's ", samples=samples, width=1 if width is None else width)
    if not separator or not isinstance(separator, str):
        raise ConfigError(
            f"method.rollout's separator is {separator!r}, which cannot split a response. "
            "Give the text that ends a step."
        )


@traits(standard_ranges=True, gives=("prefix_values", "step_ends", "routes"), check=_check_prefix_values)
def with_prefix_values(
    actor: Actor, examples: list[Example], *, samples: int = 9, separator: str = "\n", width: int | None = None
) -> Batch:
    """Sample groups, and estimate the value at each reasoning step (Kazemnejad et al. 2024, arXiv:2410.01679).

    A step's value is the mean reward of `samples` completions from the start of the step. The completions are sampled
    `width` at a time for each prompt, by default G, and are not trained on. Equal prefixes share an estimate. A prefix
    with no scored completion takes the value of the next step.
    """
    tokenizer = actor.sampler.model.tokenizer
    paths = _sample_paths(actor, examples, actor.group_size, widest=width or 1)
    batch = actor.score(batch_of(actor, examples, paths))

    is_step_end = np.zeros(batch.tokens.shape, bool)
    step_prefixes: dict[tuple[int, ...], list[Prefix]] = {}  # Each response has one prefix for each of its steps.
    distinct: list[dict[bytes, Prefix]] = [{} for _ in examples]  # Each group's prefixes are keyed by their tokens.
    for (p, g), length in np.ndenumerate(batch.lengths):
        ids = batch.tokens[p, g, :length]
        is_step_end[p, g, step_ends(tokenizer, ids.tolist(), batch.responses[p][g], separator)] = True
        starts = [0, *(np.flatnonzero(is_step_end[p, g])[:-1] + 1).tolist()]
        step_prefixes[p, g] = [distinct[p].setdefault(ids[:start].tobytes(), (g, start)) for start in starts]

    # The shortest prefixes come first, so that completions that are sampled together have similar lengths.
    to_complete = [sorted([*group.values()] * samples, key=lambda prefix: prefix[::-1]) for group in distinct]
    rewards, tokens_sampled = _score_completions(actor, batch, paths, to_complete, width or actor.group_size)

    values = np.zeros(batch.tokens.shape, np.float32)
    for (p, g), prefixes in step_prefixes.items():
        value = float(np.nan_to_num(batch.rewards[p, g]))
        end = int(batch.lengths[p, g])
        for prefix in reversed(prefixes):
            _, start = prefix
            value = float(np.mean(rewards[p, prefix] or value))
            values[p, g, start:end] = value
            end = start
    metrics = {"steps": is_step_end.sum(-1), "value_tokens": tokens_sampled}
    return batch.replace(extras={"prefix_values": values, "step_ends": is_step_end}, metrics=metrics)


def _check_early_exits(interruption: str, closing: str) -> None:
    if not isinstance(interruption, str) or not 0 < len(interruption.encode()) <= _MAX_INTERRUPTION_BYTES:
        raise ConfigError(
            f"method.rollout's interruption is {interruption!r}, but it must fit the part of the context that is "
            f"reserved for it. Give text of 1 to {_MAX_INTERRUPTION_BYTES} bytes."
        )
    if not closing or not isinstance(closing, str):
        raise ConfigError(
            f"method.rollout's closing is {closing!r}, which cannot be found in a response. "
            "Give the text that ends the model's thinking."
        )


@traits(standard_ranges=True, gives=(), check=_check_early_exits, added_prompt_tokens=_MAX_INTERRUPTION_BYTES)
def with_early_exits(
    actor: Actor, examples: list[Example], *, interruption: str = INTERRUPTION, closing: str = "</think>"
) -> Batch:
    """Sample one full response, and G - 1 early exits from its thinking (Dai et al. 2025, arXiv:2505.07686).

    The thinking is everything before `closing`. An early exit is the thinking up to a random cut, then `interruption`,
    then a sampled answer. The interruption is not trained on, and does not count against the token limit. A group holds
    the exits in the order of their cuts, and then the full response.
    """
    tokenizer = actor.sampler.model.tokenizer
    ids = tokenizer.encode(interruption, add_special_tokens=False)
    if not ids:
        raise ConfigError(f"method.rollout's interruption is {interruption!r}, which has no tokens. Give other text.")
    trunk = _sample_paths(actor, examples, 1, actor.sampler.sampling.max_new_tokens + len(ids))
    batch = batch_of(actor, examples, trunk)
    if actor.group_size > 1:
        shape = (len(examples), actor.group_size - 1)
        rows = zip(batch.tokens[:, 0], batch.lengths[:, 0], strict=True)
        thinking_lengths = np.array(
            [[_tokens_before(tokenizer, tokens[: length - 1].tolist(), closing)] for tokens, length in rows]
        )
        cuts = np.sort(actor.random().integers(np.minimum(thinking_lengths, 1), thinking_lengths + 1, shape))
        exits = trunk.fork(np.zeros(shape, np.int32), cuts)
        exits.insert(np.broadcast_to(ids, (*shape, len(ids))), np.full(shape, len(ids)))
        exits.grow(actor.keys(*shape))
        batch = batch_of(actor, examples, exits).beside(batch)
    batch = actor.score(batch)
    return batch.replace(metrics={"whole_reward": batch.rewards[:, -1], "whole_length": batch.lengths[:, -1]})


def batch_of(actor: Actor, examples: list[Example], paths: Paths, at: tuple[np.ndarray, ...] | None = None) -> Batch:
    """Return paths as an unscored batch.

    `at` is a pair of [P, G] arrays, which give each response's group and its index in that group. By default the batch
    has all the paths in their own order.
    """
    at = at or tuple(np.indices(paths.lengths.shape))
    trail = paths.trail
    tokens = trail.tokens[at]
    lengths = paths.lengths[at]
    groups = at[0][:, 0]
    origin = np.where(trail.drawn[at], Origin.SAMPLED, Origin.INSERTED)
    routes = None
    if paths.prompt_routes is not None:
        routes = Routes([paths.prompt_routes[p, : len(examples[p].ids) - 1] for p in groups], trail.routes[at])
    return Batch.sampled(
        [examples[p] for p in groups],
        tokens,
        actor.version,
        origin=np.where(np.arange(paths.room) < lengths[..., None], origin, Origin.PADDING).astype(np.int8),
        sampler_logp=trail.logp[at],
        sampler_entropy=trail.entropy[at],
        truncated=~paths.stopped[at],
        responses=actor.sampler.texts(tokens, lengths),
        routes=routes,
    )


def _sample_paths(actor: Actor, examples: list[Example], width: int, room: int | None = None, widest: int = 1) -> Paths:
    """Sample `width` independent responses to each prompt, in a KV cache that can later hold `widest` forks of each."""
    roots = actor.sampler.paths([example.ids for example in examples], room, widest)
    paths = roots.fork(np.zeros((len(examples), width), np.int32))
    paths.grow(actor.keys(len(examples), width))
    return paths


def _plan_branches(
    lengths: np.ndarray,
    stopped: np.ndarray,
    ended: np.ndarray,
    segment_tokens: int,
    branches: int,
    random: np.random.Generator,
) -> list[Prefix]:
    """Return one group's current paths, followed by the branches to add if they fit. Each array has a value a path."""
    current = list(enumerate(lengths.tolist()))
    if not ended.all():
        return current + [current[g] for g in random.permutation(np.flatnonzero(~ended))] * (branches - 1)
    restarts = []
    for g in random.permutation(np.flatnonzero(stopped if stopped.any() else ended)).tolist():
        segment = int(random.integers(math.ceil(lengths[g] / segment_tokens)))
        restarts += [(g, segment * segment_tokens)] * branches
    return current + restarts


def _score_completions(
    actor: Actor, batch: Batch, paths: Paths, prefixes: list[list[Prefix]], width: int
) -> tuple[dict[tuple[int, Prefix], list[float]], np.ndarray]:
    """Complete each group's `prefixes`, and return the rewards by group and prefix, and the [P] tokens sampled."""
    rewards: dict[tuple[int, Prefix], list[float]] = collections.defaultdict(list)
    tokens_sampled = np.zeros(len(prefixes))
    texts = actor.texts(batch)
    for first in range(0, max(map(len, prefixes)), width):
        completions, in_use = paths.branch([group[first : first + width] for group in prefixes], width)
        lengths_before = completions.lengths
        completions.grow(actor.keys(len(prefixes), width), in_use * completions.room)
        tokens_sampled += (completions.lengths - lengths_before).sum(-1)
        groups, slots = np.nonzero(in_use)
        compared_with = [texts[p] for p in groups] if actor.group_size > 1 else None
        unscored = batch_of(actor, batch.examples, completions, (groups[:, None], slots[:, None]))
        scored = actor.score(unscored, compared_with)
        for p, slot, reward in zip(groups, slots, scored.rewards[:, 0].tolist(), strict=True):
            if not math.isnan(reward):
                rewards[p, prefixes[p][first + slot]].append(reward)
    return rewards, tokens_sampled


def _tokens_before(tokenizer: Tokenizer, ids: list[int], closing: str) -> int:
    """Return how many of the tokens end before the first `closing` begins."""
    text = tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False).partition(closing)[0]
    return int(np.searchsorted(characters_written(tokenizer, ids, skip_special=False), len(text), "right"))
