"""The chunked gated delta rule over a forest, against the recurrence taken one token at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

from jaxrl_llm.models.delta_forest import packed_recurrence
from jaxrl_llm.models.delta_rule import DeltaInputs
from jaxrl_llm.models.sharding import MeshShape

ROWS, LENGTH, HEADS, GROUP, KEY, VALUE, TAPS = 2, 200, 4, 2, 5, 3, 4


def forest(random, branching):
    """Return one row's parents, depths and subtree ends. A token starts a branch with probability `branching`."""
    parents, depths, end, path = [], [], np.zeros(LENGTH, int), []
    for token in range(LENGTH):
        if random.random() < branching:
            path = path[: random.integers(len(path) + 1) if random.random() < 0.2 else -random.integers(1, 30)]
        parents.append(path[-1] if path else -1)
        depths.append(len(path))
        path = [*path, token]
        end[path] = token + 1
    return parents, depths, end


def token_by_token(inputs, parents):
    """Every token keeps its own state and recent inputs. The extra last entry, which a root reads, stays zero."""

    def row(features, beta, log_decay, parents):
        def take(carry, token):
            states, recent = carry
            seen = jnp.concatenate([recent[parents[token], 1:], features[token][None]])
            q, k, v = jnp.split(jax.nn.silu((seen * inputs.filters).sum(0)), [KEY, 2 * KEY], -1)
            q, k = (x / jnp.sqrt((x**2).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
            state = states[parents[token]] * jnp.exp(log_decay[token])[..., None, None]
            error = v.reshape(HEADS, GROUP, VALUE) - jnp.einsum("hk,hgkv->hgv", k, state)
            state += jnp.einsum("hk,hg,hgv->hgkv", k, beta[token], error)
            return (states.at[token].set(state), recent.at[token].set(seen)), jnp.einsum("hk,hgkv->hgv", q, state)

        start = jnp.zeros((LENGTH + 1, HEADS, GROUP, KEY, VALUE)), jnp.zeros((LENGTH + 1, *inputs.filters.shape))
        return jax.lax.scan(take, start, jnp.arange(LENGTH))[1] / KEY**0.5

    return jax.vmap(row)(*inputs[:3], parents)


def example(branching):
    random = np.random.default_rng(0)
    parents, depths, end = map(np.array, zip(*(forest(random, branching) for _ in range(ROWS)), strict=True))
    inputs = DeltaInputs(
        features=random.normal(size=(ROWS, LENGTH, HEADS, 2 * KEY + GROUP * VALUE)),
        beta=random.uniform(size=(ROWS, LENGTH, HEADS, GROUP)) * np.array([0.05, 1]),
        log_decay=-random.exponential(size=(ROWS, LENGTH, HEADS, GROUP)) * np.array([[1e-3], [0.03], [1], [30]]),
        filters=random.normal(size=(TAPS, HEADS, 2 * KEY + GROUP * VALUE)),
    )
    return jax.tree.map(np.float32, inputs), parents, depths, end


def with_gradient(function, inputs):
    output, pull = jax.vjp(function, inputs)
    return output, *pull(jnp.cos(jnp.arange(output.size)).reshape(output.shape).astype(output.dtype))[0]


@pytest.mark.parametrize(
    ("branching", "mesh", "dtype"),
    [
        (0, MeshShape(fsdp=1), "float32"),
        (0.04, MeshShape(fsdp=1), "float32"),
        (0.6, MeshShape(fsdp=1), "float32"),
        (0.04, MeshShape(fsdp=2, sequence=2, tensor=2), "float32"),
        (0.04, MeshShape(fsdp=1), "bfloat16"),
    ],
    ids=["chains", "trees", "bushes", "mesh", "bfloat16"],
)
def test_values_and_gradients_are_those_of_the_recurrence(branching, mesh, dtype):
    inputs, parents, depths, end = example(branching)
    rounded = inputs._replace(features=inputs.features.astype(jnp.dtype(dtype)))
    recur = packed_recurrence(depths, end, mesh.build(), KEY)
    found = jax.jit(lambda x: with_gradient(recur, x))(rounded)
    expected = jax.jit(lambda x: with_gradient(lambda y: token_by_token(y, parents), x))(inputs)
    for ours, plain in zip(found, expected, strict=True):
        tiny.assert_close(ours.astype(np.float32), plain, 1e-4 if dtype == "float32" else 0.03)


def test_the_gradient_has_the_right_forward_derivative():
    """A trust region's curvature takes this derivative."""
    inputs, parents, depths, end = example(0.04)
    recur = jax.checkpoint(packed_recurrence(depths, end, MeshShape(fsdp=1).build(), KEY))

    def derivative(function):
        direction = jax.tree.map(lambda x: np.cos(7 * x), inputs)
        return jax.jit(lambda x: jax.jvp(lambda y: with_gradient(function, y), (x,), (direction,))[1])(inputs)

    for ours, plain in zip(derivative(recur), derivative(lambda x: token_by_token(x, parents)), strict=True):
        tiny.assert_close(ours, plain, 1e-3)
