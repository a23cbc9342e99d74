"""A judge behind any OpenAI-compatible server, called through the official `openai` client.

Servers differ in the fields that they accept and in whether their model thinks, so an `Endpoint` first probes its
server with a few short requests. A server may echo the API key, so the key is redacted from every reply, error message
and log record.
"""

import asyncio
import collections
import dataclasses
import functools
import json
import logging
import math
import os
import re
import urllib.parse
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from jaxrl_llm.errors import ConfigError, RewardError, printable, summary
from jaxrl_llm.rewards.judges.judge import (
    THINKING_TOKENS,
    UNREADABLE,
    Conversation,
    Judge,
    Reply,
    Token,
    label_from_text,
    label_probabilities,
)
from jaxrl_llm.runtime.waiting import waiting_for

Json = dict[str, Any]  # A JSON object of a request or a reply.
Client = Any  # An `openai.AsyncOpenAI`. The package is optional.

# This many consecutive characters of a key give it away. A shorter key is a placeholder, such as local servers accept.
_KEY_FRAGMENT = 8
_CLIENT_LOGGERS = ("openai", "httpx", "httpcore")
_CONNECT_SECONDS = 10.0
_MAX_RETRY_WAIT_SECONDS = 120.0  # The longest wait before a retry that the client grants a server.
_NEVER_SENT = ("ConnectTimeout", "PoolTimeout")  # These are matched by name, since the client picks its HTTP library.
_INVALID_REQUEST = (400, 422)
_REFUSED = (*_INVALID_REQUEST, 413)  # Once the probe has passed, these mean that the question's own text was refused.
_FATAL = (401, 402, 403, 404, 410)  # The key, the account or the model is gone, and no retry can help.
_NO_QUOTA = re.compile(r"""["'](?:insufficient_quota|billing_hard_limit_reached|billing_not_active)["']""")
_NO_THINKING = {"enable_thinking": False}  # The chat template variable that vLLM, SGLang and llama.cpp pass on.
_PROBE = [{"role": "user", "content": "Reply with yes alone."}]


class _Outcome(NamedTuple):
    """The outcome of one request, after its retries. Nothing in it holds the key."""

    text: str | None = None
    tokens: Sequence[Token] = ()
    note: str = ""
    status: int | None = None  # The HTTP status, if it was an error.
    problem: str = ""  # What went wrong, as words that follow "The judge".
    thought: bool = False  # Whether the model thought before it replied.
    out_of_quota: bool = False

    @property
    def is_fatal(self) -> bool:
        """Return whether every later request would fail too."""
        return self.out_of_quota or self.status in _FATAL

    @property
    def is_busy(self) -> bool:
        """Return whether this is a rate limit or a server error, which a retry may cure."""
        return (self.status == 429 and not self.is_fatal) or (self.status or 0) >= 500


class _Capabilities(NamedTuple):
    """What the probe found out about a server."""

    reasoning_api: bool  # Whether it takes `max_completion_tokens` and no temperature, as OpenAI's reasoning models do.
    logprobs: int  # The number of top log-probs that it gives for each token.
    thinks: bool  # Whether a reply needs room for thinking.
    can_skip_thinking: bool  # Whether thinking can be switched off, as it then is for a label.


