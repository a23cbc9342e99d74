"""Keeping the secrets in a config, such as a reward's `api_key`, out of files, reports, trackers and messages."""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Names = tuple[str, ...]  # those that lead to a setting, outermost first

HIDDEN = "<hidden-secret>"
_SHORTEST = 6  # characters of a secret that is looked for in other text, where a shorter one would match by chance
_DEEPEST = 64  # levels of settings; a config that nests deeper is refused
_LONGEST_LIST = 64  # items of a list that may hold settings; a longer one holds rows

# A resume or a load needs these as they are, so only a URL's credentials are hidden in them.
_SOURCES = ("data", "train", "eval", "pretraining", "name")
_PLACES = (*_SOURCES, "template", "output", "model", "revision", "base", "reference", "critic", "against", "reward")

# Names are matched in lower case, with _ between words.
_SECRET_NAME = re.compile(
    r"(^|_)(password|passwd|passphrase|credential|authorization|bearer|cookie|(api|app|client)_secret|"
    r"(api|access|auth|bearer|client|hf|hub|license|private|refresh|secret|session|subscription)_(key|token))s?_?\d*$|"
    r"(^|_)api_?keys?\d*($|_(?!(env|var|variable|file|path|name|header|column)$))"
)
_DOUBTFUL_NAME = re.compile(  # `answer_key`, `eos_token` and a guessing game's `secret` are ordinary settings.
    r"(^|_)(key|token|secret|auth|pat|sig|signature|password|credential)s?\d*(_|$)(?!(env|var|variable|file|path)$)"
)
_RANDOM = re.compile(r"^sk-|[A-Za-z0-9]{20}|[0-9a-f-]{16}|\d{10}|(?=[A-Za-z0-9]{12})([A-Za-z]*\d+[A-Za-z]){2}")
_CAMEL_CASE = re.compile(r"[A-Z]?[a-z]+([A-Z][a-z]{2,})+")
_WELL_KNOWN = re.compile(
    r"(?<![\w/.-])(sk-[\w-]*[A-Za-z0-9]{16}[\w-]*|(?:hf|gh[pos])_[A-Za-z0-9]{30,}|AIza[\w-]{35}(?![\w-]))"
)
_BEARER = re.compile(r"^(?:Bearer|Basic) (\S{8,})$")
_LABELLED = re.compile(r"(?<![\w-])(?=(--[\w-]+ |[\w-]+(?:=|: ?))(?:Bearer |Basic )?[\"']?([\w.+/=-]+))")
_URL_USER = re.compile(r"://([^/\s:@]*)(?::([^/\s]*))?@")
_URL_PARAMETER = re.compile(r"[?&]([\w-]+)=([^&\s]+)")

_known: set[str] = set()  # the secrets of every config that this process has read


def redacted(settings: Any) -> Any:
    """Return plain settings with `HIDDEN` in place of each secret. Those secrets are then hidden by `scrubbed` too.

    A run's `record` is ours, holds none, and is left as it is.

    >>> redacted({"api_key": "abc", "answer_key": "gold", "url": "https://me:pw@host/v1"})
    {'api_key': '<hidden-secret>', 'answer_key': 'gold', 'url': 'https://me:<hidden-secret>@host/v1'}
    """
    return _redacted(settings, (), remember(settings))


def remember(settings: Any) -> set[str]:
    """Note and return the secrets in settings as the user gave them, before an error can quote one."""
    found = {secret for _, names, text in _texts(settings, (), (), set()) for secret in _secrets_in(text, names)}
    found = {secret for secret in found if len(secret) >= _SHORTEST}
    _known.update(found)
    return found


def masked(text: str, name: str) -> str:
    """Return the text of the setting `name` with `HIDDEN` in place of each secret."""
    return _without(text, _secrets_in(text, (name,)))


def scrubbed(text: str) -> str:
    """Return text with `HIDDEN` in place of every secret that a config has held."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def hidden_keys(settings: Mapping[str, Any]) -> list[str]:
    """Return the dotted keys of the settings that hold `HIDDEN` in place of a secret, as a run's config.yaml may."""
    keys = (".".join(path) for path, _, text in _texts(dict(settings), (), (), set()) if HIDDEN in text)
    return list(dict.fromkeys(keys))


def hidden_notice(settings: Mapping[str, Any]) -> str | None:
    """Return a sentence that names what is hidden in redacted settings, if anything is."""
    if keys := hidden_keys(settings):
        return f"The secrets in these settings are not recorded, so a resume does not compare them: {', '.join(keys)}."
    return None


def may_name_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(_words(name)) or _DOUBTFUL_NAME.search(_words(name)))


