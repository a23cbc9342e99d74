"""Running a model's layers as few scans as their order allows, so that compiling takes no longer for a deeper model.

Consecutive layers of one kind form a run, which is one scan. A pattern of runs that repeats, such as Qwen3.5's three
recurrent layers and one of attention, is one scan too. Its runs are unrolled, because a scan inside a scan would copy
each run's weights and gradients once more.
"""

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models.layers.layer import Layer

PyTree = Any
# This is called as (kind, in_loop, hidden, (one layer of `stacks[kind]`, one layer of `per_layer`)), and returns the
# new hidden states and the layer's outputs. `in_loop` is false for a layer that is called directly, and not by a scan.
LayerFunction = Callable[[Layer, bool, Array, tuple[PyTree, PyTree]], tuple[Array, PyTree]]


class LayerRun(NamedTuple):
    """Consecutive layers of one kind."""

    kind: Layer
    length: int


class Pattern(NamedTuple):
    """Runs of different kinds, which follow one another `repeats` times."""

    runs: tuple[LayerRun, ...]
    repeats: int


def patterns(kinds: Sequence[Layer]) -> list[Pattern]:
    """Cut a sequence of layers' kinds into patterns. A run that is part of no repetition is a pattern by itself."""
    runs = tuple(LayerRun(kind, len(list(layers))) for kind, layers in itertools.groupby(kinds))
    found = []
    while runs:
        # A pattern has each kind once, so it can only end where its first kind comes again.
        period = next((index for index in range(1, len(runs)) if runs[index].kind == runs[0].kind), len(runs))
        first = runs[:period]
        repeats = len(list(itertools.takewhile(first.__eq__, itertools.batched(runs, period))))
        if repeats == 1 or len({run.kind for run in first}) < period:
            found.append(Pattern(runs[:1], 1))
        else:
            found.append(Pattern(first, repeats))
        runs = runs[len(found[-1].runs) * found[-1].repeats :]
    return found


def scan_layers(
    function: LayerFunction, kinds: Sequence[Layer], hidden: Array, stacks: Mapping[Layer, PyTree], per_layer: PyTree
) -> tuple[Array, PyTree]:
    """Pass `hidden` through all the layers, and return it with their outputs stacked on a first axis.

    The first axis of `stacks[kind]` covers the layers of that kind, and the first axis of `per_layer` covers them all.
    """
    used = collections.Counter[Layer]()
    outputs = []
    for pattern in patterns(kinds):
        period = sum(run.length for run in pattern.runs)
        inputs = _cut(per_layer, used.total(), pattern.repeats, period)
        weights = []
        for kind, length in pattern.runs:
            weights.append(_cut(stacks[kind], used[kind], pattern.repeats, length))
            used[kind] += pattern.repeats * length
        run_once = functools.partial(_run_once, function, pattern)
        if pattern.repeats == 1:
            hidden, output = run_once(hidden, (weights, inputs))
        else:
            hidden, output = jax.lax.scan(run_once, hidden, (weights, inputs))
            output = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), output)
        outputs.append(output)
    return hidden, _concatenate(outputs)


def _run_once(
    function: LayerFunction, pattern: Pattern, hidden: Array, arrays: tuple[list[PyTree], PyTree]
) -> tuple[Array, PyTree]:
    """Run one repetition of a pattern, given each run's weights and the inputs of all its layers."""
    weights, inputs = arrays
    start = 0
    outputs = []
    for (kind, length), run_weights in zip(pattern.runs, weights, strict=True):
        run_arrays = (run_weights, _cut(inputs, start, 1, length))
        start += length
        if length > 1:
            run_layer = functools.partial(function, kind, True)
            hidden, output = jax.lax.scan(run_layer, hidden, run_arrays, unroll=pattern.repeats > 1)
        else:
            only_layer = jax.tree.map(operator.itemgetter(0), run_arrays)
            hidden, output = function(kind, pattern.repeats > 1, hidden, only_layer)
            output = jax.tree.map(operator.itemgetter(None), output)
        outputs.append(output)
    return hidden, _concatenate(outputs)


def _cut(tree: PyTree, start: int, repeats: int, length: int) -> PyTree:
    """Return `repeats * length` layers from `start` on, as [repeats, length, ...], or as [length, ...] for 1 repeat."""
    leading = (length,) if repeats == 1 else (repeats, length)
    return jax.tree.map(lambda array: array[start : start + repeats * length].reshape(leading + array.shape[1:]), tree)


def _concatenate(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *trees)
