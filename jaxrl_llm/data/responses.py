"""A row's response as a passage: as generation would write it, or as a finished conversation."""

import re

from jaxrl_llm.data.cells import common_length
from jaxrl_llm.data.chat import Prompt, Renderer
from jaxrl_llm.data.conversations import Message, is_trained
from jaxrl_llm.data.forms import Unusable
from jaxrl_llm.data.limits import check_text
from jaxrl_llm.data.markers import marker_pattern
from jaxrl_llm.data.passages import Passage, conversation_of, prompt_passage
from jaxrl_llm.data.records import Record
from jaxrl_llm.data.turns import Conversation
from jaxrl_llm.errors import ConfigError


def response_passage(render: Renderer, record: Record, content: Prompt, every_turn: bool = False) -> Passage:
    """Return a response as generation would write it. With `every_turn`, the prompt's assistant turns are its too."""
    if passage := plain_passage(render, record, content):
        return passage
    if isinstance(content, str) and is_unfinished(record):
        prompt = prompt_passage(render, record).text
        text = prompt + conversation_of(render, record, []).completion(prompt, content)
        return Passage(text, [(len(prompt), len(text))], False, True)
    reply = as_turns(content)
    conversation = conversation_of(render, record, reply)
    first = 1 if every_turn else len(conversation.messages) - len(reply)
    turns = [turn for turn, message in enumerate(conversation.messages) if turn >= first and is_trained(message)]
    if not turns:
        raise Unusable("having no assistant turn with a weight")
    trunk, *branches = _branches(conversation, turns)
    return trunk._replace(branches=tuple(branches))


def whole_passage(render: Renderer, record: Record, content: Prompt, verbatim: bool) -> Passage:
    """Return a prompt and response as the template writes a finished conversation, for a model that reads it whole.

    With `verbatim` every token is to be trained on, so that the assistant's turns must all be there, with a weight.
    """
    if passage := plain_passage(render, record, content):
        return passage
    if isinstance(content, str) and is_unfinished(record):
        *before, last = conversation_of(render, record, []).messages
        messages = [*before, last | {"content": last["content"] + content}]
        conversation = Conversation(render, messages, record.template_args)
    else:
        conversation = conversation_of(render, record, as_turns(content))
    text = render.apply(conversation.messages, record.template_args)
    prompt = prompt_passage(render, record).text
    if verbatim:
        conversation.check_shown(len(conversation.messages), opening=False)
        conversation.check_whole(text)
        if not all(is_trained(message) for message in conversation.messages if message["role"] == "assistant"):
            raise ConfigError("has a turn of weight 0, but the method trains on every token. Choose sft.")
    start = len(prompt) if text.startswith(prompt) else common_length(text, prompt)
    return Passage(text, [(start, len(text))], False)


def plain_passage(render: Renderer, record: Record, content: Prompt) -> Passage | None:
    """Return the passage of a row to which no template applies."""
    if record.prompt is None and not isinstance(content, str):
        raise ConfigError("has messages as its response, but no prompt. Add one.")
    if isinstance(content, str) and (record.prompt is None or record.plain or render.is_plain(record.prompt)):
        start = str(record.prompt or "")
        return Passage(start + content, [(len(start), len(start + content))], True)
    return None


def is_unfinished(record: Record) -> bool:
    """Return whether the prompt ends inside the assistant's turn, which a response in text then finishes."""
    return isinstance(record.prompt, list) and record.prompt[-1]["role"] == "assistant"


def as_turns(content: Prompt) -> list[Message]:
    """Return a response as messages, up to the assistant's last."""
    if isinstance(content, str):
        return [{"role": "assistant", "content": content}]
    own = [turn for turn, message in enumerate(content) if message["role"] == "assistant"]
    if not own:
        raise ConfigError("has a response with no assistant turn. Give one of its messages the role 'assistant'.")
    return content[: own[-1] + 1]


def _branches(conversation: Conversation, turns: list[int]) -> list[Passage]:
    """Return each turn behind its prompt, less what that shares with the text before it up to a special token.

    Text after a special token is tokenised as it would be alone, so every prompt gets the ids that generation gives it.
    """
    markers = marker_pattern(conversation.render.tokenizer)
    ends = tuple(conversation.render.ends)
    branches: list[Passage] = []
    whole = ""
    characters = 0
    for number, turn in enumerate(turns):
        prompt = conversation.prompt(turn)
        shared = len(whole) if prompt.startswith(whole) else common_length(whole, prompt)
        if shared < len(whole):
            conversation.check_shown(turns[number - 1])
        elif branches and not whole.endswith(ends):  # Some templates end a turn only with the next one's marker.
            closing = next((end for end in ends if prompt.startswith(end, shared)), "")
            last = branches.pop()
            ((start, stop),) = last.spans
            branches.append(last._replace(text=last.text + closing, spans=[(start, stop + len(closing))]))
        offset = _offset(markers, prompt, shared, branches[-1]) if branches else 0
        whole = prompt + conversation.target(turn, prompt)
        characters += len(whole) - offset
        check_text(characters)
        branches.append(Passage(whole[offset:], [(len(prompt) - offset, len(whole) - offset)], False, True, (), offset))
    conversation.check_shown(turns[-1])
    return branches


def _offset(markers: re.Pattern[str], prompt: str, shared: int, before: Passage) -> int:
    """Return where the last special token starts that a prompt shares with the prompt of the turn `before`.

    That turn's own text is tokenised again, since its first token may now span the end of its prompt.
    """
    stop = min(shared, before.offset + before.spans[0][0])
    for start in (before.offset, 0):
        if found := [marker.start() for marker in markers.finditer(prompt, start, stop)]:
            return found[-1]
    return 0


def as_one_text(passage: Passage) -> Passage:
    """Return a response's turns as one sequence, whose earlier turns keep their ids as they do in an episode."""
    text = passage.text
    spans = list(passage.spans)
    for branch in passage.branches:
        whole = text[: branch.offset] + branch.text
        if not whole.startswith(text):
            raise ConfigError(
                "has a response of several turns, whose earlier ones the chat template rewrites, but the method needs "
                "it as one sequence. Move all but its last turn into the prompt, or set data.template."
            )
        text = whole
        spans += [(branch.offset + start, branch.offset + stop) for start, stop in branch.spans]
    return passage._replace(text=text, spans=spans, branches=())
