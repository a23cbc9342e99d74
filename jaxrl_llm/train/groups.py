"""Refusing a batch whose groups the method would not respect."""

from jaxrl_llm.errors import TrainingError
from jaxrl_llm.methods import Method, demands
from jaxrl_llm.parts import name_of
from jaxrl_llm.rollouts.batch import Batch


def check_groups(method: Method, batch: Batch) -> None:
    """Refuse `group_ids` that are not the batch's rows, unless a kernel reads them or `roles` says the same."""
    if method.advantage is None or "roles" in batch.extras or demands.reads_anything(method):
        return
    if "group_ids" in demands.named(method.kernels):
        return
    ids = batch.group_ids
    prompts = {(group, tuple(example.ids)) for group, example in zip(ids[:, 0].tolist(), batch.examples, strict=True)}
    splits_a_row = (ids != ids[:, :1]).any()
    joins_prompts = len(prompts) > len({group for group, _ in prompts})
    if splits_a_row or joins_prompts:
        raise TrainingError(
            f"The rollout's group_ids are not the rows of its batch, but {name_of(method.advantage)} does not read "
            "them. Give each group a row of its own, or write an advantage that takes group_ids."
        )