@dataclasses.dataclass(frozen=True)
class Endpoint(Judge):
    """A judge behind an OpenAI-compatible server.

    A request that still fails after its retries gives None, noted "timeout", "refused", "rate_limited" or "failed".
    If the server rejects the key, no longer has the model or has no quota left, the judge raises `RewardError`.

    Attributes:
        url: The part of the address before `/chat/completions`. It is required. Redirects are not followed.
        model: The server's name for the model. It is required.
        api_key_env: The environment variable that holds the API key. Without one, no key is sent.
        concurrency: The most requests in flight, for each reward on each host.
        retries: How often to retry after a time-out, a lost connection, a rate limit or a server error.
            `Retry-After` is obeyed.
        timeout: The seconds that one attempt waits for the server. A server that keeps sending a few bytes is cut off
            after `timeout + retries * (timeout + 120)`.
        label_tokens: The token limit of a reply that should be a bare label.
        thinking_tokens: The tokens added to each reply's limit, if the model turns out to think first.
        body: More fields for each request, such as `{chat_template_kwargs: {enable_thinking: false}}`.
    """

    url: str = ""
    model: str = ""
    _: dataclasses.KW_ONLY
    api_key_env: str | None = None
    concurrency: int = 16
    retries: int = 4
    timeout: float = 120.0
    label_tokens: int = 16
    thinking_tokens: int = THINKING_TOKENS
    body: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_url(self.url)
        key = _read_key(self.api_key_env)
        saved = {"url": urllib.parse.unquote(self.url), "model": str(self.model), "body": _body_as_json(self.body)}
        for name, text in saved.items():
            if len(key) >= _KEY_FRAGMENT and key in text:
                raise ConfigError(f"{name} holds the key, and would be saved with the run. Take the key out of it.")
        if not (isinstance(self.model, str) and self.model):
            raise ConfigError(f"model is {self.model!r}. It must be the server's name for the model.")
        if not 0 < self.timeout < math.inf:
            raise ConfigError(f"timeout is {self.timeout!r}. It must be a positive number of seconds.")
        for name, minimum in {"concurrency": 1, "retries": 0, "label_tokens": 1, "thinking_tokens": 0}.items():
            value = getattr(self, name)
            if not value >= minimum:
                raise ConfigError(f"{name} is {value!r}. It must be {minimum} or more.")

    def check(self) -> None:
        """Try the URL, the key and the model with a few short requests. The judge's first use does so too."""
        _ = self._capabilities

    def write(
        self,
        conversations: Sequence[Conversation],
        *,
        max_new_tokens: int = 512,
        temperature: float = 0.0,
        top_p: float = 1.0,
        draw: int = 0,
    ) -> list[Reply]:
        """Return the text of each next turn. `draw` is not sent, since the server draws its own samples."""
        server = self._capabilities
        limit = max_new_tokens + (self.thinking_tokens if server.thinks else 0)
        fields = _request_fields(server.reasoning_api, limit, temperature, top_p)
        return [Reply(outcome.text, outcome.note) for outcome in self._ask(conversations, fields)]

    def chances(self, conversations: Sequence[Conversation], labels: Sequence[str]) -> list[Reply]:
        """Return each label's probability from the server's log-probs, or else 1 for the label that it wrote.

        A reply that is not a label is unreadable, whatever small probabilities the labels had.
        """
        server = self._capabilities
        thinks = server.thinks and not server.can_skip_thinking

        def read(outcome: _Outcome) -> Reply:
            if outcome.text is None:
                return Reply(None, outcome.note)
            if thinks and outcome.note == "cut" and "</think>" not in outcome.text:
                return UNREADABLE  # Unfinished thinking may begin with "Yes, ...", and so look like a label.
            one_hot = label_from_text(outcome.text, labels)
            if one_hot is None:
                return UNREADABLE
            probabilities = label_probabilities(outcome.tokens, labels)
            agrees_with_text = probabilities and probabilities[one_hot.index(1.0)] > 0
            return Reply(probabilities if agrees_with_text else one_hot)

        limit = self.label_tokens + (self.thinking_tokens if thinks else 0)
        fields = _request_fields(server.reasoning_api, limit, logprobs=server.logprobs)
        if server.can_skip_thinking:
            fields |= self._fields_without_thinking()
        return list(map(read, self._ask(conversations, fields)))

    @functools.cached_property
    def _capabilities(self) -> _Capabilities:
        """Probe the server, and raise `ConfigError` if it cannot serve as a judge."""
        reasoning_api = False
        outcome = self._probe(reasoning_api=False)
        if outcome.status in _INVALID_REQUEST:
            second_try = self._probe(reasoning_api=True)
            if not second_try.problem:
                outcome = second_try
                reasoning_api = True
        if outcome.problem:
            raise ConfigError(f"The judge at {self.url} {outcome.problem}. {self._advice(outcome)}")

        thinks = outcome.thought
        can_skip = False
        if outcome.note == "cut":  # The model either thinks, with or without tags, or only says more than was asked.
            if "enable_thinking" not in str(self.body):
                direct = self._probe(reasoning_api, skip_thinking=True)
                can_skip = direct.text is not None and not direct.thought and direct.note != "cut"
            longer = self._probe(reasoning_api, extra_tokens=self.thinking_tokens)
            if longer.problem:
                raise ConfigError(
                    f"The judge at {self.url} needs room to think, but with that room it {longer.problem}. "
                    f"Lower thinking_tokens (now {self.thinking_tokens}), or raise timeout."
                )
            thinks = thinks or can_skip or longer.thought

        extra_tokens = self.thinking_tokens if thinks and not can_skip else 0
        for logprobs in (20, 5):
            if self._probe(reasoning_api, logprobs, extra_tokens, can_skip).tokens:
                return _Capabilities(reasoning_api, logprobs, thinks, can_skip)
        return _Capabilities(reasoning_api, 0, thinks, can_skip)

    def _probe(
        self, reasoning_api: bool, logprobs: int = 0, extra_tokens: int = 0, skip_thinking: bool = False
    ) -> _Outcome:
        """Send one trivial question. It is retried only if the server is busy, so that a wrong URL fails at once."""
        fields = _request_fields(reasoning_api, max(self.label_tokens, 16) + extra_tokens, logprobs=logprobs)
        if skip_thinking:
            fields |= self._fields_without_thinking()
        (outcome,) = self._send([_PROBE], fields, retries=0)
        if outcome.is_busy and self.retries:
            (outcome,) = self._send([_PROBE], fields, self.retries)
        return outcome

    def _fields_without_thinking(self) -> Json:
        """Return the request field that sends `body` with thinking switched off."""
        variables = dict(self.body.get("chat_template_kwargs") or {}) | _NO_THINKING
        return {"extra_body": dict(self.body) | {"chat_template_kwargs": variables}}

    def _advice(self, outcome: _Outcome) -> str:
        """Return a sentence that tells the user what to do about a failed request."""
        if outcome.out_of_quota or outcome.status == 402:
            return "The account has run out of credit or quota. Add some."
        if outcome.status in (401, 403):
            return "Check the key in api_key_env." if self.api_key_env else "Name the key's variable in api_key_env."
        if outcome.status in (*_INVALID_REQUEST, 404, 410):
            return f"Check that it serves the model {self.model!r}, and the url, which usually ends in /v1."
        if outcome.is_busy:
            return "Try again later, or raise retries."
        if outcome.note == "timeout":
            return "Check the url, which usually ends in /v1, or raise timeout."
        return "Check the url, which usually ends in /v1."

    def _ask(self, conversations: Sequence[Conversation], fields: Json) -> list[_Outcome]:
        """Send the conversations. Raise `RewardError` on a fatal failure, and warn of any other failures."""
        with waiting_for(f"the judge at {self.url}"):
            outcomes = self._send(conversations, fields, self.retries) if conversations else []
        for outcome in outcomes:
            if outcome.is_fatal:
                raise RewardError(f"The judge at {self.url} {outcome.problem}. {self._advice(outcome)}")
        problems = collections.Counter(outcome.problem for outcome in outcomes if outcome.problem)
        if problems:
            ((commonest, _),) = problems.most_common(1)
            message = "%d of %d requests to the judge failed. Most often it %s."
            logging.getLogger(__name__).warning(message, problems.total(), len(outcomes), commonest)
        return outcomes

    def _send(self, conversations: Sequence[Conversation], fields: Json, retries: int) -> list[_Outcome]:
        """Send the conversations concurrently. After a fatal failure, those not yet sent get that failure too."""

        async def send_all() -> list[_Outcome]:
            slots = asyncio.Semaphore(self.concurrency)
            fatal: list[_Outcome] = []

            async def send_one(conversation: Conversation) -> _Outcome:
                async with slots:
                    outcome = fatal[0] if fatal else await self._request(client, conversation, fields)
                    if outcome.is_fatal:
                        fatal.append(outcome)
                    return outcome

            async with self._client(retries) as client:
                return await asyncio.gather(*map(send_one, conversations))

        if _has_running_event_loop():  # A notebook's thread already runs a loop, and cannot start a second.
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(asyncio.run, send_all()).result()
        return asyncio.run(send_all())

    def _client(self, retries: int) -> Client:
        """Return a client that sends none of the settings that the environment holds for OpenAI's own servers."""
        try:
            import openai
        except ImportError:
            raise ConfigError("A judge with a url needs the openai package: pip install 'jaxrl-llm[judge]'.") from None
        custom_headers = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
        omitted = [line.partition(":")[0].strip() for line in custom_headers]
        omitted += ["OpenAI-Organization", "OpenAI-Project"]
        headers: dict[str, Any] = {name: openai.Omit() for name in omitted if name and name.lower() != "authorization"}
        key = _read_key(self.api_key_env) or "none"
        # The limits on connecting end before a request's deadline, so that the two time-outs can be told apart.
        timeout = openai.Timeout(self.timeout, connect=min(self.timeout / 2, _CONNECT_SECONDS), pool=self.timeout / 2)
        client = openai.AsyncOpenAI(
            base_url=self.url,
            api_key=key,
            max_retries=retries,
            timeout=timeout,
            default_headers=headers | {"Authorization": f"Bearer {key}"},
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),
        )
        _redact_client_logs(self.api_key_env)
        return client

    async def _request(self, client: Client, conversation: Conversation, fields: Json) -> _Outcome:
        """Send one conversation. The client's errors end here, because they hold the request and the server's reply."""
        import openai

        # The client's own limit is on silence, which a server that keeps sending a few bytes never reaches.
        deadline = self.timeout + client.max_retries * (self.timeout + _MAX_RETRY_WAIT_SECONDS)
        try:
            async with asyncio.timeout(deadline):
                response = await client.chat.completions.with_raw_response.create(
                    model=self.model,
                    messages=conversation,
                    extra_headers={} if self.api_key_env else {"Authorization": openai.Omit()},
                    **{"extra_body": self.body} | fields,
                )
        except (TimeoutError, openai.APITimeoutError) as error:
            if type(error.__cause__).__name__ in _NEVER_SENT:  # The server never saw the question.
                return _Outcome(note="failed", problem="could not be reached (no connection was made in time)")
            return _Outcome(note="timeout", problem=f"did not answer within {self.timeout:g} s")
        except openai.APIStatusError as error:
            return self._read_error(error.status_code, error.response.text)
        except (openai.OpenAIError, UnicodeError) as error:
            cause = self._excerpt(summary(error.__cause__ or error))
            return _Outcome(note="failed", problem=f"could not be reached ({cause})")
        return self._read_completion(response.content)

    def _read_completion(self, body: bytes) -> _Outcome:
        """Return the outcome of a successful request, whose body may still be anything."""
        try:
            reply = json.loads(body)
            choice = reply["choices"][0]
            text = choice["message"].get("content") or ""
            was_cut = choice.get("finish_reason") == "length"
            if isinstance(text, str):
                return _Outcome(
                    text=_redact(text, self.api_key_env),
                    tokens=_read_tokens(choice),
                    note="cut" if was_cut else "",
                    thought=_shows_thinking(reply, text, was_cut),
                )
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            pass
        return _Outcome(note="failed", problem="answered with something other than a chat completion")

    def _read_error(self, status: int, body: str) -> _Outcome:
        """Return the outcome of a request that got an error status."""
        problem = f"answered with status {status}"
        # The rejection of a key often quotes the key's first and last characters, so its text is not shown.
        excerpt = "" if status in (401, 403) else self._excerpt(body)
        if excerpt:
            problem += f" ({excerpt})"
        if status == 429:
            note = "rate_limited"
        elif status in _REFUSED:
            note = "refused"
        else:
            note = "failed"
        out_of_quota = status in (400, 429) and bool(_NO_QUOTA.search(body[:2000]))
        return _Outcome(note=note, status=status, problem=problem, out_of_quota=out_of_quota)

    def _excerpt(self, text: str) -> str:
        """Return the start of a server's text as one printable line, without the key."""
        return printable(" ".join(_redact(text[:2000], self.api_key_env).split())[:200])


