"""This module finds the text that the model must generate for each assistant turn, and the prompt that precedes it.

A trained turn must follow exactly the prompt that generation would see, and must contain all of its message's text,
reasoning and tool calls. `Conversation` raises an error if the chat template cannot render a turn that way.

During an episode, `reply_ids` and `inline_ids` give the tokens that append an observation to a response, without
changing any earlier token.
"""

import contextlib
import dataclasses
import re
import reprlib
from collections.abc import Mapping

from jaxrl_llm.data.cells import common_prefix_length
from jaxrl_llm.data.chat_templates import PLACEHOLDER, Renderer, continuing_ids, escaped, marker_pattern
from jaxrl_llm.data.conversations import BREAK, REASONING, Message, images_in, texts_around_images, with_content
from jaxrl_llm.data.image_tokens import marked_ids
from jaxrl_llm.data.readers import Tokenizer
from jaxrl_llm.data.template_adaptation import Omission, call_id
from jaxrl_llm.data.thinking_formats import GEMMA_CLOSE, GEMMA_OPEN
from jaxrl_llm.errors import ConfigError

_ELLIPSIS = " [...] "

_THINK_OPEN = "<think>"
_THINK_CLOSE = "</think>"
_INLINE_THINKING = re.compile(rf".*?{_THINK_CLOSE}\s*", re.DOTALL)
_HALF_MARKER = re.compile(r"[<\[][^<>\[\]\s]{0,64}\Z")  # Two renderings may diverge inside a special token.
_VALID_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")  # Mistral's templates reject any other id.
_MAX_OPENING_CHARS = 64  # A generation prompt is assumed to be no longer than this.
_TEMPLATE_ADVICE = "Change that turn, or set data.template."


