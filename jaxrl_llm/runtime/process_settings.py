"""Process-wide settings: the accelerator runtime's environment variables, and glibc's heap on a CPU.

An accelerator's runtime reads its environment variables once, when JAX's backend starts. `configure` sets them only for
hardware that this machine has, and never overrides the user's own choice. Finding the hardware makes no network request
and does not start the backend.

On a CPU, XLA frees a program's temporaries after every call, and glibc returns large blocks straight to the kernel.
Each step would then page-fault gigabytes in again, so `reused_heap` makes glibc keep freed memory. Accelerators have
their own memory pools and do not need this.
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

import jax

from jaxrl_llm.errors import ConfigError

MEMORY_FRACTION = "XLA_CLIENT_MEM_FRACTION"
GPU_SHARE = 0.9  # XLA's share of a GPU's memory. The rest is for CUDA's context, NCCL and the programs' code.
DEPRECATED_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
# XLA pins host memory on demand, but by default no more than 64 GiB, which an offloaded optimizer can exceed.
_PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"

_NVIDIA_DEVICES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # The second path is WSL's.
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE_VENDOR_ID = "0x1ae0"
_TPU_GENERATIONS = {"0x005e": "v4", "0x0062": "v5p", "0x0063": "v5e", "0x006f": "v6e", "0x0076": "tpu7x"}

# Scatters and reductions add in a fixed order, and kernels are chosen without timing them. Exact resume needs both.
_DETERMINISTIC = "xla_gpu_exclude_nondeterministic_ops"
_ALSO_DETERMINISTIC = "xla_gpu_deterministic_ops"
# Processes that divide autotuning among them would wait for one that found the program in the compilation cache.
_SHARD_AUTOTUNING = "xla_gpu_shard_autotuning"

# These flags gather a layer's weights while the layer before it computes.
_OVERLAP_GATHERS = {
    "xla_enable_async_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
    "xla_tpu_overlap_compute_collective_tc": "true",
}
# These flags sum gradients across slices while the backward pass goes on.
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

# These three are mallopt's parameters, from malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_MAX = -4
_ARENA_MAX = -8
_HUGE_PAGES = 14  # MADV_HUGEPAGE, from mman.h
_OVERCOMMIT = Path("/proc/sys/vm/overcommit_memory")
_HUGE_PAGES_MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MALLOC_DEFAULTS = {_TRIM_THRESHOLD: 128 * 1024, _MMAP_MAX: 65_536}
_LARGE = 2**27  # `make_room` ignores temporaries of fewer bytes than this.
_HEAPS: list[ctypes.CDLL] = []  # This has one entry for each open `reused_heap` block.


@functools.cache
def configure() -> dict[str, str]:
    """Apply the defaults, once in a process, and return what was added to each environment variable.

    Call this before anything asks JAX for a device. A backend that has already started does not see the settings.
    """
    added = {}
    if any(path.exists() for path in _NVIDIA_DEVICES):
        added[MEMORY_FRACTION] = "" if _users_fraction() else str(GPU_SHARE)
        added[_PINNED_LIMIT] = "" if _user_set_pinned_memory() else str(_host_gibibytes())
        added["XLA_FLAGS"] = _gpu_flags(os.environ.get("XLA_FLAGS", ""))
    if flags := _TPU_FLAGS.get(tpu_generation() or ""):
        added["LIBTPU_INIT_ARGS"] = _missing_flags(flags, os.environ.get("LIBTPU_INIT_ARGS", ""))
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
            if vendor == _GOOGLE_VENDOR_ID and model in _TPU_GENERATIONS:
                return _TPU_GENERATIONS[model]
    return None


def _users_fraction() -> float | None:
    """Return the share of a GPU's memory that the user's environment sets, or None if it sets none."""
    names = [name for name in (MEMORY_FRACTION, DEPRECATED_FRACTION) if os.environ.get(name)]
    if len(names) > 1:
        raise ConfigError(f"{names[0]} and {names[1]} are both set, which JAX refuses. Unset {names[1]}.")
    if not names:
        return None
    text = os.environ[names[0]]
    with contextlib.suppress(ValueError):
        if 0 < float(text) < float("inf"):  # Unified memory allows more than 1.
            return float(text)
    raise ConfigError(f"{names[0]} is {text!r}. Set it to a share of the GPU's memory, such as {GPU_SHARE}.")


def _user_set_pinned_memory() -> bool:
    """Return whether the user has set the limit on pinned memory, or another of XLA's settings for that pool."""
    return any(name.startswith(_PINNED_LIMIT.removesuffix("LIMIT_GB")) for name in os.environ)


