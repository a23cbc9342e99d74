"""Which sequences go in which row, and how long the rows are. It sees lengths, never tokens.

Sequences are paths in a trie, and a row pays once for each branch that it holds. Runs of them are dealt out, the
largest first, each to the row with most room. Then rows trade, two at a time, until all fit. Every step is exact
or seeded, so all hosts arrange alike.

The lengths that packed rows may have. Each is a program to compile, so a run settles on two before it starts.
"""

import collections
import dataclasses
import heapq
import itertools
import math
import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxrl_llm.models.sharding import row_shards
from jaxrl_llm.models.tuning import bucket, tuning

_FEW = 4  # microbatches, beyond which the padding of the last matters little
_CHEAP = 16  # a cut is cheap after a run this many times as long as the prefix that it repeats
_PAIRS = 4096  # visible pairs that take as long as a token's products, in a model of about a billion weights
_OFFERS = 5  # of each row in a trade, all of whose splits are tried
_PARTNERS = 24  # trades in a row that may fail, before a row is given more room


class Arrangement(NamedTuple):
    """One microbatch."""

    length: int
    rows: list[list[int]]  # each row's sequences, in order


class _Unit(NamedTuple):
    """What is never split."""

    group: int
    sequences: list[int]
    branches: set[int]


def arrange(
    sizes: Sequence[int],
    shared: Sequence[int],
    groups: Sequence[int],
    lengths: Sequence[int],
    mesh: Mesh,
    together: bool = False,
) -> list[Arrangement]:
    """Return as few microbatches as the longest rows allow, or more of the shortest if those cost less.

    Args:
        sizes: The tokens of each sequence, in sorted order.
        shared: How many each has in common with the one before.
        groups: The group of each.
        lengths: Those that rows may have, shortest first. The last holds any sequence.
        mesh: Decides how many rows a microbatch has.
        together: Whether to keep each group in one row, where it fits.
    """
    trie = _Trie(sizes, shared)
    units = trie.units(groups, lengths[-1] if together else 0)
    options = [_fewest(trie, units, lengths, mesh)]
    largest = max(trie.size(unit.branches) for unit in units)
    if len(lengths) == 2 and largest <= lengths[0] < options[0][0].length and len(options[0]) <= _FEW:
        options.append(_fewest(trie, units, lengths[:1], mesh))
    overhead = tuning(mesh).microbatch_overhead * mesh.shape["sequence"]
    return min(options, key=lambda option: sum(each.length + overhead for each in option))


