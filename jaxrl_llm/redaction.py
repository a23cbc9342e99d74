"""Keeping the secrets in a config, such as a reward's `api_key`, out of files, reports, trackers and messages."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "<hidden-secret>"
_SHORTEST = 6  # characters of a secret that is looked for in other text, where a shorter one would match by chance
_DEEPEST = 64  # levels of settings; a config that nests deeper is refused
_LONGEST_LIST = 64  # items of a list that may hold settings; a longer one holds rows

# Names are matched in lower case, with _ between words.
_SECRET_NAME = re.compile(
    r"(^|_)(apikey|secret|password|passwd|passphrase|credentials?|authorization|auth|bearer|cookie|"
    r"(api|access|auth|bearer|client|hf|hub|license|private|refresh|secret|session|subscription)_(key|token))s?$"
)
_DOUBTFUL_NAME = re.compile(r"(^|_)(key|token|pat|sig|signature)$")  # which `answer_key` and `eos_token` also have
_CREDENTIAL = re.compile(r"(?=.*\d)[\w.+/=:-]{12,}|[A-Za-z]{20,}|sk-\S+")
_WELL_KNOWN = re.compile(r"\b(sk-[\w-]{16,}|hf_[A-Za-z0-9]{30,}|gh[pos]_[A-Za-z0-9]{30,}|AIza[\w-]{35})")
_BEARER = re.compile(r"^(?:Bearer|Basic) (\S{8,})$")
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
_URL_PARAMETER = re.compile(r"[?&]([\w-]+)=([^&\s]+)")

_known: set[str] = set()  # the secrets of every config that this process has read


def redacted(value: Any, name: str = "", depth: int = 0) -> Any:
    """Return plain settings with `HIDDEN` in place of each secret. Those secrets are then hidden by `scrubbed` too.

    >>> redacted({"api_key": "abc", "answer_key": "gold", "url": "https://me:pw@host/v1"})
    {'api_key': '<hidden-secret>', 'answer_key': 'gold', 'url': 'https://me:<hidden-secret>@host/v1'}
    """
    if depth > _DEEPEST:
        return HIDDEN
    if isinstance(value, dict):
        inherited = name if _SECRET_NAME.search(_words(name)) else ""
        return {key: redacted(item, inherited or str(key), depth + 1) for key, item in value.items()}
    if isinstance(value, list) and not _is_rows(value, name):
        return [redacted(item, name, depth + 1) for item in value]
    if isinstance(value, str):
        _known.update(secret for secret in _secrets_in(value, name) if len(secret) >= _SHORTEST)
        return masked(value, name)
    if type(value) is int and _SECRET_NAME.search(_words(name)):
        return HIDDEN
    return value


def masked(text: str, name: str) -> str:
    """Return the text of the setting `name` with `HIDDEN` in place of each secret."""
    for secret in _secrets_in(text, name):  # Only whole words go, since a short password may occur in a host's name.
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, text)
    return text


def remember(settings: Mapping[str, Any]) -> None:
    """Note the secrets in settings as the user gave them, before an error can quote one."""
    for path, text in _texts(dict(settings), ("",), set()):
        redacted(text, next((name for name in path if _SECRET_NAME.search(_words(name))), path[-1]))


def scrubbed(text: str) -> str:
    """Return text with `HIDDEN` in place of every secret that a config has held."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def hidden_key(settings: Mapping[str, Any]) -> str | None:
    """Return the dotted key of a setting that holds `HIDDEN` in place of a secret, as a run's config.yaml may."""
    for path, text in _texts(dict(settings), ("",), set()):
        if text == HIDDEN or (HIDDEN in text and _secrets_in(text, path[-1])):
            return ".".join(dict.fromkeys(path[1:]))
    return None


def _texts(value: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield each text in a setting, with the names that lead to it."""
    if isinstance(value, str):
        yield path, value
    elif id(value) not in seen and len(path) < _DEEPEST:
        seen.add(id(value))
        for name, item in _children(value, path[-1]):
            yield from _texts(item, (*path, name), seen)


def _children(value: Any, name: str) -> list[tuple[str, Any]]:
    if type(value) is dict:
        return [(str(key), item) for key, item in value.items()]
    if type(value) in (list, tuple) and not _is_rows(value, name):
        return [(name, item) for item in value[:_LONGEST_LIST]]
    if isinstance(keywords := getattr(value, "keywords", None), Mapping):  # of a functools.partial
        return list(keywords.items())
    if isinstance(bound := getattr(value, "settings", None), tuple) and callable(value):  # of a part from `bind`
        return [pair for pair in bound if isinstance(pair, tuple) and len(pair) == 2]
    if callable(value) and dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return []


def _is_rows(items: Any, name: str) -> bool:
    """Return whether a list holds rows of data. A list of sources has a `name` in each."""
    is_data = name in ("data", "train", "eval", "pretraining", "name")
    return is_data and bool(items) and isinstance(items[0], dict) and "name" not in items[0]


def _secrets_in(text: str, name: str) -> list[str]:
    """Return the parts of a setting's text that are secret."""
    if bearer := _BEARER.match(text):
        return [bearer[1]]
    if text and (_is_secret(name, text) or _is_in_the_environment(text)):
        return [text]
    found = _WELL_KNOWN.findall(text)
    if "://" in text:
        found += _URL_PASSWORD.findall(text)
        found += [value for key, value in _URL_PARAMETER.findall(text) if key == "key" or _is_secret(key, value)]
    return found


def _is_secret(name: str, text: str) -> bool:
    words = _words(name)
    if words == "token" and re.fullmatch(r"[\w.+/=:-]{10,}", text):  # A shorter one is more likely the model's.
        return True
    return bool(_SECRET_NAME.search(words) or (_DOUBTFUL_NAME.search(words) and _CREDENTIAL.fullmatch(text)))


def _is_in_the_environment(text: str) -> bool:
    """Return whether the text is the value of a variable such as OPENAI_API_KEY."""
    return len(text) >= 12 and any(value == text and _is_secret(name, text) for name, value in os.environ.items())


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()