def _host_gibibytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**30


def _gpu_flags(user_flags: str) -> str:
    """Return the XLA flags to add for a GPU, given the user's own XLA_FLAGS."""
    if user_flags.strip() and not user_flags.lstrip().startswith("-"):  # XLA then reads it as a file's name.
        return ""
    chosen = [
        value for name, value in _parse_flags(user_flags).items() if name in (_DETERMINISTIC, _ALSO_DETERMINISTIC)
    ]
    if not chosen:
        return _missing_flags({_DETERMINISTIC: "true", _SHARD_AUTOTUNING: "false"}, user_flags)
    # Processes that time kernels apart may compile different programs, so they must then share their results.
    deterministic = any(value.lower() in ("", "true", "1") for value in chosen)
    return _missing_flags({_SHARD_AUTOTUNING: "false"}, user_flags) if deterministic else ""


def _missing_flags(flags: Mapping[str, str], user_flags: str) -> str:
    """Return, as text, those of `flags` that the user has not set as --name or as --noname."""
    named = _parse_flags(user_flags)
    return " ".join(f"--{name}={value}" for name, value in flags.items() if not {name, f"no{name}"} & named.keys())


def _parse_flags(flags: str) -> dict[str, str]:
    """Return the value of each flag in a text, by the flag's name."""
    return dict(re.findall(r"(?<!\S)--?(\w+)=?(\S*)", flags))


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

    def release(event: str, duration_secs: float, **_: object) -> None:
        """Trim the heap after a compilation, because a new program's blocks may not fit the holes that are kept."""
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
        for setting, value in _MALLOC_DEFAULTS.items():
            libc.mallopt(setting, value)
        libc.malloc_trim(0)


def release_freed_memory() -> None:
    """Give the memory that glibc's heaps hold unused back to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def make_room(size: int) -> None:
    """Trim the heap, if that helps, just before a program whose temporaries take about `size` bytes.

    glibc asks for a little more than an aligned block needs, so it skips the hole that the previous block left, and a
    run would hold two or three such blocks. Returning the hole to the kernel is cheap only if huge pages replace it at
    once.
    """
    if _HEAPS and size >= _LARGE and _has_huge_pages():
        _trim(_HEAPS[-1])


def _has_huge_pages() -> bool:
    """Return whether huge pages are on and unused address space costs nothing.

    Under a resource limit, or with strict overcommit, unused address space counts as memory.
    """
    limits = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    with contextlib.suppress(OSError):
        allowed = _OVERCOMMIT.read_text().strip() != "2" and "[never]" not in _HUGE_PAGES_MODE.read_text()
        return allowed and limits == {resource.RLIM_INFINITY}
    return False


def _trim(libc: ctypes.CDLL) -> None:
    """Return free memory to the kernel, and then extend the heap with address space for huge pages.

    The new addresses take no memory until they are used, and then fault in 2 MiB at a time.
    """
    libc.malloc_trim(0)
    if not _has_huge_pages():
        return
    size = os.sysconf("SC_PHYS_PAGES") // 4 * mmap.PAGESIZE
    libc.malloc.restype = ctypes.c_void_p
    block = libc.malloc(ctypes.c_size_t(size))
    if block:
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), ctypes.c_size_t(size), _HUGE_PAGES)
        libc.free(ctypes.c_void_p(block))
