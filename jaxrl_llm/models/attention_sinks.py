"""Attention sinks, as in gpt-oss: each query head has a learned logit that joins the softmax and has no value.

A sink only enlarges the softmax's denominator. So a kernel can attend without it, and the result is corrected here.
Flash attention's backward pass needs no change either: given the corrected output and logsumexp, it returns the right
gradients of the queries, keys and values. A soft cap does not apply to a sink.
"""

import jax.numpy as jnp
from jax import Array


def add_sinks(out: Array, logsumexp: Array, sinks: Array) -> tuple[Array, Array]:
    """Return the attention output and its logsumexp after the sinks have joined the softmax.

    Args:
        out: [..., H] the attention output without sinks. The new output has the same dtype.
        logsumexp: [...] the natural logarithm of the softmax's denominator without sinks, in float32.
        sinks: The sinks' logits, in a shape that broadcasts to that of `logsumexp`.
    """
    with_sinks = jnp.logaddexp(logsumexp, sinks)
    share_of_keys = jnp.exp(logsumexp - with_sinks)
    return (out * share_of_keys[..., None]).astype(out.dtype), with_sinks


def sink_gradient(sinks: Array, logsumexp: Array, delta: Array) -> Array:
    """Return the gradient of the sinks, summed over the queries that share each sink.

    Args:
        sinks: The sinks' logits. They have as many axes as `logsumexp`, with size 1 where queries share a sink.
        logsumexp: [...] the natural logarithm of the softmax's denominator, with the sinks.
        delta: [...] the dot product of each query's output, with the sinks, and that output's gradient.
    """
    shared_axes = tuple(axis for axis, size in enumerate(sinks.shape) if size == 1)
    sink_weights = jnp.exp(sinks - logsumexp)
    return -(sink_weights * delta).sum(shared_axes, keepdims=True).astype(sinks.dtype)
