"""The environment variables that an accelerator's runtime reads once, when JAX's backend starts.

They are set only for hardware that this machine has, and never over the user's own choice. Finding the hardware
takes no network request and does not start the backend.

Letting a run on the CPU reuse its memory.

XLA frees a program's temporaries after every call, and glibc hands large blocks straight back to the kernel, so
each step would fault gigabytes in again. Accelerators keep their own pools and need none of this.
"""

import contextlib
import ctypes
import functools
import importlib.util
import mmap
import os
import platform
import re
import resource
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxrl_llm.errors import ConfigError

MEMORY_FRACTION = "XLA_CLIENT_MEM_FRACTION"
GPU_SHARE = 0.9  # of a GPU's memory; the rest is for CUDA's context, NCCL and the programs' code
DEPRECATED_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
# XLA pins host memory on demand, but by default no more than 64 GiB, which an offloaded optimizer can exceed.
_PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"

_NVIDIA_DEVICES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # the second is WSL's
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
_GENERATIONS = {"0x005e": "v4", "0x0062": "v5p", "0x0063": "v5e", "0x006f": "v6e", "0x0076": "tpu7x"}

# Scatters and reductions add in a fixed order, and kernels are chosen without timing them. Exact resume needs both.
_DETERMINISTIC = "xla_gpu_exclude_nondeterministic_ops"
_ALSO_DETERMINISTIC = "xla_gpu_deterministic_ops"
# Processes that divide autotuning among them would wait for one that found the program in the compilation cache.
_SHARD_AUTOTUNING = "xla_gpu_shard_autotuning"

# Gathers a layer's weights while the layer before it computes.
_OVERLAP_GATHERS = {
    "xla_enable_async_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
    "xla_tpu_overlap_compute_collective_tc": "true",
}
# Sums gradients across slices while the backward pass goes on.
_OVERLAP_SUMS = {
    "xla_tpu_enable_data_parallel_all_reduce_opt": "true",
    "xla_tpu_data_parallel_opt_different_sized_ops": "true",
}
_V5P = {"xla_tpu_megacore_fusion_allow_ags": "false", "xla_enable_async_collective_permute": "true"}
_V6E = {"xla_tpu_scoped_vmem_limit_kib": "98304"}
# These follow MaxText's configs for dense models. TPU7x moves collectives to its SparseCores by default.
_TPU_FLAGS = {
    "v4": {"xla_enable_async_all_gather": "true"},
    "v5e": _OVERLAP_GATHERS | _OVERLAP_SUMS,
    "v5p": _OVERLAP_GATHERS | _OVERLAP_SUMS | _V5P,
    "v6e": _OVERLAP_GATHERS | _OVERLAP_SUMS | _V6E,
}


@functools.cache
def configure() -> dict[str, str]:
    """Apply the defaults, once in a process, and return what was added to each environment variable.

    Call this before anything asks JAX for a device. A backend that has already started does not see the settings.
    """
    added = {}
    if any(path.exists() for path in _NVIDIA_DEVICES):
        added[MEMORY_FRACTION] = "" if _users_fraction() else str(GPU_SHARE)
        added[_PINNED_LIMIT] = "" if _pins_by_choice() else str(_host_gibibytes())
        added["XLA_FLAGS"] = _gpu_flags(os.environ.get("XLA_FLAGS", ""))
    if flags := _TPU_FLAGS.get(tpu_generation() or ""):
        added["LIBTPU_INIT_ARGS"] = _missing(flags, os.environ.get("LIBTPU_INIT_ARGS", ""))
    added = {name: value for name, value in added.items() if value}
    for name, value in added.items():
        os.environ[name] = f"{os.environ.get(name, '')} {value}".strip()
    return added


def gpu_share() -> float:
    """Return the share of a GPU's memory that a run in this environment gets."""
    return _users_fraction() or GPU_SHARE


def tpu_generation() -> str | None:
    """Return the kind of TPU on this machine's PCI bus, such as "v5e", or None if it has none that we know."""
    for device in _PCI_DEVICES.glob("*"):
        with contextlib.suppress(OSError):
            vendor, model = ((device / name).read_text().strip() for name in ("vendor", "device"))
            if vendor == _GOOGLE and model in _GENERATIONS:
                return _GENERATIONS[model]
    return None


def _users_fraction() -> float | None:
    names = [name for name in (MEMORY_FRACTION, DEPRECATED_FRACTION) if os.environ.get(name)]
    if len(names) > 1:
        raise ConfigError(f"{names[0]} and {names[1]} are both set, which JAX refuses. Unset the second.")
    if not names:
        return None
    text = os.environ[names[0]]
    with contextlib.suppress(ValueError):
        if 0 < float(text) < float("inf"):  # unified memory allows more than 1
            return float(text)
    raise ConfigError(f"{names[0]} is {text!r}. Set it to a share of the GPU's memory, such as {GPU_SHARE}.")


