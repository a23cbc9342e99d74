"""This module checks a request's body, and holds the parameters that the APIs have in common.

A parameter that is neither implemented nor known to be harmless is refused, since it might change the result.
"""

import json
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, ClassVar, Self

import pydantic
import pydantic_core
from pydantic import Field

from jaxrl_llm.data.conversations import Message, with_content
from jaxrl_llm.sampler.requests import Request
from jaxrl_llm.serving.api_errors import ApiError, Json, unsupported
from jaxrl_llm.serving.request_images import SentImage
from jaxrl_llm.serving.sessions import ChatPrompt

type Emit = Callable[[Json | str], Awaitable[None]]  # This sends one event of a stream.

MAX_CHOICES = 128
MAX_MESSAGES = 10_000  # Checking more would hold up every other client.
MAX_STOPS = 16
MAX_STOP_CHARS = 256

_HARMLESS = frozenset(
    {
        "client_metadata",
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "stream_options",
        "user",
    }
)
# These are arguments of transformers' `apply_chat_template`, or variables that it sets itself.
_RESERVED_VARIABLES = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversation",
        "messages",
        "return_assistant_tokens_mask",
        "tokenize",
        "tools",
    }
)
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")
_IMAGE_PARTS = ("image_url", "input_image")
_ROLES_WITH_IMAGES = ("user", "tool")


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


class Checked(pydantic.BaseModel):
    """An object in a request. No type is converted to another, and a null is the same as an absent field."""

    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def read(cls, fields: object, *place: str | int) -> Self:
        """Return the checked object, or raise the API's 400. `place` is the object's path in the request."""
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            fault = error.errors(include_input=False)[0]
            path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in (*place, *fault["loc"]))
            param = path.removeprefix(".")
            reason = "Input should be an object" if fault["type"] == "model_type" else fault["msg"]
            raise ApiError(f"{param} is not valid. {reason}.", param) from None


def _as_url_object(value: object) -> object:
    return {"url": value} if isinstance(value, str) else value


class _ImageUrl(Checked):
    url: str
    detail: str = "auto"


class Part(Checked):
    """A part of a message's content. The Responses API gives an image's URL as text, with its `detail` beside it."""

    type: str
    text: str | None = None
    image_url: Annotated[_ImageUrl | None, pydantic.BeforeValidator(_as_url_object)] = None
    detail: str = "auto"

    def image(self, param: str) -> SentImage:
        """Return the image of an image part. `param` is the part's path in the request."""
        if self.image_url is None:
            raise ApiError(f"{param} has no image_url. Give it the image as a data: URL.", param)
        if "low" in (self.detail, self.image_url.detail):
            raise unsupported(param, "Its detail is 'low', but the model sets the resolution. Send a smaller image.")
        return SentImage(self.image_url.url, param)


Content = Annotated[list[Part], pydantic.BeforeValidator(_as_parts)]


class Function(Checked):
    """A tool's schema. It is only checked: the chat template gets the client's own object, with its order of keys."""

    name: str = Field(min_length=1)
    description: str = ""
    parameters: Json = {}


class Parameters(Checked):
    """The parameters of every API that generates text."""

    # These parameters are not implemented, so each is accepted only with the values that have no effect.
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {
        "frequency_penalty": (0,),
        "logit_bias": ({},),
        "min_p": (0,),
        "presence_penalty": (0,),
        "repetition_penalty": (1,),
        "top_logprobs": (0,),
    }

    model: str = Field(max_length=1024)
    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Annotated[
        list[Annotated[str, Field(max_length=MAX_STOP_CHARS)]],
        Field(max_length=MAX_STOPS),
        pydantic.BeforeValidator(_as_list),
    ] = []

    @classmethod
    def of_body(cls, body: Json) -> Self:
        """Return a request's parameters, or raise the API's 400."""
        for name, value in body.items():
            is_known = name in cls.model_fields or name in _HARMLESS or value in cls.neutral.get(name, ())
            if value is not None and not is_known:
                raise unsupported(name)
        return cls.read(body)

    def settings(self, max_tokens: int | None) -> Request:
        """Return the request for the policy, without its ids."""
        greedy = self.top_p == 0  # Only the likeliest token is left.
        return Request(
            ids=[],
            max_tokens=max_tokens,
            stop=tuple(filter(None, self.stop)),
            temperature=0.0 if greedy else self.temperature,
            top_p=None if greedy else self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            role=self.model,
            streamed=self.stream,
        )


class ConversationParameters(Parameters):
    """The parameters of the two APIs that take a conversation."""

    tools: list[Json] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}

    def prompt(self, messages: list[Message], functions: list[Json], effort: str | None) -> ChatPrompt:
        """Return the prompt for normalised messages, the tools' bare schemas, and the effort of reasoning."""
        if self.tool_choice not in ("auto", "none"):
            raise unsupported("tool_choice", "A call cannot be forced, so set it to 'auto' or 'none'.")
        for name in self.chat_template_kwargs.keys() & _RESERVED_VARIABLES:
            raise unsupported(f"chat_template_kwargs.{name}")
        schemas = [
            {key: value for key, value in function.items() if key != "strict" and value is not None}
            for function in functions
        ]
        return ChatPrompt(
            messages,
            tools=[{"type": "function", "function": schema} for schema in schemas],
            template_args=self.chat_template_kwargs | ({"reasoning_effort": effort} if effort else {}),
            may_call=self.tool_choice == "auto",
            one_call=not self.parallel_tool_calls,
        )


class StreamOptions(Checked):
    """The options of a stream of chat or text completions."""

    include_usage: bool = False


def json_object(text: str | bytes, what: str, param: str | None = None) -> Json:
    """Return the object that JSON text spells. Lone surrogates, NaN and very deep nesting are refused."""
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(f"{what} is not valid JSON: {error}.", param) from None
    if not isinstance(value, dict):
        raise ApiError(f"{what} must be a JSON object.", param)
    return value


def message_of(role: str, parts: list[Part], param: str) -> Message:
    """Return a message with this content, whose images are not yet decoded. `param` is the content's path."""
    texts: list[list[str]] = [[]]  # These are the texts before, between and after the images.
    images = []
    for number, part in enumerate(parts):
        place = f"{param}[{number}]"
        if part.type in _IMAGE_PARTS:
            if role not in _ROLES_WITH_IMAGES:
                raise unsupported(place, "Only a user's message or a tool's result may have an image.")
            images.append(part.image(place))
            texts.append([])
        elif part.type not in _TEXT_PARTS:
            raise unsupported(place, f"Its type is {part.type!r}, but the server takes only text and images.")
        elif part.text is None:
            raise ApiError(f"{place} has no text.", f"{place}.text")
        else:
            texts[-1].append(part.text)
    return with_content({"role": role}, ["".join(text) for text in texts], images)


def read_call(identifier: str, name: str, arguments: str, param: str) -> Message:
    """Return the normalised form of a call that a client sent. `param` is the path of its arguments."""
    function = {"name": name, "arguments": json_object(arguments.strip() or "{}", param, param)}
    return {"id": identifier, "type": "function", "function": function}


def arguments_text(call: Message) -> str:
    """Return a normalised call's arguments as the JSON text that a client gets."""
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


def check_function_type(tool: Json, number: int) -> None:
    """Refuse a tool that is not a function, such as one that OpenAI runs on its own servers."""
    if tool.get("type") != "function":
        raise unsupported(f"tools[{number}].type", "Every tool must have the type 'function'.")
