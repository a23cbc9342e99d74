"""A rollout that sets a prompt's earlier responses beside its new ones (Li et al. 2025, arXiv:2506.09340).

A rollout whose baseline is a running value for each prompt (Xu and Ding 2025, arXiv:2509.13232).
"""

from __future__ import annotations

import base64
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.kernels.shaping import widest
from jaxrl_llm.parts import traits
from jaxrl_llm.rollouts.batch_storage import packed, unpacked
from jaxrl_llm.rollouts.groups import independent

if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.rollouts.actor import Actor
    from jaxrl_llm.rollouts.batch import Batch

REPLAYED = -100  # among `roles`. The loop trains on such a response, but neither logs it nor shows it to the source.
_STRATEGIES = ("best", "newest", "widest", "all")
_KEPT = ("tokens", "origin", "version", "sampler_logp", "truncated", "rewards")
_widest = jax.jit(widest, static_argnums=1)


def _check_replay(strategy: str, replays: int, capacity: int, max_tokens: int, max_new_tokens: int) -> None:
    if strategy not in _STRATEGIES:
        raise ConfigError(f"The replay's strategy is {strategy!r}. {suggest(strategy, _STRATEGIES)}")
    if not 2 <= (capacity if strategy == "all" else replays) <= capacity:
        raise ConfigError(f"replays is {replays} and capacity {capacity}. They must rise from 2.")
    if max_tokens < capacity * max_new_tokens:
        raise ConfigError(
            f"The replay's max_tokens is {max_tokens}, but a prompt's responses may take {capacity * max_new_tokens}. "
            "Raise it."
        )


@traits(standard_ranges=True, gives=("roles",), check=_check_replay)
def with_replay(
    actor: Actor,
    examples: list[Example],
    memory: dict[str, Any],
    *,
    strategy: str = "best",
    replays: int = 8,
    capacity: int = 16,
    max_tokens: int = 2**24,
) -> Batch:
    """Each prompt's last `capacity` scored responses are kept. Once it has so many, `replays` of them join its group.

    They bring their rewards and the log-probs with which they were sampled, and have a role other than 0.
    Checkpoints hold them, in about 11 bytes a token.

    Args:
        strategy: Those with the "best" rewards, the "newest", those whose rewards have the "widest" variance, or "all".
        replays: How many, unless it is all.
        capacity: Of each prompt's buffer.
        max_tokens: Of all the buffers, were every response to reach the limit. Prompts that come later get none.
    """
    fresh, buffers = independent(actor, examples), memory.setdefault("replay", {})
    size, count = fresh.keep.shape[1], capacity if strategy == "all" else replays
    batch = _widened(fresh, count)
    for p, example in enumerate(examples):
        if (past := _read(buffers, example)) and len(past["rewards"]) == capacity:
            chosen = _choose(past["rewards"], strategy, count)
            for name, array in _arrays(batch).items():
                array[p, size:] = past[name][chosen]
            batch.keep[p, size:] = True
    for p, example in enumerate(examples):
        if str(example.index) in buffers or len(buffers) < max_tokens // (capacity * fresh.tokens.shape[-1]):
            past, new = _read(buffers, example), ~np.isnan(fresh.rewards[p])
            buffers[str(example.index)] = {
                name: packed(np.concatenate([past.get(name, x[p, :0]), x[p, new]])[-capacity:])
                for name, x in _arrays(fresh).items()
            }
        elif not memory.get("replay_is_full"):
            message = "The replay buffer is full at %d prompts, so the others get no replay. max_tokens sets its size."
            logging.getLogger(__name__).warning(message, len(buffers))
            memory["replay_is_full"] = True
    texts = actor.sampler.texts(batch.tokens[:, size:], batch.lengths[:, size:])
    roles = np.tile(np.repeat(np.array([0, REPLAYED], np.int32), [size, count]), (len(examples), 1))
    return batch.replace(
        responses=[new + old for new, old in zip(fresh.responses, texts, strict=True)],
        group_ids=(np.arange(len(examples))[:, None] + len(examples) * (roles != 0)).astype(np.int32),
        extras={"roles": roles},
        metrics={"replayed": batch.keep[:, -1]},
    )


def without_replayed(batch: Batch) -> Batch:
    """Only what the policy has just sampled, which is each group's first responses."""
    if not (replayed := batch.extras.get("roles", np.zeros((1, 1)))[0] == REPLAYED).any():
        return batch
    size = int(replayed.argmax())
    return _by_response(lambda x: x[:, :size], batch).replace(responses=[texts[:size] for texts in batch.responses])


def _choose(rewards: np.ndarray, strategy: str, count: int) -> np.ndarray:
    """Places in a buffer, whose newest is last. Of equal rewards, "best" takes the oldest, as the authors do."""
    if strategy == "widest":
        return np.flatnonzero(_widest(rewards, count))
    return np.argsort(-rewards, kind="stable")[:count] if strategy == "best" else np.arange(len(rewards))[-count:]