def _request_fields(
    reasoning_api: bool, limit: int, temperature: float = 0, top_p: float = 1, logprobs: int = 0
) -> Json:
    """Return a request's sampling fields, under the names that the server accepts."""
    fields: Json = {}
    if reasoning_api:
        fields["max_completion_tokens"] = limit
    else:
        fields["max_tokens"] = limit
        fields["temperature"] = temperature
        if top_p < 1:
            fields["top_p"] = top_p
    if logprobs:
        fields["logprobs"] = True
        fields["top_logprobs"] = logprobs
    return fields


def _shows_thinking(reply: Json, text: str, was_cut: bool) -> bool:
    """Return whether the model thought: in the text, in a separate field, or in tokens that produced no text."""
    message = reply["choices"][0]["message"]
    details = (reply.get("usage") or {}).get("completion_tokens_details") or {}
    in_field = message.get("reasoning_content") or message.get("reasoning") or details.get("reasoning_tokens")
    return bool(in_field) or "<think>" in text or "</think>" in text or (was_cut and not text.strip())


def _read_tokens(choice: Json) -> list[Token]:
    """Return a reply's tokens with their top log-probs, or an empty list if any of them is missing or malformed."""
    tokens = []
    try:
        for entry in choice["logprobs"]["content"]:
            top_logprobs = {option["token"]: float(option["logprob"]) for option in (*entry["top_logprobs"], entry)}
            if not all(isinstance(text, str) and not math.isnan(logp) for text, logp in top_logprobs.items()):
                return []
            tokens.append(Token(entry["token"], top_logprobs))
    except (ValueError, LookupError, TypeError, OverflowError):
        return []
    return tokens


