"""Hiding a config's secrets, such as a reward's `api_key`, from files, reports, trackers and messages.

A value counts as a secret because of its setting's name, because of its own form, or because it is a credential in a
URL. `redacted` hides secrets in a copy of the settings. The process also remembers each secret, so that `scrubbed` can
hide it in any later text, such as an error message.
"""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

Names = tuple[str, ...]  # The names on the way to a setting, outermost first.

HIDDEN = "<hidden-secret>"
_MIN_SECRET_LENGTH = 6  # A shorter secret is not searched for in other text, where it would match by chance.
_MAX_DEPTH = 64  # The most levels of nested settings. A config that nests deeper is refused.
_MAX_LIST_ITEMS = 64  # Only this many items of a list are searched, because a longer list holds rows of data.

# A resume or a load needs the values of these settings, so only a URL's credentials are hidden in them.
_SOURCES = ("data", "train", "eval", "pretraining", "name")
_LOCATIONS = (*_SOURCES, "template", "output", "model", "revision", "base", "reference", "critic", "against", "reward")

# Names are matched in lower case, with _ between words.
_SECRET_NAME = re.compile(
    r"(^|_)(password|passwd|passphrase|credential|authorization|bearer|cookie|(api|app|client)_secret|"
    r"(api|access|auth|bearer|client|hf|hub|license|private|refresh|secret|session|subscription)_(key|token))s?_?\d*$|"
    r"(^|_)api_?keys?\d*($|_(?!(env|var|variable|file|path|name|header|column)$))"
)
_AMBIGUOUS_NAME = re.compile(  # `answer_key`, `eos_token` and a guessing game's `secret` are ordinary settings.
    r"(^|_)(key|token|secret|auth|pat|sig|signature|password|credential)s?\d*(_|$)(?!(env|var|variable|file|path)$)"
)
_RANDOM = re.compile(r"^sk-|[A-Za-z0-9]{20}|[0-9a-f-]{16}|\d{10}|(?=[A-Za-z0-9]{12})([A-Za-z]*\d+[A-Za-z]){2}")
_CAMEL_CASE = re.compile(r"[A-Z]?[a-z]+([A-Z][a-z]{2,})+")
_PROVIDER_KEY = re.compile(
    r"(?<![\w/.-])(sk-[\w-]*[A-Za-z0-9]{16}[\w-]*|(?:hf|gh[pos])_[A-Za-z0-9]{30,}|AIza[\w-]{35}(?![\w-]))"
)
_BEARER = re.compile(r"^(?:Bearer|Basic) (\S{8,})$")
_LABELLED = re.compile(r"(?<![\w-])(?=(--[\w-]+ |[\w-]+(?:=|: ?))(?:Bearer |Basic )?[\"']?([\w.+/=-]+))")
_URL_USER = re.compile(r"://([^/\s:@]*)(?::([^/\s]*))?@")
_URL_PARAMETER = re.compile(r"[?&]([\w-]+)=([^&\s]+)")

_known: set[str] = set()  # The secrets of every config that this process has read.


def redacted(settings: object) -> Any:
    """Return a copy of plain settings with `HIDDEN` in place of each secret, and remember those secrets.

    The top-level key `record` is written by this package and holds no secret, so it is left as it is.

    >>> redacted({"api_key": "abc", "answer_key": "gold", "url": "https://me:pw@host/v1"})
    {'api_key': '<hidden-secret>', 'answer_key': 'gold', 'url': 'https://me:<hidden-secret>@host/v1'}
    """
    return _redacted(settings, (), remember(settings))


def remember(settings: object) -> set[str]:
    """Remember and return the secrets in the user's settings. Call this before an error can quote a setting."""
    secrets: set[str] = set()
    for _, names, text in _texts(settings, (), (), set()):
        secrets.update(secret for secret in _secrets_in(text, names) if len(secret) >= _MIN_SECRET_LENGTH)
    _known.update(secrets)
    return secrets


def masked(text: str, name: str) -> str:
    """Return the text of the setting `name` with `HIDDEN` in place of each secret."""
    return _without(text, _secrets_in(text, (name,)))


def scrubbed(text: str) -> str:
    """Return text with `HIDDEN` in place of every secret that a config has held."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def hidden_keys(settings: Mapping[str, object]) -> list[str]:
    """Return the dotted keys of the settings that hold `HIDDEN` in place of a secret, as a run's config.yaml may."""
    keys = (".".join(path) for path, _, text in _texts(dict(settings), (), (), set()) if HIDDEN in text)
    return list(dict.fromkeys(keys))


def hidden_notice(settings: Mapping[str, object]) -> str | None:
    """Return a sentence that names what is hidden in redacted settings, if anything is."""
    if keys := hidden_keys(settings):
        return f"The secrets in these settings are not recorded, so a resume does not compare them: {', '.join(keys)}."
    return None


def may_name_a_secret(name: str) -> bool:
    """Return whether a setting with this name may hold a secret."""
    return bool(_SECRET_NAME.search(_words(name)) or _AMBIGUOUS_NAME.search(_words(name)))


def _redacted(value: object, names: Names, all_secrets: set[str], depth: int = 0) -> object:
    """Return a setting with its own secrets hidden, and with any repetition of `all_secrets` hidden too."""
    if depth > _MAX_DEPTH:
        return HIDDEN
    if isinstance(value, str):
        repeated = () if _is_location(names) else all_secrets
        return _without(value, [*_secrets_in(value, names), *repeated])
    if type(value) is int and any(_SECRET_NAME.search(_words(name)) for name in names):
        return HIDDEN
    if not isinstance(value, dict | list):
        return value
    copied = value.copy()
    for key, child_names, item in _children(value, names):
        copied[key] = _redacted(item, child_names, all_secrets, depth + 1)
    return copied


