"""Scans over layers of several kinds. Letters stand for the kinds."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_llm.models.layers.layer_scan import patterns, scan_layers


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ("aaaa", [("aaaa", 1)]),
        ("aaab" * 6, [("aaab", 6)]),
        ("dmmmm", [("d", 1), ("mmmm", 1)]),
        ("aabaabaa", [("aab", 2), ("aa", 1)]),
        ("ababcdcd", [("ab", 2), ("cd", 2)]),
    ],
)
def test_a_repeated_pattern_is_one_scan(kinds, expected):
    found = [("".join(run.kind * run.length for run in runs), repeats) for runs, repeats in patterns(kinds)]
    assert found == expected


@pytest.mark.parametrize("kinds", ["aaabaaab", "abcbabcbaa", "baabaac"])
def test_each_layer_runs_in_order_with_its_own_weights_and_inputs(kinds):
    def layer(kind, in_loop, hidden, arrays):
        weight, own_input = arrays
        return 2 * hidden + weight * ord(kind) + own_input, hidden

    stacks = {kind: jnp.arange(kinds.count(kind)) + 1 for kind in kinds}
    last, inputs = scan_layers(layer, kinds, jnp.int32(0), stacks, jnp.arange(len(kinds)))
    expected = [0]
    for number, kind in enumerate(kinds):
        expected.append(2 * expected[-1] + kinds[: number + 1].count(kind) * ord(kind) + number)
    np.testing.assert_array_equal([*inputs, last], expected)
