"""Running a frozen vision tower, with a cache of its results.

The tower is no part of the decoder's compiled programs. They take each image token's embeddings as an input, so their
shapes do not depend on any image. An image is encoded once, and the sampler, the reference and the learner all read
its embeddings from a cache in host memory.

Axes: N tokens of an image, K levels of an image token's embeddings.
"""

import collections
import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl_llm.errors import ConfigError, summary
from jaxrl_llm.models.files import ModelFiles
from jaxrl_llm.models.towers import open_towers
from jaxrl_llm.models.vision.images import Image
from jaxrl_llm.models.vision.vision_files import VisionFiles
from jaxrl_llm.models.vision.vision_model import TowerWeights

CACHE_BYTES = 4 * 2**30  # The embeddings that were used least recently are forgotten, and computed again if need be.


class ImageEncoder:
    """A checkpoint's vision tower, with the embeddings that it has computed. Its weights load with the first image.

    Each host runs the tower on its own first device.
    """

    def __init__(self, files: ModelFiles, vision: VisionFiles, dtype: str, mesh: Mesh) -> None:
        self.vision = vision
        self._files = files
        self._dtype = jnp.dtype(dtype)
        self._mesh = mesh
        self._cache = collections.OrderedDict[int, np.ndarray]()
        self._cached_bytes = 0
        self._lock = threading.Lock()  # With `rollout.lag`, the sampler and the learner run on different threads.

    def embeddings(self, image: Image) -> np.ndarray:
        """Return an image's embeddings [N, K, width]."""
        with self._lock:
            if image.id not in self._cache:
                self._cache[image.id] = self._encode(image)
                self._cached_bytes += self._cache[image.id].nbytes
            self._cache.move_to_end(image.id)
            while self._cached_bytes > CACHE_BYTES and len(self._cache) > 1:
                _, oldest = self._cache.popitem(last=False)
                self._cached_bytes -= oldest.nbytes
            return self._cache[image.id]

    def _encode(self, image: Image) -> np.ndarray:
        model = self.vision.model
        embeddings = np.asarray(model.encode(self._weights, image.open()))
        expected = model.layout(*image.size).tokens
        if len(embeddings) != expected:
            raise ConfigError(
                f"The image processor gives {len(embeddings)} tokens for {image}, but its settings imply {expected}. "
                "Use the model's own settings."
            )
        return embeddings

    @functools.cached_property
    def _weights(self) -> TowerWeights:
        with open_towers(self._files, "The model cannot see images.") as towers:
            if towers is None:
                raise ConfigError(f"The vision tower of {self._files.name} cannot be read. Put its files back.")
            stored = towers.tensors.items()
            tensors = {name.removeprefix("model."): tensor[...].astype(self._dtype) for name, tensor in stored}
        try:
            weights = self.vision.model.weights(tensors)
        except KeyError as error:
            raise ConfigError(
                f"The vision tower of {self._files.name} lacks a tensor ({summary(error)}). Download it again."
            ) from None
        # A host that only samples has none of the mesh's devices.
        return jax.device_put(weights, (self._mesh.local_devices or jax.local_devices())[0])
