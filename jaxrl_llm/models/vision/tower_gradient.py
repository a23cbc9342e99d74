"""Carrying a minibatch's gradient from the decoder's image tokens back through a trained vision tower.

The decoder's backward pass gives the gradient at each image token's embeddings. That is summed for each image, so the
tower runs backward once for an image, however many sequences have it.

Axes: R rows, L tokens in a row, N tokens of an image, K levels of an image token's embeddings.
"""

from collections.abc import Sequence

import numpy as np
from jax import Array

from jaxrl_llm.models.network import Network
from jaxrl_llm.models.vision.image_encoder import TrainedEncoder
from jaxrl_llm.models.vision.image_inputs import TokenSpan, image_occurrences
from jaxrl_llm.models.vision.images import Image
from jaxrl_llm.models.vision.tower_table import TowerWeights
from jaxrl_llm.runtime import hosts


class TowerGradient:
    """The gradient of a tower, summed over microbatches. `network` is a result of `Network.seeing_with`."""

    def __init__(self, network: Network) -> None:
        assert isinstance(network.image_encoder, TrainedEncoder)
        self._network = network
        self._encoder = network.image_encoder
        self._slopes: dict[Image, np.ndarray] = {}  # [N, K, width] for each image that has not run backward yet.

    def add(self, rows: Sequence[TokenSpan], d_embeddings: Array, onto: TowerWeights) -> TowerWeights:
        """Take in a microbatch's gradient [R, L, K, width], and return `onto` plus that of any finished images.

        A group's sequences are packed together, so an image counts as finished once a microbatch lacks it. If it does
        come again, it runs backward again, which gives the same sum.
        """
        earlier = self._slopes
        self._slopes = {}
        for row, slopes in zip(rows, hosts.fetch(d_embeddings), strict=True):
            for image, layout, places, _ in image_occurrences(self._network, row.ids):
                if image in earlier:
                    self._slopes[image] = earlier.pop(image)
                total = self._slopes.setdefault(image, np.zeros((layout.tokens, *slopes.shape[1:]), np.float32))
                total += slopes[places].reshape(-1, *total.shape).sum(0, dtype=np.float32)
        return self._encoder.add_gradient(earlier, onto)

    def finish(self, onto: TowerWeights) -> TowerWeights:
        """Return `onto` plus the gradient of the images that are left."""
        return self._encoder.add_gradient(self._slopes, onto)
