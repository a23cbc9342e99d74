"""What a rollout says of itself, so that a run which it cannot serve is refused before weights load."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.kernels.protocol import VOCABULARY

OPTIONAL = ("baseline", "budgets", "clusters", "nodes", "prefix_values", "roles", "turns")  # arrays of the vocabulary


class Declaration(NamedTuple):
    """The defaults are what a user's rollout is taken to do."""

    gives: tuple[str, ...] = ("routes", *OPTIONAL)  # that its batches have
    check: Callable[..., Any] | None = None  # is given its settings, and the run's `examples` and `max_new_tokens`
    samples: bool = True  # whether any response is generated
    scores: bool = True  # whether it calls the rewards
    on_policy: bool = True  # whether `sampler_logp` is the policy's, after the prompts that are trained on
    extra: int = 0  # responses beyond `rollout.group_size`
    blends: bool = False  # whether the policy and the reference are decoded together
    adds: int = 0  # tokens of the context to keep free for what it adds to a prompt
    rewards: tuple[str, ...] = ()  # the components that it scores by itself
    judged: bool = False  # whether it asks the run's judge
    evaluates: bool = False  # whether evaluation must use it too, with groups of one


def declare[Kernel: Callable[..., Any]](
    *gives: str, samples: bool = True, scores: bool = True, evaluates: bool = False, **_others: Any
) -> Callable[[Kernel], Kernel]:
    """A decorator that says what a rollout does.

    Args:
        gives: The arrays of the kernels' vocabulary that its batches add, and "routes" if they keep the experts' too.
        samples: Whether it generates any response.
        scores: Whether it calls the rewards.
        evaluates: Whether evaluation must use it too, with groups of one.
    """
    for name in set(gives) - (known := {*VOCABULARY, "routes"}):
        raise ConfigError(f"declare names {name!r}, which is no array of the kernels'. {suggest(name, known)}")
    declaration = Declaration(gives, samples=samples, scores=scores, evaluates=evaluates, **_others)

    def decorate(rollout: Kernel) -> Kernel:
        vars(rollout).update(declaration=declaration)
        return rollout

    return decorate
