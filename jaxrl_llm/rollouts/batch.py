"""What a rollout hands to the learner."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.transcripts import Episode
from jaxrl_llm.kernels import VOCABULARY, Origin
from jaxrl_llm.kernels.protocol import dtype_of
from jaxrl_llm.models.packing import Routes
from jaxrl_llm.models.tuning import bucket


@dataclasses.dataclass(frozen=True)
class Batch:
    """P groups of G responses of up to T tokens, on the host. Masks come from `origin`, never from ids.

    Checkpoints hold batches by their fields' names, so none may be renamed, and a new one needs a default.

    A response from the data has branches where the chat template rewrites its earlier turns. They lie one after another
    along T. A token at position n follows the first n tokens of the branch before it, and is then the start of its own.
    """

    examples: list[Example]  # [P]; the learner reads each one's `ids`, which need not be what was sampled from
    tokens: np.ndarray  # [P, G, T] the very ids that were sampled
    origin: np.ndarray  # [P, G, T]
    version: np.ndarray  # [P, G, T] steps finished when the token was sampled
    sampler_logp: np.ndarray  # [P, G, T]
    sampler_entropy: np.ndarray  # [P, G, T]
    truncated: np.ndarray  # [P, G]
    group_ids: np.ndarray  # [P, G] responses that share a baseline
    keep: np.ndarray  # [P, G]
    responses: list[list[str]]  # [P][G] without end tokens
    rewards: np.ndarray  # [P, G] the weighted sum of `scores`; NaN where none applies, and before scoring
    scores: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # [P, G] by reward, unweighted
    notes: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # [P, G] by reward, text that may be empty
    routes: Routes | None = None  # the experts that the sampler chose; drop them if you change a prompt
    score_weights: tuple[float, ...] = ()  # of `scores`, in their order
    baseline: np.ndarray | None = None  # [P, G] a reward to compare each response with
    estimates: np.ndarray | None = None  # [P] each prompt's expected reward from now on, for the prompt source
    win_rate: np.ndarray | None = None  # [P, G] where a judge gives it, and it need not be made of `rewards`
    token_rewards: np.ndarray | None = None  # [P, G, T] the data's labels of steps
    step_rewards: np.ndarray | None = None  # [P, G, T] of the rewards that score steps, weighted
    step_ends: np.ndarray | None = None  # [P, G, T]
    clusters: np.ndarray | None = None  # [P, G]
    budgets: np.ndarray | None = None  # [P]
    extras: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # [P, ...] more of the kernels' vocabulary
    metrics: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # [P, ...] whose means are logged
    episodes: list[list[Episode]] | None = None  # [P][G] in a run with an environment
    margins: np.ndarray | None = None  # [P] the data's, for pairs
    ref_logp: np.ndarray | None = None  # [P, G, T] where it is known already
    positions: np.ndarray | None = None  # [P, G, T] of the tokens in their responses, if any has branches
    correct: Any = None  # [P, G] the method's verdict, which the loop adds after the rollout
    progress: float = 0.0  # the share of the run that is done, which the loop adds too
    logged: np.ndarray | None = None  # [P, G] JSON text: what the rewards reported beside their scores

    @classmethod
    def sampled(cls, examples: list[Example], tokens: np.ndarray, version: int, **fields: Any) -> "Batch":
        """Not yet scored. All are kept, and each group has a baseline of its own."""
        shape = tokens.shape[:2]
        return cls(
            examples=examples,
            tokens=tokens,
            version=np.full(tokens.shape, version, np.int32),
            group_ids=np.indices(shape, np.int32)[0, ...],
            keep=np.ones(shape, bool),
            rewards=np.full(shape, np.nan, np.float32),
            **fields,
        )

    @classmethod
    def given(cls, examples: list[Example], room: tuple[int, int]) -> "Batch":
        """The examples' own responses, padded to `room`, which is [G, T]."""
        shape = (len(examples), *room)
        tokens, origin, labels = np.zeros(shape, np.int32), np.zeros(shape, np.int8), np.zeros(shape, np.float32)
        rewards, zeros = np.full(shape[:2], np.nan, np.float32), np.zeros(shape, np.float32)
        branched = any(response.positions is not None for example in examples for response in example.given)
        positions = _in_order(shape) if branched else None
        for p, example in enumerate(examples):
            for g, (ids, trained, rewards[p, g], _, marks, own_positions) in enumerate(example.given):
                if positions is not None and own_positions is not None:
                    positions[p, g, : len(ids)] = own_positions
                tokens[p, g, : len(ids)] = ids
                origin[p, g, : len(ids)] = np.where(trained, Origin.DEMONSTRATION, Origin.INSERTED)
                labels[p, g, np.flatnonzero(trained)] = 0.0 if marks is None else marks
        return cls(
            examples=examples,
            tokens=tokens,
            origin=origin,
            version=np.zeros(shape, np.int32),
            sampler_logp=zeros,
            sampler_entropy=zeros,
            truncated=np.zeros(shape[:2], bool),
            group_ids=np.indices(shape[:2], np.int32)[0],
            keep=~np.isnan(rewards),
            responses=[[r.text for r in e.given] + [""] * (room[0] - len(e.given)) for e in examples],
            rewards=rewards,
            token_rewards=None if examples[0].given[0].labels is None else labels,
            margins=np.array([example.margin for example in examples], np.float32),
            positions=positions,
        )

    @property
    def lengths(self) -> np.ndarray:
        return (self.origin != Origin.PADDING).sum(-1)

    @property
    def mask(self) -> np.ndarray:
        return (self.origin == Origin.SAMPLED) | (self.origin == Origin.DEMONSTRATION)

    def replace(self, **fields: Any) -> "Batch":
        return dataclasses.replace(self, **fields)

    def arrays(self) -> dict[str, np.ndarray]:
        """What kernels may read, under its names in their vocabulary."""
        arrays = {name: getattr(self, name) for name in (*KERNEL_ARRAYS, *_OPTIONAL_ARRAYS)} | self.extras
        arrays["max_length"], arrays["progress"] = np.float32(self.tokens.shape[-1]), np.float32(self.progress)
        arrays["components"] = np.stack(list(self.scores.values()) or [self.rewards], -1).astype(np.float32)
        weights = self.score_weights if len(self.score_weights) == len(self.scores) else ()
        arrays["component_weights"] = np.array(weights or [1] * arrays["components"].shape[-1], np.float32)
        return {name: array for name, array in arrays.items() if array is not None}

    def with_scores(self, **scores: np.ndarray) -> "Batch":
        """With more components [P, G], of weight 1, that the rollout itself found. NaN is none."""
        own = np.stack([np.asarray(x, np.float32) for x in scores.values()])
        total = np.where(np.isnan(own).all(0), np.nan, np.nansum(own, 0))
        return self.replace(
            rewards=(self.rewards + np.nan_to_num(total) if self.scores else total).astype(np.float32),
            scores=self.scores | scores,
            score_weights=(*self.score_weights, *[1.0] * len(scores)),
        )

    def take(self, groups: np.ndarray) -> "Batch":
        """Some of the groups, by their places."""
        return _by_group(lambda x: x[groups] if isinstance(x, np.ndarray) else [x[p] for p in groups], self)

    def best_and_worst(self) -> "Batch":
        """Each group's two kept responses with the highest and the lowest reward. If they tie, neither is kept."""
        live, rows = self.keep & ~np.isnan(self.rewards), np.arange(len(self.examples))[:, None]
        places = np.stack([np.where(live, sign * self.rewards, -np.inf).argmax(-1) for sign in (1, -1)], -1)
        arrays = {name: x[rows, places] for name, x in vars(self).items() if isinstance(x, np.ndarray) and x.ndim > 1}
        arrays["keep"] &= arrays["rewards"][:, :1] > arrays["rewards"][:, 1:]
        return self.replace(
            **arrays,
            responses=[[texts[g] for g in two] for texts, two in zip(self.responses, places, strict=True)],
            episodes=self.episodes and [[own[g] for g in two] for own, two in zip(self.episodes, places, strict=True)],
            scores={name: x[rows, places] for name, x in self.scores.items()},
            extras={name: x[rows, places] if x.ndim > 1 else x for name, x in self.extras.items()},
            notes={name: x[rows, places] for name, x in self.notes.items()},
            routes=self.routes and Routes(self.routes.prompts, self.routes.responses[rows, places]),
        )

    def beside(self, other: "Batch") -> "Batch":
        """Before scoring: each group with the other's responses to the same prompt after its own."""
        length = max(self.tokens.shape[-1], other.tokens.shape[-1])

        def widened(x: np.ndarray) -> np.ndarray:
            return np.pad(x, [(0, 0), (0, 0), (0, length - x.shape[-1])]) if x.ndim == 3 else x

        names = [name for name in ("tokens", "sampler_entropy", *KERNEL_ARRAYS) if name != "mask"]
        arrays = {n: np.concatenate([widened(getattr(batch, n)) for batch in (self, other)], 1) for n in names}
        responses = [ours + theirs for ours, theirs in zip(self.responses, other.responses, strict=True)]
        if self.positions is not None or other.positions is not None:
            arrays["positions"] = np.concatenate([widened(batch._positions()) for batch in (self, other)], 1)
        return self.replace(**arrays, responses=responses, routes=None)

    def _positions(self) -> np.ndarray:
        return _in_order(self.tokens.shape) if self.positions is None else self.positions


