"""Keeping an API key out of everything that is shown, though a server may echo it.

A judge behind any OpenAI-compatible server, through the official client.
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
    readable,
    token_chances,
    written_chances,
)
from jaxrl_llm.runtime.waiting import waiting_for

PIECE = 8  # so many of a key's characters in a row give it away. A shorter key is a placeholder, as local servers take
_CLIENT_LOGGERS = ("openai", "httpx", "httpcore")


def read_key(variable: str | None) -> str:
    """Neither message repeats the variable's name: the key itself may have been given in its place."""
    if variable is None:
        return ""
    if not (key := os.environ.get(variable, "").strip()):
        raise ConfigError(
            "api_key_env names an environment variable that is not set. Export the key, and give the variable's name."
        )
    if not re.fullmatch(r"[!-~]+", key):
        raise ConfigError("api_key_env names a variable that holds spaces or characters outside ASCII. No key does.")
    return key


def redacted(text: str, variable: str | None) -> str:
    """Without the key in `variable`, or any sizeable piece of it."""
    key = os.environ.get(variable, "").strip() if variable else ""
    pieces = {key[start : start + PIECE] for start in range(len(key) - PIECE + 1)}
    if not (present := [re.escape(piece) for piece in pieces if piece in text]):
        return text
    hidden = {place for match in re.finditer(f"(?={'|'.join(present)})", text) for place in _span(match.start())}
    return "".join("*" if place in hidden else character for place, character in enumerate(text))


def _span(start: int) -> range:
    return range(start, start + PIECE)


