"""BM25 search over a user's corpus, by bm25s."""

import logging
import os
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxrl_llm.data.cells import SPACED_WORD, UNSPACED, is_blank
from jaxrl_llm.data.sources import read_rows
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.rewards.text import composed

_WORD = re.compile(f"{SPACED_WORD}|[{UNSPACED}]")
_MOST_WORDS = 256  # of a query
_SOURCE_KEYS = ("name", "split", "subset")


def search(
    query: str, *, corpus: Any = None, columns: tuple[str, ...] = ("text",), top: int = 3, max_chars: int = 600
) -> str:
    """Search for passages. Each comes with a number to cite it by, such as [12].

    Args:
        query: The words to look for.
    """
    index = _check(corpus=corpus, columns=columns, top=top, max_chars=max_chars)
    lines = [f"[{place + 1}] {_cut(index.passages[place], max_chars)}" for place in index.best(str(query), top)]
    return "\n".join(lines) or "No passage has any of those words."


class _Index:
    """A passage's number is its row's, from 1, so it is the same in every search."""

    def __init__(self, corpus: Any, columns: tuple[str, ...]) -> None:
        import bm25s

        logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets itself to DEBUG
        self.corpus, self.passages = corpus, list(_passages(corpus, columns))
        self.vocabulary: dict[str, int] = {}
        ids = [[self.vocabulary.setdefault(w, len(self.vocabulary)) for w in _words(text)] for text in self.passages]
        if not self.vocabulary:
            raise ConfigError("search's corpus has no words. Give it rows of text.")
        self.scorer = bm25s.BM25(k1=1.5, b=0.75, method="lucene")
        self.scorer.index((ids, dict(self.vocabulary)), show_progress=False)

    def best(self, query: str, count: int) -> list[int]:
        """Of those that share a word with it. The earlier row wins a tie."""
        ids = [self.vocabulary[word] for word in _words(query) if word in self.vocabulary][:_MOST_WORDS]
        if not ids:
            return []
        scores = self.scorer.get_scores_from_ids(ids)
        found = np.flatnonzero((scores > 0) & (scores >= np.partition(scores, -min(count, len(scores)))[-count:][0]))
        return found[np.argsort(-scores[found], kind="stable")[:count]].tolist()


_indexes: dict[Any, _Index] = {}  # each holds its corpus, so no id is used again
_building = threading.Lock()


def _check(*, corpus: Any = None, columns: tuple[str, ...] = ("text",), top: int = 3, max_chars: int = 600) -> _Index:
    """Builds the index, once for each version of a file."""
    if corpus is None:
        raise ConfigError("search has no corpus. Set its corpus to a file, a hub name, a Dataset or a list of texts.")
    for name, value in (("top", top), ("max_chars", max_chars)):
        if value < 1:
            raise ConfigError(f"search's {name} is {value}. Set it to 1 or more.")
    columns = (columns,) if isinstance(columns, str) else tuple(columns)
    key = _identity(corpus), columns
    with _building:
        if key not in _indexes:
            _indexes[key] = _Index(corpus, columns)
        return _indexes[key]


def _identity(source: Any) -> Any:
    if isinstance(source, Mapping) and "name" in source:
        return tuple((key, _identity(value)) for key, value in source.items())
    if not isinstance(source, str | os.PathLike):
        return id(source)
    path = os.path.abspath(os.path.expanduser(source))
    return (path, os.stat(path).st_mtime_ns) if os.path.exists(path) else source


def _passages(corpus: Any, columns: tuple[str, ...]) -> Iterator[str]:
    given = corpus if isinstance(corpus, Mapping) and "name" in corpus else {"name": corpus}
    for key in given:
        if key not in _SOURCE_KEYS:
            raise ConfigError(f"search's corpus has no setting {key!r}. {suggest(key, _SOURCE_KEYS)}")
    rows = read_rows(given["name"], "search's corpus", columns, given.get("split", "train"), given.get("subset"))
    for where, row in rows:
        if not isinstance(row, str | Mapping):
            raise ConfigError(f"{where} is not a passage. Give text, or an object with the column text.")
        for name in () if isinstance(row, str) else columns:
            if name not in row:
                raise ConfigError(f"{where} has no column {name!r}. Set search's columns. {suggest(name, row)}")
        cells = [row] if isinstance(row, str) else [row[name] for name in columns]
        yield ": ".join(" ".join(str(cell).split()) for cell in cells if not is_blank(cell))


def _words(text: str) -> list[str]:
    return _WORD.findall(composed(text).casefold())


def _cut(text: str, limit: int) -> str:
    """After a whole word, where it has spaces."""
    return text if len(text) <= limit else f"{text[: limit + 1].rpartition(' ')[0] or text[:limit]} ..."


vars(search).update(check=_check)
