"""Decides which sequences go in which packed row, and how long the rows are. It sees only lengths, never tokens.

Sequences are paths in a trie, and a row pays once for each branch of the trie that it holds. `arrange` cuts the sorted
sequences into runs that share long prefixes, and gives the runs out, largest first, each to the row with most room.
Pairs of rows then exchange sequences until every row fits. Every step is exact or seeded, so all hosts agree.

Each row length is another program to compile, so `RowShapes.settled` picks at most two before training starts.
"""

import collections
import dataclasses
import heapq
import itertools
import math
import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from jax.sharding import Mesh

from jaxrl_llm.models.sharding import row_shards
from jaxrl_llm.models.tuning import bucket, tuning

SHORTEST_ROW = 128
_MAX_CANDIDATES = 48  # `RowShapes.settled` tries about this many lengths.
_SECOND_LENGTH_COST = 0.98  # A second length is compiled only if it brings the cost under this fraction.
_FEW_MICROBATCHES = 4  # With more microbatches than this, the padding of the last matters little.
_CHEAP_CUT_RATIO = 16  # A cut is cheap after a run that is this many times as long as the prefix that the cut repeats.
_PAIRS_PER_TOKEN = 4096  # At about a billion weights, this many query-key pairs take as long as one token's matmuls.
_MAX_OFFERS = 5  # In an exchange, each row offers this many sets of sequences, and every split of them is tried.
_MAX_FAILURES = 24  # After this many consecutive exchanges have failed, a row is given more room.
_OVERFLOW_COST = 2**20  # This is the cost of each token by which a row exceeds its target length.


