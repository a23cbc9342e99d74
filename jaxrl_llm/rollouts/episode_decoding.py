"""This module decides how episodes share the sampler, so that no result depends on how long their tools take.

Timing decides which sequences are decoded together. A token's logits still have the same bits if one decode program
serves every chunk, and if no cached token is evicted, since it would be computed again by the prefill program. So an
exact run uses only the widest decode program, and plays only as many groups at once as the KV cache is sure to hold.

That is not enough for layers that keep a state, whose sums depend on how a prefill is cut. With those, or a cache that
cannot hold one group, an exact run takes turns in lockstep.
"""

import dataclasses
import functools

from jaxrl_llm.rollouts.episode_links import Player
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.sampler.scheduler import Chunk, Scheduler
from jaxrl_llm.sampler.sizes import Demand

_CHUNK_SHARE = 4  # Without lockstep, a quarter of a chunk is decoded at a time, so that a free slot is refilled soon.


class EpisodeDecoding:
    """A KV cache and its scheduler, for `groups` groups whose prompts have up to `prompt_tokens` tokens.

    Attributes:
        lockstep: Why every episode must wait for the others at each turn, or "" if none need wait.
        groups_per_replica: The most groups that a replica may play at once, if there is a limit.
    """

    def __init__(
        self, sampler: Sampler, player: Player | None, groups: int, group_size: int, prompt_tokens: int, exact: bool
    ) -> None:
        self.limit = sampler.sampling.max_new_tokens
        roles = player.limits.role_count if player else 1
        stops = [stop if isinstance(stop, str) else stop[1] for stop in player.stop] if player else []
        sampler = functools.reduce(Sampler.pausing, stops, sampler)
        demand = sampler.demand or Demand(groups, group_size, prompt_tokens, self.limit)
        demand = demand._replace(group_size=max(demand.group_size, group_size))
        all_roles = [demand._replace(groups=demand.groups * roles)] if roles > 1 else []
        sizes = sampler.sizes_holding(demand, prompt_tokens, self.limit, *all_roles)

        def pages(tokens: int) -> int:
            return -(-tokens // sizes.page_size)

        # A response starts in a copy of its prompt's last page, and one page of the pool is the spare page.
        fitting = (sizes.pages - 1) // (pages(prompt_tokens) + group_size * roles * (pages(self.limit) + 1))
        self.lockstep = ""
        self.groups_per_replica = None
        if exact and groups * group_size > 1:
            if sizes.states:
                self.lockstep = "the model's layers keep states"
            elif not fitting:
                self.lockstep = "the KV cache cannot hold a whole group"
            else:
                self.groups_per_replica = fitting
                sizes = dataclasses.replace(sizes, widths=sizes.widths[:1])
        engine = sampler.engine(sizes)
        self.scheduler = Scheduler(sizes, engine, sampler.blank_route(), sampler.rope_offset)
        self._decode = sampler.decoding(engine)
        self._steps = None if self.lockstep else max(sizes.chunk // _CHUNK_SHARE, 1)

    def holds(self, prompt_tokens: int) -> bool:
        """Return whether a whole response to a prompt of this length fits in the page table."""
        sizes = self.scheduler.sizes
        return prompt_tokens + self.limit <= sizes.sequence_pages * sizes.page_size

    def advance(self) -> list[Chunk]:
        """Decode one chunk."""
        return self.scheduler.advance(self._decode, self.limit, self._steps)

    def admits(self, group: int) -> bool:
        """Return whether a group may be decoded now. If there is a limit, this also chooses the group's replica."""
        assigned = self.scheduler.replica_of_group
        if self.groups_per_replica is None or group in assigned:
            return True
        busy = list(assigned.values())
        replica = min(self.scheduler.replicas, key=busy.count)
        if busy.count(replica) < self.groups_per_replica:
            assigned[group] = replica
        return group in assigned

    def release(self, group: int) -> None:
        """Free a finished group's pages, so that no running episode's pages are evicted in their place."""
        assigned = self.scheduler.replica_of_group
        replica = assigned.pop(group, None)
        if replica and self.groups_per_replica is not None:
            replica.cache.forget_all_but(assigned.keys())