class _Redactor(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self.variables: frozenset[str] = frozenset()

    def filter(self, record: logging.LogRecord) -> bool:
        for variable in self.variables:
            if (clean := redacted(message := record.getMessage(), variable)) != message:
                record.msg, record.args = clean, ()
        return True


_REDACTOR = _Redactor()


def guard_logs(variable: str | None) -> None:
    """The HTTP libraries log a server's status line and headers, if asked to. Call this once they are imported."""
    _REDACTOR.variables |= {variable} if variable else set()
    for name in list(logging.root.manager.loggerDict):
        if name.startswith(_CLIENT_LOGGERS):
            logging.getLogger(name).addFilter(_REDACTOR)


_CONNECT = 10.0  # seconds
_NEVER_SENT = ("ConnectTimeout", "PoolTimeout")  # by name, since the client chooses its own HTTP library
_LONGEST_WAIT = 120.0  # seconds before a retry: the most that the client grants a server
_REFUSED = (400, 422)
_BAD_REQUEST = (*_REFUSED, 413)  # Once the trial has passed, these mean that the question's own text was refused.
_SHUT_OUT = (401, 402, 403, 404, 410)  # The key, the account or the model is gone, and no retry can help.
_NO_QUOTA = re.compile(r"""["'](?:insufficient_quota|billing_hard_limit_reached|billing_not_active)["']""")
_NO_THINKING = {"enable_thinking": False}  # the template variable that vLLM, SGLang and llama.cpp pass on
_TRIAL = [{"role": "user", "content": "Reply with yes alone."}]


class _Outcome(NamedTuple):
    """Of one request, after its retries. Nothing in it holds the key."""

    text: str | None = None
    tokens: Sequence[Token] = ()
    note: str = ""
    status: int | None = None
    problem: str = ""
    thought: bool = False  # whether the model thought before it replied
    out_of_quota: bool = False

    @property
    def is_fatal(self) -> bool:
        """Whether every later request would fail too."""
        return self.out_of_quota or self.status in _SHUT_OUT


class _Dialect(NamedTuple):
    """What the server takes."""

    reasons: bool  # as OpenAI's reasoning models: another name for the limit, and no temperature
    logprobs: int  # how many it gives for each token
    thinks: bool  # whether a reply needs room for thinking
    skips_thinking: bool  # whether thinking is switched off for a label


@dataclasses.dataclass(frozen=True)
class Endpoint(Judge):
    """An OpenAI-compatible server.

    A request that fails for good gives None, noted "timeout", "refused", "rate_limited" or "failed". A server that
    rejects the key, has lost the model or has no quota left raises `RewardError`.

    Attributes:
        url: What precedes `/chat/completions`. It is required. Redirects are not followed.
        model: The server's name for it. It is required.
        api_key_env: The environment variable that holds the key. Without one, no key is sent.
        concurrency: Requests in flight, for each reward on each host.
        retries: After a time-out, a lost connection, a rate limit or a server's error. `Retry-After` is obeyed.
        timeout: Seconds that a try waits for the server. One that drips bytes is cut off after
            `timeout + retries * (timeout + 120)`.
        label_tokens: The limit of a reply that is to be a label.
        thinking_tokens: Added to each reply's limit, if the model turns out to think first.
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
        key, body = read_key(self.api_key_env), _as_json(self.body)
        for name, text in (("url", urllib.parse.unquote(self.url)), ("model", str(self.model)), ("body", body)):
            if len(key) >= PIECE and key in text:
                raise ConfigError(f"{name} holds the key, and would be saved with the run. Take the key out of it.")
        for name, valid, rule in (
            ("model", isinstance(self.model, str) and self.model, "the server's name for the model"),
            ("concurrency", self.concurrency >= 1, "1 or more"),
            ("retries", self.retries >= 0, "0 or more"),
            ("timeout", 0 < self.timeout < math.inf, "a positive number of seconds"),
            ("label_tokens", self.label_tokens >= 1, "1 or more"),
            ("thinking_tokens", self.thinking_tokens >= 0, "0 or more"),
        ):
            if not valid:
                raise ConfigError(f"{name} is {getattr(self, name)!r}. It must be {rule}.")

    def check(self) -> None:
        """Try the URL, the key and the model, with a few short requests. The first use does so too."""
        _ = self._dialect

    def write(
        self,
        conversations: Sequence[Conversation],
        *,
        max_new_tokens: int = 512,
        temperature: float = 0.0,
        top_p: float = 1.0,
        draw: int = 0,
    ) -> list[Reply]:
        limit = max_new_tokens + self.thinking_tokens * self._dialect.thinks
        fields = _fields(self._dialect.reasons, limit, temperature, top_p)
        return [Reply(outcome.text, outcome.note) for outcome in self._ask(conversations, fields)]

    def chances(self, conversations: Sequence[Conversation], labels: Sequence[str]) -> list[Reply]:
        """A reply that is no label is unreadable, whatever small chances the labels had beside it."""
        dialect = self._dialect
        thinks = dialect.thinks and not dialect.skips_thinking

        def read(outcome: _Outcome) -> Reply:
            if outcome.text is None:
                return Reply(None, outcome.note)
            if thinks and outcome.note == "cut" and "</think>" not in outcome.text:  # It may begin with "Yes, ...".
                return UNREADABLE
            if (written := written_chances(outcome.text, labels)) is None:
                return UNREADABLE
            soft = token_chances(outcome.tokens, labels)
            return readable(soft if soft and soft[written.index(1.0)] > 0 else written)

        limit = self.label_tokens + self.thinking_tokens * thinks
        fields = _fields(dialect.reasons, limit, logprobs=dialect.logprobs)
        return list(map(read, self._ask(conversations, fields | self._body(dialect.skips_thinking))))

    @functools.cached_property
    def _dialect(self) -> _Dialect:
        def trial(reasons: bool, logprobs: int = 0, room: int = 0, skip_thinking: bool = False) -> _Outcome:
            fields = _fields(reasons, max(self.label_tokens, 16) + room, logprobs=logprobs) | self._body(skip_thinking)
            (outcome,) = self._send([_TRIAL], fields, retries=0)
            busy = (outcome.status == 429 and not outcome.is_fatal) or (outcome.status or 0) >= 500
            return self._send([_TRIAL], fields, self.retries)[0] if busy and self.retries else outcome

        outcome, reasons = trial(False), False
        if outcome.status in _REFUSED and not (other := trial(True)).problem:
            outcome, reasons = other, True
        if outcome.problem:
            raise ConfigError(f"The judge at {self.url} {outcome.problem}. {self._advice(outcome)}")

        thinks, skips = outcome.thought, False
        if outcome.note == "cut":  # It either thinks, with or without tags, or only says more than it was asked to.
            if "enable_thinking" not in str(self.body):
                plain = trial(reasons, skip_thinking=True)
                skips = plain.text is not None and not plain.thought and plain.note != "cut"
            if (roomy := trial(reasons, room=self.thinking_tokens)).problem:
                raise ConfigError(
                    f"The judge at {self.url} needs room to think, but with that it {roomy.problem}. "
                    f"Lower thinking_tokens (now {self.thinking_tokens}), or raise timeout."
                )
            thinks = thinks or skips or roomy.thought
        room = self.thinking_tokens * (thinks and not skips)
        logprobs = next((count for count in (20, 5) if trial(reasons, count, room, skips).tokens), 0)
        return _Dialect(reasons, logprobs, thinks, skips)

    def _body(self, skip_thinking: bool) -> dict[str, Any]:
        """Return the request's field that replaces `body`, if thinking is to be switched off."""
        if not skip_thinking:
            return {}
        variables = dict(self.body.get("chat_template_kwargs") or {}) | _NO_THINKING
        return {"extra_body": dict(self.body) | {"chat_template_kwargs": variables}}

    def _advice(self, outcome: _Outcome) -> str:
        if outcome.out_of_quota or outcome.status == 402:
            return "The account has run out of credit or quota. Add some."
        if outcome.status in (401, 403):
            return "Check the key in api_key_env." if self.api_key_env else "Name the key's variable in api_key_env."
        if outcome.status in (*_REFUSED, 404, 410):
            return f"Check that it serves the model {self.model!r}, and the url, which usually ends in /v1."
        if outcome.status == 429 or (outcome.status or 0) >= 500:
            return "Try again later, or raise retries."
        more = ", or raise timeout" if outcome.note == "timeout" else ""
        return f"Check the url, which usually ends in /v1{more}."

    def _ask(self, conversations: Sequence[Conversation], fields: dict[str, Any]) -> list[_Outcome]:
        with waiting_for(f"the judge at {self.url}"):
            outcomes = self._send(conversations, fields, self.retries) if conversations else []
        if refusal := next((outcome for outcome in outcomes if outcome.is_fatal), None):
            raise RewardError(f"The judge at {self.url} {refusal.problem}. {self._advice(refusal)}")
        if problems := collections.Counter(outcome.problem for outcome in outcomes if outcome.problem):
            lost = f"{problems.total()} of {len(outcomes)} requests to the judge failed"
            logging.getLogger(__name__).warning("%s. Most often it %s.", lost, problems.most_common(1)[0][0])
        return outcomes

    def _send(self, conversations: Sequence[Conversation], fields: dict[str, Any], retries: int) -> list[_Outcome]:
        async def everything() -> list[_Outcome]:
            room = asyncio.Semaphore(self.concurrency)
            fatal: list[_Outcome] = []

            async def one(conversation: Conversation) -> _Outcome:
                async with room:
                    outcome = fatal[0] if fatal else await self._request(client, conversation, fields)
                    if outcome.is_fatal:
                        fatal.append(outcome)
                    return outcome

            async with self._client(retries) as client:
                return await asyncio.gather(*map(one, conversations))

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already runs a loop
                return thread.submit(asyncio.run, everything()).result()
        return asyncio.run(everything())

    def _client(self, retries: int) -> Any:
        """It sends nothing that the client would take from the environment for OpenAI's own servers."""
        try:
            import openai
        except ImportError:
            raise ConfigError("A judge with a url needs the openai package: pip install 'jaxrl-llm[judge]'.") from None
        ambient = (line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines())
        omitted = [name for name in (*ambient, "OpenAI-Organization", "OpenAI-Project") if name]
        headers: dict[str, Any] = {name: openai.Omit() for name in omitted if name.lower() != "authorization"}
        key = read_key(self.api_key_env) or "none"
        client = openai.AsyncOpenAI(
            base_url=self.url,
            api_key=key,
            max_retries=retries,
            # The limits on connecting end before a request's deadline, so that the two can be told apart.
            timeout=openai.Timeout(self.timeout, connect=min(self.timeout / 2, _CONNECT), pool=self.timeout / 2),
            default_headers=headers | {"Authorization": f"Bearer {key}"},
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),
        )
        guard_logs(self.api_key_env)
        return client

    async def _request(self, client: Any, conversation: Conversation, fields: dict[str, Any]) -> _Outcome:
        """The client's errors end here, since they hold the request and what the server said."""
        import openai

        # The client's own limit is on silence, which a server that drips bytes never reaches.
        deadline = self.timeout + client.max_retries * (self.timeout + _LONGEST_WAIT)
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
            status = error.status_code  # a refusal often quotes the key's ends, so it is not repeated
            words = "" if status in (401, 403) else self._shown(error.response.text)
            problem = f"answered with status {status}{f' ({words})' if words else ''}"
            note = "rate_limited" if status == 429 else "refused" if status in _BAD_REQUEST else "failed"
            out_of_quota = bool(_NO_QUOTA.search(error.response.text[:2000])) and status in (400, 429)
            return _Outcome(note=note, status=status, problem=problem, out_of_quota=out_of_quota)
        except (openai.OpenAIError, UnicodeError) as error:
            cause = self._shown(summary(error.__cause__ or error))
            return _Outcome(note="failed", problem=f"could not be reached ({cause})")
        return self._read(response.content)

    def _read(self, body: bytes) -> _Outcome:
        try:
            reply = json.loads(body)
            choice = reply["choices"][0]
            text, cut = choice["message"].get("content") or "", choice.get("finish_reason") == "length"
            if isinstance(text, str):
                shown = redacted(text, self.api_key_env)
                return _Outcome(shown, _tokens(choice), "cut" if cut else "", thought=_shows_thinking(reply, text, cut))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            pass
        return _Outcome(note="failed", problem="answered with something other than a chat completion")

    def _shown(self, text: str) -> str:
        return printable(" ".join(redacted(text[:2000], self.api_key_env).split())[:200])


