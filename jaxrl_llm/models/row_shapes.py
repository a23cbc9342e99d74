"""The lengths that packed rows may have. Each is a program to compile, so a run settles on two before it starts."""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxrl_llm.models.sharding import row_shards
from jaxrl_llm.models.tuning import bucket, tuning

SHORTEST_ROW = 128
_CANDIDATES = 48  # The most lengths that are tried.
_WORTH_A_PROGRAM = 0.98  # The share of the cost that a second length must come under.


class Lengths(NamedTuple):
    """What is known of a run's minibatches before it starts, in tokens.

    Attributes:
        sequence: The longest prompt with its response.
        known: The longest sequence in nine minibatches of ten, without what is yet to be sampled.
        group: The largest prompt with all of its responses.
        minibatch: The most that a minibatch can hold.
        targets: The most response tokens in a batch.
        trunk: The start that all prompts share, which each row holds once.
        split: What a row typically loses because a minibatch has several: a repeated prompt, and a gap at its end.
        totals: Some typical minibatches, without the trunk.
        longest: The longest sequence in each of those.
        largest: The largest group in each of those.
    """

    sequence: int
    known: int
    group: int
    minibatch: int
    targets: int
    trunk: int
    split: int
    totals: tuple[int, ...]
    longest: tuple[int, ...]
    largest: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class RowShapes:
    """The lengths that a microbatch's rows may have, shortest first, and the most targets that a row has room for."""

    lengths: tuple[int, ...]
    targets: int | None = None  # None leaves that to each batch.
    exceeds_limit: bool = False  # Whether the longest is only for a batch with a sequence that needs it.

    @classmethod
    def up_to(cls, limit: int, mesh: Mesh) -> "RowShapes":
        """Return lengths that double up to `limit` tokens a device, for a caller that cannot know its batches."""
        parts = mesh.shape["sequence"]
        most = _longest_within(limit, mesh)
        doubling = (SHORTEST_ROW * parts << power for power in range((most // parts // SHORTEST_ROW).bit_length()))
        return cls(tuple(sorted({*doubling, most})))

    @classmethod
    def settled(cls, lengths: Lengths, limit: int, mesh: Mesh, together: bool) -> "RowShapes":
        """Return the one or two lengths on which the typical minibatches take least time.

        The longer holds the longest sequence, whatever `limit` says. With `together` it also holds the largest group,
        if `limit` allows.
        """
        most = _longest_within(limit, mesh)
        if lengths.sequence > most:
            both = {max(most, row_for(lengths.known, mesh)), row_for(lengths.sequence, mesh)}
            return cls(tuple(sorted(both)), lengths.targets, exceeds_limit=True)
        least = row_for(lengths.group if together and lengths.group <= most else lengths.sequence, mesh)
        most = min(most, max(row_for(lengths.minibatch, mesh), least))
        spread = np.linspace(1, most, _CANDIDATES).astype(int).tolist()
        candidates = sorted({least, *(row_for(tokens, mesh) for tokens in spread)})
        units = np.array(lengths.largest if together else lengths.longest)

        def cost(pair: tuple[int, int]) -> float:
            return _expected_cost(*pair, lengths, units, mesh)

        single = min(((each, each) for each in candidates if each >= least), key=cost)
        pairs = (pair for pair in itertools.combinations(candidates, 2) if pair[1] >= least)
        double = min(pairs, key=cost, default=single)
        return cls(double if cost(double) < _WORTH_A_PROGRAM * cost(single) else single[:1], lengths.targets)

    @property
    def assured(self) -> int:
        """The length that any batch may use."""
        return self.lengths[0 if self.exceeds_limit else -1]

    def holding(self, tokens: int, mesh: Mesh) -> "RowShapes":
        """Return the shapes for a batch whose longest sequence has so many tokens, with one more length if need be."""
        if tokens <= self.assured < self.lengths[-1]:
            return dataclasses.replace(self, lengths=self.lengths[:1])
        if tokens <= self.lengths[-1]:
            return self
        return dataclasses.replace(self, lengths=(*self.lengths, row_for(bucket(tokens, 1, per_doubling=4), mesh)))

    def target_room(self, length: int, needed: int, mesh: Mesh) -> int:
        """Return the room for targets in a row of this length. The head may compute logits for all of it."""
        room = self.targets if self.targets and needed <= self.targets else bucket(needed, SHORTEST_ROW)
        return min(length, room + -room % mesh.shape["sequence"])


def row_for(tokens: int, mesh: Mesh) -> int:
    """Return the shortest row that the mesh's kernels take and that holds so many tokens."""
    step = tuning(mesh).row_step * mesh.shape["sequence"]
    return -(-max(tokens, SHORTEST_ROW * mesh.shape["sequence"]) // step) * step


def _longest_within(limit: int, mesh: Mesh) -> int:
    return row_for(limit // tuning(mesh).row_step * tuning(mesh).row_step * mesh.shape["sequence"], mesh)


def _expected_cost(short: int, long: int, lengths: Lengths, units: np.ndarray, mesh: Mesh) -> float:
    """Return the typical minibatches' mean cost over that without padding, as `arrange` would roughly lay them out."""
    shards = row_shards(mesh)
    overhead = tuning(mesh).microbatch_overhead * mesh.shape["sequence"]
    totals = np.array(lengths.totals) / shards
    alone = (shards == 1) & (totals + lengths.trunk <= long)
    lost = lengths.trunk + np.where(alone, 0, lengths.split)
    count = np.ceil(totals / np.maximum(long - lost, long / 8)).clip(1)
    spare = count * (long - lost) - totals
    shortened = np.clip(spare // max(long - short, 1), 0, count - (units > short))
    mixed = count * (long + overhead) - shortened * (long - short)
    only_short = np.ceil(totals / max(short - lengths.trunk - lengths.split, 1)) * (short + overhead)
    costs = np.where(units > short, mixed, np.minimum(mixed, only_short))
    return float((costs / (totals + lengths.trunk + overhead)).mean())