class LengthStatistics(NamedTuple):
    """What is known about the sizes of a run's minibatches before training starts, in tokens.

    Attributes:
        sequence: The longest prompt with its response.
        known: The longest sequence in nine minibatches out of ten, without the tokens that are yet to be sampled.
        group: The largest prompt with all of its responses.
        minibatch: The most that a minibatch can hold.
        targets: The most response tokens in a batch.
        trunk: The prefix that all prompts share, which each row holds once.
        split: What a row typically loses when a minibatch spans several rows: a repeated prompt, and a gap at its end.
        totals: The sizes of some typical minibatches, without the trunk.
        longest: The longest sequence in each of those minibatches.
        largest: The largest group in each of those minibatches.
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
    """The shapes that a microbatch's rows may have."""

    lengths: tuple[int, ...]  # the allowed row lengths, shortest first
    targets: int | None = None  # the most targets that a row has room for, or None to decide for each batch
    exceeds_limit: bool = False  # whether the longest length is only for a batch that has a sequence which needs it

    @classmethod
    def up_to(cls, limit: int, mesh: Mesh) -> Self:
        """Return lengths that double up to `limit` tokens per device, for a caller that cannot know its batches."""
        shortest = SHORTEST_ROW * mesh.shape["sequence"]
        longest = _longest_within(limit, mesh)
        doubling = [shortest << power for power in range((longest // shortest).bit_length())]
        return cls(tuple(sorted({*doubling, longest})))

    @classmethod
    def settled(cls, lengths: LengthStatistics, limit: int, mesh: Mesh, together: bool) -> Self:
        """Return the one or two row lengths on which the typical minibatches take the least time.

        The longer length holds the longest sequence, whatever `limit` says. With `together` it also holds the largest
        group, if `limit` allows.
        """
        allowed = _longest_within(limit, mesh)
        if lengths.sequence > allowed:
            usual = max(allowed, row_for(lengths.known, mesh))
            return cls(tuple(sorted({usual, row_for(lengths.sequence, mesh)})), lengths.targets, exceeds_limit=True)
        required = row_for(lengths.group if together and lengths.group <= allowed else lengths.sequence, mesh)
        longest = min(allowed, max(row_for(lengths.minibatch, mesh), required))
        evenly_spaced = np.linspace(1, longest, _MAX_CANDIDATES).astype(int).tolist()
        candidates = sorted({required, *(row_for(tokens, mesh) for tokens in evenly_spaced)})
        largest_units = np.array(lengths.largest if together else lengths.longest)

        def cost(pair: tuple[int, int]) -> float:
            return _expected_cost(*pair, lengths, largest_units, mesh)

        single = min(((length, length) for length in candidates if length >= required), key=cost)
        pairs = [(short, long) for short, long in itertools.combinations(candidates, 2) if long >= required]
        double = min(pairs, key=cost, default=single)
        if cost(double) < _SECOND_LENGTH_COST * cost(single):
            return cls(double, lengths.targets)
        return cls(single[:1], lengths.targets)

    @property
    def assured(self) -> int:
        """The longest length that every batch may use."""
        return self.lengths[0 if self.exceeds_limit else -1]

    def holding(self, tokens: int, mesh: Mesh) -> Self:
        """Return the shapes for a batch whose longest sequence has `tokens` tokens, adding a length if needed."""
        if tokens <= self.assured < self.lengths[-1]:
            return dataclasses.replace(self, lengths=self.lengths[:1])
        if tokens <= self.lengths[-1]:
            return self
        return dataclasses.replace(self, lengths=(*self.lengths, row_for(bucket(tokens, 1, per_doubling=4), mesh)))

    def target_room(self, length: int, needed: int, mesh: Mesh) -> int:
        """Return the padded number of targets in a row of this length. The head may compute logits for all of them."""
        room = self.targets if self.targets and needed <= self.targets else bucket(needed, SHORTEST_ROW)
        return min(length, room + -room % mesh.shape["sequence"])


class Arrangement(NamedTuple):
    """The contents of one microbatch."""

    length: int
    rows: list[list[int]]  # the indices of each row's sequences, in order


class _Unit(NamedTuple):
    """One sequence, or one whole group, which is never split over rows."""

    group: int
    sequences: list[int]
    branches: set[int]


@dataclasses.dataclass
class _Run:
    """Neighbouring units that share long prefixes, and so start out in the same row."""

    tokens: int
    units: list[_Unit]


def arrange(
    sizes: Sequence[int],
    shared: Sequence[int],
    groups: Sequence[int],
    lengths: Sequence[int],
    mesh: Mesh,
    together: bool = False,
) -> list[Arrangement]:
    """Return as few microbatches as the longest rows allow, or more microbatches of short rows if those cost less.

    Args:
        sizes: The number of tokens in each sequence. The sequences are in sorted order.
        shared: How many leading tokens each sequence shares with the sequence before it.
        groups: The group of each sequence.
        lengths: The lengths that rows may have, shortest first. The last holds any sequence.
        mesh: Decides how many rows a microbatch has.
        together: Whether to keep each group in one row, where it fits.
    """
    trie = _Trie(sizes, shared)
    units = trie.units(groups, lengths[-1] if together else 0)
    fewest = _fewest_microbatches(trie, units, lengths, mesh)
    options = [fewest]
    largest = max(trie.size(unit.branches) for unit in units)
    if len(lengths) == 2 and largest <= lengths[0] < fewest[0].length and len(fewest) <= _FEW_MICROBATCHES:
        options.append(_fewest_microbatches(trie, units, lengths[:1], mesh))
    overhead = tuning(mesh).microbatch_overhead * mesh.shape["sequence"]
    return min(options, key=lambda option: sum(microbatch.length + overhead for microbatch in option))


def row_for(tokens: int, mesh: Mesh) -> int:
    """Return the shortest row length that holds `tokens` tokens and that the mesh's kernels accept."""
    step = tuning(mesh).row_step * mesh.shape["sequence"]
    return -(-max(tokens, SHORTEST_ROW * mesh.shape["sequence"]) // step) * step


def _longest_within(limit: int, mesh: Mesh) -> int:
    """Return the longest row length with at most `limit` tokens per device, or else the shortest length there is."""
    step = tuning(mesh).row_step
    return row_for(limit // step * step * mesh.shape["sequence"], mesh)


def _expected_cost(short: int, long: int, lengths: LengthStatistics, largest_units: np.ndarray, mesh: Mesh) -> float:
    """Estimate the typical minibatches' mean cost with these two row lengths, relative to the cost with no padding."""
    shards = row_shards(mesh)
    overhead = tuning(mesh).microbatch_overhead * mesh.shape["sequence"]
    totals = np.array(lengths.totals) / shards
    fits_one_row = (shards == 1) & (totals + lengths.trunk <= long)
    lost = lengths.trunk + np.where(fits_one_row, 0, lengths.split)
    microbatches = np.ceil(totals / np.maximum(long - lost, long / 8)).clip(1)
    spare = microbatches * (long - lost) - totals
    needs_long = largest_units > short
    shortened = np.clip(spare // max(long - short, 1), 0, microbatches - needs_long)
    mixed = microbatches * (long + overhead) - shortened * (long - short)
    only_short = np.ceil(totals / max(short - lengths.trunk - lengths.split, 1)) * (short + overhead)
    costs = np.where(needs_long, mixed, np.minimum(mixed, only_short))
    return float((costs / (totals + lengths.trunk + overhead)).mean())


def _fewest_microbatches(trie: "_Trie", units: list[_Unit], lengths: Sequence[int], mesh: Mesh) -> list[Arrangement]:
    """Return as few microbatches as `lengths` allow, with balanced rows that are as short as that number allows."""
    shards = row_shards(mesh)
    longest = lengths[-1]
    _, tokens = trie.runs(units, longest, split_groups=False)
    count = math.ceil(tokens / (shards * (longest - trie.trunk) or 1))
    count += count // 48  # When there are many rows, they cannot all be full.
    count = max(1, min(count, math.ceil(len(units) / shards)))
    while True:
        packer = _Packer(trie, units, count, lengths, mesh)
        if packer.make_rows_fit():
            packer.balance_attention()
            return packer.arrangements()
        count += max(1, count // 32, packer.total_overflow() // (shards * longest))


class _Trie:
    """The prefix tree of the sorted sequences. A branch is a span of tokens with no fork in it."""

    def __init__(self, sizes: Sequence[int], shared: Sequence[int]) -> None:
        self.trunk = min(shared[1:], default=0)  # the length of the prefix that every row holds
        self.tokens: list[int] = []  # each branch's length
        self.pairs: list[int] = []  # each branch's query-key pairs, which measure its cost in attention
        self.paths: list[list[int]] = []  # each sequence's branches

        # Going from the last sequence to the first, list the depths at which later sequences fork off each one.
        forks: list[list[int]] = [[]]
        for common in reversed(shared[1:]):
            forks.append([depth for depth in forks[-1] if depth < common] + [common])
        path: list[int] = []
        stops: list[int] = []  # the depth at which each branch ends
        for size, start, fork_depths in zip(sizes, shared, reversed(forks), strict=True):
            path = [branch for branch in path if stops[branch] <= start]
            for stop in (*fork_depths, size):
                if stop > start:
                    path.append(len(stops))
                    stops.append(stop)
                    self.tokens.append(stop - start)
                    self.pairs.append((stop - start) * (start + stop + 1) // 2)
                    start = stop
            self.paths.append(path)

    def size(self, branches: Iterable[int]) -> int:
        """Return the number of tokens in these branches."""
        return sum(map(self.tokens.__getitem__, branches))

    def units(self, groups: Sequence[int], max_group_tokens: int) -> list[_Unit]:
        """Return a unit for each group of up to `max_group_tokens` tokens, and for each sequence of a larger group."""
        members = collections.defaultdict(list)
        for sequence, group in enumerate(groups):
            members[group].append(sequence)
        units: list[_Unit] = []
        for group, sequences in members.items():
            branches = {branch for sequence in sequences for branch in self.paths[sequence]}
            if self.size(branches) <= max_group_tokens:
                units.append(_Unit(group, sequences, branches))
            else:
                units += [_Unit(group, [sequence], set(self.paths[sequence])) for sequence in sequences]
        return sorted(units, key=lambda unit: unit.sequences[0])

    def runs(self, units: list[_Unit], length: int, split_groups: bool) -> tuple[list[_Run], int]:
        """Cut the units into runs of up to `length` tokens. Return the runs, and their total size without the trunk.

        A run ends between two groups if that is cheap. With `split_groups`, a group is also cut into thirds of `length`
        where that is cheap, so that every row gets a mix of depths.
        """
        runs: list[_Run] = []
        run_branches: set[int] = set()
        for unit in units:
            unit_tokens = self.size(unit.branches)
            if runs:
                run = runs[-1]
                added = self.size(unit.branches - run_branches)
                grown = run.tokens + added
                cut_is_cheap = _CHEAP_CUT_RATIO * (unit_tokens - added - self.trunk) <= run.tokens
                cut_is_wanted = unit.group != run.units[-1].group or (split_groups and 3 * grown > length)
                if grown <= length and not (added and cut_is_cheap and cut_is_wanted):
                    run.units.append(unit)
                    run.tokens = grown
                    run_branches |= unit.branches
                    continue
            runs.append(_Run(unit_tokens, [unit]))
            run_branches = set(unit.branches)
        return runs, sum(run.tokens - self.trunk for run in runs)


class _Packer:
    """A search for a way to fit the units into `count` microbatches. Rows are numbered through all the microbatches."""

    def __init__(self, trie: _Trie, units: list[_Unit], count: int, lengths: Sequence[int], mesh: Mesh) -> None:
        self.trie = trie
        self.lengths = np.array(lengths)
        self.longest = lengths[-1]
        self.shards = row_shards(mesh)
        self.random = random.Random(0)
        row_count = count * self.shards

        # Cut runs for the shortest length that holds the mean row.
        mean_row = trie.trunk + (sum(trie.tokens) - trie.trunk) / row_count
        first = int(np.searchsorted(lengths, self._round_up(mean_row))) if self.shards > 1 else -1
        for length in lengths[first:]:
            runs, tokens = trie.runs(units, length, split_groups=self.shards > 1)
            mean_row = trie.trunk + tokens / row_count
            if mean_row <= length:
                break
        self.target_lengths = self._first_target_lengths(units, count, mean_row)

        # Give each run, largest first, to the row that has most room.
        self.units: list[list[_Unit]] = [[] for _ in range(row_count)]
        row_branches: list[set[int]] = [set() for _ in range(row_count)]
        heap = sorted((-int(self.target_lengths[row // self.shards]), row) for row in range(row_count))
        for run in sorted(runs, key=lambda run: -run.tokens):
            overflow, row = heap[0]
            new_branches = {branch for unit in run.units for branch in unit.branches} - row_branches[row]
            self.units[row] += run.units
            row_branches[row] |= new_branches
            heapq.heapreplace(heap, (overflow + trie.size(new_branches), row))
        self.tokens = np.array([trie.size(branches) for branches in row_branches])
        self.pairs = np.array([sum(trie.pairs[branch] for branch in branches) for branches in row_branches])
        self.mean_pairs = self.pairs.sum() / row_count

    def make_rows_fit(self) -> bool:
        """Exchange units between rows until every row fits. Return False if that needs more rows."""
        row_count = len(self.units)
        for _ in range(min(1 + 256 // row_count, 6)):
            by_attention = np.argsort(self.pairs, kind="stable").tolist()
            for light, heavy in zip(by_attention[: row_count // 2], reversed(by_attention), strict=False):
                self._exchange(heavy, light)
        failures = 0
        while True:
            overflow = self._overflow()
            if overflow.max() <= 0:
                return True
            row = int(overflow.argmax())
            rows_with_room = np.flatnonzero(overflow < 0)
            if failures < _MAX_FAILURES and len(rows_with_room):
                self._exchange(row, self._pick_light_row(overflow, rows_with_room))
                failures = 0 if self._overflow()[row] < overflow[row] else failures + 1
            elif self.target_lengths.min() == self.longest:
                return False
            else:
                microbatch = row // self.shards
                if self.target_lengths[microbatch] >= self.longest:
                    microbatch = int(self.target_lengths.argmin())
                self.target_lengths[microbatch] = self._round_up(self.target_lengths[microbatch] + 1)
                failures = 0

    def balance_attention(self) -> None:
        """Make a limited number of exchanges to lighten the row with most attention, which other devices wait for."""
        if self.shards == 1:
            return
        failures = 0
        for _ in range(4 * self.shards):
            heaviest = self.pairs.max()
            if failures == _MAX_FAILURES or heaviest < 1.02 * self.pairs.mean():
                break
            partner = self._pick_light_row(self.pairs, np.flatnonzero(self.pairs < heaviest))
            self._exchange(int(self.pairs.argmax()), partner)
            failures = 0 if self.pairs.max() < heaviest else failures + 1

    def total_overflow(self) -> int:
        """Return the number of tokens by which the rows exceed their target lengths."""
        return int(np.maximum(self._overflow(), 0).sum())

    def arrangements(self) -> list[Arrangement]:
        """Return the microbatches. Rows that are alike in length and in attention go in the same microbatch."""
        lengths = self._round_up(self.tokens)
        order = [row for row in np.lexsort((-self.pairs, -lengths)) if self.units[row]]
        rows = [sorted(sequence for unit in self.units[row] for sequence in unit.sequences) for row in order]
        starts = range(0, len(order), self.shards)
        return [Arrangement(int(lengths[order[start]]), rows[start : start + self.shards]) for start in starts]

    def _first_target_lengths(self, units: list[_Unit], count: int, mean_row: float) -> np.ndarray:
        """Return the row length [count] that each microbatch aims for at first."""
        target_lengths = np.full(count, self.longest)
        if self.shards == 1:
            return target_lengths
        sizes = sorted((self.trie.size(unit.branches) for unit in units), reverse=True)
        remaining = mean_row * count
        for microbatch in range(count):
            largest_unit = sizes[min(microbatch * self.shards, len(sizes) - 1)]
            target_lengths[microbatch] = self._round_up(max(remaining / (count - microbatch), largest_unit))
            remaining -= target_lengths[microbatch]
        return target_lengths

    def _round_up(self, tokens: np.ndarray | float) -> np.ndarray:
        """Return the shortest allowed length that holds each number of tokens, or else the longest length."""
        return self.lengths[np.searchsorted(self.lengths[:-1], tokens)]

    def _overflow(self) -> np.ndarray:
        """Return the tokens by which each row exceeds its target length. The number is negative if the row has room."""
        return self.tokens - self.target_lengths.repeat(self.shards)

    def _pick_light_row(self, loads: np.ndarray, rows: np.ndarray) -> int:
        """Return the least loaded of four random picks from `rows`."""
        return min((rows[self.random.randrange(len(rows))] for _ in range(4)), key=loads.__getitem__)

    def _exchange(self, first_row: int, second_row: int) -> None:
        """Take some offers of units from two rows, and split them between the rows in the cheapest of all ways.

        Sets are bitmasks here. Each offer has a bit, and the two highest bits stand for the units that each row keeps.
        """
        first_offers, first_kept = self._offers(first_row)
        second_offers, second_kept = self._offers(second_row)
        offers = first_offers + second_offers
        needed_by: dict[int, int] = collections.defaultdict(int)  # For each branch, the set of bits that need it.
        for bit, units in enumerate([*offers, first_kept, second_kept]):
            for unit in units:
                for branch in unit.branches:
                    needed_by[branch] |= 1 << bit
        if not needed_by:
            return

        # Branches that the same set needs always move together, so their tokens and pairs are summed first.
        mask_numbers = {mask: number for number, mask in enumerate(dict.fromkeys(needed_by.values()))}
        numbers = [mask_numbers[mask] for mask in needed_by.values()]
        mask_tokens = np.bincount(numbers, [self.trie.tokens[branch] for branch in needed_by])
        mask_pairs = np.bincount(numbers, [self.trie.pairs[branch] for branch in needed_by])

        # `contents` [2, splits] is the set that each row holds under each split. Split 0 changes nothing.
        split_count = 1 << len(offers)
        first_takes = np.arange(split_count, dtype=np.int16) ^ ((1 << len(first_offers)) - 1)
        second_takes = first_takes ^ (split_count - 1)
        contents = np.stack([first_takes | split_count, second_takes | 2 * split_count])
        holds = (np.array(list(mask_numbers), np.int16)[:, None] & contents.reshape(-1)) != 0
        # These floats are whole numbers, so their sums are exact in any order.
        tokens, pairs = (np.array([mask_tokens, mask_pairs]) @ holds.astype(float)).reshape(2, 2, split_count)
        target_lengths = self.target_lengths[np.array([first_row, second_row]) // self.shards, None]
        best = int(self._cost(tokens, pairs, target_lengths).sum(0).argmin())

        for side, (row, kept) in enumerate([(first_row, first_kept), (second_row, second_kept)]):
            taken = int(contents[side, best])
            self.units[row] = kept + [unit for bit, offer in enumerate(offers) if taken >> bit & 1 for unit in offer]
            self.tokens[row] = tokens[side, best]
            self.pairs[row] = pairs[side, best]

    def _offers(self, row: int) -> tuple[list[list[_Unit]], list[_Unit]]:
        """Return a row's random offers, which are a few single units and a few groups, and the units that it keeps."""
        shuffled = self.random.sample(self.units[row], len(self.units[row]))
        singles = [[unit] for unit in shuffled[:3]]
        by_group = collections.defaultdict(list)
        for unit in shuffled[3:]:
            by_group[unit.group].append(unit)
        candidates = [*singles, *by_group.values()]
        return candidates[:_MAX_OFFERS], [unit for units in candidates[_MAX_OFFERS:] for unit in units]

    def _cost(self, tokens: np.ndarray, pairs: np.ndarray, target_lengths: np.ndarray) -> np.ndarray:
        """Return the cost, in tokens, of rows that hold so many tokens and query-key pairs.

        A row that runs alone costs its padded length. A row that runs beside others makes their devices wait if it has
        more attention to compute than they do.
        """
        overflow_cost = _OVERFLOW_COST * np.maximum(tokens - target_lengths, 0)
        if self.shards == 1:
            padded = self._round_up(tokens)
            # The quadratic term favours rows of equal length, which share a compiled program.
            return overflow_cost + padded * (1 + padded / (16 * self.longest))
        return overflow_cost + tokens + pairs * pairs / (2 * _PAIRS_PER_TOKEN * self.mean_pairs)