def _fields(reasons: bool, limit: int, temperature: float = 0, top_p: float = 1, logprobs: int = 0) -> dict[str, Any]:
    sampled = {"max_tokens": limit, "temperature": temperature} | ({"top_p": top_p} if top_p < 1 else {})
    asked = {"logprobs": True, "top_logprobs": logprobs} if logprobs else {}
    return {**({"max_completion_tokens": limit} if reasons else sampled), **asked}


def _shows_thinking(reply: dict[str, Any], text: str, cut: bool) -> bool:
    """Servers give the thinking in the text, in a field of its own, or only as tokens spent on no text."""
    message = reply["choices"][0]["message"]
    details = (reply.get("usage") or {}).get("completion_tokens_details") or {}
    apart = message.get("reasoning_content") or message.get("reasoning") or details.get("reasoning_tokens")
    return bool(apart) or "<think>" in text or "</think>" in text or (cut and not text.strip())


def _tokens(choice: dict[str, Any]) -> list[Token]:
    """None at all, if anything is amiss with them."""

    def token(entry: dict[str, Any]) -> Token:
        options = {each["token"]: float(each["logprob"]) for each in (*entry["top_logprobs"], entry)}
        if not all(isinstance(text, str) and not math.isnan(logp) for text, logp in options.items()):
            raise ValueError
        return Token(entry["token"], options)

    try:
        return list(map(token, choice["logprobs"]["content"]))
    except (ValueError, LookupError, TypeError, OverflowError):
        return []


def _as_json(body: Any) -> str:
    try:
        return json.dumps(dict(body), allow_nan=False)
    except (TypeError, ValueError):
        raise ConfigError("body must be a mapping that JSON can hold, such as {reasoning_effort: low}.") from None


def _check_url(url: Any) -> None:
    """No message repeats it, as it may hold a secret."""
    try:
        parts = urllib.parse.urlsplit(url) if isinstance(url, str) and url.isprintable() and " " not in url else None
        valid = parts is not None and parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError("url must be the server's address, such as http://localhost:8000/v1. There is no default.")
    if set(url) & set("?#") or "@" in urllib.parse.urlsplit(url).netloc:
        raise ConfigError(
            "url holds a user name, a password or a query, which would be saved with the run. Leave that out, and "
            "name the key's variable in api_key_env."
        )