def _has_running_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _body_as_json(body: Json) -> str:
    try:
        return json.dumps(dict(body), allow_nan=False)
    except (TypeError, ValueError):
        raise ConfigError("body must be a mapping that JSON can hold, such as {reasoning_effort: low}.") from None


def _check_url(url: str) -> None:
    """Raise `ConfigError` unless this is a plain HTTP address. No message repeats the URL, which may hold a secret."""
    if not _is_http_url(url):
        raise ConfigError("url must be the server's address, such as http://localhost:8000/v1. There is no default.")
    if "?" in url or "#" in url or "@" in urllib.parse.urlsplit(url).netloc:
        raise ConfigError(
            "url holds a user name, a password or a query, which would be saved with the run. Leave that out, and "
            "name the key's variable in api_key_env."
        )


def _is_http_url(url: object) -> bool:
    if not isinstance(url, str) or not url.isprintable() or " " in url:
        return False
    try:
        parts = urllib.parse.urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _read_key(variable: str | None) -> str:
    """Return the API key in an environment variable, or "" if no variable is named.

    No message repeats the variable's name, because the user may have given the key itself in its place.
    """
    if variable is None:
        return ""
    key = os.environ.get(variable, "").strip()
    if not key:
        raise ConfigError(
            "api_key_env names an environment variable that is not set. Export the key, and give the variable's name."
        )
    if not re.fullmatch(r"[!-~]+", key):
        raise ConfigError(
            "api_key_env names a variable that holds spaces or characters outside ASCII, which no API key has. "
            "Set the variable to the key alone."
        )
    return key


