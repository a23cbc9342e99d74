"""The gated delta rule over the learner's packed rows, in which a prompt is computed once for all its responses.

A row is a forest in depth-first order (see `packing`), and a token continues from the state after its parent. The row
is cut into chunks where it lies, so a chunk may hold parts of several branches. A link is a run of a chunk's tokens
that all descend from one token of an earlier chunk. A loop over the links computes the state after that token and lets
the run read it. There is a link for each chunk and at most one more for each branch, so the cost is linear in length.

A token with descendants beyond its own chunk lies on the path to that chunk's last token. So only the last token's
entry state has to be kept for each chunk.

Axes: as in `delta_rule`, and R rows of L tokens.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from jaxrl_llm.models import delta_rule
from jaxrl_llm.models.array_ops import add_rows, through_forward_rules
from jaxrl_llm.models.delta_rule import CHUNK, Chunks, DeltaInputs, in_chunks
from jaxrl_llm.models.sharding import per_device, sharding

_NO_PARENT = -1
_JUMPS_AT_ONCE = 64  # The convolution's backward pass handles the first tokens of this many branches at a time.


class _Links(NamedTuple):
    """Which state each token enters its chunk with."""

    entries: Array  # [N, C] each token's nearest ancestor in an earlier chunk, or _NO_PARENT
    follows: Array  # [N, C, C] whether the second token is the first token or its ancestor
    starts: Array  # [N * C] the first token of each link, in order, and then other tokens
    length: Array  # [] the number of links


class _Passed(NamedTuple):
    """The results of the loop over the links."""

    reads: Array  # [N, H, 2 * C, Dv] what each token reads from its entry state
    states: Array  # [N, H, Dk, Dv] the entry state of each chunk's last token


def packed_recurrence(positions: Array, end: Array, mesh: Mesh, key_size: int) -> Callable[[DeltaInputs], Array]:
    """Return the function that gives the outputs [R, L, K, G, Dv] for rows with these `positions` and `end` [R, L].

    Each device runs whole rows. The `sequence` mesh axis therefore splits the heads here, as the `tensor` axis does.
    """
    on_device = functools.partial(_on_device, key_size)

    def recur(inputs: DeltaInputs) -> Array:
        if mesh.size == 1:
            return on_device(inputs, positions, end)
        rows, _, heads = sharding(mesh, "rows _ recurrent_heads", inputs.features.shape).spec
        by_token = PartitionSpec(rows, None, heads)
        specs = DeltaInputs(by_token, by_token, by_token, PartitionSpec(None, heads))
        in_specs = (specs, PartitionSpec(rows), PartitionSpec(rows))
        return per_device(on_device, mesh, in_specs, by_token)(inputs, positions, end)

    return recur


def _on_device(key_size: int, inputs: DeltaInputs, positions: Array, end: Array) -> Array:
    """Return the outputs [R, L, K, G, Dv] of one device's rows, which are laid end to end as one forest."""
    rows, length = positions.shape
    shape = inputs.beta.shape
    inputs = inputs.map_tokens(lambda array: jax.lax.collapse(array, 0, 2))
    parents = _parents(positions.ravel())
    links = _links(parents, (end + length * jnp.arange(rows)[:, None]).ravel())

    history = [inputs.features]
    for _ in inputs.filters[1:]:
        history.append(_from_parents(history[-1], parents))
    qkv = delta_rule.convolve(history, inputs.filters, key_size, shape[-1])
    chunks, scores = delta_rule.prepare(qkv, inputs, links.follows)
    return delta_rule.outputs(chunks, scores, _pass_states(chunks, links), rows * length).reshape(*shape, -1)


def _parents(positions: Array) -> Array:
    """Return each token's parent [T], given its depth `positions` [T] in a forest in depth-first order.

    A first child follows its parent. Any other child has the parent of the previous token of the same depth.
    """
    ranks = jnp.arange(len(positions))
    is_first_child = positions == jnp.roll(positions, 1) + 1
    by_depth = jnp.argsort(positions, stable=True)
    first_siblings = by_depth[jax.lax.cummax(jnp.where(is_first_child[by_depth], ranks, 0))]
    return jnp.where(positions > 0, first_siblings[jnp.argsort(by_depth)] - 1, _NO_PARENT)


def _links(parents: Array, end: Array) -> _Links:
    """Return the links of a forest, given each token's parent and the end of its subtree, both [T]."""
    parents = in_chunks(parents, _NO_PARENT)
    indices = jnp.arange(parents.size).reshape(parents.shape)
    later = indices[:, :, None]
    earlier = indices[:, None, :]
    follows = (earlier == later) | ((earlier < later) & (later < in_chunks(end)[:, None, :]))
    entries = jnp.where(follows, parents[:, None, :], parents.size).min(-1)
    previous = jnp.pad(entries[:, :-1], ((0, 0), (1, 0)), constant_values=_NO_PARENT)
    starts_link = ((entries != _NO_PARENT) & (entries != previous)).ravel()
    return _Links(entries, follows, jnp.argsort(~starts_link, stable=True), starts_link.sum())


@jax.custom_vjp
def _from_parents(features: Array, parents: Array) -> Array:
    """Return the features [T, K, F] of each token's parent, which are zero for a root."""
    return jnp.where((parents != _NO_PARENT)[:, None, None], features.at[parents].get(mode="clip"), 0)


