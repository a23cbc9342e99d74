"""How many updates a batch gets: what the config says, or else what the method's authors used."""

import logging
from typing import NamedTuple

from jaxrl_llm.config.method import build_method
from jaxrl_llm.config.schema import Config
from jaxrl_llm.methods import demands
from jaxrl_llm.methods.inputs import loss_inputs
from jaxrl_llm.methods.method import Method


class UpdateCounts(NamedTuple):
    """The passes over each batch, and the updates in each pass."""

    passes: int
    minibatches: int

    @property
    def total(self) -> int:
        return self.passes * self.minibatches


def update_counts(config: Config, method: Method) -> UpdateCounts:
    """Return the config's counts, falling back to the method's.

    A minibatch takes whole groups, so the method's number is cut to the largest that divides `batch_size`.
    """
    dividing = max(count for count in range(1, method.minibatches + 1) if config.batch_size % count == 0)
    return UpdateCounts(config.passes or method.passes, config.minibatches or dividing)


def updates_per_step(config: Config) -> int:
    """Return the number of updates in each step of the run that the config describes."""
    return update_counts(config, build_method(config.method, warn=False)[0]).total


def warn_if_uncorrected(method: Method, counts: UpdateCounts) -> None:
    """Warn if a policy gradient takes several updates a batch with nothing to correct the later ones."""
    if counts.total == 1 or method.advantage is None or demands.is_off_policy(method):
        return
    if "old_logp" not in loss_inputs(method):
        message = (
            "%s has no importance ratio, so all but the first of a batch's %d updates are off-policy and uncorrected. "
            "Set passes and minibatches to 1, or choose a surrogate with a ratio, such as clipped."
        )
        logging.getLogger(__name__).warning(message, method.name, counts.total)
