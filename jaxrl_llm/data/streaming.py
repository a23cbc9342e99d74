"""This module feeds a run from sources that are read as it trains, through a shuffle buffer.

The order of the rows depends only on the sources and the seed. So a place in the stream is a count of rows, and a
resume reads that many rows again, without tokenising them. A checksum shows that they are the rows that the run read.
"""

import copy
import dataclasses
import hashlib
import itertools
import logging
import random
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from jaxrl_llm.data.dataset import column_types, encode_rows, mixed_columns, numbers_as_text
from jaxrl_llm.data.dataset_summary import Lengths, ListedExamples
from jaxrl_llm.data.dropped_rows import DropReason, RowTally
from jaxrl_llm.data.encoding import Encoder
from jaxrl_llm.data.examples import Example, Order, as_json
from jaxrl_llm.data.readers import Located, Row
from jaxrl_llm.data.sources import OpenedSource
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.runtime import hosts

_SAMPLE_ROWS = 1000  # This many rows of each source are checked before the run starts.
_REPEATED_ROWS = 64  # This many rows of each source go through `data.map` twice, which must give the same result.
_KEY = "data.train"
_DROPPED_BEFORE_REPORT = 10  # Dropped rows are reported at the first, and whenever their number grows by this factor.


class Place(TypedDict):
    """A place in a stream. Checkpoints store it."""

    rows: int  # The number of rows whose examples have all been drawn.
    pieces: int  # The number of examples that have been drawn from the next row, which is a long text.
    checksum: int  # A checksum of those `rows`.
    epoch: int  # The number of complete passes that had been read when the last example was drawn.


START = Place(rows=0, pieces=0, checksum=0, epoch=0)


class _StreamRow(NamedTuple):
    """A row in the order of the stream."""

    where: str
    row: Row
    epoch: int


class StreamSample(ListedExamples):
    """The examples of a stream's first rows. They stand for the whole stream in the checks at a run's start.

    The summary's lengths also include the longest examples that the limits allow, since any of them may come later.

    Attributes:
        sources: The sources, each of which can be read again from its start.
        encoder: How rows are tokenised.
        prompt_limit: The most tokens that a prompt may have.
        buffer: The number of rows in the shuffle buffer.
    """

    def __init__(self, sources: Sequence[OpenedSource], encoder: Encoder, prompt_limit: int, buffer: int) -> None:
        examples: list[Example] = []
        for source in sources:
            _check_map_repeats(source)
            tally = RowTally()
            rows = itertools.islice(source.rows, _SAMPLE_ROWS)
            sample = list(_fitting_examples(rows, encoder, prompt_limit, tally))
            if not sample:
                tally.add(source.left_out)
                raise tally.no_examples_error(source.key, encoder.unit)
            examples += sample
        super().__init__(examples)
        self.sources = sources
        self.encoder = encoder
        self.prompt_limit = prompt_limit
        self.buffer = buffer
        self.text_columns = mixed_columns(column_types(examples))
        for example in examples:
            example.row.update(numbers_as_text(example.row, self.text_columns))
        self.summary = dataclasses.replace(self.summary, lengths=self._lengths_with_limits())

    def _lengths_with_limits(self) -> Lengths:
        """Return the sample's lengths, followed by those of the longest prompt and of the longest responses."""
        responses = self.summary.most_responses
        response = self.encoder.limit - 1 if responses else 0
        prompt = min(self.prompt_limit, response or self.prompt_limit)
        extremes = [(prompt, 1), (0, responses * response), (0, response), (0, response)]
        return Lengths(*(np.append(array, more) for array, more in zip(self.summary.lengths, extremes, strict=True)))


