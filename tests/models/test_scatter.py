"""The deterministic scatter-add, and the gather whose gradient uses it, against NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl_llm.models.array_ops import add_rows, add_sorted, take_rows

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("add", [add_rows, add_sorted])
@pytest.mark.parametrize(("count", "places"), [(1, 3), (33, 1), (64, 5), (200, 90)])
def test_rows_are_summed_by_index_and_those_past_the_end_are_dropped(add, count, places):
    random = np.random.default_rng(count)
    indices, rows = random.integers(0, places + 2 * (places > 1), count), random.normal(size=(count, 3))
    expected = np.ones((places + 2, 3))
    np.add.at(expected, indices, rows)
    assert_allclose(jax.jit(add)(np.ones((places, 3)), indices, rows), expected[:places], atol=1e-5)


def test_a_row_that_is_taken_twice_gets_both_gradients():
    table, indices = np.arange(8.0).reshape(4, 2), np.array([[3, 0], [3, 3]])
    gradient = jax.grad(lambda table: (take_rows(table, indices) ** 2).sum() / 2)(table)
    assert_allclose(gradient, table * np.array([[1], [0], [0], [3]]))
