"""How a user's rollout says what it does, so that a run which it cannot serve is refused before weights load."""

from collections.abc import Callable
from typing import Any

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.kernels.protocol import VOCABULARY
from jaxrl_llm.parts import traits

# The arrays of the kernels' vocabulary that only some rollouts give.
OPTIONAL = ("baseline", "budgets", "clusters", "nodes", "prefix_values", "roles", "turns")


def declare[Rollout: Callable[..., Any]](
    *gives: str, samples: bool = True, scores: bool = True, evaluates: bool = False
) -> Callable[[Rollout], Rollout]:
    """Return a decorator that says what a rollout does.

    Args:
        gives: The arrays of the kernels' vocabulary that its batches add, and "routes" if they keep the experts' too.
        samples: Whether it generates any response.
        scores: Whether it calls the rewards.
        evaluates: Whether evaluation must use it too, with groups of one.
    """
    known = {*VOCABULARY, "routes"}
    for name in gives:
        if name not in known:
            raise ConfigError(f"declare names {name!r}, which is no array of the kernels'. {suggest(name, known)}")
    return traits(gives=gives, samples=samples, scores=scores, evaluates=evaluates)
