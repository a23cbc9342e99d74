"""Keeping names, paths, addresses and secrets out of the text that a report quotes."""

import contextlib
import getpass
import os
import platform
import re
import sys
import traceback
from pathlib import Path

_LONGEST_MESSAGE = 4000  # Characters. A compiler's error may quote a whole program.
_SHORTEST_VALUE = 8  # Shorter values of variables, such as "1" and "true", are ordinary words of a message.
_SENSITIVE_NAME = re.compile(r"TOKEN|KEY|SECRET|PASS|CREDENTIAL|USER|LOGNAME|HOST|NODE(NAME|LIST)|PROJECT")
_PACKAGE = Path(__file__).parent.parent
_INSTALLED = re.compile(r"/[^\s'\"]*/(?:site|dist)-packages/")
_PATTERNS = {
    r"\b[a-z][a-z0-9+]*://[^\s'\"]+": "<url>",
    r"(?<![\w.)\]])(?:~\w*|<hidden>)?/[^\s'\":,)]+": "<path>",
    r"[\w.+-]+@[\w-]+\.[\w.-]+": "<address>",
    r"\b\d{1,3}(?:\.\d{1,3}){3}\b|\[[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*[0-9a-f]\]": "<address>",
    r"(?<![\w.-])(?![\w.-]+\.(?:py|cc|h|mlir):)[a-zA-Z][\w.-]*:\d{4,5}\b": "<address>",
    r"\b(?:hf_|sk-|gh[pousr]_|ya29\.|AIza|AKIA)[\w.-]{12,}|\bBearer \S+": "<token>",
}


def scrubbed(text: str) -> str:
    """Return another library's message without what could identify the machine or its user."""
    text = _INSTALLED.sub("", text.replace(str(_PACKAGE), _PACKAGE.name))
    for word in sorted(_private_words(), key=len, reverse=True):
        whole = re.escape(word) if len(word) >= _SHORTEST_VALUE else rf"(?<![a-z0-9]){re.escape(word)}(?![a-z0-9])"
        text = re.sub(whole, "<hidden>", text, flags=re.IGNORECASE)
    for pattern, replacement in _PATTERNS.items():
        text = re.sub(pattern, replacement, text)
    return text


def described(error: BaseException) -> list[dict[str, object]]:
    """Describe an exception and its causes. A frame has its module, line and function, and no path or source."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    return [
        {
            "type": type(each).__name__,
            "message": scrubbed(str(each)[: 2 * _LONGEST_MESSAGE])[:_LONGEST_MESSAGE],
            "traceback": [
                f"{frame.f_globals.get('__name__')}:{line} in {frame.f_code.co_name}"
                for frame, line in traceback.walk_tb(each.__traceback__)
            ],
        }
        for each in chain
    ]


def _private_words() -> set[str]:
    host = platform.node()
    words = {host, host.partition(".")[0], sys.prefix}
    for lookup in (getpass.getuser, Path.home, Path.cwd):
        with contextlib.suppress(KeyError, OSError, RuntimeError):  # A container's user may have no name or home.
            words.add(str(lookup()))
    for name, value in os.environ.items():
        if _SENSITIVE_NAME.search(name.upper()):
            words.update(part for part in value.split(",") if part.lower() not in ("true", "false"))
        elif len(value) >= _SHORTEST_VALUE:
            words.add(value)
    return {word for word in words if len(word) > 1}
