"""Opens the training and held-out sets that `data` names, and checks their columns before they are tokenised."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Iterable, Sequence

from jaxrl_llm.config.data_config import DataConfig
from jaxrl_llm.config.schema import Config
from jaxrl_llm.data.dataset import check_first_row
from jaxrl_llm.data.dropped_rows import RowTally
from jaxrl_llm.data.encoding import Encoder
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.readers import Located
from jaxrl_llm.data.sources import CountedRows, OpenedSource
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.evaluation.task import MAX_ROWS_COUNTED, RowCounts
from jaxrl_llm.rewards.specification import SUPPLIED, SUPPLIED_IF_NAMED, Reward, check_columns
from jaxrl_llm.rollouts.adapters.own_prompts import with_placeholder

_MOST_ROWS_AHEAD = 10_000  # Rows that are read ahead wait in memory, and a stream may have no end.


def check_needed_columns(
    config: Config,
    form: str,
    rewards: Sequence[Reward],
    train: list[OpenedSource],
    held_out: Iterable[list[OpenedSource]],
) -> None:
    """Raise `ConfigError` if the rows lack a column that the method or a reward needs.

    Later checks would refuse the same rows, but this one runs before the tokenizer loads, which takes seconds. It
    consumes no rows, and reads ahead only until it has seen every needed column. It leaves a long source to them.
    """
    for source in train:
        check_first_row(copy.copy(source.rows), form, config.data.prompt)
    needed = {name for reward in rewards for name in reward.spec.required} - {*SUPPLIED, *SUPPLIED_IF_NAMED}
    evaluated = (itertools.islice(copy.copy(source.rows), config.eval.limit) for sets in held_out for source in sets)
    columns: dict[str, None] = {}
    for count, (_, row) in enumerate(itertools.chain(*(copy.copy(source.rows) for source in train), *evaluated)):
        columns |= dict.fromkeys(row)
        if needed <= columns.keys() or count == _MOST_ROWS_AHEAD:
            return
    if columns:
        check_columns(rewards, list(columns), config.data.prompt)


def open_sets(
    data: DataConfig, wanted: tuple[str, ...], training: bool, prompts_optional: bool = False
) -> tuple[list[OpenedSource], dict[str, list[OpenedSource]]]:
    """Return the sources of `data.train`, if `training` or a held-out share needs them, and the held-out sets by name.

    `wanted` names the columns that rewards read. With `prompts_optional`, a row without a prompt gets a placeholder.
    """
    finish = functools.partial(with_placeholder, column=data.prompt) if prompts_optional else None
    if data.eval_share and data.train is None:
        raise ConfigError(f"data.eval is {data.eval_share}, which is a share of data.train. Set that too.")
    train = data.sets(data.train, "data.train", "train", wanted, finish) if training or data.eval_share else []
    sources = data.eval_sources()
    return train, {name: data.sets(source, "data.eval", "test", wanted, finish) for name, source in sources.items()}


def held_out_share(train: OpenedSource, rows: Located) -> dict[str, list[OpenedSource]]:
    """Return the held-out sets of a run that has split these rows off its training sources, of which `train` is one."""
    source = train._replace(key="data.eval", rows=rows, weight=None, unread=CountedRows(()), left_out=RowTally())
    return {"eval": [source]}


def read_held_out(
    config: Config, parts: list[OpenedSource], encoder: Encoder, room: int
) -> tuple[list[Example], RowCounts]:
    """Return a held-out set's examples, and what became of each row. A mix has several `parts`."""
    taken = [list(itertools.islice(part.rows, config.eval.limit)) for part in parts]
    examples, _ = config.data.examples(
        [part._replace(rows=iter(rows)) for part, rows in zip(parts, taken, strict=True)], encoder, room
    )
    beyond = sum(map(_count_remaining, parts))
    # Rows are told apart by identity, because all the rows that data.map makes from one row share its place.
    places = {id(row): (number, where) for number, (where, row) in enumerate(itertools.chain(*taken), 1)}
    used = {id(example.row) for example in examples}
    dropped = dict(place for row, place in places.items() if row not in used)
    return examples, RowCounts([places[id(example.row)][0] for example in examples], dropped, beyond)


def _count_remaining(part: OpenedSource) -> int:
    """Count the rows beyond `eval.limit`. They skip `data.map`, and a bad row ends the count but not the run."""
    count = 0
    with contextlib.suppress(ConfigError):
        for _ in itertools.islice(itertools.chain(part.unread, part.rows), MAX_ROWS_COUNTED):
            count += 1
    return count
