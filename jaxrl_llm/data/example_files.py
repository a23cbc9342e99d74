"""This module stores tokenised examples in an Arrow file, from which any one of them can be read by memory mapping.

A row is stored as one pickled value. Typed Arrow columns would change it: they add nulls to nested objects, and cannot
hold a column whose type varies. These files are only ever written by this package, into the user's own cache folder.
"""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import overload

import numpy as np
import pyarrow as pa

from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.data.dataset import numbers_as_text
from jaxrl_llm.data.dataset_summary import Summarised, Summary
from jaxrl_llm.data.examples import Example, Response
from jaxrl_llm.data.readers import Row
from jaxrl_llm.models.vision.images import Image

SCHEMA = pa.schema(
    {
        "tokens": pa.large_binary(),  # The example's arrays.
        "text": pa.large_binary(),  # Its row and its texts. The pieces of a split text share those of the first piece.
        "text_at": pa.int32(),  # The place of that first piece in the record batch.
    }
)

type _ResponseText = tuple[str, tuple[Image, ...]]  # A response's text and images.
type _Text = tuple[str, Prompt, Row, float, list[_ResponseText]]  # The location, prompt, row, margin and responses.
type _Array = tuple[str, bytearray] | None  # The dtype and the bytes. NumPy's own pickles are slow to load.


def serialised(examples: Iterable[Example]) -> bytes:
    """Return examples as one serialised record batch of `SCHEMA`."""
    tokens: list[bytes] = []
    texts: list[bytes | None] = []
    places: list[int] = []
    previous_row = None
    for example in examples:
        responses = [
            (_packed(each.ids), _packed(each.trained), each.reward, _packed(each.labels), _packed(each.positions))
            for each in example.given
        ]
        tokens.append(pickle.dumps((_packed(example.ids), responses)))
        if example.row is previous_row:
            places.append(places[-1])
            texts.append(None)
        else:
            places.append(len(texts))
            response_texts = [(response.text, response.images) for response in example.given]
            texts.append(pickle.dumps((example.where, example.prompt, example.row, example.margin, response_texts)))
        previous_row = example.row
    return pa.record_batch([tokens, texts, places], schema=SCHEMA).serialize().to_pybytes()


class ExampleWriter:
    """Writes serialised record batches to a new file.

    Attributes:
        starts: The index of each batch's first example, and then the number of examples.
    """

    def __init__(self, path: Path) -> None:
        self.starts = [0]
        self._writer = pa.ipc.new_file(str(path), SCHEMA)

    def write(self, content: bytes) -> None:
        """Append what `serialised` returned."""
        batch = pa.ipc.read_record_batch(pa.py_buffer(content), SCHEMA)
        if batch.num_rows:
            self._writer.write_batch(batch)
            self.starts.append(self.starts[-1] + batch.num_rows)

    def close(self) -> None:
        """Finish the file."""
        self._writer.close()


class ExampleFile(Sequence[Example]):
    """The examples of a file. Each is read from the disk when it is asked for.

    Args:
        path: The file.
        starts: The `starts` of its writer.
        text_columns: For each record batch, the columns whose numbers are to be read as text.
    """

    def __init__(self, path: Path, starts: Sequence[int], text_columns: Sequence[frozenset[str]]) -> None:
        self._reader = pa.ipc.open_file(pa.memory_map(str(path)))
        self._starts = np.array(starts)
        self._text_columns = text_columns

    def __len__(self) -> int:
        return int(self._starts[-1])

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...

    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        index = range(len(self))[index]
        number = int(self._starts.searchsorted(index, side="right")) - 1
        batch = self._reader.get_batch(number)
        place = index - int(self._starts[number])
        text = batch["text"][batch["text_at"][place].as_py()].as_py()
        return _example(index, batch["tokens"][place].as_py(), self._loaded(text, number))

    def __iter__(self) -> Iterator[Example]:
        for number, start in enumerate(self._starts[:-1].tolist()):
            batch = self._reader.get_batch(number)
            cells = zip(batch["tokens"].to_pylist(), batch["text"].to_pylist(), strict=True)
            for index, (tokens, text) in enumerate(cells, start):
                if text is not None:
                    loaded = self._loaded(text, number)
                yield _example(index, tokens, loaded)

    def _loaded(self, text: bytes, batch_number: int) -> _Text:
        where, prompt, row, margin, responses = pickle.loads(text)
        return where, prompt, row | numbers_as_text(row, self._text_columns[batch_number]), margin, responses


class StoredExamples(ExampleFile, Summarised):
    """The examples of a file, with their summary and their `checksum`, which is what `digest` returns for them."""

    def __init__(
        self, path: Path, starts: Sequence[int], text_columns: Sequence[frozenset[str]], summary: Summary, checksum: str
    ) -> None:
        super().__init__(path, starts, text_columns)
        self.summary = summary
        self.checksum = checksum


def _example(index: int, tokens: bytes, text: _Text) -> Example:
    where, prompt, row, margin, response_texts = text
    prompt_ids, responses = pickle.loads(tokens)
    given = []
    for (ids, trained, reward, labels, positions), (written, images) in zip(responses, response_texts, strict=True):
        arrays = (np.frombuffer(ids[1], ids[0]), np.frombuffer(trained[1], bool))
        given.append(Response(*arrays, reward, written, _unpacked(labels), _unpacked(positions), images))
    return Example(index, prompt, _unpacked(prompt_ids), row, where, tuple(given), margin)


def _packed(array: np.ndarray | None) -> _Array:
    return None if array is None else (array.dtype.str, bytearray(array.tobytes()))


def _unpacked(array: _Array) -> np.ndarray | None:
    return None if array is None else np.frombuffer(array[1], array[0])
