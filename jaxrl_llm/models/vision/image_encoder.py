"""Running a vision tower on whole images, with a cache of its results.

The tower is no part of the decoder's compiled programs. They take each image token's embeddings as an input, so their
shapes do not depend on any image. A frozen tower encodes an image once, and the sampler, the reference and the learner
all read its embeddings from a cache in host memory. A trained tower has a new cache for each pass over a batch.

Axes: N tokens of an image, K levels of an image token's embeddings.
"""

import abc
import collections
import itertools
import threading
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.files import ModelFiles
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.towers import open_towers
from jaxrl_llm.models.vision.images import Image
from jaxrl_llm.models.vision.tower_programs import TowerPasses
from jaxrl_llm.models.vision.tower_table import TowerWeights, stacked_weights
from jaxrl_llm.models.vision.vision_files import VisionFiles
from jaxrl_llm.models.vision.vision_model import Piece
from jaxrl_llm.runtime import hosts

CACHE_BYTES = 4 * 2**30  # The embeddings that were used least recently are forgotten, and computed again if need be.


class ImageEncoder(abc.ABC):
    """A vision tower with fixed weights, and the embeddings that it has computed."""

    def __init__(self, vision: VisionFiles) -> None:
        self.vision = vision
        self._cache = collections.OrderedDict[int, np.ndarray]()
        self._cached_bytes = 0
        self._lock = threading.RLock()  # With `rollout.lag`, the sampler and the learner run on different threads.

    def embeddings(self, images: Iterable[Image], mesh: Mesh) -> dict[Image, np.ndarray]:
        """Return each image's embeddings [N, K, width], for a network that computes on `mesh`."""
        wanted = list(dict.fromkeys(images))
        with self._lock:
            missing = [image for image in wanted if image.id not in self._cache]
            for batch in itertools.batched(missing, mesh.size):  # This bounds the pixels that are held at once.
                pieces = [self._pieces(image) for image in batch]
                encoded = iter(self._encode([*itertools.chain(*pieces)], mesh))
                for image, own_pieces in zip(batch, pieces, strict=True):
                    self._cache[image.id] = np.concatenate([next(encoded) for _ in own_pieces])
                    self._cached_bytes += self._cache[image.id].nbytes
            for image in wanted:
                self._cache.move_to_end(image.id)
            found = {image: self._cache[image.id] for image in wanted}
            while self._cached_bytes > CACHE_BYTES:
                _, oldest = self._cache.popitem(last=False)
                self._cached_bytes -= oldest.nbytes
            return found

    @property
    @abc.abstractmethod
    def frozen(self) -> "FrozenEncoder":
        """The checkpoint's own tower."""

    def trained_as(self, network: Network, weights: TowerWeights) -> "TrainedEncoder":
        """Return the tower of a network that trains it, given what the network's weights hold of it."""
        scale = network.lora.scale if network.lora else 1.0
        passes = TowerPasses(network.mesh, network.dtype, network.tower, scale, network.freeze)
        return TrainedEncoder(self.frozen, passes, weights)

    @abc.abstractmethod
    def _encode(self, pieces: list[Piece], mesh: Mesh) -> list[np.ndarray]:
        """Return the embeddings [N, K, width] of each piece."""

    def _pieces(self, image: Image) -> list[Piece]:
        """Decode and preprocess an image."""
        model = self.vision.model
        pieces = model.pieces(image.open())
        tokens = sum(len(piece.rows) for piece in pieces)
        expected = model.layout(*image.size).tokens
        if tokens != expected:
            raise ConfigError(
                f"The image processor gives {tokens} tokens for {image}, but its settings imply {expected}. "
                "Use the model's own settings."
            )
        return pieces


