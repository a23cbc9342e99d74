"""This module holds what the server knows of one key: its policy, its conversations and its stored responses."""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jaxrl_llm.data.chat_templates import Renderer
from jaxrl_llm.data.conversations import Message
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.sampler.requests import Policy, Request
from jaxrl_llm.serving.api_errors import ApiError, Json, unsupported
from jaxrl_llm.serving.bounded_store import BoundedStore
from jaxrl_llm.serving.generations import Choice, Generation
from jaxrl_llm.serving.histories import Histories
from jaxrl_llm.serving.replies import Reply, ReplyReader
from jaxrl_llm.serving.request_images import ImageReader
from jaxrl_llm.serving.stored_conversations import StoredConversation

MAX_STORED_BYTES = 64 << 20  # A session that does not record keeps this much of histories, and as much of responses.


class Exchange(NamedTuple):
    """One completion, and the request that it answered.

    Attributes:
        model: The model's name in the request.
        messages: The request's messages, normalised. A plain prompt is one user message.
        reply: The assistant message that was returned. Its calls have ids, and dicts as their arguments.
        text: The policy's turn as rewards read it.
        ids: The request's tokens.
        tokens: The sampled tokens.
    """

    model: str
    messages: list[Message]
    reply: Message
    text: str
    ids: list[int]
    tokens: list[int]


class ChatPrompt(NamedTuple):
    """A conversation to reply to, from either of the APIs.

    Attributes:
        messages: The normalised messages.
        tools: The tools' schemas, as chat templates take them.
        template_args: The request's own variables for the chat template.
        may_call: Whether calls are looked for in the reply. The policy sees the tools in either case.
        one_call: Whether only the reply's first call is returned.
    """

    messages: list[Message]
    tools: list[Json]
    template_args: Json
    may_call: bool
    one_call: bool


class Session:
    """One client's view of a policy. Sessions share no state.

    Args:
        policy: The source of tokens.
        render: The model's renderer, which must have the model's `stop_ids`.
        models: The names that a request may give as its model. If there are none, any name will do.
        context: The model's context. A prompt far beyond it is refused before it is all tokenised.
        template_args: Variables for the chat template, which a request's own override.
        record: Whether to keep `exchanges`, and to forget no history.
        stop: Stop strings that every request has, besides its own.

    Attributes:
        exchanges: Each completion that yielded tokens, in the order in which they started. A stream that its client
            left early is included, and a plain request that its client abandoned is not.
        responses: The conversation through each response of the Responses API, by the response's id.
        images: What decodes a request's images, which `chat` takes only once they are decoded.
    """

    def __init__(
        self,
        policy: Policy,
        render: Renderer,
        models: Sequence[str],
        context: int,
        template_args: Mapping[str, object] | None = None,
        record: bool = False,
        stop: Sequence[str] = (),
    ) -> None:
        max_bytes = math.inf if record else MAX_STORED_BYTES
        self.render = render
        self.models = list(models)
        self.exchanges: list[Exchange] = []
        self.responses: BoundedStore[StoredConversation] = BoundedStore(max_bytes)
        self.images = ImageReader(render.vision)
        self._policy = policy
        self._template_args = dict(template_args or {})
        self._record = record
        self._stop = tuple(stop)
        self._histories = Histories(render, context, max_bytes)
        self._numbers = itertools.count()
        self._recorded: list[int] = []  # This has the number of each exchange's request.
        self._running: dict[int, Generation] = {}

    def check_model(self, name: str) -> None:
        """Raise the API's 404 unless requests may use this name."""
        if self.models and name not in self.models:
            message = f"The model {name!r} does not exist. {suggest(name, self.models)}"
            raise ApiError(message, "model", status=404, code="model_not_found")

    def chat(self, prompt: ChatPrompt, settings: Request, n: int = 1) -> Generation:
        """Return the generation of `n` replies to a conversation. `settings` is a request that lacks only its ids."""
        self.check_model(settings.role)
        if not self.render.tokenizer.chat_template:
            raise ApiError("The model has no chat template. Send it plain text, at /v1/completions.", "messages")
        if "tool_calls" in prompt.messages[-1]:
            raise ApiError("The last of the messages has tool calls. Add a result for each call.", "messages")
        messages = _with_tool_names(prompt.messages)
        arguments = self._template_args | prompt.template_args | ({"tools": prompt.tools} if prompt.tools else {})
        template = self.render.template_for(arguments).text
        if "reasoning_effort" in prompt.template_args and "reasoning_effort" not in template:
            raise unsupported("reasoning_effort", "The model's chat template has no such setting, so leave it out.")
        try:
            ids = self._histories.chat_ids(messages, arguments)
        except ConfigError as error:
            raise ApiError(f"The conversation cannot be rendered: {error}", "messages") from None
        functions = [tool["function"] for tool in prompt.tools if prompt.may_call]
        schemas = {function["name"]: function.get("parameters") or {} for function in functions}
        request = self._request(ids, settings)
        reader = ReplyReader(self.render, ids, request.stop, schemas, prompt.one_call)

        def remember(reply: Reply, tokens: list[int]) -> None:
            self._histories.add(messages, arguments, reply, ids + tokens)

        return self._generation(request, n, reader, messages, remember)

    def complete(self, text: str, settings: Request, n: int = 1) -> Generation:
        """Return the generation of `n` continuations of plain text."""
        self.check_model(settings.role)
        request = self._request(self._histories.text_ids(text), settings)
        reader = ReplyReader(self.render, request.ids, request.stop, plain=True)
        return self._generation(request, n, reader, [{"role": "user", "content": text}])

    def end(self) -> None:
        """Cancel the completions in progress. When this returns, `exchanges` is complete."""
        for generation in list(self._running.values()):
            generation.end()

    def _request(self, ids: list[int], settings: Request) -> Request:
        if not ids:
            raise ApiError("The prompt has no tokens. Give the model some text to continue.")
        return settings._replace(ids=ids, stop=settings.stop + self._stop)

    def _generation(
        self,
        request: Request,
        n: int,
        reader: ReplyReader,
        messages: list[Message],
        remember: Callable[[Reply, list[int]], None] | None = None,
    ) -> Generation:
        """Return a generation whose replies are passed to `remember`, and recorded, when it ends."""
        number = next(self._numbers)

        def on_end(choices: list[Choice]) -> None:
            del self._running[number]
            for choice in choices:
                assert choice.reply is not None
                reply = choice.reply
                if remember:
                    remember(reply, choice.tokens)
                if self._record:
                    place = bisect.bisect(self._recorded, number)
                    exchange = Exchange(request.role, messages, reply.message, reply.text, request.ids, choice.tokens)
                    self._recorded.insert(place, number)
                    self.exchanges.insert(place, exchange)

        self._running[number] = Generation(self._policy, request, n, reader, on_end)
        return self._running[number]


def _with_tool_names(messages: list[Message]) -> list[Message]:
    """Return the messages with each tool result named after its call, since some templates show that name."""
    names: dict[object, str] = {}
    named = []
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        name = names.get(message.get("tool_call_id"))
        named.append(message | {"name": name} if name else message)
    return named