@dataclasses.dataclass(frozen=True)
class Conversation:
    """A row's messages, ready to be rendered one assistant turn at a time.

    Attributes:
        render: The model's renderer.
        messages: All the turns, with any special tokens in their text escaped.
        arguments: The row's variables for the chat template.
        added: The number of leading turns that the row itself lacks, such as a system prompt. Errors do not count them.
    """

    render: Renderer
    messages: list[Message]
    arguments: Mapping[str, object]
    added: int = 0

    def check_shown(self, turns: int, opening: bool = True) -> None:
        """Raise `ConfigError` if the template leaves out any of the first `turns` turns.

        The template may drop an earlier turn's reasoning, or its text beside a tool call, as it does in generation.
        """
        for lost in self.render.lost(self.messages[:turns], self.arguments, opening):
            if lost.is_call:
                raise self._error(lost.turn, "leaves out one of its calls", _TEMPLATE_ADVICE)
            if not self.messages[lost.turn].get("tool_calls"):
                raise self._error(lost.turn, "leaves it out", "Give it another role, or set data.template.")

    def check_whole(self, text: str) -> None:
        """Raise `ConfigError` unless `text`, the whole rendered conversation, contains every assistant turn in full."""
        for turn, message in enumerate(self.messages):
            if message["role"] == "assistant" and not _contains_message(text, message):
                advice = "Choose a method that trains the assistant's turns, such as sft, or set data.template."
                raise self._error(turn, "leaves out its reasoning or text when all turns stand together", advice)

    def prompt(self, turn: int) -> str:
        """Return the text that the model would see in generation, just before it writes `turn`."""
        return self.render.opened(self.messages[:turn], self.arguments)

    def target(self, turn: int, prompt: str) -> str:
        """Return the text that the model must generate for a turn after its `prompt`, through the stop token."""
        message = self.messages[turn]
        if _thinking_and_answer(message)[0] and prompt.rstrip().endswith(_THINK_CLOSE):
            raise self._thinking_error(turn)
        whole = self._render_ending_with(turn, message)
        opened = prompt if whole.startswith(prompt) else self._opening_in_finished(turn, prompt)
        written = whole[len(opened) :]
        continues_prompt = whole.startswith(opened) and _contains_message(written, message)
        if not (continues_prompt and _fits_thinking(prompt, written, message)):
            written = self._assembled(turn, prompt)
        if not _contains_message(written, message):
            raise self._error(turn, "leaves out its text", _TEMPLATE_ADVICE)
        if message.get("tool_calls"):
            lost = self.render.lost(self.messages[: turn + 1], self.arguments, opening=False)
            if Omission(turn, is_call=True) in lost:
                raise self._error(turn, "leaves out one of its calls", _TEMPLATE_ADVICE)
            if not any(end in written for end in self.render.ends):  # GLM's calls end with the opening of the results.
                written += _stop_before_results(self.render, self.arguments)
        return self._cut_at_stop_token(written, message)

    def completion(self, prompt: str, text: str) -> str:
        """Return what the model must write to finish the last turn, which is the assistant's, with `text`."""
        turn = len(self.messages) - 1
        finished = self.messages[turn] | {"content": self.messages[turn]["content"] + text}
        whole = self._render_ending_with(turn, finished)
        assistant_turn = {"role": "assistant", "content": text}
        written = whole[len(prompt) :]
        if not (whole.startswith(prompt) and _contains_message(written, assistant_turn)):
            placeholder = self._render_ending_with(turn, {"role": "assistant", "content": PLACEHOLDER})
            written = text + placeholder.partition(PLACEHOLDER)[2]
        return self._cut_at_stop_token(written, assistant_turn)

    def _opening_in_finished(self, turn: int, prompt: str) -> str:
        """Return the finished conversation's text through the generation prompt of its last turn.

        This differs from `prompt` if the template renders the history differently once the turn is present. If the
        template also opens the turn differently, the result is `prompt` itself.
        """
        markers = marker_pattern(self.render.tokenizer).finditer(prompt, max(len(prompt) - _MAX_OPENING_CHARS, 0))
        # Search for the prompt's end, from its last special token or else its last 8 characters.
        ending = prompt[max((marker.start() for marker in markers), default=-8) :]
        before, opening, after = self._before_content(turn).rpartition(ending)
        previous_content = self.messages[turn - 1]["content"].strip()
        opens_last_turn = opening and len(after) <= _MAX_OPENING_CHARS and previous_content not in after
        return before + opening if opens_last_turn else prompt

    def _before_content(self, turn: int) -> str:
        """Return the text that the template writes before an assistant turn's content, when that turn is last."""
        return self._render_ending_with(turn, {"role": "assistant", "content": PLACEHOLDER}).partition(PLACEHOLDER)[0]

    def _assembled(self, turn: int, prompt: str) -> str:
        """Return a turn's text built from the row's content and the template's markers.

        This is the fallback for a template whose finished conversation does not continue the generation prompt.
        """
        message = self.messages[turn]
        inline = _inline_thinking(message["content"])
        answer = message["content"][len(inline) :]
        without_reasoning = {key: value for key, value in message.items() if key != REASONING}
        head = self._before_content(turn)
        whole = self._render_ending_with(turn, without_reasoning | {"content": PLACEHOLDER if answer.strip() else ""})
        start = common_prefix_length(whole, head)
        if start < len(head):
            start = len(_HALF_MARKER.sub("", whole[:start]))
        previous_content = self.messages[turn - 1]["content"].strip()
        if previous_content in head and previous_content not in whole[:start]:
            raise self._error(turn, "does not show where it starts", _TEMPLATE_ADVICE)
        body = whole[start:].replace(PLACEHOLDER, answer)

        reasoning = (message.get(REASONING) or "").strip()
        closing = re.search(rf"\n?{_THINK_CLOSE}\s*$", head[-32:])
        closed_reasoning = reasoning + (closing[0] if closing else f"\n{_THINK_CLOSE}\n\n")
        if prompt.rstrip().endswith(_THINK_OPEN):
            if not inline and answer.lstrip().startswith(_THINK_OPEN):  # The turn never closes its thinking.
                return _after_opening(body, prompt)
            return (closed_reasoning if reasoning or not inline else "") + _after_opening(inline, prompt) + body
        if prompt.rstrip().endswith(GEMMA_OPEN):
            return (f"{reasoning}\n" if reasoning else "") + GEMMA_CLOSE + inline + body
        is_gemma = GEMMA_CLOSE in self.render.template_for(self.arguments).text
        if reasoning and is_gemma and not prompt.rstrip().endswith(GEMMA_CLOSE):
            return f"{GEMMA_OPEN}\n{reasoning}\n{GEMMA_CLOSE}{inline}{body}"
        if reasoning and self.render.has_own_reasoning(self.arguments):
            raise self._thinking_error(turn)
        space = head[len(head.rstrip()) :] if prompt.endswith(head.rstrip()[-8:]) else ""
        return space + (f"{_THINK_OPEN}\n{closed_reasoning}" if reasoning else "") + inline + body

    def _cut_at_stop_token(self, written: str, message: Message) -> str:
        """Return a turn's text without whatever follows the stop token at which generation would end."""
        ends = tuple(self.render.ends)
        stop = max((written.rfind(end) + len(end) for end in ends if end in written), default=len(written))
        shorter = written[:stop]
        while _contains_message(shorter, message):
            written = shorter
            last = next((end for end in ends if written.endswith(end)), None)
            shorter = written.removesuffix(last or "").rstrip()
            if last is None or not shorter.endswith(ends):
                break
        return written

    def _render_ending_with(self, turn: int, message: Message) -> str:
        """Return the rendered conversation with `message` in place of `turn`, and no later turns."""
        return self.render.apply([*self.messages[:turn], message], self.arguments)

    def _thinking_error(self, turn: int) -> ConfigError:
        advice = "Turn its thinking on, as with data.template_args.enable_thinking, or remove the reasoning."
        return self._error(turn, "leaves no place for its reasoning", advice)

    def _error(self, turn: int, fault: str, advice: str) -> ConfigError:
        """Return the error for a turn that the template cannot render. The caller puts the row's location first."""
        message = self.messages[turn]
        name = f"turn {turn + 1 - self.added}" if turn >= self.added else "its system prompt"
        shown = f"role {message['role']!r}, {reprlib.repr(message['content'])}"
        return ConfigError(f"has {name} ({shown}), but the chat template {fault}. {advice}")


