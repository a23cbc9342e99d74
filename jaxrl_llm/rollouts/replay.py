"""This module holds the rollouts that remember each prompt's earlier results in the rollout's `memory`.

`with_replay` keeps a replay buffer of responses. `against_tracked` keeps a running value as the baseline. Checkpoints
store both, so their keys must not change. In shapes, `P` is prompts and `G` is responses per prompt.
"""

import base64
import itertools
import logging
from collections.abc import Callable
from typing import Any, TypedDict

import jax
import numpy as np

from jaxrl_llm.data.examples import Example
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.kernels.shaping import highest_variance_subset
from jaxrl_llm.parts import traits
from jaxrl_llm.rollouts.actor import Actor
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.rollouts.batch_storage import Json, packed, unpacked
from jaxrl_llm.rollouts.groups import independent

# This is the role of a replayed response. The loop trains on it, but neither logs it nor shows it to the prompt source.
REPLAYED = -100
_STRATEGIES = ("best", "newest", "widest", "all")
_BUFFERED_FIELDS = ("tokens", "origin", "version", "sampler_logp", "truncated", "rewards")
_STORED_TOKEN = np.dtype([("id", "<i4"), ("logp", "<f4")])
_highest_variance_subset = jax.jit(highest_variance_subset, static_argnums=1)

type _Buffers = dict[str, dict[str, str]]  # This maps an example's index to its packed arrays, by name.


class _TrackedValue(TypedDict):
    """What `against_tracked` remembers of one prompt."""

    value: float
    weight: float  # The value counts as this many rewards.
    response: str  # This is the prompt's previous response, as an array of `_STORED_TOKEN` in base64.


def _check_replay(strategy: str, replays: int, capacity: int, max_tokens: int, max_new_tokens: int) -> None:
    if strategy not in _STRATEGIES:
        raise ConfigError(f"The replay's strategy is {strategy!r}. {suggest(strategy, _STRATEGIES)}")
    count = capacity if strategy == "all" else replays
    if not 2 <= count <= capacity:
        raise ConfigError(
            f"replays is {replays} and capacity {capacity}, but a step replays at least 2 responses and at most a "
            "whole buffer. They must rise from 2."
        )
    if max_tokens < capacity * max_new_tokens:
        raise ConfigError(
            f"The replay's max_tokens is {max_tokens}, but a prompt's responses may take {capacity * max_new_tokens}. "
            "Raise max_tokens, or lower capacity."
        )


@traits(standard_ranges=True, gives=("roles",), check=_check_replay)
def with_replay(
    actor: Actor,
    examples: list[Example],
    memory: dict[str, Json],
    *,
    strategy: str = "best",
    replays: int = 8,
    capacity: int = 16,
    max_tokens: int = 2**24,
) -> Batch:
    """Sample groups, and add some of each prompt's earlier responses to them (Li et al. 2025, arXiv:2506.09340).

    Each prompt has a buffer of its last `capacity` scored responses. Once the buffer is full, `replays` of them join
    the prompt's group. They keep their rewards and the log-probs with which they were sampled, and their role is not 0.
    Checkpoints hold the buffers, at about 11 bytes a token.

    Args:
        strategy: Which responses to replay: those with the "best" rewards, the "newest", those whose rewards have the
            "widest" variance, or "all".
        replays: How many responses to replay, unless `strategy` is "all".
        capacity: How many responses each prompt's buffer holds.
        max_tokens: The total size of the buffers, counting every response at the token limit. Prompts that are first
            drawn after this size is reached get no buffer.
    """
    fresh = independent(actor, examples)
    buffers: _Buffers = memory.setdefault("replay", {})
    group_size = fresh.keep.shape[1]
    count = capacity if strategy == "all" else replays
    batch = _with_empty_responses(fresh, count)
    for p, example in enumerate(examples):
        buffer = _read_buffer(buffers, example)
        if buffer and len(buffer["rewards"]) == capacity:
            chosen = _choose_replays(buffer["rewards"], strategy, count)
            for name, array in _buffered_arrays(batch).items():
                array[p, group_size:] = buffer[name][chosen]
            batch.keep[p, group_size:] = True

    max_buffers = max_tokens // (capacity * fresh.tokens.shape[-1])
    for p, example in enumerate(examples):
        if str(example.index) in buffers or len(buffers) < max_buffers:
            buffer = _read_buffer(buffers, example)
            scored = ~np.isnan(fresh.rewards[p])
            buffers[str(example.index)] = {
                name: packed(np.concatenate([buffer.get(name, array[p, :0]), array[p, scored]])[-capacity:])
                for name, array in _buffered_arrays(fresh).items()
            }
        elif not memory.get("replay_is_full"):
            message = "The replay buffer is full at %d prompts, so the others get no replay. max_tokens sets its size."
            logging.getLogger(__name__).warning(message, len(buffers))
            memory["replay_is_full"] = True

    replayed_texts = actor.sampler.texts(batch.tokens[:, group_size:], batch.lengths[:, group_size:])
    roles = np.zeros(batch.keep.shape, np.int32)
    roles[:, group_size:] = REPLAYED
    return batch.replace(
        responses=[new + old for new, old in zip(fresh.responses, replayed_texts, strict=True)],
        # The replayed responses have their own group id, so they do not share a baseline with the fresh responses.
        group_ids=(np.arange(len(examples))[:, None] + len(examples) * (roles != 0)).astype(np.int32),
        extras={"roles": roles},
        metrics={"replayed": batch.keep[:, -1]},
    )