def _from_parents_forward(features: Array, parents: Array) -> tuple[Array, Array]:
    return _from_parents.fun(features, parents), parents


def _from_parents_backward(parents: Array, d_result: Array) -> tuple[Array, None]:
    """Shift the gradient back by one token, and scatter only for the few tokens that do not follow their parent."""
    count = len(parents)
    is_next = (parents == jnp.arange(count) - 1) & (parents != _NO_PARENT)
    is_jump = ~is_next & (parents != _NO_PARENT)
    jumps = jnp.sort(jnp.where(is_jump, jnp.arange(count), count))

    def add_jumps(number: Array, total: Array) -> Array:
        tokens = jumps.at[number * _JUMPS_AT_ONCE + jnp.arange(_JUMPS_AT_ONCE)].get(mode="fill", fill_value=count)
        targets = parents.at[tokens].get(mode="fill", fill_value=count)
        return add_rows(total, targets, d_result.at[tokens].get(mode="clip"))

    shifted = jnp.roll(jnp.where(is_next[:, None, None], d_result, 0), -1, 0)
    return jax.lax.fori_loop(0, -(-is_jump.sum() // _JUMPS_AT_ONCE), add_jumps, shifted), None


_from_parents.defvjp(_from_parents_forward, _from_parents_backward)


class _Link(NamedTuple):
    """One link, which passes the state after a token of the chunk `source` to some tokens of the chunk `target`."""

    source: Array  # []
    target: Array  # []
    token: Array  # [] the token's index in its chunk
    follows: Array  # [C] the token's ancestors in its chunk, with itself
    entering: Array  # [C] the target's tokens that read the state

    @classmethod
    def at(cls, links: _Links, number: Array) -> "_Link":
        """Return the link with this number."""
        target, first = jnp.divmod(links.starts[number], CHUNK)
        entry = links.entries[target, first]
        source, token = jnp.divmod(entry, CHUNK)
        return cls(source, target, token, links.follows[source, token], links.entries[target] == entry)

    def inputs(self, chunks: Chunks, passed: _Passed) -> tuple[Chunks, _Passed]:
        """Return what the link reads: the target's readers, and everything else from the source."""
        chunk, source = jax.tree.map(lambda array: array[self.source], (chunks, passed))
        return chunk._replace(readers=chunks.readers[self.target]), source

    def results(self, chunk: Chunks, source: _Passed) -> _Passed:
        """Return what the link adds to the target's results."""
        state = delta_rule.state_after(chunk, source.reads, source.states, self.token, self.follows)
        return _Passed(delta_rule.read(chunk.readers, state, self.entering), jnp.where(self.entering[-1], state, 0))


def _add_at[Tree](totals: Tree, index: Array, parts: Tree) -> Tree:
    """Add each of `parts` to one entry of the first axis of its total, in place."""

    def add(total: Array, part: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(total, total[index] + part.astype(total.dtype), index, 0)

    return jax.tree.map(add, totals, parts)


@jax.custom_vjp
def _pass_states(chunks: Chunks, links: _Links) -> Array:
    """Return what every token reads [N, H, 2 * C, Dv] from its entry state.

    JAX cannot differentiate a loop of unknown length in reverse mode, so the backward pass is written by hand.
    """
    return _pass_states_forward(chunks, links)[0]


def _pass_states_forward(chunks: Chunks, links: _Links) -> tuple[Array, tuple[Chunks, _Links, _Passed]]:
    def follow(number: Array, passed: _Passed) -> _Passed:
        link = _Link.at(links, number)
        return _add_at(passed, link.target, through_forward_rules(link.results, *link.inputs(chunks, passed)))

    count, heads, _, key_size = chunks.keys.shape
    value_size = chunks.writes.shape[-1]
    zeros = _Passed(jnp.zeros((count, heads, 2 * CHUNK, value_size)), jnp.zeros((count, heads, key_size, value_size)))
    passed = jax.lax.fori_loop(0, links.length, follow, zeros)
    return passed.reads, (chunks, links, passed)


def _pass_states_backward(residuals: tuple[Chunks, _Links, _Passed], d_reads: Array) -> tuple[Chunks, None]:
    """Go through the links in reverse. A link reads only results that were final by then, so one copy serves all."""
    chunks, links, passed = residuals

    def follow_back(number: Array, totals: tuple[Chunks, _Passed]) -> tuple[Chunks, _Passed]:
        d_chunks, d_passed = totals
        link = _Link.at(links, links.length - 1 - number)
        _, vjp = jax.vjp(link.results, *link.inputs(chunks, passed))
        d_chunk, d_source = vjp(jax.tree.map(lambda array: array[link.target], d_passed))
        d_readers = _add_at(d_chunks.readers, link.target, d_chunk.readers)
        d_others = _add_at(d_chunks[1:], link.source, d_chunk[1:])
        return Chunks(d_readers, *d_others), _add_at(d_passed, link.source, d_source)

    start = (jax.tree.map(jnp.zeros_like, chunks), _Passed(d_reads, jnp.zeros_like(passed.states)))
    return jax.lax.fori_loop(0, links.length, follow_back, start)[0], None


_pass_states.defvjp(_pass_states_forward, _pass_states_backward)
