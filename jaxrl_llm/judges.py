"""The public names of the judges: language models that answer the questions of rewards that take `judge`."""

from typing import TYPE_CHECKING

from jaxrl_llm.rewards.judges.endpoint import Endpoint
from jaxrl_llm.rewards.judges.judge import Function, Judge, Reply

if TYPE_CHECKING:
    from jaxrl_llm.rewards.judges.local import Local

__all__ = ["Endpoint", "Function", "Judge", "Local", "Reply"]


def __getattr__(name: str) -> type[Judge]:
    """Import `Local` on first use. It imports JAX, which importing a reward should not do."""
    if name != "Local":
        raise AttributeError(f"module 'jaxrl_llm.judges' has no attribute {name!r}")
    from jaxrl_llm.rewards.judges.local import Local

    return Local
