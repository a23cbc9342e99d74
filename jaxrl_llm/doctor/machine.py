"""Keeping names, paths, addresses and secrets out of the text that a report quotes.

What the report says about the software, the settings and the devices. Only the facts named here are read.
"""

import contextlib
import getpass
import importlib.metadata
import os
import platform
import re
import sys
import traceback
from pathlib import Path
from typing import Any

import jax

from jaxrl_llm import __version__
from jaxrl_llm.models.costs import peak
from jaxrl_llm.models.sharding import MeshShape, count_slices
from jaxrl_llm.models.tuning import compute_capability, tuning
from jaxrl_llm.runtime import process_settings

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


_PACKAGES = ("jax", "jaxlib", "libtpu", "jax-cuda12-plugin", "jax-cuda13-plugin", "tokamax", "flax", "optax", "numpy")
_FLAG_LISTS = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
_VARIABLES = (process_settings.MEMORY_FRACTION, process_settings.DEPRECATED_FRACTION, "XLA_PYTHON_CLIENT_PREALLOCATE")
_JAX_SETTINGS = ("jax_platforms", "jax_default_matmul_precision", "jax_enable_x64", "jax_default_prng_impl")
_PLAIN_VALUE = re.compile(r"true|false|-?\d*\.?\d*", re.IGNORECASE)


def versions() -> dict[str, str]:
    """Return the versions of the installed packages that decide what a device computes."""
    found = {"jaxrl-llm": __version__, "python": platform.python_version()}
    found["system"] = f"{platform.system()} {platform.machine()}"
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def settings() -> dict[str, Any]:
    """Return the runtime's settings, and those that we added. Values that are text, such as paths, are hidden."""
    return {
        "environment": _shown({name: os.environ[name] for name in (*_FLAG_LISTS, *_VARIABLES) if name in os.environ}),
        "added_by_jaxrl_llm": _shown(process_settings.configure()),
        "jax": {name: jax.config.values[name] for name in _JAX_SETTINGS},
    }


def devices() -> dict[str, Any]:
    """Describe the devices. This starts JAX's backend."""
    mesh = MeshShape().build()
    first = jax.local_devices()[0]
    most = peak(first.device_kind)
    return {
        "platform": first.platform,
        "kind": first.device_kind,
        "count": jax.device_count(),
        "processes": jax.process_count(),
        "slices": count_slices(jax.devices()),
        "runtime": scrubbed(first.client.platform_version),
        "compute_capability": compute_capability(mesh),
        "memory_bytes": (first.memory_stats() or {}).get("bytes_limit"),
        "peak_tflops": most.flops / 1e12 or None,
        "peak_gbps": most.bandwidth / 1e9 or None,
        "dtype": tuning(mesh).dtype,
        "mesh": dict(mesh.shape),
        "host_cores": os.cpu_count(),
    }


def _shown(variables: dict[str, str]) -> dict[str, Any]:
    return {name: _flags(text) if name in _FLAG_LISTS else _plain(text) for name, text in variables.items()}


def _flags(text: str) -> dict[str, str]:
    return {name: _plain(value) for name, value in re.findall(r"(?<!\S)--(\w+)=?(\S*)", text)}


def _plain(value: str) -> str:
    return value if _PLAIN_VALUE.fullmatch(value) else "<hidden>"
