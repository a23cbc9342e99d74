"""Prepares a run whose rows or episodes have images, and refuses the settings that cannot be combined with them."""

import logging
from collections.abc import Sequence

from jaxrl_llm.config.schema import Config
from jaxrl_llm.data.dataset_summary import summary_of
from jaxrl_llm.data.examples import Example
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.rewards.specification import Reward
from jaxrl_llm.rollouts.episodes import Episodes
from jaxrl_llm.runs.model_source import ModelSource

_TRIED_SIZES = ((64, 64), (640, 480), (1000, 3000))  # Two models must give images of these sizes the same tokens.


def prepared_for_images(
    config: Config,
    model: ModelSource,
    sets: Sequence[Sequence[Example]],
    rewards: Sequence[Reward],
    episodes: Episodes | None,
) -> ModelSource:
    """Return the policy, which expects images if the `sets` or the episodes have any, or raise `ConfigError`."""
    in_episodes = episodes is not None and (episodes.limits.images or bool(config.data.image_processor))
    if not in_episodes and not any(summary_of(examples).has_images for examples in sets):
        if config.data.image_processor:
            logging.getLogger(__name__).warning("data.image_processor is set, but no row was seen to have an image.")
        return model
    if model.decoder.vision is None:
        raise ConfigError(
            f"episode.images is set, but {model.files.name} has no vision tower. Choose a model that has one, or leave "
            "episode.images out."
        )
    model.decoder.vision.check_supported()
    for reward in rewards:
        if reward.model or reward.judge:
            raise ConfigError(
                f"The run has images, which the reward {reward.name} cannot see. Use a verifier, or a reward "
                "function that reads the image's column."
            )
    return model.expecting_images()


def check_tower_sees_images(policy: ModelSource) -> None:
    """Raise `ConfigError` if the run would train a vision tower without images, in which case it could only decay."""
    if policy.decoder.tower and not policy.decoder.expects_images:
        raise ConfigError(
            "The run would train the vision tower, but no row was seen to have an image. If tools or an environment "
            "give the images, set episode.images. Otherwise leave model.train_tower out and, if the model is a run or "
            "an adapter that trained its tower, start from its export."
        )


def seeing_like(policy: ModelSource, other: ModelSource, key: str) -> ModelSource:
    """Return a model that reads the policy's tokens, after checking that it reads the policy's images too."""
    if not (policy.decoder.expects_images and policy.decoder.vision):
        return other
    if other.decoder.vision:
        other = other.with_image_processor(policy.decoder.vision.changes)
    own = policy.decoder.vision.model
    vision = other.decoder.vision
    if not vision or any(vision.model.layout(*size) != own.layout(*size) for size in _TRIED_SIZES):
        raise ConfigError(
            f"The run has images, but {key} {other.files.name} does not turn an image into the same tokens as model "
            f"{policy.files.name}. Choose a model with a vision tower and the same image processor."
        )
    return other.expecting_images()
