"""Taking a split of a source, in the notation of `datasets`: `train`, `train[90%:]` or `train[:100]+test`."""

import itertools
from collections.abc import Callable, Collection

from jaxrl_llm.data.files import Located
from jaxrl_llm.errors import ConfigError, suggest, summary

ONLY_SPLIT = "train"  # The name that `datasets` gives to all the rows of a file.


def take_split(split: str, key: str, names: Collection[str], rows_of: Callable[[str], Located]) -> Located:
    """Return the rows that `split` selects from a source whose splits have these `names`."""
    parts = [part.strip() for part in split.split("+")]
    for part in parts:
        name = part.partition("[")[0]
        if name not in names and list(names) == [ONLY_SPLIT]:
            raise ConfigError(
                f"{key} has no split {name!r}. {suggest(name, names)} All its rows are in that split, and "
                "'train[90%:]' takes a share of them."
            )
        if name not in names:
            raise ConfigError(f"{key} has no split {name!r}. {suggest(name, names)}")
    return itertools.chain(*(_sliced(part, key, rows_of) if "[" in part else rows_of(part) for part in parts))


def _sliced(part: str, key: str, rows_of: Callable[[str], Located]) -> Located:
    import datasets

    name = part.partition("[")[0]
    try:
        instruction = datasets.ReadInstruction.from_spec(part)
    except ValueError as error:
        raise ConfigError(
            f"{key} has the split {part!r}, which cannot be read ({summary(error)}). Write it as '{name}[:100]' or "
            f"'{name}[90%:]'."
        ) from None
    rows = list(rows_of(name))
    (bounds,) = instruction.to_absolute({name: len(rows)})
    return iter(rows[bounds.from_ : bounds.to])
