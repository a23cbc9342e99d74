"""This module holds tokenised examples, and the order in which training draws them.

In shapes, `T` is the number of tokens and `S` is the number of labelled steps.
"""

import bisect
import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, cast, runtime_checkable

import numpy as np

from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.data.conversations import images_in
from jaxrl_llm.data.readers import Row
from jaxrl_llm.models.vision.images import Image


class Response(NamedTuple):
    """A response that comes from the dataset, as opposed to one that the policy samples.

    Attributes:
        ids: [T] The token ids that follow the prompt.
        trained: [T] The loss mask. The other tokens, such as a user's later turns, are context only.
        reward: The response's score or label.
        text: The response as text.
        labels: [S] The label of each trained token, if each trained token ends a step.
        positions: [T] Each token's position in its branch, if the response has branches (see `Batch`).
        images: The images of the response's own turns, such as a tool's results.
    """

    ids: np.ndarray
    trained: np.ndarray
    reward: float
    text: str
    labels: np.ndarray | None = None
    positions: np.ndarray | None = None
    images: tuple[Image, ...] = ()

    @property
    def forks(self) -> list[int]:
        """Return the index in `ids` at which each branch after the first starts."""
        return [] if self.positions is None else (np.flatnonzero(np.diff(self.positions) != 1) + 1).tolist()

    @property
    def first_branch(self) -> np.ndarray:
        """Return the [T] ids of the first branch, which are all the ids if there is only one branch."""
        return self.ids[: next(iter(self.forks), None)]

    @property
    def length(self) -> int:
        """Return the number of tokens in the longest branch."""
        return len(self.ids) if self.positions is None else int(self.positions.max()) + 1


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    """One tokenised prompt, with any responses that the dataset gives for it.

    Attributes:
        index: The example's position in the dataset, which identifies it across epochs. It is negative if the
            example is streamed or generated.
        prompt: The prompt as the dataset has it, before the chat template is applied.
        ids: [T] The token ids of the rendered prompt.
        row: Every column of the row.
        where: The row's file and line, for error messages.
        given: The dataset's responses, best first.
        margin: The row's `margin` column, or 0 if it has none.
    """

    index: int
    prompt: Prompt
    ids: Any
    row: Row
    where: str
    given: tuple[Response, ...] = ()
    margin: float = 0.0

    @property
    def length(self) -> int:
        """Return the number of tokens in the prompt and its longest response."""
        return len(self.ids) + max((response.length for response in self.given), default=0)

    @property
    def images(self) -> list[Image]:
        """Return the images of the prompt, and then those of the responses."""
        return [*images_in(self.prompt), *(image for response in self.given for image in response.images)]


class Share(NamedTuple):
    """The size and sampling weight of one dataset in a mixture."""

    size: int  # This many examples follow those of the previous dataset.
    weight: float


class Order:
    """An endless sequence of the examples, which is reshuffled each epoch if `shuffle` is set.

    Any position can be read directly, so the data cursor is a single integer. With `shares`, each dataset has its own
    epochs, and the datasets are interleaved in proportion to their weights.
    """

    def __init__(self, examples: Any, shuffle: bool, seed: int, shares: Sequence[Share] = ()) -> None:
        import grain

        self.examples = examples
        self.seed = seed
        source = grain.MapDataset.range(len(examples))
        ends = np.cumsum([share.size for share in shares]).tolist()
        datasets = [source[end - share.size : end] for share, end in zip(shares, ends, strict=True)] or [source]
        if shuffle:
            datasets = [dataset.shuffle((seed + number) % 2**32) for number, dataset in enumerate(datasets)]
        endless = [dataset.repeat() for dataset in datasets]
        self._endless = grain.MapDataset.mix(endless, [share.weight for share in shares]) if shares else endless[0]
        self._bounds = [0, *(ends or [len(examples)])]
        self._columns: dict[tuple[object, str], np.ndarray] = {}

    def __getitem__(self, position: int) -> Any:
        return self.examples[self.index_at(position)]

    def index_at(self, position: int) -> int:
        """Return the index of the example at `position`, without reading that example."""
        return cast(int, self._endless[position])

    def set_at(self, position: int) -> range:
        """Return the example indices of the dataset that supplies `position`. Without shares, that is every index."""
        end = bisect.bisect(self._bounds, self.index_at(position))
        return range(self._bounds[end - 1], self._bounds[end])

    def column(self, read: Callable[[Any, str], np.ndarray], name: str) -> np.ndarray:
        """Return `read(examples, name)`, an array with one value for each example, computing it only once."""
        if (read, name) not in self._columns:
            self._columns[read, name] = read(self.examples, name)
        return self._columns[read, name]


@runtime_checkable
class _Digested(Protocol):
    """Examples whose digest has already been computed."""

    checksum: str


def digest(examples: Iterable[Example]) -> str:
    """Return a checksum that changes when any row or its tokenisation changes. Resuming a run compares it."""
    if isinstance(examples, _Digested):
        return examples.checksum
    checksum = hashlib.sha256()
    previous_row = None
    for example in examples:
        row = {} if example.row is previous_row else example.row  # The pieces of a split text share one row.
        previous_row = example.row
        checksum.update(as_json([example.ids, sorted(row.items())]).encode())
        for response in example.given:
            checksum.update(response.ids.astype("<i4").tobytes() + response.trained.tobytes())
    return checksum.hexdigest()[:16]


def _plain(value: object) -> object:
    if hasattr(value, "tolist"):
        return value.tolist()
    return type(value).__name__ if " at 0x" in repr(value) else str(value)  # Addresses differ between runs.


# This returns any value as JSON text that is the same in every launch.
as_json = json.JSONEncoder(default=_plain).encode
