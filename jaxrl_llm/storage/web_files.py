"""Local copies of files on the web. A URL is fetched once, and its copy never changes."""

import fcntl
import hashlib
import re
import time
from collections.abc import Callable
from pathlib import Path

from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.storage import disk
from jaxrl_llm.storage.downloads import cache_root

MOST_BYTES = 64 << 20
TIMEOUT_SECONDS = 30.0  # This limits each wait for the server, and the time from the request to the body's last byte.
# The first alternative is a password that has a character which should have been escaped, such as a slash.
_CREDENTIALS = re.compile(r"://(?:[^/?#:@]*:(?!\d+/)[^@]*@(?:[^/?#]*@)?|[^/?#]*@)")


def fetched(url: str, check: Callable[[bytes], object]) -> Path:
    """Return the copy of an http or https URL. `check` raises `ConfigError` for content that must not be kept."""
    name = hashlib.sha256(url.encode(errors="replace")).hexdigest()
    root = cache_root() / "urls"
    copy = root / name[:2] / name
    try:
        if copy.exists():
            return copy
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        copy.parent.mkdir(exist_ok=True)
        with (copy.parent / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Another process may be fetching the same URL.
            if not copy.exists():
                content = _content(url)
                check(content)
                disk.write(copy.with_name(".draft"), content)
                copy.with_name(".draft").replace(copy)
    except OSError as error:
        raise ConfigError(
            f"The URL {without_credentials(url)} cannot be copied to {root} ({summary(error)}). Free some space, "
            "or set XDG_CACHE_HOME to another folder."
        ) from None
    return copy


def without_credentials(url: str) -> str:
    """Return a URL for a message, without the parts that may be secret.

    >>> without_credentials("https://me:pass@host:80/a@2x.png?signature=1")
    'https://host:80/a@2x.png'
    >>> without_credentials("https://me:pa/ss@host/a.png")
    'https://host/a.png'
    """
    return re.split("[?#]", _CREDENTIALS.sub("://", url, count=1))[0][:200]


def _content(url: str) -> bytes:
    """Return the body at a URL, or raise `ConfigError`."""
    import httpx2

    def failure(cause: str) -> ConfigError:
        shown = without_credentials(url)
        return ConfigError(f"The URL {shown} cannot be fetched ({cause}). Correct it, or try again.")

    deadline = time.monotonic() + TIMEOUT_SECONDS
    headers = {"User-Agent": "jaxrl-llm"}
    content = bytearray()
    try:
        with httpx2.stream("GET", url, headers=headers, timeout=TIMEOUT_SECONDS, follow_redirects=True) as response:
            if not response.is_success:
                raise failure(f"the status is {response.status_code}")
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > MOST_BYTES:
                    raise failure(f"it has over {MOST_BYTES:,} bytes")
                if time.monotonic() > deadline:
                    raise failure(f"it took over {TIMEOUT_SECONDS:g} seconds")
    except httpx2.TimeoutException:
        raise failure(f"it took over {TIMEOUT_SECONDS:g} seconds") from None
    except (httpx2.InvalidURL, UnicodeError):  # The library's message may quote a part of a password.
        raise failure("it is not a valid URL") from None
    except httpx2.HTTPError as error:
        raise failure(summary(error)) from None
    return bytes(content)