def _redacted(value: Any, names: Names, everywhere: set[str], depth: int = 0) -> Any:
    """Hide a setting's own secrets, and any repetition of those in `everywhere`."""
    if depth > _DEEPEST:
        return HIDDEN
    if isinstance(value, str):
        return _without(value, [*_secrets_in(value, names), *(() if _is_place(names) else everywhere)])
    if type(value) is int and any(_SECRET_NAME.search(_words(name)) for name in names):
        return HIDDEN
    if not isinstance(value, dict | list):
        return value
    copied = value.copy()
    for key, inner, item in _children(value, names):
        copied[key] = _redacted(item, inner, everywhere, depth + 1)
    return copied


def _texts(value: Any, path: Names, names: Names, seen: set[int], depth: int = 0) -> Iterator[tuple[Names, Names, str]]:
    """Yield each text in a setting, after its key and the names by which it is judged."""
    if isinstance(value, str):
        yield path, names, value
    elif id(value) not in seen and depth < _DEEPEST:
        seen.add(id(value))
        is_list = isinstance(value, list | tuple)
        for key, inner, item in _children(value[:_LONGEST_LIST] if is_list else value, names):
            yield from _texts(item, path if is_list else (*path, str(key)), inner, seen, depth + 1)


def _children(value: Any, names: Names) -> list[tuple[Any, Names, Any]]:
    """Return the key, the names and the value of each setting inside this one."""
    if type(value) in (list, tuple):
        if _is_rows(value, names):
            return []
        labels = [None, *value]
        return [(place, _labelled(names, labels[place], item), item) for place, item in enumerate(value)]
    items = {key: item for key, item in _items(value).items() if names or key != "record"}
    if names[-2:] == ("data", "rename") or (names[-2:] == ("data", "eval") and "name" not in items):
        return [(key, (*names, "name"), item) for key, item in items.items()]  # The keys name columns or sets.
    return [(key, (*names, str(key)), item) for key, item in items.items()]


def _items(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(keywords := getattr(value, "keywords", None), Mapping):  # of a functools.partial
        return keywords
    if isinstance(bound := getattr(value, "settings", None), tuple) and callable(value):  # of a part from `bind`
        return dict(pair for pair in bound if isinstance(pair, tuple) and len(pair) == 2)
    if callable(value) and dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}


def _labelled(names: Names, before: Any, item: Any) -> Names:
    """Return the names of a list's item, which the one before may label, as in a header's pair or a command."""
    if not (isinstance(before, str) and isinstance(item, str) and may_name_a_secret(before)) or _is_place(names):
        return names
    is_label = before.startswith("--") or "header" in "".join(names[-1:]).lower() or _looks_random(item)
    return (*names, before) if is_label else names


def _is_rows(items: Any, names: Names) -> bool:
    """Return whether a list holds rows of data. A list of sources has a `name` in each."""
    is_data = bool(names) and names[-1] in _SOURCES
    return is_data and bool(items) and isinstance(items[0], dict) and "name" not in items[0]


def _is_place(names: Names) -> bool:
    return bool(names) and names[-1] in _PLACES


def _secrets_in(text: str, names: Names) -> list[str]:
    """Return the parts of a setting's text that are secret."""
    found = _url_credentials(text) if "://" in text else []
    if _is_place(names) or not text:
        return found
    if bearer := _BEARER.match(text):
        return [bearer[1]]
    if any(_is_secret(name, text) for name in names) or _is_in_the_environment(text):
        return [text]
    for label, value in _LABELLED.findall(text):
        if may_name_a_secret(label.strip("-=: ")) and _looks_random(value):
            found.append(value)
    return found + _WELL_KNOWN.findall(text)


def _url_credentials(text: str) -> list[str]:
    found = [value for key, value in _URL_PARAMETER.findall(text) if key in ("key", "token") or _is_secret(key, value)]
    for user, password in _URL_USER.findall(text):
        found += [password] if password else []
        found += [user] if _looks_random(user) or (not password and len(user) >= 12) else []
    return found


def _without(text: str, secrets: Iterable[str]) -> str:
    """Hide the secrets where they are whole words, since a short password may occur in a host's name."""
    for secret in sorted(secrets, key=len, reverse=True):
        pattern = rf"{HIDDEN}|(?<!\w){re.escape(secret)}(?!\w)"
        text = re.sub(pattern, HIDDEN, text) if text != secret else HIDDEN
    return text


def _is_secret(name: str, text: str) -> bool:
    words = _words(name)
    return bool(_SECRET_NAME.search(words) or (_DOUBTFUL_NAME.search(words) and _looks_random(text)))


def _looks_random(text: str) -> bool:
    is_one_word = re.fullmatch(r"[\w.+/=:~-]{12,}", text) and not _CAMEL_CASE.fullmatch(text)
    return bool(is_one_word and _RANDOM.search(text))


def _is_in_the_environment(text: str) -> bool:
    """Return whether the text is the value of a variable such as OPENAI_API_KEY."""
    return len(text) >= 12 and any(value == text and _is_secret(name, text) for name, value in os.environ.items())


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()
