"""The parts of a method that are settings for the loop to act on, and not functions.

Steps that move the policy in place of the optimizer.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.kernels import gae_targets, token_mean, value_loss
from jaxrl_llm.kernels.protocol import check_settings
from jaxrl_llm.models.heads import Heads
from jaxrl_llm.parts import Part, traits

_CHOICES = {"network": ("own", "shared", "detached"), "reads": ("before", "after", "mean", "logp")}


class Record:
    def __post_init__(self) -> None:
        owner = type(self).__name__.lower()
        check_settings(owner, vars(self), ConfigError)
        for name, value in vars(self).items():
            if value not in _CHOICES.get(name, (value,)):
                raise ConfigError(f"{owner}'s {name} is {value!r}. {suggest(value, _CHOICES[name])}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Critic(Record):
    """A second learner, which gives the kernels `values`: one number a token, from a head on hidden states.

    Attributes:
        network: Whose hidden states. "own" is a copy of the starting model; with LoRA, a second adapter on the one
            base. "shared" is the policy's, which the critic's loss then trains too, and "detached" the same untrained.
        model: Another model to start an own network from. It must have the policy's tokenizer. A reward model
            brings its head.
        reads: The state "before" the token, the state "after" it, or the "mean" of all the states before it. With
            "logp" there is no head, and the values are the critic's own log-probs.
        layers: Of the head. The last starts at zero.
        targets: A kernel, computed with the advantages.
        loss: A kernel. With None, only the method's other losses train the critic.
        weights: The reduction of that loss.
        weight: Its weight in the method's loss.
        learning_rate_scale: The critic has an optimizer like the policy's, whose updates are multiplied by this.
        warmup: Steps in which only the critic learns.
    """

    network: str = "own"
    model: str | None = None
    reads: str = "before"
    layers: int = 1
    targets: Part | None = gae_targets
    loss: Part | None = value_loss
    weights: Part = token_mean
    weight: float = 1.0
    learning_rate_scale: float = 10.0
    warmup: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model is not None and self.network != "own":
            raise ConfigError(f"critic's model is set, but a {self.network} critic has no network. Set network to own.")
        if self.reads == "logp" and (self.network != "own" or self.layers != 1):
            raise ConfigError("critic reads logp, so it is a whole model and no head. Leave network and layers out.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rater(Record):
    """Train the run's reward model after each step, with an optimizer like the policy's at `learning_rate_scale`.

    A pair is a response that the other rewards accept, and a rewrite of it by the judge that they reject.

    Attributes:
        learning_rate_scale: Multiplies the updates of its optimizer.
    """

    learning_rate_scale: float = 10.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Refill(Record):
    """Sample more prompts until `share` of a batch is useful, in at most `rounds` rounds.

    A group is useful if `select` keeps any of it or, where the method selects nothing, if its rewards differ.

    Attributes:
        rounds: The most that a step samples, each of `batch_size` prompts.
        share: Of a batch, that must be useful.
        carry: Whether useful groups beyond the batch head the next step's. Otherwise they are discarded.
    """

    rounds: int = 10
    share: float = 1.0
    carry: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Resets(Record):
    """Clear the optimizer's moments and make the policy the reference, now and then. Schedules go on.

    Attributes:
        every: Steps after the last reset.
        rounds: Without `every`, the run's steps are cut into so many equal rounds.
        patience: Or sooner: after this many of `eval.every`'s evaluations in a row with no new best reward.
        optimizer: Whether its moments are cleared.
        reference: Whether the policy becomes the reference.
    """

    every: int | None = None
    rounds: int | None = None
    patience: int | None = None
    optimizer: bool = True
    reference: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.every or self.rounds or self.patience) or not (self.optimizer or self.reference):
            raise ConfigError("resets would do nothing. Set every, rounds or patience, and optimizer or reference.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pretraining(Record):
    """Add `weight` times the mean negative log-likelihood of text from `data.pretraining` to each update.

    Attributes:
        weight: Of that term in the loss.
        ratio: Pieces of text for each response.
        length: Tokens trained on in a piece. By default `rollout.max_new_tokens`.
    """

    weight: float = 27.8
    ratio: int = 8
    length: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Divergence(Record):
    """What the array `divergence` is: `kernels.jensen_shannon` of the policy's and the reference's logits.

    Attributes:
        mix: The reference's share of the mixture. 0 stands for KL(reference || policy), and 1 for the reverse.
        temperature: Divides both models' logits.
    """

    mix: float = 0.0
    temperature: float = 1.0


RECORDS: dict[str, type] = {
    **{"refill": Refill, "heads": Heads, "divergence": Divergence, "critic": Critic},
    **{"pretraining": Pretraining, "resets": Resets, "rater": Rater},
}


Tree = Any


class Problem(Protocol):
    """One minibatch, around the present weights. The KL is the token mean of the exact KL(present || new)."""

    params: Tree
    grads: Tree  # of the loss
    loss: float

    def curvature(self, direction: Tree) -> Tree:
        """The KL's Hessian times `direction`."""

    def measure(self, params: Tree) -> tuple[float, float]:
        """The loss and the KL at other weights."""


@jax.jit
def _plus(x: Tree, scale: float, y: Tree) -> Tree:
    return jax.tree.map(lambda a, b: a + scale * b, x, y)


@jax.jit
def _dot(x: Tree, y: Tree) -> jax.Array:
    return jnp.stack(jax.tree.leaves(jax.tree.map(lambda a, b: (a * b).sum(), x, y))).sum()


def conjugate_gradient(product: Callable[[Tree], Tree], target: Tree, iterations: int) -> tuple[Tree, float]:
    """x with product(x) near `target`, and x . product(x). It stops early if solved, or if curvature is lacking."""
    x, residual, direction = _plus(target, -1.0, target), target, target
    first = size = float(_dot(target, target))
    for _ in range(iterations):
        if size <= 1e-12 * first:
            break
        image = product(direction)
        if not (bend := float(_dot(direction, image))) > 0:
            break
        x, residual = _plus(x, size / bend, direction), _plus(residual, -size / bend, image)
        size, before = float(_dot(residual, residual)), size
        direction = _plus(residual, size / before, direction)
    return x, float(_dot(x, target)) - float(_dot(x, residual))


@traits(standard_ranges=True)
def trust_region(
    problem: Problem,
    *,
    max_kl: float = 0.01,
    damping: float = 0.1,
    iterations: int = 10,
    tries: int = 10,
    backoff: float = 0.8,
) -> tuple[Tree, dict[str, float]]:
    """The natural gradient, as far as `max_kl` allows (Schulman et al. 2015, arXiv:1502.05477).

    Conjugate gradient solves (Hessian + damping) x = gradient. The step is then shortened by `backoff` until the KL
    is within `max_kl` and the loss no higher. If `tries` lengths all fail, the weights stay.
    """
    check_settings("trust_region", locals())
    x, bend = conjugate_gradient(lambda v: _plus(problem.curvature(v), damping, v), problem.grads, iterations)
    for share in (backoff**number for number in range(tries if bend > 0 else 0)):
        moved = _plus(problem.params, -share * math.sqrt(2 * max_kl / (bend + 1e-8)), x)
        loss, kl = problem.measure(moved)
        if kl <= max_kl and loss <= problem.loss:
            return moved, {"step/kl": kl, "step/share": share}
    return problem.params, {"step/kl": 0.0, "step/share": 0.0}