def _texts(
    value: object, path: Names, names: Names, seen: set[int], depth: int = 0
) -> Iterator[tuple[Names, Names, str]]:
    """Yield (path, names, text) for each string in a setting.

    The path is the string's key as the user would write it. The names decide whether the string is a secret.
    """
    if isinstance(value, str):
        yield path, names, value
    elif id(value) not in seen and depth < _MAX_DEPTH:
        seen.add(id(value))
        is_list = isinstance(value, list | tuple)
        searched = value[:_MAX_LIST_ITEMS] if isinstance(value, list | tuple) else value
        for key, child_names, item in _children(searched, names):
            yield from _texts(item, path if is_list else (*path, str(key)), child_names, seen, depth + 1)


def _children(value: Any, names: Names) -> list[tuple[Any, Names, object]]:
    """Return the key, the names and the value of each setting inside this one."""
    if type(value) in (list, tuple):
        if _is_rows(value, names):
            return []
        labels = [None, *value]
        return [(index, _labelled(names, labels[index], item), item) for index, item in enumerate(value)]
    items = {key: item for key, item in _items(value).items() if names or key != "record"}
    if names[-2:] == ("data", "rename") or (names[-2:] == ("data", "eval") and "name" not in items):
        return [(key, (*names, "name"), item) for key, item in items.items()]  # The keys name columns or sets.
    return [(key, (*names, str(key)), item) for key, item in items.items()]


def _items(value: object) -> Mapping[Any, object]:
    """Return the named settings inside a dict, a partial, a bound part or a callable dataclass."""
    if isinstance(value, dict):
        return value
    if isinstance(keywords := getattr(value, "keywords", None), Mapping):  # A functools.partial has this.
        return keywords
    if isinstance(bound := getattr(value, "settings", None), tuple) and callable(value):  # `bind` returns this.
        return dict(pair for pair in bound if isinstance(pair, tuple) and len(pair) == 2)
    if callable(value) and dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}


def _labelled(names: Names, previous: object, item: object) -> Names:
    """Return the names of a list item. The previous item may label it, as in a header pair or a command line."""
    if not (isinstance(previous, str) and isinstance(item, str) and may_name_a_secret(previous)) or _is_location(names):
        return names
    is_label = previous.startswith("--") or "header" in "".join(names[-1:]).lower() or _looks_random(item)
    return (*names, previous) if is_label else names


def _is_rows(items: Sequence[object], names: Names) -> bool:
    """Return whether a list holds rows of data. In a list of data sources, each item has a `name`."""
    is_data = bool(names) and names[-1] in _SOURCES
    return is_data and bool(items) and isinstance(items[0], dict) and "name" not in items[0]


def _is_location(names: Names) -> bool:
    """Return whether a setting names a model, a dataset or a file, which a resume must be able to read."""
    return bool(names) and names[-1] in _LOCATIONS


def _secrets_in(text: str, names: Names) -> list[str]:
    """Return the parts of a setting's text that are secret."""
    secrets = _url_credentials(text) if "://" in text else []
    if _is_location(names) or not text:
        return secrets
    if bearer := _BEARER.match(text):
        return [bearer[1]]
    if any(_is_secret(name, text) for name in names) or _is_in_the_environment(text):
        return [text]
    for label, value in _LABELLED.findall(text):
        if may_name_a_secret(label.strip("-=: ")) and _looks_random(value):
            secrets.append(value)
    return secrets + _PROVIDER_KEY.findall(text)


def _url_credentials(text: str) -> list[str]:
    """Return the passwords, tokens and secret query parameters in the URLs of a text."""
    secrets = [
        value for key, value in _URL_PARAMETER.findall(text) if key in ("key", "token") or _is_secret(key, value)
    ]
    for user, password in _URL_USER.findall(text):
        if password:
            secrets.append(password)
        if _looks_random(user) or (not password and len(user) >= 12):
            secrets.append(user)
    return secrets


def _without(text: str, secrets: Iterable[str]) -> str:
    """Return text with the secrets hidden. Only whole words match, as a short password may occur in a host name."""
    for secret in sorted(secrets, key=len, reverse=True):
        pattern = rf"{HIDDEN}|(?<!\w){re.escape(secret)}(?!\w)"
        text = re.sub(pattern, HIDDEN, text) if text != secret else HIDDEN
    return text


def _is_secret(name: str, text: str) -> bool:
    """Return whether a setting is a secret by its name alone, or by an ambiguous name and a random-looking text."""
    words = _words(name)
    return bool(_SECRET_NAME.search(words) or (_AMBIGUOUS_NAME.search(words) and _looks_random(text)))


def _looks_random(text: str) -> bool:
    """Return whether a text looks like a generated key and not like words."""
    is_one_word = re.fullmatch(r"[\w.+/=:~-]{12,}", text) and not _CAMEL_CASE.fullmatch(text)
    return bool(is_one_word and _RANDOM.search(text))


def _is_in_the_environment(text: str) -> bool:
    """Return whether the text is the value of a variable such as OPENAI_API_KEY."""
    return len(text) >= 12 and any(value == text and _is_secret(name, text) for name, value in os.environ.items())


def _words(name: str) -> str:
    """Return a name in lower case, with _ between its words."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()