class Stream(Order):
    """The endless sequence of a run's examples. It is quick to go on from where the last draw ended."""

    def __init__(self, sample: StreamSample, shuffle: bool, seed: int) -> None:
        super().__init__(sample, shuffle, seed)
        self._sample = sample
        self._shuffle = shuffle
        self._place: Place | None = None
        self._remaining: Iterator[tuple[Example, Place]] = iter(())
        self._dropped = RowTally()
        self._reported: dict[DropReason, int] = {}

    def take(self, place: Place, count: int) -> tuple[Place, list[Example]]:
        """Return the place after the `count` examples that follow `place`, and those examples."""

        def read() -> list[tuple[Example, Place]]:
            if place != self._place:
                self._remaining = self._examples_from(place)
            self._place = None  # If reading fails, the next draw starts afresh.
            return list(itertools.islice(self._remaining, count))

        drawn = hosts.agreed(read)
        self._place = drawn[-1][1]
        if any(other != self._place for other in hosts.gather(self._place)):
            raise ConfigError(f"The hosts have read different rows from {_KEY}. Give every host the same stream.")
        return self._place, [example for example, _ in drawn]

    def _examples_from(self, start: Place) -> Iterator[tuple[Example, Place]]:
        """Yield each example after `start`, with the place that follows it."""
        rows = self._rows()
        checksum = 0
        for skipped in itertools.islice(rows, start["rows"]):
            checksum = _with_row(checksum, skipped.row)
        if checksum != start["checksum"]:
            raise ConfigError(
                f"The first {start['rows']:,} rows of the stream {_KEY} are not those that the run has trained on. "
                "Put them back to resume it, or choose another output folder."
            )
        drawn_pieces = start["pieces"]
        for number, item in enumerate(rows, start["rows"]):
            before = Place(rows=number, pieces=0, checksum=checksum, epoch=item.epoch)
            checksum = _with_row(checksum, item.row)
            after = Place(rows=number + 1, pieces=0, checksum=checksum, epoch=item.epoch)
            examples = self._encoded(item)
            for piece, example in enumerate(examples[drawn_pieces:], drawn_pieces + 1):
                yield example, after if piece == len(examples) else before | {"pieces": piece}
            drawn_pieces = 0

    def _encoded(self, item: _StreamRow) -> list[Example]:
        """Return the examples of one row, without any that the run's arrays have no room for."""
        sample = self._sample
        rows = iter([(item.where, item.row)])
        examples = []
        for example in _fitting_examples(rows, sample.encoder, sample.prompt_limit, self._dropped):
            if example.images and not sample.summary.has_images:
                raise ConfigError(
                    f"{item.where} has an image, but none of the stream's first {_SAMPLE_ROWS} rows has one, so the "
                    "run was not prepared for images. Put a row with an image first, or set data.streaming to false."
                )
            if len(example.given) > sample.summary.most_responses:
                phrase = f"having more responses than any of the first {_SAMPLE_ROWS} rows"
                self._dropped.drop(DropReason(phrase, "Put a row with the most responses first."), item.where)
            else:
                row = example.row | numbers_as_text(example.row, sample.text_columns)
                examples.append(dataclasses.replace(example, index=_index_of(example), row=row))
        self._report_dropped()
        return examples

    def _report_dropped(self) -> None:
        """Warn of the rows that this launch has dropped, for each reason whose count has grown enough."""
        tally = self._dropped
        for reason, dropped in tally.dropped.items():
            if dropped.rows >= _DROPPED_BEFORE_REPORT * self._reported.get(reason, 0) and hosts.is_first():
                self._reported[reason] = dropped.rows
                message = f"Dropped {dropped.rows} of the {tally.rows} rows streamed so far for {reason.phrase}"
                advice = f"the first is {dropped.first}. {reason.advice}".strip()
                logging.getLogger(__name__).warning("%s; %s", message, advice)

    def _rows(self) -> Iterator[_StreamRow]:
        """Return the endless sequence of rows. With weights, each source has its own epochs."""
        sources = self._sample.sources
        if len(sources) == 1 or sources[0].weight is None:
            return self._epochs(sources)
        streams = [self._epochs([source]) for source in sources]
        return _interleaved(streams, [source.weight or 1.0 for source in sources])

    def _epochs(self, sources: Sequence[OpenedSource]) -> Iterator[_StreamRow]:
        """Yield every row of the sources once in each epoch. The buffer is emptied before the next epoch starts."""
        for epoch in itertools.count():
            generator = random.Random(f"{self.seed} {sources[0].key} {epoch}") if self._shuffle else None
            opened = [source.read_again(generator, self._dropped) for source in sources]
            if generator:
                rows = _shuffled(_in_turn(opened), self._sample.buffer, generator)
            else:
                rows = itertools.chain(*opened)
            where = None
            for where, row in rows:
                yield _StreamRow(where, row, epoch)
            if where is None:
                raise ConfigError(
                    f"{sources[0].key} had no rows when it was read again. A stream must give the same rows each time "
                    "that it is read, so give a file, an IterableDataset or a function that returns the rows."
                )


def _check_map_repeats(source: OpenedSource) -> None:
    """Raise `ConfigError` if a source with a `data.map` gives other rows when it is read again."""
    if source.columns.function is None:
        return
    first = list(itertools.islice(copy.copy(source.rows), _REPEATED_ROWS))
    second = list(itertools.islice(source.read_again(None, RowTally()), _REPEATED_ROWS))
    if as_json(first) != as_json(second):
        raise ConfigError(
            f"{source.key} gave other rows when it was read again, as a stream is for each epoch and each resume. "
            "Make data.map depend on its row alone, without state or random numbers, or set data.streaming to false."
        )


def _fitting_examples(rows: Located, encoder: Encoder, prompt_limit: int, tally: RowTally) -> Iterator[Example]:
    """Yield the rows' examples. Arrays are sized before the rows are seen, so the limit counts all of the branches."""
    for example in encode_rows(rows, encoder, prompt_limit, tally):
        if all(len(response.ids) < encoder.limit for response in example.given):
            yield example
        else:
            phrase = f"having over {encoder.limit} tokens in all its branches"
            tally.drop(DropReason(phrase, "Raise data.max_tokens."), example.where)


def _with_row(checksum: int, row: Row) -> int:
    return zlib.crc32(as_json(sorted(row.items())).encode(), checksum)


def _index_of(example: Example) -> int:
    """Return a number that identifies a streamed example in every epoch. It is negative, so it is in no dataset."""
    content = as_json([example.where, example.ids, [response.ids for response in example.given]])
    return -1 - int.from_bytes(hashlib.blake2b(content.encode(), digest_size=6).digest())


def _in_turn(sources: list[Located]) -> Located:
    """Yield a row from each source in turn, until all have ended."""
    return (row for rows in itertools.zip_longest(*sources) for row in rows if row is not None)


def _shuffled(rows: Located, size: int, generator: random.Random) -> Located:
    """Yield the rows in a random order, holding at most `size` of them."""
    buffer = list(itertools.islice(rows, size))
    for row in rows:
        place = generator.randrange(size)
        yield buffer[place]
        buffer[place] = row
    generator.shuffle(buffer)
    yield from buffer


def _interleaved(streams: list[Iterator[_StreamRow]], weights: list[float]) -> Iterator[_StreamRow]:
    """Yield rows of endless streams in proportion to their weights, always from the one that is furthest behind."""
    drawn = [0] * len(streams)
    while True:
        chosen = min(range(len(streams)), key=lambda number: (drawn[number] + 0.5) / weights[number])
        drawn[chosen] += 1
        yield next(streams[chosen])
