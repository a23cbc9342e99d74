"""This module turns one running episode's requests into the sampler's sequences, and records what they draw.

An episode's requests are decoded one after another, so that each knows how many tokens the episode has left.
"""

from jaxrl_llm.rollouts.episode_links import EpisodeContext, Link
from jaxrl_llm.rollouts.trajectories import Completion, Group
from jaxrl_llm.sampler.replica import Sequence
from jaxrl_llm.sampler.requests import Draws, OverLimit, Request, finish_of
from jaxrl_llm.sampler.scheduler import Chunk, Scheduler
from jaxrl_llm.sampler.stop_strings import StopFinder


class EpisodeRequests:
    """The requests of the episode `g` of a group. Every host has this record, and the playing host has a `link`.

    Attributes:
        waiting: The requests that have not begun, by serial number, and whether each continues a turn.
        sequence: The current request's sequence, while a scheduler has it.
    """

    def __init__(self, group: Group, g: int, roles: tuple[str, ...], link: Link | None) -> None:
        self.group = group
        self.g = g
        self.roles = roles
        self.link = link
        self.trajectory = group.trajectories[g]
        self.waiting: dict[int, tuple[Request, bool]] = {}
        self.sequence: Sequence | None = None
        self._completions: dict[int, Completion] = {}  # These are by serial number.
        self._current: tuple[int, Request] | None = None

    @property
    def wants_tokens(self) -> bool:
        """Return whether the episode is waiting for the policy, and is not running its own code."""
        return bool(self.waiting or self._current)

    def schedule(self, scheduler: Scheduler, context: EpisodeContext) -> None:
        """Give the scheduler the episode's next request, unless it has one already."""
        while self.waiting and not self._current:
            self._begin(next(iter(self.waiting)), context)
        if self._current and not self.sequence:
            self.sequence = self._sequence(self._current[1], context)
            scheduler.waiting.append(self.sequence)

    def record(self, chunk: Chunk, version: int) -> None:
        """Record what the current request drew, and pass it to the caller."""
        assert self._current, "Only a current request has a sequence."
        serial, _ = self._current
        completion = self._completions[serial]
        completion.add(chunk, version, is_first=self.trajectory.of_role(completion.role)[0] is completion)
        completion.finish = finish_of(chunk.sequence)
        self._deliver(serial, Draws(chunk.tokens.tolist(), chunk.logp.tolist(), completion.finish))
        if completion.finish:
            self._current = None
            self.sequence = None

    def cancel(self, serial: int, received: int, scheduler: Scheduler | None) -> None:
        """Cancel a request whose caller has left. Only the first `received` of its tokens are trained on."""
        self.waiting.pop(serial, None)
        if self._current and self._current[0] == serial:
            if self.sequence and scheduler is not None:
                scheduler.cancel(self.sequence)
            self._current = None
            self.sequence = None
        completion = self._completions.pop(serial, None)
        if completion is None:
            return
        completion.trained = received
        if not received and completion is self.trajectory.completions[-1]:
            self.trajectory.completions.pop()

    def _begin(self, serial: int, context: EpisodeContext) -> None:
        """Make a waiting request the current one, refuse it, or answer it from before a resume."""
        request, same_turn = self.waiting.pop(serial)
        trajectory = self.trajectory
        role = self.roles.index(request.role) if self.roles else 0
        completion = trajectory.next_completion(self.group.prompt.ids, request.ids, role, same_turn)
        used = sum(map(len, trajectory.of_role(role))) + len(completion)
        if used >= context.max_tokens:
            message = (
                f"This model's maximum context length is {context.max_tokens} tokens beyond the row's prompt, but with "
                f"this request the episode would add {used}. Raise rollout.max_new_tokens."
            )
            self._deliver(serial, OverLimit(message))
            return
        recorded = trajectory.recorded
        if recorded and recorded[0].has_request_of(completion) and recorded[0].trained is None:
            completion = recorded.pop(0)
        else:
            recorded.clear()
        trajectory.completions.append(completion)
        self._completions[serial] = completion
        if completion.tokens:
            self._deliver(serial, Draws(list(completion.tokens), list(completion.logp), completion.finish))
        if not completion.finish:
            self._current = (serial, request)

    def _sequence(self, request: Request, context: EpisodeContext) -> Sequence:
        """Return the sequence that draws the rest of the current completion."""
        completion = self.trajectory.completions[-1]
        history = self.trajectory.of_role(completion.role)
        first = history[0]
        used = sum(map(len, history))
        ids = request.ids + completion.tokens
        budget = context.max_tokens - used
        if request.max_tokens:
            budget = min(budget, max(request.max_tokens - len(completion.tokens), 1))
        number = self.group.number
        return Sequence(
            place=(number, self.g),
            group=number,
            key=self.group.keys[self.g, completion.role],
            ids=ids,
            # A draw's randomness depends on its distance from the response's first draw, so branches never share any.
            prompt_length=len(ids) - (used - len(first.given)),
            budget=budget,
            state=completion.state,
            forks=frozenset([first.shared + len(first.given) - 1]),
            find_stop=StopFinder(context.render.tokenizer, request.stop, completion.tokens) if request.stop else None,
        )

    def _deliver(self, serial: int, item: Draws | Exception) -> None:
        if self.link:
            self.link.deliver(serial, item)
