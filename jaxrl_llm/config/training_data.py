"""Turns the opened sources of `data.train` into examples, which are held in memory, kept on disk or streamed."""

import copy
import dataclasses
import functools
import itertools
import pickle
import random
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxrl_llm.config.data_config import DataConfig, shares_of
from jaxrl_llm.config.schema import Config
from jaxrl_llm.data.dataset import encode_rows
from jaxrl_llm.data.dataset_summary import ListedExamples
from jaxrl_llm.data.dropped_rows import RowTally
from jaxrl_llm.data.encoding import Encoder
from jaxrl_llm.data.examples import Example, Share, digest
from jaxrl_llm.data.holdout import split_sources
from jaxrl_llm.data.readers import Located
from jaxrl_llm.data.row_pickles import pickled_row
from jaxrl_llm.data.sources import OpenedSource
from jaxrl_llm.data.streaming import StreamSample
from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.methods.method import Method
from jaxrl_llm.parts import name_of
from jaxrl_llm.rollouts.prompt_sources import Epochs
from jaxrl_llm.runs.state_digests import state_digest
from jaxrl_llm.runtime import hosts

SMALL_BYTES = 1_000_000  # Less data than this is tokenised in about the time that opening the cache would take.
_SAMPLE_ROWS = 64  # A launch tokenises this many rows of each source again, and they are part of the cache's key.


class TrainingData(NamedTuple):
    """What `data.train` comes to."""

    examples: Sequence[Example]
    shares: tuple[Share, ...]  # Each source's share of the examples, if the data is a mix with weights.
    held_out: Located  # The rows that a share in `data.eval` has split off.


def with_streaming_decided(config: Config, data: DataConfig, method: Method, sources: list[OpenedSource]) -> DataConfig:
    """Return `data` with `streaming` set to true or false, after checking that the run can stream if it is to."""
    streaming = data.streaming
    if streaming is None:
        streaming = any(source.raw.is_stream for source in sources)
    if streaming:
        _check_streaming(config, method, sources)
    return dataclasses.replace(data, streaming=streaming)


def _check_streaming(config: Config, method: Method, sources: list[OpenedSource]) -> None:
    """Raise `ConfigError` if a run that streams its data has a setting which needs all the rows at the start."""
    fix = "or set data.streaming to false"
    if config.epochs is not None:
        raise ConfigError(f"epochs is set, but the length of a stream is not known in advance. Set steps, {fix}.")
    if config.data.eval_share:
        raise ConfigError(
            f"data.eval is {config.data.eval}, but a share of a stream cannot be held out. Name other rows, {fix}. "
            "For example, hold out the split 'train[:500]' and train on 'train[500:]'."
        )
    if type(method.prompts) is not Epochs:
        raise ConfigError(
            f"method.prompts is {name_of(method.prompts)}, which chooses among all the rows, but data.train is "
            f"streamed. Leave method.prompts out, {fix}."
        )
    for source in sources:
        if source.raw.is_generator:
            raise ConfigError(
                f"{source.key} is a generator, which can be read only once, but it is mixed with a stream. Give the "
                f"function that returns the generator and set data.streaming to true, {fix}."
            )


def training_data(
    config: Config, data: DataConfig, sources: list[OpenedSource], encoder: Encoder, room: int
) -> TrainingData:
    """Return the examples of the sources. A prompt may have `room` tokens at most.

    With several hosts, all must call this, inside `hosts.agreed`.
    """
    limit = data.prompt_limit(room)
    if data.streaming:
        return TrainingData(StreamSample(sources, encoder, limit, data.shuffle_buffer), (), iter(()))

    path = _entry_path(data, sources, encoder, limit) if data.cache and _is_worth_caching(sources) else None
    keys = hosts.exchange(path and path.name)
    if path:
        quiet = config.log.quiet or not hosts.is_first()
        return _from_cache(path, data, sources, encoder, limit, shared=len(set(keys)) == 1, quiet=quiet)
    kept, held_out = split_sources(sources, data.eval_share, data.prompt, reads_images=bool(encoder.render.vision))
    examples, shares = data.examples(kept, encoder, room)
    return TrainingData(ListedExamples(examples), shares, held_out)


