"""Checked, tokenised examples, and the order in which training meets them."""

import bisect
import dataclasses
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.data.readers import Row


class Response(NamedTuple):
    """One that the data gives."""

    ids: np.ndarray
    trained: np.ndarray  # which of them; the others are seen, such as a user's later turns
    reward: float
    text: str
    labels: np.ndarray | None = None  # of the trained tokens, where each ends a step
    positions: np.ndarray | None = None  # of the tokens, if it has branches (see `Batch`)

    @property
    def forks(self) -> list[int]:
        """Where each branch after the first starts."""
        return [] if self.positions is None else (np.flatnonzero(np.diff(self.positions) != 1) + 1).tolist()

    @property
    def first_branch(self) -> np.ndarray:
        return self.ids[: next(iter(self.forks), None)]

    @property
    def length(self) -> int:
        """The tokens of its longest branch."""
        return len(self.ids) if self.positions is None else int(self.positions.max()) + 1


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    index: int  # its place in the dataset, which identifies it across epochs
    prompt: Prompt  # as the dataset has it
    ids: Any  # as the model sees it: an array of token ids
    row: Row  # every column
    where: str  # its file and line, for messages
    given: tuple[Response, ...] = ()  # best first
    margin: float = 0.0

    @property
    def length(self) -> int:
        """Of the prompt with its longest response."""
        return len(self.ids) + max((response.length for response in self.given), default=0)


class Share(NamedTuple):
    """One set of a mix."""

    size: int  # in examples, which follow those of the set before
    weight: float


class Order:
    """The examples without end, reshuffled each epoch. Any position can be read directly, so a cursor is an integer.

    With `shares`, each set has epochs of its own, and they take turns in proportion to their weights.
    """

    def __init__(self, examples: Any, shuffle: bool, seed: int, shares: Sequence[Share] = ()) -> None:
        import grain

        self.examples, self.seed, source = examples, seed, grain.MapDataset.source(examples)
        ends = np.cumsum([share.size for share in shares]).tolist()
        sets = [source[end - share.size : end] for share, end in zip(shares, ends, strict=True)] or [source]
        sets = [(each.shuffle((seed + n) % 2**32) if shuffle else each).repeat() for n, each in enumerate(sets)]
        self._endless = grain.MapDataset.mix(sets, [share.weight for share in shares]) if shares else sets[0]
        self._bounds, self._columns = [0, *(ends or [len(examples)])], dict[Any, np.ndarray]()

    def __getitem__(self, position: int) -> Any:
        return self._endless[position]

    def set_at(self, position: int) -> range:
        """The indices of the set whose turn it is: all, unless the sets have weights."""
        end = bisect.bisect(self._bounds, self[position].index)
        return range(self._bounds[end - 1], self._bounds[end])

    def column(self, read: Callable[[Any, str], np.ndarray], name: str) -> np.ndarray:
        """`read(examples, name)`, computed once."""
        if (read, name) not in self._columns:
            self._columns[read, name] = read(self.examples, name)
        return self._columns[read, name]


def digest(examples: list[Example]) -> str:
    """Changes when any row, or the way it is tokenised, does."""

    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        return type(value).__name__ if " at 0x" in repr(value) else str(value)  # an address differs between runs

    checksum, last = hashlib.sha256(), None
    for example in examples:
        row, last = {} if example.row is last else example.row, example.row  # once for all the pieces of a text
        checksum.update(json.dumps([example.ids, sorted(row.items())], default=plain).encode())
        for response in example.given:
            checksum.update(response.ids.astype("<i4").tobytes() + response.trained.tobytes())
    return checksum.hexdigest()[:16]