def without_replayed(batch: Batch) -> Batch:
    """Return only the responses that the policy has just sampled, which come first in each group."""
    if "roles" not in batch.extras:
        return batch
    is_replayed = batch.extras["roles"][0] == REPLAYED
    if not is_replayed.any():
        return batch
    size = int(is_replayed.argmax())
    fresh = _map_response_axis(lambda array: array[:, :size], batch)
    return fresh.replace(responses=[texts[:size] for texts in batch.responses])


def _choose_replays(rewards: np.ndarray, strategy: str, count: int) -> np.ndarray:
    """Return `count` indices into a buffer whose `rewards` are ordered from oldest to newest."""
    if strategy == "widest":
        return np.flatnonzero(_highest_variance_subset(rewards, count))
    if strategy == "best":  # The oldest response wins a tie, as in the authors' implementation.
        return np.argsort(-rewards, kind="stable")[:count]
    return np.arange(len(rewards))[-count:]


def _buffered_arrays(batch: Batch) -> dict[str, np.ndarray]:
    """Return the [P, G, ...] arrays that a buffer stores. A reward's scores are under "/NAME"."""
    names = _BUFFERED_FIELDS if batch.step_ends is None else (*_BUFFERED_FIELDS, "step_rewards", "step_ends")
    scores = {f"/{name}": array for name, array in batch.scores.items()}
    return {name: getattr(batch, name) for name in names} | scores


def _read_buffer(buffers: _Buffers, example: Example) -> dict[str, np.ndarray]:
    return {name: unpacked(text) for name, text in buffers.get(str(example.index), {}).items()}


def _with_empty_responses(batch: Batch, count: int) -> Batch:
    """Return the batch with `count` more responses in each group, which have no tokens or reward and are not kept."""

    def pad(array: np.ndarray) -> np.ndarray:
        blank = np.zeros((len(array), count, *array.shape[2:]), array.dtype)
        if array.ndim == 2 and array.dtype.kind == "f":
            blank = blank * np.nan
        return np.concatenate([array, blank], 1)

    return _map_response_axis(pad, batch)


def _map_response_axis(function: Callable[[np.ndarray], np.ndarray], batch: Batch) -> Batch:
    """Return the batch without routes, and with `function` applied to each array whose second axis is G."""

    def apply(value: object) -> Any:
        if isinstance(value, dict):
            return {name: apply(item) for name, item in value.items()}
        return function(value) if isinstance(value, np.ndarray) and value.ndim > 1 else value

    return batch.replace(**apply(vars(batch)) | {"routes": None})