class FrozenEncoder(ImageEncoder):
    """A checkpoint's own tower, whose weights load with the first image.

    Each host runs it on its own devices, so a host whose cache has forgotten an image needs no other host's help.
    """

    def __init__(self, files: ModelFiles, vision: VisionFiles, dtype: str) -> None:
        super().__init__(vision)
        self._files = files
        self._dtype = dtype
        self._weights: dict[Mesh, TowerWeights] = {}  # With `rollout.devices`, there are two sets of devices.

    @property
    def frozen(self) -> "FrozenEncoder":
        """This tower itself."""
        return self

    def read(self, dtype: str) -> TowerWeights:
        """Return the tower's weights on the host, with its matrices in `dtype` and its vectors in float32."""
        model = self.vision.model
        with open_towers(self._files, "The model cannot see images.") as towers:
            if towers is None:
                raise ConfigError(f"The vision tower of {self._files.name} cannot be read. Put its files back.")
            tensors = {model.table_name(name): tensor for name, tensor in towers.tensors.items()}

            def read_tensor(name: str, shape: tuple[int, ...]) -> np.ndarray:
                if name not in tensors or tuple(tensors[name].get_shape()) != shape:
                    problem = f"has shape {tuple(tensors[name].get_shape())}" if name in tensors else "is missing"
                    raise ConfigError(
                        f"In the vision tower of {self._files.name}, {name} {problem}, but its config implies "
                        f"{shape}. Download the model again."
                    )
                return tensors[name][...].astype(jnp.dtype(dtype if len(shape) > 1 else "float32"))

            return stacked_weights(model.table(), read_tensor)

    def replicated_on(self, mesh: Mesh) -> TowerWeights:
        """Return the tower's weights, whole on every device of `mesh`. All meshes of those devices share the copy."""
        local = _local_mesh(mesh)
        with self._lock:
            if local not in self._weights:
                self._weights[local] = jax.device_put(self.read(self._dtype), NamedSharding(local, PartitionSpec()))

        def on_mesh(array: jax.Array) -> jax.Array:
            shards = [shard.data for shard in array.addressable_shards]
            return jax.make_array_from_single_device_arrays(array.shape, NamedSharding(mesh, PartitionSpec()), shards)

        return self._weights[local] if mesh == local else jax.tree.map(on_mesh, self._weights[local])

    def _encode(self, pieces: list[Piece], mesh: Mesh) -> list[np.ndarray]:
        local = _local_mesh(mesh)
        return TowerPasses(local, self._dtype).forward(self.replicated_on(local), {}, pieces)


class TrainedEncoder(ImageEncoder):
    """A tower as it is at one moment of training. It runs on the whole mesh, so every host must make the same calls.

    Args:
        frozen: The checkpoint's own tower.
        passes: The programs, on the mesh that holds `weights`.
        weights: What is trained of the tower.
    """

    def __init__(self, frozen: FrozenEncoder, passes: TowerPasses, weights: TowerWeights) -> None:
        super().__init__(frozen.vision)
        self._frozen = frozen
        self._passes = passes
        self._weights = weights

    @property
    def frozen(self) -> FrozenEncoder:
        """The checkpoint's own tower."""
        return self._frozen

    def add_gradient(self, slopes: Mapping[Image, np.ndarray], onto: TowerWeights) -> TowerWeights:
        """Return `onto` plus the weights' gradient, given the loss's gradient [N, K, width] at images' embeddings."""
        for batch in itertools.batched(slopes, self._passes.mesh.size):
            pieces = []
            piece_slopes = []
            for image in batch:
                own_pieces = self._pieces(image)
                ends = np.cumsum([len(piece.rows) for piece in own_pieces])
                pieces += own_pieces
                piece_slopes += np.split(slopes[image], ends[:-1])
            onto = self._passes.backward(self._stored(), self._weights, pieces, piece_slopes, onto)
        return onto

    def _encode(self, pieces: list[Piece], mesh: Mesh) -> list[np.ndarray]:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self._weights)):
            raise ConfigError(
                "The model's weights include its vision tower, which cannot encode an image under jax.grad or jax.jit. "
                "Export the model and load the export, whose tower is frozen."
            )
        hosts.await_turn(NamedSharding(self._passes.mesh, PartitionSpec()))
        return self._passes.forward(self._stored(), self._weights, pieces)

    def _stored(self) -> TowerWeights:
        """Return the checkpoint's weights if they are under an adapter. Otherwise the trained weights replace them."""
        trained = self._passes.trained
        return self._frozen.replicated_on(self._passes.mesh) if trained and trained.is_adapter else {}


def _local_mesh(mesh: Mesh) -> Mesh:
    """Return a mesh of this host's devices in `mesh`. A host that only samples has none there, and takes its own."""
    return Mesh(np.array(mesh.local_devices or jax.local_devices()), ("devices",))
