"""Rollouts whose responses branch, and share the keys and values of what they have in common."""

from __future__ import annotations

import collections
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_llm.errors import ConfigError, whole_numbers
from jaxrl_llm.kernels import Origin
from jaxrl_llm.models.packing import Routes
from jaxrl_llm.models.tuning import bucket
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.response_text import characters_written, step_ends
from jaxrl_llm.rollouts.batch import Batch

if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.rollouts.actor import Actor
    from jaxrl_llm.sampler.forking import Paths

INTERRUPTION = "\n\nThat is enough thinking, so I will answer now.\n</think>\n\n"
_LONGEST_INTERRUPTION = 128  # bytes, and so at most as many tokens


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
    """Each group is the leaves of a tree (Li et al. 2025, arXiv:2508.17445), with its segments as `nodes`.

    The token limit is cut into `depth` segments. From `least` to `most` paths, by default half the group, leave the
    root, and after each segment each splits `branches` ways until there are enough. If too few are left to do so,
    new ones start from random segments of those that stopped.
    """
    size, random, paths = actor.group_size, actor.random(), actor.sampler.paths([e.ids for e in examples])
    segment, drawn = math.ceil(paths.room / depth), np.zeros(len(examples))
    # One draw for the whole batch, since a segment costs what its widest group does.
    trunks = random.integers(min(least, size), min(most or max(size // 2, least), size) + 1)
    plans = [[(0, 0)] * trunks] * len(examples)
    full = False
    while not (full and paths.ended.all()):
        if not full:
            paths, used = paths.branch(plans, min(bucket(max(map(len, plans)), 1), size))
        full, before = bool(used.sum() == len(examples) * size), paths.lengths
        paths.grow(actor.keys(*used.shape), used * segment)
        drawn += (paths.lengths - before).sum(-1)
        groups = zip(used.sum(-1), paths.lengths, paths.stopped, paths.ended, strict=True)
        plans = [
            _split(lengths[:n], stopped[:n], ended[:n], segment, branches, random)[:size]
            for n, lengths, stopped, ended in groups
        ]
    metrics = {"shared": 1 - drawn / paths.lengths.sum(-1)}
    return actor.score(batch_of(actor, examples, paths).replace(extras={"nodes": paths.trail.nodes}, metrics=metrics))


def _split(
    lengths: np.ndarray,
    stopped: np.ndarray,
    ended: np.ndarray,
    segment: int,
    branches: int,
    random: np.random.Generator,
) -> list[tuple[int, int]]:
    """A group's paths, and then those to add as far as there is room: each a parent, and how much of it to keep."""
    kept = list(enumerate(lengths.tolist()))
    if not ended.all():
        return kept + [kept[g] for g in random.permutation(np.flatnonzero(~ended))] * (branches - 1)
    leaves = random.permutation(np.flatnonzero(stopped if stopped.any() else ended)).tolist()
    restarts = [(g, segment * int(random.integers(math.ceil(lengths[g] / segment)))) for g in leaves]
    return kept + [restart for restart in restarts for _ in range(branches)]


def _check_values(samples: int, separator: str, width: int | None) -> None:
    whole_numbers(1, "method.rollout's ", samples=samples, width=1 if width is None else width)
    if not separator or not isinstance(separator, str):
        raise ConfigError(f"method.rollout's separator is {separator!r}. Give the text that ends a step.")


@traits(standard_ranges=True, gives=("prefix_values", "step_ends", "routes"), check=_check_values)
def with_prefix_values(
    actor: Actor, examples: list[Example], *, samples: int = 9, separator: str = "\n", width: int | None = None
) -> Batch:
    """With the mean reward of `samples` completions from each step's start (Kazemnejad et al. 2024, arXiv:2410.01679).

    They are drawn `width` at a time for each prompt, by default a group's worth, and are not trained on. Equal
    prefixes share an estimate, and one with no scored completion takes the value that follows it.
    """
    paths = _sampled(actor, examples, actor.group_size, widest=width or 1)
    batch, tokenizer = actor.score(batch_of(actor, examples, paths)), actor.sampler.model.tokenizer
    ends, starts = np.zeros(batch.tokens.shape, bool), {}
    prefixes: list[dict[bytes, tuple[int, int]]] = [{} for _ in examples]
    for (p, g), length in np.ndenumerate(batch.lengths):
        ids = batch.tokens[p, g, :length]
        ends[p, g, step_ends(tokenizer, ids.tolist(), batch.responses[p][g], separator)] = True
        cuts = [0, *(np.flatnonzero(ends[p, g])[:-1] + 1).tolist()]
        starts[p, g] = [prefixes[p].setdefault(ids[:cut].tobytes(), (g, cut)) for cut in cuts]
    # Shortest first, so that those drawn together have about as far to go.
    wanted = [sorted([*own.values()] * samples, key=lambda start: start[::-1]) for own in prefixes]
    rewards, spent = _completed(actor, batch, paths, wanted, width or actor.group_size)
    values = np.zeros(ends.shape, np.float32)
    for (p, g), own in starts.items():
        value, stop = float(np.nan_to_num(batch.rewards[p, g])), int(batch.lengths[p, g])
        for start in reversed(own):
            value = float(np.mean(rewards[p, start] or value))
            values[p, g, start[1] : stop], stop = value, start[1]
    metrics = {"steps": ends.sum(-1), "value_tokens": spent}
    return batch.replace(extras={"prefix_values": values, "step_ends": ends}, metrics=metrics)


def _completed(
    actor: Actor, batch: Batch, paths: Paths, wanted: list[list[tuple[int, int]]], width: int
) -> tuple[dict[tuple[int, tuple[int, int]], list[float]], np.ndarray]:
    """The rewards of a completion of each group's (response, length), by group and start; and the tokens drawn, [P]."""
    rewards: dict[Any, list[float]] = collections.defaultdict(list)
    spent = np.zeros(len(wanted))
    texts = actor.texts(batch)
    for at in range(0, max(map(len, wanted)), width):
        wave, used = paths.branch([own[at : at + width] for own in wanted], width)
        before, (groups, places) = wave.lengths, np.nonzero(used)
        wave.grow(actor.keys(len(wanted), width), used * wave.room)
        spent += (wave.lengths - before).sum(-1)
        rivals = [texts[p] for p in groups] if actor.group_size > 1 else None
        scored = actor.score(batch_of(actor, batch.examples, wave, (groups[:, None], places[:, None])), rivals)
        for p, place, reward in zip(groups, places, scored.rewards[:, 0].tolist(), strict=True):
            rewards[p, wanted[p][at + place]] += [] if math.isnan(reward) else [reward]
    return rewards, spent


def _check_exits(interruption: str, closing: str) -> None:
    if not isinstance(interruption, str) or not 0 < len(interruption.encode()) <= _LONGEST_INTERRUPTION:
        raise ConfigError(
            f"method.rollout's interruption is {interruption!r}. Give text of 1 to {_LONGEST_INTERRUPTION} bytes."
        )
    if not closing or not isinstance(closing, str):
        raise ConfigError(f"method.rollout's closing is {closing!r}. Give the text that ends the model's thinking.")


@traits(standard_ranges=True, gives=(), check=_check_exits, added_prompt_tokens=_LONGEST_INTERRUPTION)
def with_early_exits(
    actor: Actor, examples: list[Example], *, interruption: str = INTERRUPTION, closing: str = "</think>"
) -> Batch:
    """One whole response, last, after answers from random places in its thinking (Dai et al. 2025, arXiv:2505.07686).

    Its thinking is all that comes before `closing`. An exit is that up to a cut, then `interruption`, which is not
    trained on and does not count against the token limit, then a sampled answer. The exits stand in the cuts' order.
    """
    tokenizer, limit = actor.sampler.model.tokenizer, actor.sampler.sampling.max_new_tokens
    ids, shape = tokenizer.encode(interruption, add_special_tokens=False), (len(examples), actor.group_size - 1)
    if not ids:
        raise ConfigError(f"method.rollout's interruption is {interruption!r}, which has no tokens. Give other text.")
    trunk = _sampled(actor, examples, 1, limit + len(ids))
    whole = batch_of(actor, examples, trunk)
    if shape[1]:
        rows = zip(whole.tokens[:, 0], whole.lengths[:, 0], strict=True)
        last = np.array([[_before(tokenizer, tokens[: length - 1].tolist(), closing)] for tokens, length in rows])
        cuts = np.sort(actor.random().integers(np.minimum(last, 1), last + 1, shape))
        exits = trunk.fork(np.zeros(shape, np.int32), cuts)
        exits.insert(np.broadcast_to(ids, (*shape, len(ids))), np.full(shape, len(ids)))
        exits.grow(actor.keys(*shape))
        whole = batch_of(actor, examples, exits).beside(whole)
    batch = actor.score(whole)
    return batch.replace(metrics={"whole_reward": batch.rewards[:, -1], "whole_length": batch.lengths[:, -1]})


def _before(tokenizer: Any, ids: list[int], closing: str) -> int:
    """How many of the tokens end before `closing` first begins."""
    text = tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False).partition(closing)[0]
    return int(np.searchsorted(characters_written(tokenizer, ids, skip_special=False), len(text), "right"))


def _sampled(actor: Actor, examples: list[Example], width: int, room: int | None = None, widest: int = 1) -> Paths:
    """Independent responses, with their cache, which may later serve the `widest` forks for each prompt."""
    roots = actor.sampler.paths([example.ids for example in examples], room, widest)
    paths = roots.fork(np.zeros((len(examples), width), np.int32))
    paths.grow(actor.keys(len(examples), width))
    return paths


def batch_of(actor: Actor, examples: list[Example], paths: Paths, at: tuple[np.ndarray, ...] | None = None) -> Batch:
    """Unscored. `at` holds a group and a place for each response, and is by default all the paths as they stand."""
    at, trail, routes = at or tuple(np.indices(paths.lengths.shape)), paths.trail, None
    tokens, lengths, groups = trail.tokens[at], paths.lengths[at], at[0][:, 0]
    origin = np.where(trail.drawn[at], Origin.SAMPLED, Origin.INSERTED)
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