def _from_cache(
    path: Path,
    data: DataConfig,
    sources: list[OpenedSource],
    encoder: Encoder,
    prompt_limit: int,
    *,
    shared: bool,
    quiet: bool,
) -> TrainingData:
    """Return the cache's entry at `path`, after writing it if need be. With `shared`, every host wants that entry."""
    from jaxrl_llm.data import example_cache  # It imports Arrow, which a run on little data need not wait for.

    entry = example_cache.read_entry(path)
    is_missing = any(hosts.exchange(entry is None)) if shared else entry is None
    if is_missing:
        with example_cache.drafting(path) as draft:
            spool = functools.partial(example_cache.spooled, draft)
            kept, held_out = split_sources(sources, data.eval_share, data.prompt, spool, bool(encoder.render.vision))
            example_cache.write_entry(draft, kept, held_out, encoder, prompt_limit, shared=shared, quiet=quiet)
        entry = example_cache.read_entry(path)
    if entry is None:
        raise ConfigError(f"The tokenised data in {path} cannot be read. Remove that folder, and try again.")
    for count in entry.sources:
        count.tally.warn(count.key, encoder.unit, encoder.limit)
    shares = shares_of(sources, [count.examples for count in entry.sources])
    return TrainingData(entry.examples, shares, entry.held_out)


def _is_worth_caching(sources: list[OpenedSource]) -> bool:
    """Return whether the sources have many rows, and those rows can be kept on disk. This consumes no rows."""
    size = 0
    for where, row in itertools.chain(*(copy.copy(source.rows) for source in sources)):
        content = pickled_row(where, row)
        if content is None:
            return False
        size += len(content)
        if size > SMALL_BYTES:
            return True
    return False


def _map_keeps_state(source: OpenedSource) -> bool:
    """Return whether `data.map` changes a variable, or draws a random number, when it is given some more rows."""

    def state() -> tuple[str, bytes]:
        return state_digest(source.columns.function), pickle.dumps((random.getstate(), np.random.get_state()))

    before = state()
    source.read_ahead(_SAMPLE_ROWS)
    return state() != before


def _entry_path(data: DataConfig, sources: list[OpenedSource], encoder: Encoder, prompt_limit: int) -> Path | None:
    """Return where the cache keeps these examples, or None if it cannot keep them."""
    from jaxrl_llm.data import example_cache

    facts: list[object] = [example_cache.encoder_digest(encoder), prompt_limit, data.eval_share, data.fetch_images]
    for source in sources:
        content = source.raw.content_digest()
        if content is None:
            return None
        columns = source.columns
        function = columns.function and state_digest(columns.function)
        # The sample notices most of what a digest cannot, such as a map function that reads the clock.
        sample = itertools.islice(copy.copy(source.rows), _SAMPLE_ROWS)
        sample_digest = digest(encode_rows(sample, encoder, prompt_limit, RowTally()))
        facts += [source.key, content, columns.known, columns.rename, columns.finish is None, function, sample_digest]
    # The held-out rows and the rewards may depend on the state that a map function is left in, so it must run again.
    if any(_map_keeps_state(source) for source in sources if source.columns.function):
        hosts.warn("data.map keeps state from one row to the next, so every launch must tokenise all the rows again.")
        facts.append(secrets.token_hex())
    try:
        return example_cache.cache_folder(data.description()["train"]) / example_cache.hash_of(*facts)
    except OSError as error:
        message = "The tokenised data is held in memory, since the cache cannot be written (%s). Set XDG_CACHE_HOME."
        hosts.warn(message, summary(error))
        return None
