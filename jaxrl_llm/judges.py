"""Judges: what writes verdicts for the rewards that name `judge`."""

from typing import TYPE_CHECKING, Any

from jaxrl_llm.rewards.judges.endpoint import Endpoint
from jaxrl_llm.rewards.judges.judge import Function, Judge, Reply

if TYPE_CHECKING:
    from jaxrl_llm.rewards.judges.local import Local

__all__ = ["Endpoint", "Function", "Judge", "Local", "Reply"]


def __getattr__(name: str) -> Any:
    if name != "Local":
        raise AttributeError(f"module 'jaxrl_llm.judges' has no attribute {name!r}")
    from jaxrl_llm.rewards.judges.local import Local  # it brings JAX, which importing a reward should not

    return Local
