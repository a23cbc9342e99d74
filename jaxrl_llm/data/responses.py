"""A row's response as a passage: as generation would write it, or as a finished conversation."""

from jaxrl_llm.data.cells import common_length
from jaxrl_llm.data.chat import Prompt, Renderer
from jaxrl_llm.data.conversations import Message, is_trained
from jaxrl_llm.data.forms import Unusable
from jaxrl_llm.data.limits import check_text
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
    """Return one text for each run of turns in which every prompt continues the turn before it."""
    texts: list[tuple[str, list[tuple[int, int]], int]] = []  # Each has its spans and its last turn.
    ends = tuple(conversation.render.ends)
    characters = 0
    for turn in turns:
        prompt = conversation.prompt(turn)
        spans: list[tuple[int, int]] = []
        if texts and prompt.startswith(texts[-1][0]):
            earlier, spans, _ = texts.pop()
            characters -= len(earlier)
            if not earlier.endswith(ends):  # Some templates end a turn only with the next one's marker.
                closing = next((end for end in ends if prompt.startswith(end, len(earlier))), "")
                spans[-1] = (spans[-1][0], len(earlier) + len(closing))
        text = prompt + conversation.target(turn, prompt)
        characters += len(text)
        check_text(characters)
        texts.append((text, [*spans, (len(prompt), len(text))], turn))
    for _, _, last_turn in texts:
        conversation.check_shown(last_turn)
    return [Passage(text, spans, False, True) for text, spans, _ in texts]