def _check_tracked(least: float, most: float) -> None:
    if not 0 <= least <= most < 1:
        raise ConfigError(
            f"method.rollout's least is {least} and most {most}. They bound a discount factor, so they must rise from "
            "0 to below 1."
        )


@traits(standard_ranges=True, gives=("baseline", "routes"), check=_check_tracked)
def against_tracked(
    actor: Actor,
    examples: list[Example],
    memory: dict[str, Json],
    *,
    samples: int = 8,
    half_life: float = 0.06,
    least: float = 0.875,
    most: float = 0.96,
) -> Batch:
    """Sample groups whose `baseline` is a running value for each prompt (Xu and Ding 2025, arXiv:2509.13232).

    The value is a mean of the prompt's past rewards that forgets faster as the policy changes. It starts at
    (sum + 1/2) / (`samples` + 1), over `samples` rewards that are not trained on, with the weight of 1 / (1 - least)
    rewards. Before each update, the weight is multiplied by 2^(-drift / half_life), clipped to [least, most].

    The drift is the mean absolute change in the log-probs of the prompt's previous response. Checkpoints therefore hold
    one response for every prompt seen, at 11 bytes a token.
    """
    tracked: dict[str, _TrackedValue] = memory.setdefault("tracked", {})
    unseen = list({example.index: example for example in examples if str(example.index) not in tracked}.values())
    if unseen:
        for example, rewards in zip(unseen, _initial_rewards(actor, unseen, samples, len(examples)), strict=True):
            value = (np.nansum(rewards, dtype=np.float64) + 0.5) / (np.isfinite(rewards).sum() + 1)
            tracked[str(example.index)] = {"value": float(value), "weight": 1 / (1 - least), "response": ""}

    records = [tracked[str(example.index)] for example in examples]
    batch = independent(actor, examples)
    baseline = np.array([[record["value"]] for record in records], np.float32)
    discounts = np.clip(2 ** (-_drifts(actor, examples, records) / half_life), least, most).tolist()
    for p, record in enumerate(records):
        rewards = batch.rewards[p][np.isfinite(batch.rewards[p])].tolist()
        if rewards:
            past_weight = discounts[p] * record["weight"]
            record["weight"] = past_weight + len(rewards)
            record["value"] = (past_weight * record["value"] + sum(rewards)) / record["weight"]
        response = np.rec.fromarrays([batch.tokens[p, 0], batch.sampler_logp[p, 0]], _STORED_TOKEN)
        record["response"] = base64.b64encode(response[: batch.lengths[p, 0]].tobytes()).decode()
    estimates = np.array([record["value"] for record in records])
    return batch.replace(baseline=np.broadcast_to(baseline, batch.rewards.shape), estimates=estimates)


def _initial_rewards(actor: Actor, examples: list[Example], samples: int, batch_size: int) -> np.ndarray:
    """Return [len(examples), samples] rewards. They are sampled in batches of a step's shape, to bound the memory."""
    groups_per_example = -(-samples // actor.group_size)
    repeated = [example for example in examples for _ in range(groups_per_example)]
    rewards = [independent(actor, list(chunk)).rewards for chunk in itertools.batched(repeated, batch_size)]
    return np.concatenate(rewards).reshape(len(examples), -1)[:, :samples]


def _drifts(actor: Actor, examples: list[Example], records: list[_TrackedValue]) -> np.ndarray:
    """Return the [P] mean absolute change in the log-probs of each prompt's previous response."""
    previous = np.zeros((len(examples), 1, actor.sampler.sampling.max_new_tokens), _STORED_TOKEN)
    mask = np.zeros(previous.shape, bool)
    for p, record in enumerate(records):
        response = np.frombuffer(base64.b64decode(record["response"]), _STORED_TOKEN)
        previous[p, 0, : len(response)] = response
        mask[p, 0, : len(response)] = True
    difference = actor.logp(examples, previous["id"], mask) - previous["logp"]
    change = np.abs(difference)
    return change.sum((1, 2), where=mask, dtype=np.float64) / np.maximum(mask.sum((1, 2)), 1)