def _inline_thinking(content: str) -> str:
    """Return the text through its first `</think>` and the whitespace after it, or "" if it has no such tag."""
    thinking_match = _INLINE_THINKING.match(content) if _THINK_CLOSE in content else None
    return thinking_match[0] if thinking_match else ""


def _thinking_and_answer(message: Message) -> tuple[list[str], str]:
    """Return a message's reasoning, from its reasoning field and its inline `<think>` block, and its answer."""
    if _THINK_CLOSE not in message["content"] and not message.get(REASONING):  # This is the common case.
        return [], message["content"].strip()
    inline = _inline_thinking(message["content"])
    thoughts = [message.get(REASONING) or "", inline.strip().removeprefix(_THINK_OPEN).removesuffix(_THINK_CLOSE)]
    return [thought.strip() for thought in thoughts if thought.strip()], message["content"][len(inline) :].strip()


def _contains_message(text: str, message: Message) -> bool:
    """Return whether a rendering has the message's reasoning, and after that its answer."""
    thoughts, answer = _thinking_and_answer(message)
    for part in (*thoughts, answer):
        if part not in text:
            return False
        text = text[text.index(part) + len(part) :]
    return True


def _fits_thinking(prompt: str, written: str, message: Message) -> bool:
    """Return whether a turn closes any `<think>` block that its prompt opened, without opening another."""
    if not prompt.rstrip().endswith(_THINK_OPEN):
        return True
    thoughts, answer = _thinking_and_answer(message)
    tags_in_message = sum(part.count(_THINK_OPEN) for part in (*thoughts, answer))
    return _THINK_CLOSE in written and written.count(_THINK_OPEN) <= tags_in_message


def _after_opening(text: str, prompt: str) -> str:
    """Return text without the `<think>` and the space after it that the prompt has written already."""
    if not text.lstrip().startswith(_THINK_OPEN):
        return text
    return text.lstrip().removeprefix(_THINK_OPEN).removeprefix(prompt.rpartition(_THINK_OPEN)[2])


def inline_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """Return the token ids of text that continues a message. Special tokens that it spells stay ordinary text."""
    return [
        token
        for piece in _escaped_observation(tokenizer, text).split(BREAK)
        for token in continuing_ids(tokenizer, piece)
    ]


