"""Lowering for chips that are not here, and reading the text of lowered and compiled programs."""

import contextlib
import math
import re
import types
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

from jaxrl_llm.models.tuning import compute_capability, first_device, platform

_MATMUL = re.compile(r"(?:stablehlo\.dot_general|stablehlo\.dot|chlo\.ragged_dot)\b.*: \((.*)\) -> (tensor<.*?>)")
_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute|collective-broadcast)(?:-start)?\("
)


class Collective(NamedTuple):
    kind: str  # such as "all-gather"
    size: int  # numbers in its largest result, on one device
    line: str


@contextlib.contextmanager
def described(mesh):
    """Trace for the chip that `mesh` describes. Tokamax picks its GPU kernels by JAX's default device, so mock that."""
    if platform(mesh) != "gpu":
        yield
        return
    kind = first_device(mesh).device_kind
    device = types.SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=compute_capability(mesh))
    with mock.patch("jax.extend.backend.get_default_device", return_value=device):
        yield


def lower(jitted, mesh, *args, **kwargs):
    """Return the StableHLO text of a jitted function, for the chip of an abstract mesh."""
    target = {"gpu": "cuda"}.get(platform(mesh), platform(mesh))
    with described(mesh), jax.sharding.use_abstract_mesh(mesh):
        return jitted.trace(*args, **kwargs).lower(lowering_platforms=(target,)).as_text()


def matmul_types(text):
    """Return (left, right, result) element types, such as "bf16", of each matmul in lowered text."""
    found = []
    for operands, result in _MATMUL.findall(text):
        left, right, *_ = re.findall(r"tensor<(?:\d+x)*(\w+)>", operands)
        found.append((left, right, re.findall(r"tensor<(?:\d+x)*(\w+)>", result)[0]))
    return found


def custom_calls(text):
    """Return the target of each custom call in lowered or compiled text."""
    return [a or b for a, b in re.findall(r'custom_call @([\w$.]+)|custom_call_target="(.*?)"', text)]


def kernel_names(text):
    """Return the name of each Pallas kernel that lowered text calls, for a TPU or a GPU."""
    calls = (line for line in text.splitlines() if re.search(r"custom_call @(tpu_custom_call|mosaic_gpu)", line))
    names = (re.search(r'kernel_name = "(.*?)"|\\00(?!stable_)(\w+)_mosaic_gpu\\00', line) for line in calls)
    return [name[1] or name[2] for name in names]


def lowered_loops(text):
    """Return the text of each while loop in lowered text, with that of the functions that it calls."""
    functions = {
        m[1]: m[0] for m in re.finditer(r"^  func\.func \w+ @([\w.]+)\(.*\n(?:.*\n)*?  \}", text, re.MULTILINE)
    }
    found = re.finditer(r"^( +)%.* = stablehlo\.while.*\n(?=((?:.*\n)*?\1\}$))", text, re.MULTILINE)
    return ["\n".join([loop[2], *_reached(loop[2], r"call @([\w.]+)", functions, {}).values()]) for loop in found]


def _reached(part, reference, bodies, seen):
    """Return the bodies that `part` refers to, directly or through others, by name."""
    for name in re.findall(reference, part):
        if name in bodies and name not in seen:
            seen[name] = bodies[name]
            _reached(bodies[name], reference, bodies, seen)
    return seen


def collectives(text):
    """Return the collectives in compiled HLO text."""
    found = []
    for line in text.splitlines():
        if match := _COLLECTIVE.search(line):
            shapes = re.findall(r"\[([\d,]*)\]", match[1])
            size = max(math.prod(int(n) for n in shape.split(",") if n) for shape in shapes)
            found.append(Collective(match[2], size, line.strip()))
    return found


def loops(text):
    """Return the text of each while loop in compiled HLO: its condition, its body, and all that they call."""
    computations = {
        match[1]: match[0] for match in re.finditer(r"^(?:ENTRY )?%([\w.-]+) .*\{\n(?:.*\n)*?\}$", text, re.MULTILINE)
    }
    whiles = (line for line in text.splitlines() if " while(" in line)
    return ["\n".join(_reached(line, r"%([\w.-]+)", computations, {}).values()) for line in whiles]


def collectives_in_loops(text, holding=""):
    """Return the collectives inside the while loops of compiled HLO whose text matches the pattern `holding`."""
    found = (collective for loop in loops(text) if re.search(holding, loop) for collective in collectives(loop))
    return list(dict.fromkeys(found))


def device_groups(collective):
    """Return the groups of devices that take part in a collective together, by their places in the mesh."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", collective.line):
        groups = (frozenset(map(int, group.split(","))) for group in re.findall(r"\{([\d,]+)\}", listed[1]))
        return sorted(map(sorted, set(groups)))
    if iota := re.search(r"replica_groups=\[([\d,]+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?", collective.line):
        groups, shape, order = (part and [int(n) for n in part.split(",")] for part in iota.groups())
        devices = np.arange(math.prod(shape)).reshape(shape)
        return sorted(map(sorted, (devices.transpose(order) if order else devices).reshape(groups).tolist()))
    if named := re.search(r"replica_groups=mesh\[(.*?)\] \{(.*?)\}", collective.line):
        sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", named[1])}
        along = [list(sizes).index(name) for name in re.findall(r"'(\w+)'", named[2])]
        devices = np.arange(math.prod(sizes.values())).reshape(list(sizes.values()))
        groups = np.moveaxis(devices, along, range(-len(along), 0)).reshape(
            -1, math.prod(np.take(devices.shape, along))
        )
        return sorted(map(sorted, groups.tolist()))
    raise ValueError(f"The groups are in an unknown form: {collective.line}")
