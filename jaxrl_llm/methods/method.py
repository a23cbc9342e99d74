"""The Method record: named parts, wired together by the array names in their signatures."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.kernels import VOCABULARY, k3, token_mean, token_ratio
from jaxrl_llm.methods.arrays import apply, need, per_token, prepare
from jaxrl_llm.parts import Part, name_of, required
from jaxrl_llm.prompts.epochs import Epochs, PromptSource
from jaxrl_llm.rollouts.independent import independent

CHAINS = ("shaping", "select", "costs", "penalties")  # the fields that hold several kernels


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method:
    """A post-training method. Its fields stand in the order in which a step uses them.

    Attributes:
        name: For messages and logs.
        prompts: Chooses each step's prompts, and sees how they went.
        rollout: `(actor, examples) -> Batch`: makes and scores the responses.
        group_size: The default of `rollout.group_size`.
        shaping: Kernels that each return new rewards [P, G]. Part of scoring, so `loss` does not apply them.
        select: Kernels that each return which responses to keep [P, G]. They judge the rewards before shaping.
        costs: Kernels whose per-token results are taken from the reward before the advantage.
        advantage: Returns [P, G], or [P, G, T]. It takes no gradient.
        ratio: Returns the `log_ratio` that the surrogate reads.
        surrogate: Returns each token's loss.
        penalties: Kernels whose per-token results are added to the surrogate's.
        weights: Returns each token's weight in the sum.
    """

    name: str = "custom"
    prompts: PromptSource = dataclasses.field(default_factory=Epochs)
    rollout: Part = independent
    group_size: int = 8
    shaping: tuple[Part, ...] = ()
    select: tuple[Part, ...] = ()
    costs: tuple[Part, ...] = ()
    advantage: Part
    ratio: Part = token_ratio
    surrogate: Part
    penalties: tuple[Part, ...] = ()
    weights: Part

    def __post_init__(self) -> None:
        for field in CHAINS:
            parts = getattr(self, field)
            object.__setattr__(self, field, (parts,) if callable(parts) else tuple(parts))
        for part in self.kernels:
            if not callable(part):
                raise ConfigError(f"{self.name} was given {part!r} as a part. Pass a function, such as a kernel.")
            for name in required(part):
                if name not in VOCABULARY:
                    raise ConfigError(
                        f"{name_of(part)} takes {name!r}, which is not an array that a kernel can read. "
                        f"If it is a setting, fix it with bind. {suggest(name, VOCABULARY)}"
                    )

    def replace(self, **parts: Any) -> "Method":
        """A copy with some parts changed."""
        fields = [field.name for field in dataclasses.fields(self)]
        for name in parts:
            if name not in fields:
                raise ConfigError(f"A method has no part {name!r}. {suggest(name, fields)}")
        return dataclasses.replace(self, **parts)

    def loss(self, logp: ArrayLike, *, mask: ArrayLike, **arrays: Any) -> tuple[Array, dict[str, Array]]:
        """The scalar that the loop minimises, and metrics. Pure: it works under jit, grad and vmap.

        Args:
            logp: [P, G, T] log-probs of the response tokens.
            mask: [P, G, T] true on the tokens to train on. What lies elsewhere is ignored, NaN included.
            **arrays: Whatever else the parts name, from `kernels.VOCABULARY`. `rewards` is [P, G], or a dict
                of such components to be summed. `old_logp` defaults to `logp`, which is right on-policy.
                `advantage`, if given, is used in place of the method's own.
        """
        known = prepare({"logp": logp, "mask": mask} | arrays)
        known.setdefault("old_logp", jax.lax.stop_gradient(known["logp"]))
        given = known["advantage"] if "advantage" in known else self._advantages(known)
        known["advantage"] = per_token("advantage", jax.lax.stop_gradient(given), known["mask"])
        known["log_ratio"] = per_token("ratio", apply(self.ratio, known), known["mask"])
        weights = per_token("weights", apply(self.weights, known), known["mask"])

        def total(part: Part) -> Array:
            values = per_token(name_of(part), apply(part, known), known["mask"])
            return jnp.where(known["mask"], weights * values, 0.0).sum()

        metrics = {"loss/surrogate": total(self.surrogate)}
        if self.penalties:
            metrics["loss/penalties"] = jnp.stack([total(part) for part in self.penalties]).sum()
        loss = jnp.stack(list(metrics.values())).sum()
        if "ref_logp" in known:
            metrics["kl"] = (token_mean(known["mask"]) * k3(known["logp"], known["ref_logp"])).sum()
        return loss, jax.lax.stop_gradient(metrics)

    def advantages(self, *, mask: ArrayLike, **arrays: Any) -> Array:
        """The advantages that `loss` would use: [P, G, 1] or [P, G, T]."""
        known = prepare({"mask": mask} | arrays)
        return per_token("advantage", self._advantages(known), known["mask"])

    def _advantages(self, known: dict[str, Any]) -> Array:
        for cost in self.costs:
            charge = jnp.where(known["mask"], apply(cost, known), 0.0).sum(-1)
            known = known | {"rewards": need("rewards", cost, known) - charge}
        return apply(self.advantage, known)

    @property
    def kernels(self) -> tuple[Part, ...]:
        """Every part that works on arrays."""
        return (
            *self.shaping,
            *self.select,
            *self.costs,
            self.advantage,
            self.ratio,
            self.surrogate,
            *self.penalties,
            self.weights,
        )