def _redact(text: str, variable: str | None) -> str:
    """Return the text with asterisks in place of the key in `variable`, and of any sizeable fragment of that key."""
    key = os.environ.get(variable, "").strip() if variable else ""
    fragments = {key[start : start + _KEY_FRAGMENT] for start in range(len(key) - _KEY_FRAGMENT + 1)}
    present = [re.escape(fragment) for fragment in fragments if fragment in text]
    if not present:
        return text
    characters = list(text)
    for match in re.finditer(f"(?={'|'.join(present)})", text):  # The lookahead finds overlapping fragments too.
        characters[match.start() : match.start() + _KEY_FRAGMENT] = "*" * _KEY_FRAGMENT
    return "".join(characters)


class _KeyRedactor(logging.Filter):
    """A logging filter that redacts the keys held in the environment variables `variables`."""

    def __init__(self) -> None:
        super().__init__()
        self.variables: frozenset[str] = frozenset()

    def filter(self, record: logging.LogRecord) -> bool:
        for variable in self.variables:
            message = record.getMessage()
            redacted = _redact(message, variable)
            if redacted != message:
                record.msg = redacted
                record.args = ()
        return True


_KEY_REDACTOR = _KeyRedactor()


def _redact_client_logs(variable: str | None) -> None:
    """Redact the key from the HTTP libraries' logs, which can show a server's status line and headers.

    Call this after those libraries are imported, since it filters only the loggers that exist.
    """
    if variable:
        _KEY_REDACTOR.variables |= {variable}
    for name in list(logging.root.manager.loggerDict):
        if name.startswith(_CLIENT_LOGGERS):
            logging.getLogger(name).addFilter(_KEY_REDACTOR)
