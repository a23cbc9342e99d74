"""Keeps held-out rows apart from training rows: splits off a share of the prompts, and warns of any overlap."""

import hashlib
import itertools
import json
import logging
from collections.abc import Iterable

from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.readers import Row
from jaxrl_llm.data.row_formats import read_record
from jaxrl_llm.errors import ConfigError

LocatedRow = tuple[str, Row]  # A row after its place, such as "a.jsonl, line 3".


def split_by_prompt(
    sources: Iterable[Iterable[LocatedRow]], share: float, column: str
) -> tuple[list[list[LocatedRow]], list[LocatedRow]]:
    """Return each source's training rows, and the rows of a held-out `share` of the prompts.

    All rows of one prompt stay together. A hash of the prompt decides, so neither row order nor seed matters.
    """
    hashed = [[(_row_key(row, column), (where, row)) for where, row in rows] for rows in sources]
    prompts = sorted({key for key, _ in itertools.chain(*hashed)})
    count = max(round(share * len(prompts)), 1)
    if count >= len(prompts):
        raise ConfigError(
            f"data.eval is {share}, which leaves none of the {len(prompts)} prompts of data.train to train on. "
            "Lower it, or add rows."
        )
    chosen = set(prompts[:count])
    held_out = sorted((pair for pair in itertools.chain(*hashed) if pair[0] in chosen), key=lambda pair: pair[0])
    train = [[located for key, located in rows if key not in chosen] for rows in hashed]
    return train, [located for _, located in held_out]


def warn_of_overlap(examples: list[Example], eval_sets: dict[str, list[Example]]) -> None:
    """Warn of how many examples of each held-out set have a prompt that is also trained on."""
    trained = set(map(_example_key, examples)) if eval_sets else set()
    for name, held_out in eval_sets.items():
        seen = [example for example in held_out if _example_key(example) in trained]
        if seen:
            logging.getLogger(__name__).warning(
                "%d of the %d examples of %s have a prompt that is also in data.train; the first is %s. Their scores "
                "are not held out. Remove them from either, or set data.eval to a share, such as 0.1.",
                len(seen),
                len(held_out),
                f"data.eval.{name}" if len(eval_sets) > 1 else "data.eval",
                seen[0].where,
            )


def _row_key(row: Row, column: str) -> bytes:
    """Return a hash of a row's prompt, or of the whole row if it has none."""
    try:
        prompt = read_record(row, column, chat=True, only_prompt=True).prompt
    except ConfigError:  # The error is reported, with the row's place, when the row is encoded.
        prompt = None
    return hashlib.sha256(json.dumps(prompt or row.get("text") or sorted(row.items()), default=str).encode()).digest()


def _example_key(example: Example) -> str | bytes:
    """Return a key that identifies a prompt. Plain text and a single user turn of that text have the same key."""
    prompt = example.prompt
    if not prompt:
        return b"".join(response.ids.tobytes() for response in example.given)
    turns = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
    return "\n".join(turns).strip()
