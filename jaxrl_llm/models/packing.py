"""Between a microbatch's targets [R, M] and the loss's view [P, G, T], by the microbatch's own indices alone.

Responses that begin alike share targets, so several entries of the view may stand for one target.

From sequences to packed rows, on the host.

A row is a forest of tokens laid out depth first. Sorting sequences gives that order, and puts each next to the
one with which it shares most. So whatever they share is computed once per row: a group's prompt, a system prompt,
the trunk of a tree, two identical responses.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm.models.array_ops import add_rows
from jaxrl_llm.models.bin_packing import RowShapes, arrange
from jaxrl_llm.models.experts import UNROUTED
from jaxrl_llm.models.sharding import row_shards, sharding
from jaxrl_llm.runtime import hosts

_BLOCK = 16_384  # Entries that a device moves at once.


class Placement(NamedTuple):
    """The entries of the flattened view that one microbatch holds, and the flattened target of each. On the host."""

    entries: np.ndarray
    targets: np.ndarray

    def write(self, view: np.ndarray, outputs: np.ndarray) -> None:
        """Copy the microbatch's outputs [R, M] into `view`."""
        view.put(self.entries, outputs.take(self.targets))

    def collect(self, slopes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Return the sum of `slopes` [P, G, T] at each target, in an array of `shape` [R, M]."""
        sums = np.bincount(self.targets, slopes.take(self.entries), math.prod(shape))
        return sums.astype(np.float32).reshape(shape)


class DevicePlacement(NamedTuple):
    """The same within a program. The arrays list a whole minibatch, of which `start` to `stop` are this one's."""

    entries: Any
    targets: Any
    start: Any
    stop: Any

    @classmethod
    def whole(cls, placements: Sequence[Placement], size: int) -> "DevicePlacement":
        """Return the lists of a view that has `size` entries. Their length depends on nothing else."""
        lists = np.zeros((2, size + min(size, _BLOCK)), np.int32)
        stop = 0
        for placement in placements:
            lists[:, stop : stop + len(placement.entries)] = placement
            stop += len(placement.entries)
        return cls(lists[0], lists[1], np.int32(0), np.int32(stop))

    def write(self, view: Array, outputs: Array) -> Array:
        """Return `view` with the microbatch's outputs [R, M] in their places."""
        flat = self._moved(outputs.ravel(), view.ravel(), self.targets, self.entries, add=False)
        return flat.reshape(view.shape)

    def collect(self, slopes: Array, shape: tuple[int, ...]) -> Array:
        """Return the sum of `slopes` [P, G, T] at each target, in an array of `shape` [R, M]."""
        zeros = jnp.zeros(math.prod(shape))
        return self._moved(slopes.ravel(), zeros, self.entries, self.targets, add=True).reshape(shape)

    def _moved(self, source: Array, into: Array, origins: Array, places: Array, add: bool) -> Array:
        block = min(len(self.entries) // 2, _BLOCK)

        def move(turn: Array, into: Array) -> Array:
            first = self.start + turn * block
            own_origins, own_places = (jax.lax.dynamic_slice_in_dim(x, first, block) for x in (origins, places))
            own_places = jnp.where(first + jnp.arange(block) < self.stop, own_places, len(into) + jnp.arange(block))
            if add:
                return add_rows(into, own_places, source[own_origins])
            return into.at[own_places].set(source[own_origins], mode="drop", unique_indices=True)

        return jax.lax.fori_loop(0, -(-(self.stop - self.start) // block), move, into)


class Rows(struct.PyTreeNode):
    """One microbatch, a row for each shard of the mesh. R rows of L tokens, with up to M targets each."""

    tokens: Any  # [R, L]
    positions: Any  # [R, L]
    end: Any  # [R, L] where each token's subtree ends: the whole attention mask
    sources: Any  # [R, M] for each target, the token whose hidden state predicts it; a row's targets come first
    places: Any  # [R, M] for each target, where it stands itself
    labels: Any  # [R, M] for each target, its id
    counts: Any  # [R] targets per row
    routes: Any = None  # [R, L, layers, active experts] the choices to replay


class Microbatch(NamedTuple):
    """What the model is given. Its shapes do not depend on the batch's."""

    rows: Rows
    load: Any = None  # [layers, experts] over the whole minibatch, for the balance loss


@dataclasses.dataclass(frozen=True)
class Packed:
    """A minibatch's microbatches, where their targets stand in the loss's view, and what they hold in all."""

    microbatches: list[Microbatch]
    placements: list[Placement]
    shape: tuple[int, ...]  # [P, G, T] of the view
    tokens: int = 0  # that are computed, over all the rows
    room: int = 0  # those and the padding
    targets: int = 0  # tokens whose outputs the head computes
    pairs: int = 0  # of a query and a key that it sees

    def __iter__(self) -> Iterator[Microbatch]:
        return iter(self.microbatches)

    def __len__(self) -> int:
        return len(self.microbatches)

    def placed(self, mesh: Mesh) -> "Packed":
        """Return it with its rows on the devices."""
        where = sharding(mesh, "rows", (row_shards(mesh),))
        return dataclasses.replace(self, microbatches=[m._replace(rows=hosts.place(m.rows, where)) for m in self])

    def with_load(self, load: Any) -> "Packed":
        return dataclasses.replace(self, microbatches=[m._replace(load=load) for m in self])

    def unrouted(self) -> "Packed":
        """Return it for a model that chooses its own experts."""
        return dataclasses.replace(self, microbatches=[Microbatch(m.rows.replace(routes=None)) for m in self])

    def has_whole_groups(self) -> bool:
        """Return whether no group has tokens in two microbatches."""
        groups = [np.unique(placement.entries // math.prod(self.shape[1:])).tolist() for placement in self.placements]
        return sum(map(len, groups)) == len(set(itertools.chain(*groups)))


class Routes(NamedTuple):
    """The experts that the sampler chose at each place whose output predicts the next token."""

    prompts: Sequence[np.ndarray]  # per prompt, [its length - 1, layers, active experts]
    responses: np.ndarray  # [P, G, T, layers, active experts], by the token predicted


class _Path(NamedTuple):
    """A prompt and one response, or one branch of it."""

    ids: np.ndarray
    response: tuple[int, ...]  # its place in [P, G]
    wanted: np.ndarray  # true at the response's tokens whose outputs are needed, as its last is
    start: int  # the tokens before those: the prompt, and what the branch shares with the one before
    first: int  # the place in T of the first of those


def pack(prompts: Sequence[Sequence[int]], tokens: np.ndarray, wanted: np.ndarray, mesh: Mesh, limit: int) -> Packed:
    """`lay_out` on the devices, in rows of whatever length suits, up to `limit` tokens a device."""
    return lay_out(prompts, tokens, wanted, mesh, RowShapes.up_to(limit, mesh)).placed(mesh)


def lay_out(
    prompts: Sequence[Sequence[int]],
    tokens: np.ndarray,
    wanted: np.ndarray,
    mesh: Mesh,
    shapes: RowShapes,
    routes: Routes | None = None,
    together: bool = False,
    positions: np.ndarray | None = None,
) -> Packed:
    """Responses in microbatches, on the host.

    Args:
        prompts: The ids of each group's prompt.
        tokens: [P, G, T] response ids.
        wanted: [P, G, T] true where the head's outputs are needed. What follows a response's last is left out.
        mesh: Decides how many rows a microbatch has.
        shapes: Those that rows may have. They give way to a sequence that is longer.
        routes: What the rows are to replay.
        together: Whether to keep each group in one row, where it fits.
        positions: [P, G, T] each token's position in its response, if any response has branches (see `Batch`).
    """
    paths: list[_Path] = []
    for response in map(tuple, np.argwhere(wanted.any(-1)).tolist()):
        placed = None if positions is None else positions[response]
        paths += _paths(prompts[response[0]], tokens[response], np.asarray(wanted[response], bool), response, placed)
    if not paths:
        return Packed([], [], wanted.shape)
    paths.sort(key=lambda path: path.ids.tobytes())
    sizes, groups = [len(path.ids) for path in paths], [path.response[0] for path in paths]
    lengths = shapes.holding(max(sizes), mesh).lengths

    microbatches = []
    placements = []
    for length, members in arrange(sizes, _shared(paths), groups, lengths, mesh, together):
        rows = blank_rows(mesh, length, length)
        if routes:
            shape = *rows.tokens.shape, *routes.responses.shape[3:]
            rows = rows.replace(routes=np.full(shape, UNROUTED, routes.responses.dtype))
        ranks = [_fill(rows, row, [paths[i] for i in own], routes) for row, own in enumerate(members)]
        room = shapes.target_room(length, int(rows.counts.max()), mesh)
        rows = rows.replace(sources=rows.sources[:, :room], places=rows.places[:, :room], labels=rows.labels[:, :room])
        microbatches.append(Microbatch(rows))
        entries = [_entries(paths[i], wanted.shape) for own in members for i in own]
        targets = [row * room + rank for row, own in enumerate(ranks) for rank in own]
        placements.append(Placement(np.concatenate(entries), np.concatenate(targets)))
    tallies = np.sum([_tally(microbatch.rows) for microbatch in microbatches], 0).tolist()
    return Packed(microbatches, placements, wanted.shape, *tallies)


def _paths(
    prompt: Sequence[int], tokens: np.ndarray, wanted: np.ndarray, response: tuple[int, ...], positions: Any
) -> Iterator[_Path]:
    """Yield the branches of one response [T] that have a wanted token, each up to its last."""
    length = wanted.tobytes().rindex(1) + 1
    forks = [] if positions is None else (np.flatnonzero(np.diff(positions[:length]) != 1) + 1).tolist()
    ids: Any = prompt
    for first, stop in itertools.pairwise([0, *forks, length]):
        start = len(prompt) + (int(positions[first]) if first else 0)
        ids = np.concatenate([ids[:start], tokens[first:stop]], dtype=">u4", casting="unsafe")  # bytes sort as ids do
        if own := wanted[first:stop].tobytes().rfind(1) + 1:
            yield _Path(ids[: start + own], response, wanted[first : first + own], start, first)


def _entries(path: _Path, shape: tuple[int, ...]) -> np.ndarray:
    """Return where a response's wanted tokens stand in the flattened view."""
    return np.ravel_multi_index((*path.response, path.first), shape) + np.flatnonzero(path.wanted)


def _tally(rows: Rows) -> tuple[int, int, int, int]:
    """Return the counts that `Packed` keeps, for one microbatch."""
    tokens = int((rows.places.max(1) + 1)[rows.counts > 0].sum())  # a row's last token is a target
    return tokens, rows.tokens.size, int(rows.counts.sum()), int(rows.positions.sum(dtype=np.int64)) + tokens


def _shared(paths: list[_Path]) -> list[int]:
    """How many tokens each has in common with the one before."""
    return [0, *(common_prefix(a.ids, b.ids) for a, b in itertools.pairwise(paths))]


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    """Return how many ids both start with."""
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())


def blank_rows(mesh: Mesh, length: int, targets: int) -> Rows:
    """Rows of padding, in which each token sees only itself."""
    count = row_shards(mesh)
    (tokens, positions), by_target = np.zeros((2, count, length), np.int32), np.zeros((3, count, targets), np.int32)
    end = np.tile(np.arange(1, length + 1, dtype=np.int32), (count, 1))
    return Rows(tokens, positions, end, by_target[0], by_target[1], by_target[2], np.zeros(count, np.int32))


def _fill(rows: Rows, row: int, paths: list[_Path], routes: Routes | None) -> list[np.ndarray]:
    """Write sorted paths into a blank row. Returns the places of each one's wanted tokens among the row's targets."""
    length = rows.tokens.shape[1]
    nodes, used = np.zeros(0, int), 0  # where the current sequence's tokens are
    parents, is_target, places = np.arange(-1, length - 1), np.zeros(length, bool), []
    for path, common in zip(paths, _shared(paths), strict=True):
        new = slice(used, used := used + len(path.ids) - common)
        nodes = np.concatenate([nodes[:common], np.arange(new.start, used)])
        rows.tokens[row, new], rows.positions[row, new] = path.ids[common:], np.arange(common, len(nodes))
        rows.end[row, new] = rows.end[row, nodes[:common]] = used
        parents[new][:1] = nodes[common - 1] if common else 0
        if routes:
            chosen = routes.prompts[path.response[0]], routes.responses[path.response][: len(nodes) - path.start]
            rows.routes[row, nodes[:-1]] = np.concatenate(chosen)
        places.append(nodes[path.start :][path.wanted])
        is_target[places[-1]] = True
    targets, ranks = np.flatnonzero(is_target), np.cumsum(is_target, dtype=np.int32) - 1
    rows.counts[row], rows.places[row, : len(targets)] = len(targets), targets
    rows.sources[row, : len(targets)], rows.labels[row, : len(targets)] = parents[targets], rows.tokens[row][targets]
    return [ranks[place] for place in places]
