"""This module renders each trained turn of a conversation after the prompt that generation would give it.

A chat template renders a whole conversation, so doing that for every turn takes time that grows with the square of the
turns. A long conversation is therefore rendered in windows, each of which leaves out the middle of its history. The
result is compared with some whole renderings. If a template fails that comparison, every turn is rendered whole.
"""

import contextlib
import dataclasses
import re

from jaxrl_llm.data.assistant_turns import Conversation
from jaxrl_llm.data.cells import common_prefix_length
from jaxrl_llm.data.chat_templates import marker_pattern
from jaxrl_llm.data.limits import check_text
from jaxrl_llm.data.passages import Passage
from jaxrl_llm.errors import ConfigError

_WINDOW_TURNS = 8  # Each window gives the passages of this many trained turns.


def turn_passages(conversation: Conversation, turns: list[int]) -> list[Passage]:
    """Return one passage for each of the trained `turns`, which holds the turn's prompt and then the turn."""
    if len(turns) > 2 * _WINDOW_TURNS:
        with contextlib.suppress(ConfigError):  # Only the whole conversation gives an error the right turn number.
            branches = _in_windows(conversation, turns)
            if _match_whole_prompts(conversation, turns, branches):
                conversation.check_shown(turns[-1])
                return branches
    return _branches(conversation, turns)


def _in_windows(conversation: Conversation, turns: list[int]) -> list[Passage]:
    """Return the passages of the `turns`, rendering each from a window of the conversation.

    A window also renders the turn before its own turns, whose end shows how much text it has left out, and the turn
    after them, which may supply the marker that ends its last turn.
    """
    messages = conversation.messages
    opening = next(turn for turn, message in enumerate(messages) if message["role"] == "assistant")
    branches = _branches(conversation, turns[: _WINDOW_TURNS + 1])[:_WINDOW_TURNS]
    for first in range(_WINDOW_TURNS, len(turns), _WINDOW_TURNS):
        rendered = turns[first - 1 : first + _WINDOW_TURNS + 1]
        start = _window_start(conversation, opening, rendered)
        window = dataclasses.replace(conversation, messages=messages[:opening] + messages[start : rendered[-1] + 1])
        before, *own = _branches(window, [turn - start + opening for turn in rendered])
        shift = branches[-1].offset + len(branches[-1].text) - len(before.text)
        branches += [branch._replace(offset=branch.offset + shift) for branch in own[:_WINDOW_TURNS]]
    return branches


def _window_start(conversation: Conversation, opening: int, turns: list[int]) -> int:
    """Return the assistant turn at which a window for these `turns` resumes after the conversation's `opening` turns.

    At a user's turn, a template may rewrite every turn since the user's previous one. The window includes those.
    """
    messages = conversation.messages
    start = turns[0]
    if any(message["role"] == "user" for message in messages[turns[0] : turns[-1]]):
        while start > opening and messages[start]["role"] != "user":
            start -= 1
    start = max(start - 1, opening)
    while messages[start]["role"] != "assistant":
        start -= 1
    return start


def _match_whole_prompts(conversation: Conversation, turns: list[int], branches: list[Passage]) -> bool:
    """Return whether the passages give the true prompt of the last turn, and of the turns at powers of two."""
    text = ""
    for count, (turn, branch) in enumerate(zip(turns, branches, strict=True), 1):
        text = text[: branch.offset] + branch.text
        if count == len(turns) or count.bit_count() == 1:
            prompt = text[: branch.offset + branch.spans[0][0]]
            if prompt != conversation.prompt(turn):
                return False
    return True


def _branches(conversation: Conversation, turns: list[int]) -> list[Passage]:
    """Return one passage for each trained turn, which holds the turn's prompt and then the turn.

    A passage omits the prefix that it shares with the previous passage, up to a special token. Tokenisation restarts at
    a special token, so every prompt still gets the ids that it would get in generation.
    """
    markers = marker_pattern(conversation.render.tokenizer)
    ends = tuple(conversation.render.ends)
    branches: list[Passage] = []
    full_text = ""
    characters = 0
    for number, turn in enumerate(turns):
        prompt = conversation.prompt(turn)
        shared = len(full_text) if prompt.startswith(full_text) else common_prefix_length(full_text, prompt)
        if shared < len(full_text):
            conversation.check_shown(turns[number - 1])
        elif branches and not full_text.endswith(ends):  # Some templates end a turn only with the next one's marker.
            closing = next((end for end in ends if prompt.startswith(end, shared)), "")
            last = branches.pop()
            ((start, stop),) = last.spans
            branches.append(last._replace(text=last.text + closing, spans=[(start, stop + len(closing))]))
        offset = _branch_offset(markers, prompt, shared, branches[-1]) if branches else 0
        full_text = prompt + conversation.target(turn, prompt)
        characters += len(full_text) - offset
        check_text(characters)
        span = (len(prompt) - offset, len(full_text) - offset)
        branches.append(Passage(full_text[offset:], [span], plain=False, apart=True, offset=offset))
    conversation.check_shown(turns[-1])
    return branches


def _branch_offset(markers: re.Pattern[str], prompt: str, shared: int, previous: Passage) -> int:
    """Return where the last special token starts in the prefix that `prompt` shares with the `previous` turn's prompt.

    The previous turn's text is tokenised again, because its first token may now merge with the end of its prompt.
    """
    stop = min(shared, previous.offset + previous.spans[0][0])
    for start in (previous.offset, 0):
        marker_starts = [marker.start() for marker in markers.finditer(prompt, start, stop)]
        if marker_starts:
            return marker_starts[-1]
    return 0
