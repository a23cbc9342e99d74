"""Arrays as text, for what must wait in a checkpoint's JSON. Every bit comes back.

Scored groups that wait for a later step, as JSON: a refill's surplus, and the batches that were sampled ahead.
"""

import base64
import dataclasses
import io
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.transcripts import Episode
from jaxrl_llm.models.packing import Routes
from jaxrl_llm.rollouts.batch import Batch


def packed(array: Any) -> str:
    """Compressed, so that padding takes almost no room."""
    np.save(file := io.BytesIO(), np.asarray(array), allow_pickle=False)
    return base64.b64encode(zlib.compress(file.getvalue(), 1)).decode()


def unpacked(text: str) -> np.ndarray:
    return np.load(io.BytesIO(zlib.decompress(base64.b64decode(text))), allow_pickle=False)


def stored(batch: Batch) -> Any:
    """Of examples and episodes only what is read after scoring."""

    def plain(x: Any) -> Any:
        if isinstance(x, np.ndarray | jax.Array):
            return {"array": packed(x)}
        if isinstance(x, Example):
            return {"example": [int(x.index), x.prompt, packed(x.ids)]}
        if isinstance(x, Episode):
            return {"episode": [list(x.messages), x.failure]}
        if isinstance(x, dict):
            return {"dict": [[name, plain(item)] for name, item in x.items()]}  # the order of `scores` matters
        if isinstance(x, tuple):
            return {"routes" if isinstance(x, Routes) else "tuple": list(map(plain, x))}
        return list(map(plain, x)) if isinstance(x, list) else x

    return plain({name: x for name, x in vars(batch).items() if x is not None})


def restored(saved: Any, examples: Sequence[Example]) -> Batch:
    """`examples` is the dataset."""

    def example(index: int, prompt: Any, ids: str) -> Example:
        known = examples[index] if 0 <= index < len(examples) else Example(index, "", None, {}, "a generated row")
        return dataclasses.replace(known, prompt=prompt, ids=unpacked(ids))

    def whole(x: Any) -> Any:
        match x:
            case {"array": text}:
                return unpacked(text)
            case {"example": fields}:
                return example(*fields)
            case {"episode": fields}:
                return Episode((), *fields)
            case {"dict": pairs}:
                return {name: whole(item) for name, item in pairs}
            case {"routes": items}:
                return Routes(*whole(items))
            case {"tuple": items}:
                return tuple(whole(items))
        return list(map(whole, x)) if isinstance(x, list) else x

    return Batch(**whole(saved))
