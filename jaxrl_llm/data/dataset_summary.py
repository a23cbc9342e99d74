"""This module summarises a dataset in one pass, so that the checks at a run's start need not read every example.

In shapes, `N` is the number of examples.
"""

import array
import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxrl_llm.data.conversations import images_in
from jaxrl_llm.data.examples import Example


class Lengths(NamedTuple):
    """The lengths of each example, in tokens. Every array has the shape [N]."""

    prompt: np.ndarray
    responses: np.ndarray  # The sum over the responses that the data gives.
    longest_response: np.ndarray  # The longest of those responses, with all its branches.
    longest_branch: np.ndarray  # The longest branch of any of those responses.


@dataclasses.dataclass(frozen=True)
class Summary:
    """The facts about a whole dataset that a run needs before its first step.

    Attributes:
        lengths: The lengths of the examples.
        most_responses: The largest number of responses that one example has.
        columns: The name of each column that any row has, in order of first appearance.
        shared_columns: The names of the columns that every row has.
        prompt_hashes: [N] The `prompt_hash` of each example.
        has_images: Whether any prompt or response has an image.
        image_files: The path of each image that is in a file.
    """

    lengths: Lengths
    most_responses: int
    columns: tuple[str, ...]
    shared_columns: frozenset[str]
    prompt_hashes: np.ndarray
    has_images: bool
    image_files: tuple[str, ...]


class Summarised(Sequence[Example]):
    """Examples that come with their summary."""

    summary: Summary


class ListedExamples(list[Example], Summarised):  # type: ignore[misc]
    """Examples that are held in memory, with their summary."""

    def __init__(self, examples: Sequence[Example]) -> None:
        super().__init__(examples)
        self.summary = summary_of(examples)


class Summariser:
    """Builds a `Summary` from the examples that pass through it."""

    def __init__(self) -> None:
        self._lengths = array.array("i")
        self._hashes = array.array("Q")
        self._most_responses = 0
        self._layouts: dict[tuple[str, ...], None] = {}  # Each distinct list of column names.
        self._has_images = False
        self._image_files: dict[str, None] = {}

    def passing(self, examples: Iterable[Example]) -> Iterator[Example]:
        """Yield the examples, and take note of each."""
        for example in examples:
            sizes = [len(response.ids) for response in example.given]
            prompt = len(example.ids)
            self._lengths.extend((prompt, sum(sizes), max(sizes, default=0), example.length - prompt))
            self._hashes.append(prompt_hash(example))
            self._most_responses = max(self._most_responses, len(sizes))
            self._layouts[tuple(example.row)] = None
            for image in example.images:
                self._has_images = True
                if isinstance(image.source, Path):
                    self._image_files[str(image.source)] = None
            yield example

    def summary(self) -> Summary:
        """Return the summary of all the examples that have passed."""
        lengths = Lengths(*np.array(self._lengths, np.int32).reshape(-1, len(Lengths._fields)).T)
        columns = tuple(dict.fromkeys(name for layout in self._layouts for name in layout))
        shared = frozenset(columns).intersection(*self._layouts)
        hashes = np.array(self._hashes, np.uint64)
        files = tuple(self._image_files)
        return Summary(lengths, self._most_responses, columns, shared, hashes, self._has_images, files)


def summary_of(examples: Sequence[Example]) -> Summary:
    """Return the summary of some examples. This reads them all, unless they come with a summary."""
    if isinstance(examples, Summarised):
        return examples.summary
    summariser = Summariser()
    for _ in summariser.passing(examples):
        pass
    return summariser.summary()


def prompt_hash(example: Example) -> int:
    """Return 64 bits that identify a prompt. Plain text and a single user turn of that text have the same hash."""
    prompt = example.prompt
    if prompt:
        turns = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
        turns += map(repr, images_in(prompt))
        content = "\n".join(turns).strip().encode(errors="surrogatepass")
    else:
        content = b"".join(response.ids.tobytes() for response in example.given)
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())
