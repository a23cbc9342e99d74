"""This module lets a run do without prompts in its data, when its environment or agent has its own.

The loop draws rows, and every row must have a prompt. So a row without one gets a placeholder, which an adapter
replaces with the environment's first observation.
"""

import json
import re
import zlib

from jaxrl_llm.data.chat_templates import Prompt, is_prompt, with_note
from jaxrl_llm.data.conversations import Message
from jaxrl_llm.data.readers import Row
from jaxrl_llm.data.row_formats import read_record
from jaxrl_llm.errors import ConfigError

PLACEHOLDER_ROWS = 1000  # A run without data has this many rows, which is what `epochs` and `data.eval` count.
_PLACEHOLDER = re.compile(r"\(no prompt [0-9a-f]+\)")


class OwnPrompts:
    """The base class of an adapter whose `reset` can supply the whole prompt."""


def placeholder(number: int) -> str:
    """Return a placeholder prompt. Placeholders differ, because a held-out share is chosen by prompt."""
    return f"(no prompt {number:x})"


def placeholder_rows(column: str) -> list[Row]:
    """Return the rows of a run that has no data."""
    return [{column: placeholder(number)} for number in range(PLACEHOLDER_ROWS)]


def with_placeholder(row: Row, column: str) -> Row:
    """Return a row as it is if a prompt can be read from it, and otherwise with a placeholder in `column`."""
    try:
        if read_record(row, column, chat=True, only_prompt=True).prompt is not None:
            return row
    except ConfigError:  # The error is reported, with the row's place, when the row is encoded.
        return row
    return row | {column: placeholder(zlib.crc32(json.dumps(row, default=str).encode()))}


def is_placeholder(prompt: Prompt) -> bool:
    """Return whether a prompt stands for no prompt."""
    return isinstance(prompt, str) and bool(_PLACEHOLDER.fullmatch(prompt))


def opening(prompt: Prompt, observation: str | list[Message]) -> Prompt:
    r"""Return the row's prompt, if it has one, with the environment's first observation as a further paragraph.

    An observation that has images is a list of one message.

    >>> opening("Play.", "It is dark."), opening(placeholder(7), "It is dark.")
    ('Play.\n\nIt is dark.', 'It is dark.')
    """
    if not is_placeholder(prompt):
        note = observation if isinstance(observation, str) else observation[0]
        return with_note(prompt, note) if is_prompt(observation) else prompt
    if not is_prompt(observation):
        raise ConfigError(
            "The environment's reset gave no text, and the data has no prompt. Set data to rows with a prompt."
        )
    return observation