def _fewest(trie: "_Trie", units: list[_Unit], lengths: Sequence[int], mesh: Mesh) -> list[Arrangement]:
    """Return as few microbatches as `lengths` allow, with even rows that are as short as that number allows."""
    shards = row_shards(mesh)
    most = lengths[-1]
    count = math.ceil(trie.runs(units, most, False)[1] / (shards * (most - trie.trunk) or 1))
    count = max(1, min(count + count // 48, math.ceil(len(units) / shards)))  # many rows cannot all be full
    while not (rows := _Rows(trie, units, count, lengths, mesh)).settle():
        count += max(1, count // 32, rows.excess() // (shards * most))
    rows.level()
    return rows.arrangements()


class _Trie:
    """A branch is a stretch of tokens with no fork in it."""

    def __init__(self, sizes: Sequence[int], shared: Sequence[int]) -> None:
        forks: list[list[int]] = [[]]  # from the last sequence back: the depths at which later ones leave it
        for common in shared[:0:-1]:
            forks.append([depth for depth in forks[-1] if depth < common] + [common])
        self.trunk = min(shared[1:], default=0)  # what every row holds
        self.tokens: list[int] = []
        self.pairs: list[int] = []
        self.paths: list[list[int]] = []
        path, stops = list[int](), list[int]()
        for size, start, cuts in zip(sizes, shared, reversed(forks), strict=True):
            path = [branch for branch in path if stops[branch] <= start]
            for stop in (*cuts, size):
                if stop > start:
                    path.append(len(stops))
                    stops.append(stop)
                    self.tokens.append(stop - start)
                    self.pairs.append((stop - start) * (start + stop + 1) // 2)
                    start = stop
            self.paths.append(path)

    def size(self, branches: Iterable[int]) -> int:
        return sum(map(self.tokens.__getitem__, branches))

    def units(self, groups: Sequence[int], whole: int) -> list[_Unit]:
        """Groups of up to `whole` tokens, and the other groups' sequences."""
        members = collections.defaultdict(list)
        for sequence, group in enumerate(groups):
            members[group].append(sequence)
        units: list[_Unit] = []
        for group, own in members.items():
            branches = {branch for sequence in own for branch in self.paths[sequence]}
            apart = (_Unit(group, [sequence], set(self.paths[sequence])) for sequence in own)
            units += [_Unit(group, own, branches)] if self.size(branches) <= whole else apart
        return sorted(units, key=lambda unit: unit.sequences[0])

    def runs(self, units: list[_Unit], length: int, fine: bool) -> tuple[list[tuple[int, list[_Unit]]], int]:
        """Neighbours that share much, up to `length` tokens, each with its size; and their tokens beyond the trunk.

        If `fine`, a group is also cut into thirds of `length` where that is cheap, so that rows get a mix of depths.
        """
        runs: list[tuple[int, list[_Unit]]] = []
        held: set[int] = set()
        for unit in units:
            (size, run), own = runs[-1] if runs else (0, []), self.size(unit.branches)
            more = self.size(unit.branches - held)
            cheap = _CHEAP * (own - more - self.trunk) <= size
            apart = not run or unit.group != run[-1].group or (fine and 3 * (size + more) > length)
            if not run or size + more > length or (more and cheap and apart):
                runs.append((own, [unit]))
                held = set(unit.branches)
            else:
                run.append(unit)
                runs[-1] = size + more, run
                held |= unit.branches
        return runs, sum(size - self.trunk for size, _ in runs)


class _Rows:
    """The rows of `count` microbatches, one after another, and the length that each microbatch aims at."""

    def __init__(self, trie: _Trie, units: list[_Unit], count: int, ladder: Sequence[int], mesh: Mesh) -> None:
        most = ladder[-1]
        self.trie, self.most, self.shards, self.random = trie, most, row_shards(mesh), random.Random(0)
        self.ladder, rows = np.array(ladder), count * self.shards

        sizes = sorted((trie.size(unit.branches) for unit in units), reverse=True)
        need = trie.trunk + (sum(trie.tokens) - trie.trunk) / rows
        for length in ladder[np.searchsorted(ladder, self.fit(need)) :] if self.shards > 1 else [most]:
            runs, tokens = trie.runs(units, length, self.shards > 1)
            if (need := trie.trunk + tokens / rows) <= length:
                break
        self.aims, left = np.zeros(count, int), need * count
        for number in range(count):
            longest = sizes[min(number * self.shards, len(sizes) - 1)]
            self.aims[number] = self.fit(max(left / (count - number), longest)) if self.shards > 1 else most
            left -= self.aims[number]

        self.units: list[list[_Unit]] = [[] for _ in range(rows)]
        held: list[set[int]] = [set() for _ in range(rows)]
        queue = sorted((-int(self.aims[row // self.shards]), row) for row in range(rows))
        for _, run in sorted(runs, key=lambda run: -run[0]):
            over, row = queue[0]
            new = {branch for unit in run for branch in unit.branches} - held[row]
            self.units[row] += run
            held[row] |= new
            heapq.heapreplace(queue, (over + trie.size(new), row))
        self.tokens = np.array([trie.size(branches) for branches in held])
        self.pairs = np.array([sum(trie.pairs[branch] for branch in branches) for branches in held])
        self.mean_pairs = self.pairs.sum() / rows

    def fit(self, tokens: Any) -> Any:
        """The first lengths that hold so many, or else the last."""
        return self.ladder[np.searchsorted(self.ladder[:-1], tokens)]

    def over(self) -> np.ndarray:
        return self.tokens - self.aims.repeat(self.shards)

    def excess(self) -> int:
        return int(np.maximum(self.over(), 0).sum())

    def settle(self) -> bool:
        """Trade until every row fits. False if that takes more rows."""
        rows = len(self.units)
        for _ in range(min(1 + 256 // rows, 6)):
            order = np.argsort(self.pairs, kind="stable").tolist()
            for light, heavy in zip(order[: rows // 2], reversed(order), strict=False):
                self.trade(heavy, light)
        failures = 0
        while (over := self.over()).max() > 0:
            row = int(over.argmax())
            if failures < _PARTNERS and len(roomy := np.flatnonzero(over < 0)):
                self.trade(row, self._low(over, roomy))
                failures = 0 if self.over()[row] < over[row] else failures + 1
            elif self.aims.min() == self.most:
                return False
            else:
                number = row // self.shards if self.aims[row // self.shards] < self.most else self.aims.argmin()
                self.aims[number], failures = self.fit(self.aims[number] + 1), 0
        return True

    def level(self) -> None:
        """Trade away the attention of the busiest row, for a while."""
        failures = 0
        for _ in range(4 * self.shards * (self.shards > 1)):
            if failures == _PARTNERS or (most := self.pairs.max()) < 1.02 * self.pairs.mean():
                break
            self.trade(int(self.pairs.argmax()), self._low(self.pairs, np.flatnonzero(self.pairs < most)))
            failures = 0 if self.pairs.max() < most else failures + 1

    def _low(self, loads: np.ndarray, rows: np.ndarray) -> int:
        """The least loaded of a few of these rows."""
        return min((rows[self.random.randrange(len(rows))] for _ in range(4)), key=loads.__getitem__)

    def trade(self, *two: int) -> None:
        """Split some of what two rows hold between them, in the cheapest of all ways."""
        (first, kept), (second, also_kept) = (self._offers(row) for row in two)
        offers = first + second
        holders: dict[int, int] = collections.defaultdict(int)  # of each branch, a bit for each that needs it
        for bit, units in enumerate([*offers, kept, also_kept]):
            for unit in units:
                for branch in unit.branches:
                    holders[branch] |= 1 << bit
        masks = {mask: place for place, mask in enumerate(dict.fromkeys(holders.values()))}
        if not masks:
            return
        places = [masks[mask] for mask in holders.values()]
        weights = np.array([np.bincount(places, [x[b] for b in holders]) for x in (self.trie.tokens, self.trie.pairs)])
        ways = 1 << len(offers)
        splits = np.arange(ways, dtype=np.int16) ^ ((1 << len(first)) - 1)  # the first is how things stand
        sides = np.stack([splits | ways, (splits ^ (ways - 1)) | 2 * ways])
        holds = (np.array(list(masks), np.int16)[:, None] & sides.reshape(-1)) != 0
        tokens, pairs = (weights @ holds.astype(float)).reshape(2, 2, ways)  # whole numbers, so exact in any order
        best = int(self._cost(tokens, pairs, self.aims[np.array(two) // self.shards, None]).sum(0).argmin())
        for side, (row, own) in enumerate(zip(two, (kept, also_kept), strict=True)):
            taken = int(sides[side, best])
            self.units[row] = own + [unit for bit, units in enumerate(offers) if taken >> bit & 1 for unit in units]
            self.tokens[row], self.pairs[row] = tokens[side, best], pairs[side, best]

    def _offers(self, row: int) -> tuple[list[list[_Unit]], list[_Unit]]:
        """A few single units and a few groups; and the rest."""
        units, groups = self.random.sample(self.units[row], len(self.units[row])), collections.defaultdict(list)
        for unit in units[3:]:
            groups[unit.group].append(unit)
        offers = [*([unit] for unit in units[:3]), *groups.values()]
        return offers[:_OFFERS], [unit for units in offers[_OFFERS:] for unit in units]

    def _cost(self, tokens: np.ndarray, pairs: np.ndarray, aims: np.ndarray) -> np.ndarray:
        """In tokens. A row alone costs its padded length; beside others, attention above theirs makes them wait."""
        excess = 2**20 * np.maximum(tokens - aims, 0)
        if self.shards == 1:
            return excess + (length := self.fit(tokens)) * (1 + length / (16 * self.most))  # even rows share shapes
        return excess + tokens + pairs * pairs / (2 * _PAIRS * self.mean_pairs)

    def arrangements(self) -> list[Arrangement]:
        """Rows that are alike in length and in attention go in one microbatch."""
        lengths = self.fit(self.tokens)
        order = [row for row in np.lexsort((-self.pairs, -lengths)) if self.units[row]]
        rows = [sorted(sequence for unit in self.units[row] for sequence in unit.sequences) for row in order]
        starts = range(0, len(order), self.shards)
        return [Arrangement(int(lengths[order[start]]), rows[start : start + self.shards]) for start in starts]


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
