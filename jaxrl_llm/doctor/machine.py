"""What the report says about the software, the settings and the devices. Only the facts named here are read."""

import contextlib
import importlib.metadata
import os
import platform
import re
from typing import Any

import jax

from jaxrl_llm import __version__, runtime
from jaxrl_llm.doctor.privacy import scrubbed
from jaxrl_llm.models.flops import peak
from jaxrl_llm.models.mesh import MeshShape, count_slices
from jaxrl_llm.models.tuning import compute_capability, tuning

_PACKAGES = ("jax", "jaxlib", "libtpu", "jax-cuda12-plugin", "jax-cuda13-plugin", "tokamax", "flax", "optax", "numpy")
_FLAG_LISTS = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
_VARIABLES = (runtime.MEMORY_FRACTION, runtime.DEPRECATED_FRACTION, "XLA_PYTHON_CLIENT_PREALLOCATE")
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
        "added_by_jaxrl_llm": _shown(runtime.configure()),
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
