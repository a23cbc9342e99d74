"""What the doctor's report says about the machine: its software versions, settings and devices.

Only the facts that are named here are read. Text that the report quotes from other libraries is first scrubbed of
names, paths, addresses and secrets, so that the report can be shared.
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

import jax

from jaxrl_llm import __version__
from jaxrl_llm.doctor.report import Devices, RaisedError
from jaxrl_llm.models.costs import peak
from jaxrl_llm.models.sharding import MeshShape, count_slices
from jaxrl_llm.models.tuning import compute_capability, tuning
from jaxrl_llm.runtime import process_settings

_LONGEST_MESSAGE = 4000  # Messages are cut to this many characters, because a compiler may quote a whole program.
_SHORTEST_VALUE = 8  # Shorter environment values, such as "1" and "true", are also ordinary words of a message.
_SENSITIVE_NAME = re.compile(r"TOKEN|KEY|SECRET|PASS|CREDENTIAL|USER|LOGNAME|HOST|NODE(NAME|LIST)|PROJECT")
_PACKAGE = Path(__file__).parent.parent
_SITE_PACKAGES = re.compile(r"/[^\s'\"]*/(?:site|dist)-packages/")
_REDACTIONS = {
    r"\b[a-z][a-z0-9+]*://[^\s'\"]+": "<url>",
    r"(?<![\w.)\]])(?:~\w*|<hidden>)?/[^\s'\":,)]+": "<path>",
    r"[\w.+-]+@[\w-]+\.[\w.-]+": "<address>",
    r"\b\d{1,3}(?:\.\d{1,3}){3}\b|\[[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*[0-9a-f]\]": "<address>",
    r"(?<![\w.-])(?![\w.-]+\.(?:py|cc|h|mlir):)[a-zA-Z][\w.-]*:\d{4,5}\b": "<address>",
    r"\b(?:hf_|sk-|gh[pousr]_|ya29\.|AIza|AKIA)[\w.-]{12,}|\bBearer \S+": "<token>",
}

_REPORTED_PACKAGES = (
    "jax",
    "jaxlib",
    "libtpu",
    "jax-cuda12-plugin",
    "jax-cuda13-plugin",
    "tokamax",
    "flax",
    "optax",
    "numpy",
)
_FLAG_LISTS = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
_VARIABLES = (process_settings.MEMORY_FRACTION, process_settings.DEPRECATED_FRACTION, "XLA_PYTHON_CLIENT_PREALLOCATE")
_JAX_SETTINGS = ("jax_platforms", "jax_default_matmul_precision", "jax_enable_x64", "jax_default_prng_impl")
_PLAIN_VALUE = re.compile(r"true|false|-?\d*\.?\d*", re.IGNORECASE)


def scrubbed(text: str) -> str:
    """Return another library's message without what could identify the machine or its user."""
    text = _SITE_PACKAGES.sub("", text.replace(str(_PACKAGE), _PACKAGE.name))
    for word in sorted(_private_words(), key=len, reverse=True):
        whole = re.escape(word) if len(word) >= _SHORTEST_VALUE else rf"(?<![a-z0-9]){re.escape(word)}(?![a-z0-9])"
        text = re.sub(whole, "<hidden>", text, flags=re.IGNORECASE)
    for pattern, replacement in _REDACTIONS.items():
        text = re.sub(pattern, replacement, text)
    return text


def described(error: BaseException) -> list[RaisedError]:
    """Describe an exception and its causes. A frame gives its module, line and function, but no path or source."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    return [
        {
            "type": type(cause).__name__,
            "message": scrubbed(str(cause)[: 2 * _LONGEST_MESSAGE])[:_LONGEST_MESSAGE],
            "traceback": [
                f"{frame.f_globals.get('__name__')}:{line} in {frame.f_code.co_name}"
                for frame, line in traceback.walk_tb(cause.__traceback__)
            ],
        }
        for cause in chain
    ]


def _private_words() -> set[str]:
    """Return the strings that could identify this machine or its user, from its names and environment."""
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


def versions() -> dict[str, str]:
    """Return the versions of the installed packages that decide what a device computes."""
    installed = {"jaxrl-llm": __version__, "python": platform.python_version()}
    installed["system"] = f"{platform.system()} {platform.machine()}"
    for name in _REPORTED_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            installed[name] = importlib.metadata.version(name)
    return installed


def settings() -> dict[str, object]:
    """Return the runtime's settings, and those that jaxrl-llm added. Text values, such as paths, are hidden."""
    return {
        "environment": _redact_variables(
            {name: os.environ[name] for name in (*_FLAG_LISTS, *_VARIABLES) if name in os.environ}
        ),
        "added_by_jaxrl_llm": _redact_variables(process_settings.configure()),
        "jax": {name: jax.config.values[name] for name in _JAX_SETTINGS},
    }


def devices() -> Devices:
    """Describe the devices. This starts JAX's backend."""
    mesh = MeshShape().build()
    first = jax.local_devices()[0]
    peak_rates = peak(first.device_kind)
    return {
        "platform": first.platform,
        "kind": first.device_kind,
        "count": jax.device_count(),
        "processes": jax.process_count(),
        "slices": count_slices(jax.devices()),
        "runtime": scrubbed(first.client.platform_version),
        "compute_capability": compute_capability(mesh),
        "memory_bytes": (first.memory_stats() or {}).get("bytes_limit"),
        "peak_tflops": peak_rates.flops / 1e12 or None,
        "peak_gbps": peak_rates.bandwidth / 1e9 or None,
        "dtype": tuning(mesh).dtype,
        "mesh": dict(mesh.shape),
        "host_cores": os.cpu_count(),
    }


def _redact_variables(variables: dict[str, str]) -> dict[str, object]:
    return {
        name: _redact_flags(text) if name in _FLAG_LISTS else _redact_value(text) for name, text in variables.items()
    }


def _redact_flags(text: str) -> dict[str, str]:
    return {name: _redact_value(value) for name, value in re.findall(r"(?<!\S)--(\w+)=?(\S*)", text)}


def _redact_value(value: str) -> str:
    """Return a boolean or a number as it is, and hide any other value."""
    return value if _PLAIN_VALUE.fullmatch(value) else "<hidden>"