def reply_ids(
    render: Renderer,
    messages: list[Message],
    ended: bool,
    arguments: Mapping[str, object] | None = None,
    last_token: int | None = None,
) -> list[int]:
    """Return the token ids from the end of the policy's turn, through `messages`, to the start of its next turn.

    `ended` says that the policy generated its own stop token, which is then not repeated. In GLM and Gemma 4, a stop
    token of its own opens a tool's result. It is still inserted if the policy's `last_token` is another stop token.
    """
    tokenizer = render.tokenizer
    if not render.wraps:
        if images_in(messages):
            raise ConfigError(
                "An observation has an image, which only a chat template can place. Set data.template and data.chat: "
                "true, or give only text."
            )
        return inline_ids(tokenizer, "".join(f"\n{message['content']}" for message in messages) + "\n")

    replies = []
    for message in messages:
        texts = [_escaped_observation(tokenizer, text) for text in texts_around_images(message)]
        replies.append(with_content(message, texts, images_in([message])))
    writes_calls = render.template_for(arguments).call_style is not None
    results = [reply for reply in replies if reply["role"] == "tool" and writes_calls]
    for number, result in enumerate(results):
        result["name"] = _escaped_observation(tokenizer, result.get("name") or "tool")
        if not _VALID_CALL_ID.fullmatch(str(result.get("tool_call_id"))):
            result["tool_call_id"] = call_id(number)
    text = _after_policy_turn(render, replies, results, arguments)

    start, stop_token = _first_stop(render, text)
    if results and not stop_token:
        raise ConfigError(
            "The chat template does not mark where a turn ends, so a tool result cannot follow it. Set data.template."
        )
    first, *rest = text[start:].split(BREAK)
    ids = tokenizer.encode(first, add_special_tokens=False) if stop_token else continuing_ids(tokenizer, first)
    if ended and stop_token:
        stopped_otherwise = bool(results) and last_token not in (None, ids[0])
        if not stopped_otherwise or stop_token == _stop_before_user(render, arguments):
            ids = ids[1:]
    return ids + [token for piece in rest for token in marked_ids(piece) or continuing_ids(tokenizer, piece)]


def _after_policy_turn(
    render: Renderer, replies: list[Message], results: list[Message], arguments: Mapping[str, object] | None
) -> str:
    """Render the replies after a placeholder exchange, and return the text that follows the placeholder.

    The placeholder turn has a call for each of the `results`, since a template may name a result after its call.
    """

    def after(policy_turn: Message) -> str:
        exchange = [{"role": "user", "content": PLACEHOLDER}, {"role": "assistant"} | policy_turn]
        return render.apply([*exchange, *replies], arguments, opening=True).rpartition(PLACEHOLDER)[2]

    if not results:
        return after({"content": PLACEHOLDER})
    calls = [
        {
            "type": "function",
            "id": result["tool_call_id"],
            "function": {"name": result["name"], "arguments": {PLACEHOLDER: 0}},
        }
        for result in results
    ]
    content = "" if render.template_for(arguments).writes_text_after_results else PLACEHOLDER
    with contextlib.suppress(ConfigError):
        return after({"content": content, "tool_calls": calls})
    return after({"content": content, "tool_calls": calls[-1:]})  # Llama's template allows only one call.


def _first_stop(render: Renderer, text: str) -> tuple[int, str]:
    """Return the position and the text of the first stop token, or 0 and "" if there is none."""
    return min(((text.find(end), end) for end in render.ends if end in text), default=(0, ""))


def _stop_before_user(render: Renderer, arguments: Mapping[str, object] | None) -> str:
    """Return the stop token that ends an assistant turn when a user turn follows it."""
    _, stop_token = _first_stop(render, _after_policy_turn(render, [{"role": "user", "content": "?"}], [], arguments))
    return stop_token


def _stop_before_results(render: Renderer, arguments: Mapping[str, object]) -> str:
    """Return the stop token that the template writes between a turn's calls and their results, or ""."""
    if render.template_for(arguments).call_style is None:
        return ""
    results = [{"role": "tool", "name": "tool", "tool_call_id": call_id(0), "content": PLACEHOLDER[0]}]
    before_result = _after_policy_turn(render, results, results, arguments).partition(PLACEHOLDER[0])[0]
    _, stop_token = _first_stop(render, before_result)
    return stop_token


def truncate_middle(tokenizer: Tokenizer, text: str, tokens: int) -> str:
    """Return `text` shortened to about `tokens` tokens by removing its middle.

    The end is kept because it often holds a closing tag or the cause of a traceback.
    """
    max_chars = 32 * tokens  # This bound keeps a huge text from being tokenised whole.
    if len(text) <= 2 * max_chars and (len(text.encode()) <= tokens or len(inline_ids(tokenizer, text)) <= tokens):
        return text
    tail_tokens = tokens // 4
    head = inline_ids(tokenizer, text[:max_chars])[: tokens - tail_tokens]
    tail = inline_ids(tokenizer, text[-max_chars:])
    tail = tail[max(len(tail) - tail_tokens, 0) :]
    parts = [tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (head, tail)]
    return _ELLIPSIS.join(part.strip("\ufffd") for part in parts)  # A cut may fall inside a character.


def _escaped_observation(tokenizer: Tokenizer, text: str) -> str:
    """Return text in which nothing can be mistaken for a special token or for `PLACEHOLDER`."""
    return escaped(tokenizer, text).replace(PLACEHOLDER, PLACEHOLDER[0] + BREAK + PLACEHOLDER[1:])
