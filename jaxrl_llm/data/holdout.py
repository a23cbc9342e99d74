"""Keeps held-out rows apart from training rows: splits off a share of the prompts, and warns of any overlap."""

import collections
import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from jaxrl_llm.data.dataset_summary import summary_of
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.prompt_images import with_images
from jaxrl_llm.data.readers import Located, Row
from jaxrl_llm.data.row_formats import read_record
from jaxrl_llm.data.sources import OpenedSource
from jaxrl_llm.errors import ConfigError

LocatedRow = tuple[str, Row]  # A row after its place, such as "a.jsonl, line 3".


def split_sources(
    sources: list[OpenedSource],
    share: float | None,
    column: str,
    keep: Callable[[Located], Iterable[LocatedRow]] = list,
    reads_images: bool = False,
) -> tuple[list[OpenedSource], Located]:
    """Return the sources without a held-out `share` of their prompts, and the rows of those prompts.

    All rows of one prompt stay together. A hash of the prompt decides, so neither row order nor seed matters. `keep`
    reads all of a source's rows, and holds them until the hashes have decided. With `reads_images`, a prompt's images
    are part of it.
    """
    if share is None:
        return sources, iter(())
    keys: list[list[bytes]] = [[] for _ in sources]
    key_of = functools.partial(_row_key, column=column, reads_images=reads_images)
    kept = [keep(_noting_keys(source.rows, key_of, noted)) for source, noted in zip(sources, keys, strict=True)]
    prompts = sorted(set(itertools.chain(*keys)))
    count = max(round(share * len(prompts)), 1)
    if count >= len(prompts):
        raise ConfigError(
            f"data.eval is {share}, which leaves none of the {len(prompts)} prompts of data.train to train on. "
            "Lower it, or add rows."
        )
    first_trained = prompts[count]
    held_out: list[tuple[bytes, LocatedRow]] = []

    def training_rows(rows: Iterable[LocatedRow], row_keys: list[bytes]) -> Located:
        for key, located in zip(row_keys, rows, strict=True):
            if key < first_trained:
                held_out.append((key, located))
            else:
                yield located

    training = list(map(training_rows, kept, keys))

    def held_out_rows() -> Located:
        collections.deque(itertools.chain(*training), maxlen=0)  # An evaluation alone has not read these.
        yield from (located for _, located in sorted(held_out, key=lambda pair: pair[0]))

    return [source._replace(rows=rows) for source, rows in zip(sources, training, strict=True)], held_out_rows()


def _noting_keys(rows: Located, key_of: Callable[[Row], bytes], keys: list[bytes]) -> Located:
    for where, row in rows:
        keys.append(key_of(row))
        yield where, row


def warn_of_overlap(examples: Sequence[Example], eval_sets: dict[str, list[Example]]) -> None:
    """Warn of how many examples of each held-out set have a prompt that is also trained on."""
    for name, held_out in eval_sets.items():
        hashes = summary_of(held_out).prompt_hashes
        seen = np.flatnonzero(np.isin(hashes, summary_of(examples).prompt_hashes))
        if seen.size:
            logging.getLogger(__name__).warning(
                "%d of the %d examples of %s have a prompt that is also in data.train; the first is %s. Their scores "
                "are not held out. Remove them from either, or set data.eval to a share, such as 0.1.",
                len(seen),
                len(held_out),
                f"data.eval.{name}" if len(eval_sets) > 1 else "data.eval",
                held_out[seen[0]].where,
            )


def _row_key(row: Row, column: str, reads_images: bool) -> bytes:
    """Return a hash of a row's prompt, or of the whole row if it has none."""
    try:
        prompt = read_record(row, column, chat=True, only_prompt=True).prompt
        if prompt and reads_images:
            prompt = with_images(prompt, row)
    except ConfigError:  # The error is reported, with the row's place, when the row is encoded.
        prompt = None
    return hashlib.sha256(json.dumps(prompt or row.get("text") or sorted(row.items()), default=str).encode()).digest()
