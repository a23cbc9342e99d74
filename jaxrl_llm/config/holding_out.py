"""Keeping held-out rows apart from those that are trained on."""

import hashlib
import itertools
import json
import logging

from jaxrl_llm.config.data import DataConfig, Set
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.files import Row
from jaxrl_llm.data.records import read_record
from jaxrl_llm.errors import ConfigError


def open_sets(data: DataConfig, wanted: tuple[str, ...], training: bool) -> tuple[list[Set], dict[str, list[Set]]]:
    """Return the sets to train on, if `training`, and the held-out ones by name.

    `wanted` names the columns that rewards read.
    """
    if data.eval_share and data.train is None:
        raise ConfigError(f"data.eval is {data.eval_share}, which is a share of data.train. Set that too.")
    train = data.sets(data.train, "data.train", "train", wanted) if training or data.eval_share else []
    if not data.eval_share:
        sources = data.eval_sources()
        return train, {name: data.sets(source, "data.eval", "test", wanted) for name, source in sources.items()}
    kept, held_out = _split_off(train, data.eval_share, data.prompt)
    return kept if training else [], {"eval": [held_out]}


def warn_of_overlap(examples: list[Example], eval_sets: dict[str, list[Example]]) -> None:
    """Tell how many rows of each held-out set have a prompt that is also trained on."""
    trained = set(map(_example_key, examples)) if eval_sets else set()
    for name, held_out in eval_sets.items():
        seen = [example for example in held_out if _example_key(example) in trained]
        if seen:
            logging.getLogger(__name__).warning(
                "%d of the %d examples of %s have a prompt that is also in data.train; the first is %s. Their scores "
                "are not held out. Remove them from either, or set data.eval to a share, such as 0.1.",
                len(seen),
                len(held_out),
                "data.eval" + f".{name}" * (len(eval_sets) > 1),
                seen[0].where,
            )


def _split_off(sets: list[Set], share: float, column: str) -> tuple[list[Set], Set]:
    """Hold out a share of the prompts, each with all its rows. The choice depends on neither order nor seed."""
    keyed = [[(_row_key(row, column), (where, row)) for where, row in each.rows] for each in sets]
    prompts = sorted({key for key, _ in itertools.chain(*keyed)})
    count = max(round(share * len(prompts)), 1)
    if count >= len(prompts):
        raise ConfigError(
            f"data.eval is {share}, which leaves none of the {len(prompts)} prompts of data.train to train on. "
            "Lower it, or add rows."
        )
    chosen = set(prompts[:count])
    held_out = sorted((pair for pair in itertools.chain(*keyed) if pair[0] in chosen), key=lambda pair: pair[0])
    kept = [[located for key, located in rows if key not in chosen] for rows in keyed]
    train = [_in_memory(each.key, rows, each.weight) for each, rows in zip(sets, kept, strict=True)]
    return train, _in_memory("data.eval", [located for _, located in held_out], None)


def _in_memory(key: str, rows: list[tuple[str, Row]], weight: float | None) -> Set:
    return Set(key, itertools.tee(rows, 1)[0], weight, iter(()))


def _row_key(row: Row, column: str) -> bytes:
    """Return a hash of a row's prompt, or of the whole row if it has none."""
    try:
        prompt = read_record(row, column, chat=True, only_prompt=True).prompt
    except ConfigError:  # It is reported, with its place, when the row is encoded.
        prompt = None
    return hashlib.sha256(json.dumps(prompt or row.get("text") or sorted(row.items()), default=str).encode()).digest()


def _example_key(example: Example) -> str | bytes:
    """Return what tells one prompt from another. Text and a single turn of the user's are the same prompt."""
    prompt = example.prompt
    if not prompt:
        return b"".join(response.ids.tobytes() for response in example.given)
    turns = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
    return "\n".join(turns).strip()
