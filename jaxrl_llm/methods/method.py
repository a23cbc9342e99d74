"""The Method record: named parts, wired together by the array names in their signatures."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm.data.row_formats import FORMS
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.kernels import VOCABULARY, above, token_ratio
from jaxrl_llm.kernels.protocol import check_settings
from jaxrl_llm.methods.arrays import check_signature, is_stateful
from jaxrl_llm.methods.derived import derive
from jaxrl_llm.methods.inputs import check_inputs
from jaxrl_llm.methods.loss import loss_of, next_state
from jaxrl_llm.methods.needs import Needs, needs_of
from jaxrl_llm.methods.records import RECORDS, Critic, Divergence, Pretraining, Rater, Refill, Resets
from jaxrl_llm.models.heads import Heads
from jaxrl_llm.parts import Part, check_names, name_of
from jaxrl_llm.prompts import Epochs, PromptSource
from jaxrl_llm.rewards.specification import READS
from jaxrl_llm.rollouts import independent

# The fields that hold several kernels.
CHAINS = ("select", "shaping", "costs", "adjustments", "corrections", "penalties", "terms")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method:
    """A post-training method. Its fields stand in the order in which a step uses them.

    Attributes:
        name: For messages and logs.
        form: What a row of data must give, such as "prompts", "demonstrations" or "pairs".
        prompts: Chooses each step's prompts, and sees how they went.
        rollout: `(actor, examples) -> Batch`: makes and scores the responses.
        group_size: The default of `rollout.group_size`.
        reward: A reward function of the method's own. Training then uses it alone, and the run's only evaluate.
        reads: What reward models and users' rewards see of a response: the "response", or only its "answer".
        correct: Returns which responses are correct [P, G].
        select: Kernels that each return which responses to keep [P, G]. Part of scoring, so `loss` does not apply them.
        refill: Replaces dropped groups with new prompts.
        paired: Whether to train on each group's best and worst response alone, in that order.
        shaping: Kernels that each return new rewards [P, G]. Also part of scoring.
        costs: Kernels whose per-token results are taken from the reward before the advantage.
        heads: Added to the model, to make it a reward model or give it Q-values.
        divergence: What the array of that name is. By default KL(reference || policy).
        critic: Supplies `values`, and is trained beside the policy.
        advantage: Returns [P, G], or [P, G, T]. It takes no gradient. A preference method has none.
        adjustments: Kernels that each return a new advantage.
        ratio: Returns the `log_ratio` that the surrogate reads.
        score: Returns the `score` [P, G] that a preference loss reads.
        surrogate: Returns the loss of each token [P, G, T], response [P, G] or group [P].
        corrections: Kernels whose results multiply the surrogate's. They take no gradient.
        penalties: Kernels whose per-token results are added to the surrogate's.
        weights: Returns each token's weight in the sum.
        terms: Kernels that bring their own weights: their per-token results are summed into the loss.
        pretraining: Mixes plain text into each update.
        sparsity: The weight of an L1 penalty on what the adapter adds to the weights. The loop adds it to `loss`.
        passes: The default of the run's `passes` over each batch.
        minibatches: The default of the run's `minibatches`. A run takes the most, up to this, that divide its batch.
        step: `(problem) -> (params, metrics)`: moves the policy, in place of the optimizer.
        resets: Of the optimizer and the reference.
        rater: Trains the reward model too.
    """

    name: str = "custom"
    form: str = "prompts"
    prompts: PromptSource = dataclasses.field(default_factory=Epochs)
    rollout: Part = independent
    group_size: int = 8
    reward: Part | None = None
    reads: str = "response"
    correct: Part = above
    select: tuple[Part, ...] = ()
    refill: Refill | None = None
    paired: bool = False
    shaping: tuple[Part, ...] = ()
    costs: tuple[Part, ...] = ()
    heads: Heads | None = None
    divergence: Divergence | None = None
    critic: Critic | None = None
    advantage: Part | None = None
    adjustments: tuple[Part, ...] = ()
    ratio: Part = token_ratio
    score: Part | None = None
    surrogate: Part
    corrections: tuple[Part, ...] = ()
    penalties: tuple[Part, ...] = ()
    weights: Part
    terms: tuple[Part, ...] = ()
    pretraining: Pretraining | None = None
    sparsity: float = 0.0
    passes: int = 1
    minibatches: int = 1
    step: Part | None = None
    resets: Resets | None = None
    rater: Rater | None = None

    def __post_init__(self) -> None:
        check_settings(self.name, {"sparsity": self.sparsity}, ConfigError)
        for field in ("passes", "minibatches"):
            if not isinstance(count := getattr(self, field), int) or count < 1:
                raise ConfigError(f"{self.name}'s {field} is {count!r}. It must be a whole number, 1 or more.")
        if self.form not in FORMS:
            raise ConfigError(f"{self.name}'s form is {self.form!r}. {suggest(self.form, FORMS)}")
        if self.reads not in READS:
            raise ConfigError(f"{self.name}'s reads is {self.reads!r}. {suggest(self.reads, READS)}")
        if self.reward is not None and not callable(self.reward):
            raise ConfigError(f"{self.name}'s reward is {self.reward!r}. Pass a reward function, or None.")
        for field in CHAINS:
            parts = getattr(self, field)
            object.__setattr__(self, field, (parts,) if callable(parts) else tuple(parts or ()))
        for field, kind in RECORDS.items():
            if not isinstance(record := getattr(self, field), kind | None):
                raise ConfigError(f"{self.name}'s {field} is {record!r}. Pass jr.methods.{kind.__name__}(...) or None.")
        for part in self.kernels:
            if not callable(part) or isinstance(part, type):
                example = f"{part.__name__}()" if isinstance(part, type) else "a kernel"
                raise ConfigError(f"{self.name} was given {part!r} as a part. Pass a function, such as {example}.")
            check_signature(part)
        names = [name_of(part) for part in self.kernels if is_stateful(part)]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ConfigError(f"{self.name} has two of {twice[0]}, which would share one state. Leave one out.")

    def replace(self, **parts: Any) -> "Method":
        """A copy with some parts changed. A dict changes some settings of a record, as in critic={"warmup": 10}."""
        fields = [field.name for field in dataclasses.fields(self)]
        for name, part in parts.items():
            if name not in fields:
                raise ConfigError(f"A method has no part {name!r}. {suggest(name, fields)}")
            if name in RECORDS and isinstance(part, Mapping):
                check_names(RECORDS[name], part)
                parts[name] = RECORDS[name](**(vars(getattr(self, name)) if getattr(self, name) else {}) | dict(part))
        return dataclasses.replace(self, **parts)

    def loss(self, logp: ArrayLike, *, mask: ArrayLike, **arrays: Any) -> tuple[Array, dict[str, Array]]:
        """The scalar that the loop minimises, and metrics. Pure: it works under jit, grad and vmap.

        Args:
            logp: [P, G, T] log-probs of the response tokens.
            mask: [P, G, T] true on the tokens to train on. What lies elsewhere is ignored, NaN included.
            **arrays: Whatever else the parts name, from `kernels.VOCABULARY`. `rewards` is [P, G], or a dict of such
                components. `advantage`, `token_rewards`, `targets` and `correct`, if given, are used in place of the
                method's own. On-policy, `old_logp`, `sampler_logp` and `old_values` may be left out. An array that no
                part reads is refused.
        """
        check_inputs(self, arrays)
        return loss_of(self, arrays | {"logp": logp, "mask": mask})

    def advantages(self, *, mask: ArrayLike, **arrays: Any) -> Array:
        """The advantages that `loss` would use: [P, G, 1] or [P, G, T]."""
        if self.advantage is None:
            raise ConfigError(f"{self.name} has no advantages. jr.gradient_coefficient shows how it pushes each token.")
        check_inputs(self, arrays)
        return derive(self, arrays | {"mask": mask})["advantage"]

    def only_read(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """Return `arrays` without those that `loss` would refuse as unread, for a loop that serves several methods."""
        unread = VOCABULARY.keys() - self.needs.loss_arrays
        return {name: array for name, array in arrays.items() if name not in unread}

    def init(self) -> dict[str, Any]:
        """The first `state`, by stateful part. `loss` takes it for granted if it is given none."""
        return {name_of(part): part.init() for part in self.kernels if is_stateful(part)}

    def update(self, *, mask: ArrayLike, **arrays: Any) -> dict[str, Any]:
        """The next `state`, given a whole batch's arrays as they were before its updates. Scoring renews its own."""
        check_inputs(self, arrays)
        return next_state(self, arrays | {"mask": mask})

    @functools.cached_property
    def needs(self) -> Needs:
        """Return what the loop must supply to this method, and which work it may skip."""
        return needs_of(self)

    @property
    def kernels(self) -> tuple[Part, ...]:
        """Every part that works on arrays."""
        critic = filter(None, (self.critic.targets, self.critic.loss, self.critic.weights) if self.critic else ())
        chains = (part for field in CHAINS for part in getattr(self, field))
        optional = (part for part in (self.advantage, self.score) if part is not None)
        return (self.correct, *optional, self.ratio, self.surrogate, self.weights, *chains, *critic)
