"""This module converts arrays and batches to JSON and back, without loss, so that a checkpoint can hold them.

A checkpoint holds the scored groups that wait for a later step: those left over from dynamic sampling, and the
batches that a lagged run has sampled ahead.
"""

import base64
import dataclasses
import io
import json
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.data.examples import Example, as_json
from jaxrl_llm.data.prompt_images import from_image_ids, prompt_from_json, prompt_to_json, with_image_ids
from jaxrl_llm.data.readers import Row
from jaxrl_llm.data.transcripts import Call, Episode, Turn
from jaxrl_llm.models.packing import Routes
from jaxrl_llm.models.vision.images import Image, read_image
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.rollouts.trajectories import Outcome

type Json = Any


def packed(array: np.ndarray | jax.Array | Sequence[int]) -> str:
    """Return an array as text. It is compressed, so padding takes almost no space."""
    file = io.BytesIO()
    np.save(file, np.asarray(array), allow_pickle=False)
    return base64.b64encode(zlib.compress(file.getvalue(), 1)).decode()


def unpacked(text: str) -> np.ndarray:
    """Return the array that `packed` turned into `text`."""
    return np.load(io.BytesIO(zlib.decompress(base64.b64decode(text))), allow_pickle=False)


def batch_to_json(batch: Batch) -> Json:
    """Return a batch as JSON. Examples keep only the fields that are read after scoring."""
    fields = {"images": batch.images} | vars(batch)  # The images are read first, since episodes name them by id.
    return _encode({name: field for name, field in fields.items() if field is not None})


def batch_from_json(saved: Json, examples: Sequence[Example]) -> Batch:
    """Return the batch that `batch_to_json` turned into `saved`. `examples` is the dataset, which supplies the rows."""

    def decode(value: Json) -> Any:
        match value:
            case {"array": text}:
                return unpacked(text)
            case {"example": fields}:
                return _restore_example(examples, *fields)
            case {"episode": fields}:
                messages, failure, *turns = fields
                return _episode(turns, messages, failure)
            case {"image": text}:
                return read_image(text)
            case {"dict": pairs}:
                return {name: decode(item) for name, item in pairs}
            case {"routes": items}:
                return Routes(*decode(items))
            case {"tuple": items}:
                return tuple(decode(items))
            case list():
                return [decode(item) for item in value]
        return value

    return Batch(**decode(saved))


def outcomes_to_json(outcomes: list[Outcome]) -> Json:
    """Return an episode's outcomes as JSON, with each image as its id. All else in them must be JSON already."""
    return [[response, truncated, episode and _episode_fields(episode)] for response, truncated, episode in outcomes]


def outcomes_from_json(saved: Json) -> list[Outcome]:
    """Return the outcomes that `outcomes_to_json` turned into `saved`."""
    return [Outcome(response, truncated, fields and _episode(*fields)) for response, truncated, fields in saved]


def _episode_fields(episode: Episode) -> Json:
    turns = [turn._replace(observation=turn.observation and with_image_ids(turn.observation)) for turn in episode.turns]
    return [turns, with_image_ids(list(episode.messages)), episode.failure]


def _episode(turns: Json, messages: Json, failure: str) -> Episode:
    restored = [
        Turn(text, seen and from_image_ids(seen), reward, [Call(*call) for call in calls])
        for text, seen, reward, calls in turns
    ]
    return Episode(restored, from_image_ids(messages), failure)


def _encode(value: object) -> Json:
    """Return a value as JSON. A type that JSON lacks becomes an object whose only key names the type."""
    if isinstance(value, np.ndarray | jax.Array):
        return {"array": packed(value)}
    if isinstance(value, Example):
        row = [json.loads(as_json(value.row))] if value.index < 0 else []  # No dataset could supply this row.
        return {"example": [int(value.index), prompt_to_json(value.prompt), packed(value.ids), *row]}
    if isinstance(value, Episode):
        turns, messages, failure = _episode_fields(value)
        return {"episode": [messages, failure, *turns]}
    if isinstance(value, Image):
        return {"image": value.as_text()}
    if isinstance(value, dict):  # A dict is stored as pairs because the order of `scores` matters.
        return {"dict": [[name, _encode(item)] for name, item in value.items()]}
    if isinstance(value, tuple):
        return {"routes" if isinstance(value, Routes) else "tuple": [_encode(item) for item in value]}
    if isinstance(value, list):
        return [_encode(item) for item in value]
    return value


def _restore_example(
    dataset: Sequence[Example], index: int, prompt: Prompt, ids: str, row: Row | None = None
) -> Example:
    """Return the dataset's example with the stored prompt. An index outside the dataset gets the stored row."""
    prompt = prompt_from_json(prompt)
    if 0 <= index < len(dataset):
        return dataclasses.replace(dataset[index], prompt=prompt, ids=unpacked(ids))
    return Example(index, prompt, unpacked(ids), row or {}, "a generated row")