def _arrays(batch: Batch) -> dict[str, np.ndarray]:
    steps = ("step_rewards", "step_ends") if batch.step_ends is not None else ()
    return {name: getattr(batch, name) for name in (*_KEPT, *steps)} | {f"/{n}": x for n, x in batch.scores.items()}


def _read(buffers: dict[str, Any], example: Example) -> dict[str, np.ndarray]:
    return {name: unpacked(text) for name, text in buffers.get(str(example.index), {}).items()}


def _widened(batch: Batch, count: int) -> Batch:
    """With `count` more responses in each group, which have no token and no reward, and are not kept."""

    def wider(x: np.ndarray) -> np.ndarray:
        blank = np.zeros((len(x), count, *x.shape[2:]), x.dtype)
        return np.concatenate([x, blank * np.nan if x.ndim == 2 and x.dtype.kind == "f" else blank], 1)

    return _by_response(wider, batch)


def _by_response(function: Callable[[np.ndarray], np.ndarray], batch: Batch) -> Batch:
    """A batch with `function` of each array whose second axis is the response's."""

    def changed(x: Any) -> Any:
        if isinstance(x, dict):
            return {name: changed(item) for name, item in x.items()}
        return function(x) if isinstance(x, np.ndarray) and x.ndim > 1 else x

    return batch.replace(**changed(vars(batch)) | {"routes": None})


if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.rollouts.actor import Actor
    from jaxrl_llm.rollouts.batch import Batch

_TOKEN = np.dtype([("id", "<i4"), ("logp", "<f4")])  # how a response is remembered, in base64


def _check_tracked(least: float, most: float) -> None:
    if not 0 <= least <= most < 1:
        raise ConfigError(f"method.rollout's least is {least} and most {most}. They must rise from 0 to below 1.")


@traits(standard_ranges=True, gives=("baseline", "routes"), check=_check_tracked)
def against_tracked(
    actor: Actor,
    examples: list[Example],
    memory: dict[str, Any],
    *,
    samples: int = 8,
    half_life: float = 0.06,
    least: float = 0.875,
    most: float = 0.96,
) -> Batch:
    """With each prompt's value as its `baseline`: a mean of its past rewards that forgets as the policy moves.

    A value starts at (sum + 1/2) / (`samples` + 1) of rewards that are not trained on, and weighs as 1 / (1 - least)
    of them. Before each new reward that weight is multiplied by 2^(-drift / half_life), within [least, most]. The
    drift is the mean size of the change in the log-probs of the prompt's previous response, which checkpoints
    therefore hold: 11 bytes a token for every prompt seen.
    """
    known = memory.setdefault("tracked", {})
    if new := list({e.index: e for e in examples if str(e.index) not in known}.values()):
        for example, rewards in zip(new, _first_rewards(actor, new, samples, len(examples)), strict=True):
            value = (np.nansum(rewards, dtype=np.float64) + 0.5) / (np.isfinite(rewards).sum() + 1)
            known[str(example.index)] = {"value": float(value), "weight": 1 / (1 - least), "response": ""}
    records, batch = [known[str(example.index)] for example in examples], independent(actor, examples)
    baseline = np.array([[record["value"]] for record in records], np.float32)
    kept = np.clip(2 ** (-_drifts(actor, examples, records) / half_life), least, most).tolist()
    for p, record in enumerate(records):
        rewards, past = batch.rewards[p][np.isfinite(batch.rewards[p])].tolist(), kept[p] * record["weight"]
        if rewards:
            record["weight"] = past + len(rewards)
            record["value"] = (past * record["value"] + sum(rewards)) / record["weight"]
        response = np.rec.fromarrays([batch.tokens[p, 0], batch.sampler_logp[p, 0]], _TOKEN)[: batch.lengths[p, 0]]
        record["response"] = base64.b64encode(response.tobytes()).decode()
    estimates = np.array([record["value"] for record in records])
    return batch.replace(baseline=np.broadcast_to(baseline, batch.rewards.shape), estimates=estimates)


def _first_rewards(actor: Actor, new: list[Example], samples: int, at_once: int) -> np.ndarray:
    """[len(new), samples], sampled in the shape of a step's own batch, so that they need no more memory than it."""
    wanted = [example for example in new for _ in range(-(-samples // actor.group_size))]
    parts = [independent(actor, wanted[start : start + at_once]).rewards for start in range(0, len(wanted), at_once)]
    return np.concatenate(parts).reshape(len(new), -1)[:, :samples]


def _drifts(actor: Actor, examples: list[Example], records: list[dict[str, Any]]) -> np.ndarray:
    then = np.zeros((len(examples), 1, actor.sampler.sampling.max_new_tokens), _TOKEN)
    mask = np.zeros(then.shape, bool)
    for p, record in enumerate(records):
        response = np.frombuffer(base64.b64decode(record["response"]), _TOKEN)
        then[p, 0, : len(response)], mask[p, 0, : len(response)] = response, True
    change = np.abs(actor.logp(examples, then["id"], mask) - then["logp"])
    return change.sum((1, 2), where=mask, dtype=np.float64) / np.maximum(mask.sum((1, 2)), 1)