def _pins_by_choice() -> bool:
    """Return whether the user has set the limit on pinned memory, or another of XLA's settings for that pool."""
    return any(name.startswith(_PINNED_LIMIT.removesuffix("LIMIT_GB")) for name in os.environ)


def _host_gibibytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**30


def _gpu_flags(given: str) -> str:
    if given.strip() and not given.lstrip().startswith("-"):  # XLA then takes it for the name of a file of flags
        return ""
    chosen = [value for name, value in _parsed(given).items() if name in (_DETERMINISTIC, _ALSO_DETERMINISTIC)]
    if not chosen:
        return _missing({_DETERMINISTIC: "true", _SHARD_AUTOTUNING: "false"}, given)
    # Processes that time kernels apart may compile different programs, so they must then share their results.
    deterministic = any(value.lower() in ("", "true", "1") for value in chosen)
    return _missing({_SHARD_AUTOTUNING: "false"}, given) if deterministic else ""


def _missing(flags: Mapping[str, str], given: str) -> str:
    """Spell out those of `flags` that the user's text does not set, whether as --name or as --noname."""
    named = _parsed(given)
    return " ".join(f"--{name}={value}" for name, value in flags.items() if not {name, f"no{name}"} & named.keys())


def _parsed(flags: str) -> dict[str, str]:
    return dict(re.findall(r"(?<!\S)--?(\w+)=?(\S*)", flags))


_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # from malloc.h
_HUGE_PAGES = 14  # MADV_HUGEPAGE, from mman.h
_OVERCOMMIT = Path("/proc/sys/vm/overcommit_memory")
_HUGE_PAGES_MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_DEFAULTS = {_TRIM_THRESHOLD: 128 * 1024, _MMAP_MAX: 65_536}
_LARGE = 2**27  # bytes
_HEAPS: list[ctypes.CDLL] = []  # one for each open `reused_heap`


@contextlib.contextmanager
def reused_heap() -> Iterator[None]:
    """Keep freed memory for the length of the block. Enter it before JAX starts its threads, for full effect."""
    # Asking JAX for its devices would start those threads, each with an arena that cannot hold a large block.
    accelerated = any(importlib.util.find_spec(plugin) for plugin in ("libtpu", "jax_plugins"))
    if platform.libc_ver()[0] != "glibc" or (accelerated and jax.config.jax_platforms != "cpu"):  # type: ignore[attr-defined]
        yield
        return
    libc = ctypes.CDLL(None)
    _HEAPS.append(libc)

    def release(event: str, duration_secs: float, **_: Any) -> None:
        """A new program has new sizes, which the holes that are kept may not fit."""
        if event.endswith("backend_compile_duration"):
            _trim(libc)

    for setting, value in {_ARENA_MAX: 1, _MMAP_MAX: 0, _TRIM_THRESHOLD: -1}.items():
        libc.mallopt(setting, value)
    _trim(libc)
    jax.monitoring.register_event_duration_secs_listener(release)
    try:
        yield
    finally:
        _HEAPS.pop()
        jax.monitoring.unregister_event_duration_listener(release)
        for setting, value in _DEFAULTS.items():
            libc.mallopt(setting, value)
        libc.malloc_trim(0)


def make_room(size: int) -> None:
    """Call just before a program whose temporaries take about `size` bytes.

    glibc asks for a little more than an aligned block needs, so it passes over the hole that the last one left, and a
    run would hold two or three. Giving that hole back costs little only where huge pages replace it at once.
    """
    if _HEAPS and size >= _LARGE and _has_huge_pages():
        _trim(_HEAPS[-1])


def _has_huge_pages() -> bool:
    """And whether spare addresses are free: under a limit, or with strict overcommit, they count as memory."""
    limits = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    with contextlib.suppress(OSError):
        allowed = _OVERCOMMIT.read_text().strip() != "2" and "[never]" not in _HUGE_PAGES_MODE.read_text()
        return allowed and limits == {resource.RLIM_INFINITY}
    return False


def _trim(libc: ctypes.CDLL) -> None:
    """Then extend the heap by addresses that take no memory until they are used, and fault in 2 MiB at a time."""
    libc.malloc_trim(0)
    if not _has_huge_pages():
        return
    size, libc.malloc.restype = os.sysconf("SC_PHYS_PAGES") // 4 * mmap.PAGESIZE, ctypes.c_void_p
    if block := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), ctypes.c_size_t(size), _HUGE_PAGES)
        libc.free(ctypes.c_void_p(block))