def _in_order(shape: tuple[int, ...]) -> np.ndarray:
    """Return the positions [P, G, T] of responses that have no branches."""
    return np.zeros(shape, np.int32) + np.arange(shape[-1], dtype=np.int32)


def turn_ends(origin: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """[P, G, T] true at the last token of each of the policy's turns."""
    own = np.where(origin == Origin.SAMPLED, turns, -1)
    return (own >= 0) & (np.diff(own, append=-1) != 0)


def room_for(examples: list[Example]) -> tuple[int, int]:
    """[G, T] that holds any of their own responses. It is one for a whole dataset, so that one program serves it."""
    longest = max((len(response.ids) for example in examples for response in example.given), default=0)
    return max(len(example.given) for example in examples), bucket(longest, 16)


def join(batches: list[Batch]) -> Batch:
    """One after the other. No two of them share a baseline id."""

    def joined(*parts: Any) -> Any:
        return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else [item for part in parts for item in part]

    if any(batch.positions is not None for batch in batches):
        batches = [batch.replace(positions=batch._positions()) for batch in batches]
    starts = np.cumsum([0] + [batch.group_ids.max() + 1 for batch in batches], dtype=np.int32)
    return _by_group(joined, *(b.replace(group_ids=b.group_ids + n) for b, n in zip(batches, starts, strict=False)))


def _by_group(function: Callable[..., Any], *batches: Batch) -> Batch:
    """A batch with `function` of each array or list whose first axis is the group's."""
    trees = [
        {name: x for name, x in vars(batch).items() if name not in ("score_weights", "progress")} for batch in batches
    ]
    fields = jax.tree.map(function, *trees, is_leaf=lambda value: isinstance(value, list))
    return batches[0].replace(**fields | {"scores": {name: fields["scores"][name] for name in batches[0].scores}})


KERNEL_ARRAYS = ("mask", "origin", "version", "sampler_logp", "truncated", "group_ids", "keep", "rewards")
_OPTIONAL_ARRAYS = (
    *("baseline", "win_rate", "token_rewards", "margins", "ref_logp", "correct"),
    *("step_rewards", "step_ends", "clusters", "budgets"),
)


def abstract_arrays(shape: tuple[int, int, int], *more: str, rewards: int = 1) -> dict[str, Any]:
    """The shapes and dtypes of what the loop gives a method for a batch of [P, G, T], and of `more` names."""
    sizes = dict(zip("PGTK", (*shape, rewards), strict=True))
    return {"key": jax.eval_shape(jax.random.key, 0)} | {
        name: jax.ShapeDtypeStruct(
            [sizes[axis] for axis in VOCABULARY[name] or ""], np.int8 if name == "origin" else dtype_of(name)
        )
        for name in (*KERNEL_ARRAYS, "max_length", "progress", "components", "component_weights", *more)
    }
