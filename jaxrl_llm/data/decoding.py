"""From a file to its text."""

import gzip
import zlib
from pathlib import Path

from jaxrl_llm.data import limits
from jaxrl_llm.errors import ConfigError, summary

_BLOCK = 2**20
_SAVE = "Save it as UTF-8"


def read_text(path: Path, encoding: str | None = None, setting: str | None = None) -> str:
    """Return a file's text, which is UTF-8 unless `encoding` is given. `setting` is the key that would give it."""
    try:
        content = _read_bytes(path)
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"{path} cannot be read ({summary(error)}).") from None
    advice = f"{_SAVE}, or set {setting} to its encoding, such as cp1252 or utf-16." if setting else f"{_SAVE}."
    try:
        text = content.decode(encoding or "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line} is not valid {encoding or 'UTF-8'}. {advice}") from None
    if "\0" in text:
        raise ConfigError(f"{path} holds NUL bytes, so it is not text in {encoding or 'UTF-8'}. {advice}")
    return text.removeprefix("\ufeff")


def _read_bytes(path: Path) -> bytearray:
    """It stops where a limit is passed. A .json file may be one line that lists every row."""
    packed, listed = path.suffix.lower() == ".gz", path.name.lower().removesuffix(".gz").endswith(".json")
    content, line_start = bytearray(), 0
    with gzip.open(path) if packed else path.open("rb") as file:
        while block := file.read(_BLOCK):
            if (end := max(block.rfind(b"\n"), block.rfind(b"\r"))) >= 0:
                line_start = len(content) + end + 1
            content += block
            if len(content) - line_start > limits.ROW and not listed:
                line = content.count(b"\n", 0, line_start) + 1
                raise ConfigError(
                    f"{path}, line {line} has over {limits.ROW:,} bytes. Shorten that row or, if the line is a list "
                    "of rows, end the file's name in .json."
                )
            if packed and len(content) > max(limits.ROW, limits.GZIP_RATIO * path.stat().st_size):
                raise ConfigError(
                    f"{path} unpacks to over {limits.GZIP_RATIO} times its size. If that is right, unpack it first."
                )
    return content
