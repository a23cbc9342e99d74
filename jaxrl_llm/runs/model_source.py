"""Opens a model from the hub, a folder, a PEFT adapter, a run's checkpoint or memory.

`open_model` reads and checks only the small files, such as the config and the tokenizer. The `ModelSource` that it
returns loads the weights later, so a whole config can be checked first.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models import peft
from jaxrl_llm.models.architecture import canonical
from jaxrl_llm.models.decoder import Compute, Decoder
from jaxrl_llm.models.families import FAMILIES
from jaxrl_llm.models.files import ModelFiles, TowerAddress, holds_weights, small_files, weight_files
from jaxrl_llm.models.fp8 import Fp8
from jaxrl_llm.models.heads import TARGET, Heads, initial_heads, read_heads
from jaxrl_llm.models.lora import Lora, initial_adapter, initial_tower_adapter
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.network import Network, Params, without_tower
from jaxrl_llm.models.peft import Address
from jaxrl_llm.models.quantization import Quantized, dequantize, is_quantized, quantize, unquantized_shapes
from jaxrl_llm.models.tokenizer_files import has_tokenizer, load_tokenizer
from jaxrl_llm.models.vision.image_encoder import FrozenEncoder
from jaxrl_llm.models.vision.tower_table import TOWER, TrainedTower, adapted_modules
from jaxrl_llm.models.vision.vision_files import VisionFiles
from jaxrl_llm.models.weights import HEAD, Overlay, fingerprint, read_weights
from jaxrl_llm.runs import model_pinning, oom
from jaxrl_llm.runs.folder import TOWERS, JsonObject, saved_config
from jaxrl_llm.runs.kept_towers import kept_towers
from jaxrl_llm.runs.recovery import read_host
from jaxrl_llm.runs.schedule_free import read_averaged
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import Location, locate

# A function that loads weights. It takes their shapes, dtypes and shardings, possibly for only some top-level keys.
Fill = Callable[[Params], Params]


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """A model whose small files have been read and checked, but whose weights are not loaded yet.

    Attributes:
        files: The config, the tokenizer and the other small files.
        decoder: The network.
        fill: Loads the trained weights, into arrays that nothing else holds, because training donates them.
        fill_base: Loads the weights that LoRA freezes. It is None without LoRA.
        address: Where the weights other than the adapter are stored, if they will stay there.
        untrained: Whether the adapter is new, so that the model equals its base.
    """

    files: ModelFiles
    decoder: Network
    fill: Fill
    fill_base: Fill | None = None
    address: Address | None = None
    untrained: bool = False

    def __post_init__(self) -> None:
        if self.files.tokenizer is not None:  # Ids that the tokenizer lacks are never sampled or counted.
            object.__setattr__(self, "decoder", self.decoder.for_tokenizer(self.files.tokenizer))
        if self.files.towers and not self.decoder.image_encoder:
            object.__setattr__(self, "decoder", self._decoder_seeing_by(VisionFiles(self.files.towers)))

    def _decoder_seeing_by(self, vision: VisionFiles) -> Network:
        """Return the decoder with a vision tower of its own, which is not loaded until there is an image."""
        encoder = FrozenEncoder(self.files, vision, self.decoder.dtype)
        return dataclasses.replace(self.decoder, image_encoder=encoder)

    def read(self) -> Params:
        """Load the trained weights. With LoRA, these are the adapter."""
        return _load(self.fill, self.decoder.abstract_params())

    def read_base(self) -> Params | None:
        """Load the weights that LoRA freezes, or return None if the model has no adapter."""
        return _load(self.fill_base, self.decoder.abstract_base()) if self.fill_base else None

    def model(self, params: Params | None = None, base: Params | None = None) -> Model:
        """Return the model with the given weights, and load any that are not given."""
        base = self.read_base() if base is None else base
        return Model(self.read() if params is None else params, self.decoder, self.files, base, self.address)

    def frozen(self, base: Params | None = None) -> Model:
        """Return the model for use as a reference, in the compute dtype. Reuse `base` if it is loaded already."""
        if not self.fill_base:
            return self.model(_load(self.fill, self.decoder.abstract_frozen()))
        if self.untrained and not self.decoder.classifies:
            plain = dataclasses.replace(self.decoder.without_adapter(), heads=None)
            return Model(base or _load(self.fill_base, plain.abstract_frozen()), plain, self.files)
        return self.model(base=base)

    def abstract(self) -> "ModelSource":
        """Return a source that reads nothing, and gives only the shapes and shardings of its weights."""
        return dataclasses.replace(self, fill=dict, fill_base=self.fill_base and dict)

    def with_base_in(self, folder: Location, saved: bool) -> "ModelSource":
        """Return a copy whose base has the address `folder`. If the base is `saved` there, it loads from there too."""
        address = Address(str(folder))
        vision = self.decoder.vision
        rename: Callable[[str], str | None] = str
        if vision and self.decoder.expects_images:  # The run's adapter can see only if its base has the towers.
            body = FAMILIES[vision.model.config["model_type"]].language_model
            files = dataclasses.replace(self.files, language_model=body)
            rename = functools.partial(canonical, config=files.config)
        else:
            files = dataclasses.replace(self.files, language_model=None, towers=None)
        fill = _weight_reader(address.name, None, self.decoder, rename) if saved else self.fill_base
        return dataclasses.replace(self, files=files, address=address, fill_base=fill)

    def with_towers(self, towers: TowerAddress) -> "ModelSource":
        """Return a copy whose exports take their towers from `towers`."""
        return dataclasses.replace(self, files=self.files.with_towers(towers))

    def with_template(self, template: str) -> "ModelSource":
        """Return a copy that uses another chat template, which its exports then carry."""
        tokenizer = copy.deepcopy(self.files.tokenizer)
        tokenizer.chat_template = template
        return dataclasses.replace(self, files=dataclasses.replace(self.files, tokenizer=tokenizer))

    def with_image_processor(self, changes: Mapping[str, Any]) -> "ModelSource":
        """Return a copy whose image processor has other settings, which its exports then carry."""
        vision = self.decoder.vision
        if vision is None:
            raise ConfigError(f"image_processor is set, but {self.files.name} has no vision tower. Leave it out.")
        if not changes:
            return self
        changed = VisionFiles(self.files.towers or vision.address, {**vision.changes, **changes})
        changed.check()
        return dataclasses.replace(self, decoder=self._decoder_seeing_by(changed))

    def expecting_images(self) -> "ModelSource":
        """Return a copy whose programs all take images, so that rows with and without them share programs."""
        return dataclasses.replace(self, decoder=dataclasses.replace(self.decoder, expects_images=True))

    def with_lora(self, lora: Lora, seed: int) -> "ModelSource":
        """Return a source with a LoRA adapter.

        An existing adapter with the same settings is kept. Any other is merged into the base, under a new adapter.
        """
        lora = lora.resolved(self.decoder.table())
        if lora == self.decoder.lora:
            return self
        if self.decoder.tower:
            raise ConfigError(
                "The model has a trained vision tower, so it cannot take a new adapter. Export it with `jaxrl-llm "
                "export` or the model's `save`, and name the export as the model."
            )
        if self.decoder.lora:
            fill_base: Fill = self._fill_merged
            decoder = dataclasses.replace(self.decoder, lora=lora, quantize=None, exact_in="float32")
            address = None
        else:
            fill_base = self.fill
            decoder = dataclasses.replace(self.decoder, lora=lora)
            address = self.address

        def fill_adapter(abstract: Params) -> Params:
            heads = {name: leaf for name, leaf in abstract.items() if name != "layers"}
            adapter = initial_adapter(abstract, seed) if "layers" in abstract else {}
            return adapter | (fill_base(heads) if heads else {})

        return ModelSource(self.files, decoder, fill_adapter, fill_base, address, untrained=True)

    def with_trained_tower(self, seed: int) -> "ModelSource":
        """Return a source whose trained weights include the vision tower or, with LoRA, a new adapter for it."""
        if self.decoder.tower:
            return self
        encoder = self.decoder.image_encoder
        if encoder is None:
            raise ConfigError(f"model.train_tower is set, but {self.files.name} has no vision tower. Leave it out.")
        decoder = _training_tower(self.decoder, encoder.vision)

        def fill_tower(abstract: Params) -> Params:
            if decoder.lora:
                return initial_tower_adapter(abstract, seed)
            weights = hosts.agreed(lambda: encoder.frozen.read("float32"))
            return jax.tree.map(
                lambda array, leaf: hosts.place(array.astype(leaf.dtype), leaf.sharding), weights, abstract
            )

        def fill(abstract: Params) -> Params:
            tower = {TOWER: fill_tower(abstract[TOWER])} if TOWER in abstract else {}
            return self.fill(without_tower(abstract)) | tower

        return dataclasses.replace(self, decoder=decoder, fill=fill)

    def with_quantized_base(self, kind: str | None) -> "ModelSource":
        """Return a source whose base under the adapter is held in the form `kind`, or unquantised if that is None."""
        return dataclasses.replace(self, decoder=dataclasses.replace(self.decoder, quantize=kind))

    def _fill_merged(self, abstract: Params) -> Params:
        """Load the weights with the adapter merged into the base."""

        def merge(model: Model) -> Params:
            shapes = unquantized_shapes(abstract)
            return jax.tree.map_with_path(lambda path, _: model.merged(tuple(entry.key for entry in path)), shapes)

        return _place_like(jax.jit(merge)(self.model()), abstract)

    def with_heads(self, heads: Heads | None, seed: int) -> "ModelSource":
        """Return a copy that uses `heads`, keeping existing heads of the same name and shape."""
        if heads == self.decoder.heads:
            return self
        if not isinstance(self.decoder, Decoder):
            raise ConfigError("The method adds heads, which a Flax NNX module cannot take. Choose another method.")
        if self.decoder.classifies and not (heads and heads.classifies):
            raise ConfigError(
                f"model {self.files.name} is a reward model, so it cannot write or give log-probs. Name it as "
                "`reward`, or choose a method that trains one."
            )
        decoder = dataclasses.replace(self.decoder, heads=heads)
        old = self.decoder.head_table()
        new = {name for name, weight in decoder.head_table().items() if old.get(name) != weight}
        # A new target head starts as a copy of the existing head that it tracks.
        copies = {name: name.removeprefix(TARGET) for name in new if name.removeprefix(TARGET) not in new}

        def fill(abstract: Params) -> Params:
            kept = self.fill({name: leaf for name, leaf in abstract.items() if name not in new})
            fresh = initial_heads({name: leaf for name, leaf in abstract.items() if name in new}, seed)
            return kept | fresh | {name: kept[source].copy() for name, source in copies.items() if name in abstract}

        return dataclasses.replace(self, files=self.files.with_heads(heads), decoder=decoder, fill=fill)


def open_model(
    model: str | Model,
    compute: Compute,
    mesh: Mesh,
    revision: str | None = None,
    checkpoint: int | str | None = None,
    like: Model | None = None,
    with_tokenizer: bool = True,
) -> ModelSource:
    """Read and check a model's small files, and return a source that can load its weights.

    Args:
        model: A hub name, the folder of a model, an adapter or a run, or a model that is already loaded.
        compute: How the model computes. The object also identifies the model's role for `model_pinning`.
        mesh: The mesh on which the weights are placed.
        revision: The revision of a hub model.
        checkpoint: The step of a run folder, or "best". By default the newest.
        like: A model that supplies the files and the network, for a folder that holds a user's own module.
        with_tokenizer: Whether to load the tokenizer of a hub model, a model folder or an adapter.
    """
    config = None if isinstance(model, Model) else saved_config(locate(model))
    if config is None and checkpoint is not None:
        raise ConfigError(f"checkpoint is {checkpoint!r}, but the model is not a run folder. Leave checkpoint out.")
    on_hub = isinstance(model, str) and "://" not in model and not Path(model).expanduser().is_dir()
    is_resuming = model_pinning.active().recorded is not None  # A stored run keeps its settings.
    if revision is not None and not on_hub and not is_resuming:
        raise ConfigError(f"revision is {revision!r}, but the model is not on the hub. Leave revision out.")
    if isinstance(model, Model):
        model_pinning.active().note_in_memory(model, compute)
        return _in_memory(model, compute.place(model.decoder, mesh))
    if config is not None:
        step = model_pinning.active().note_run(model, checkpoint, compute)
        return _from_run(locate(model), config, step, compute, mesh, like)
    small = _small_files(Address(model, revision), compute)
    if like is None and (small / peft.CONFIG).exists():
        return _from_adapter(Address(model, revision), small, compute, mesh, with_tokenizer)
    return _from_files(Address(model, revision), compute, mesh, like, with_tokenizer, small)


def _small_files(address: Address, role: Compute) -> Path:
    """Return the folder with a model's small files, at the commit that a resumed run has on record."""
    origins = model_pinning.active()
    small = small_files(address.name, origins.revision(*address))
    origins.note_files(*address, small, role)
    return small


def _load(fill: Fill, abstract: Params) -> Params:
    """Load weights and wait for them, so that an OOM is reported here and not at their first use."""
    with oom.loading():
        return jax.block_until_ready(fill(abstract))


def _network(files: ModelFiles, compute: Compute, mesh: Mesh, like: Model | None) -> Network:
    """Return the network that `files` describe, or the network of `like`, placed on the mesh."""
    if like:
        return compute.place(like.decoder, mesh)
    return dataclasses.replace(compute.decoder(files.architecture, mesh), heads=read_heads(files.config))


def _training_tower(network: Network, vision: VisionFiles, modules: Collection[str] | None = None) -> Network:
    """Return a network that trains its vision tower as it trains the language model: whole, or by LoRA.

    An adapter covers the linear layers that `modules` names, or by default all of them.
    """
    table = vision.model.table()
    tower = TrainedTower.adapter(table, network.lora.rank, modules) if network.lora else TrainedTower.whole(table)
    return dataclasses.replace(network, tower=tower)


def _from_files(
    address: Address,
    compute: Compute,
    mesh: Mesh,
    like: Model | None = None,
    with_tokenizer: bool = True,
    small: Path | None = None,
) -> ModelSource:
    """Open a model in Hugging Face format, from the hub or a folder."""
    small = small or _small_files(address, compute)
    files = like.files if like else ModelFiles.open(*address, with_tokenizer, small)
    # The product of an FP8 weight and its scale has more bits than bfloat16 holds, whatever dtype the config names.
    is_bfloat16 = not files.fp8 and "bfloat16" in (files.config.get("dtype"), files.config.get("torch_dtype"))
    decoder = dataclasses.replace(
        _network(files, compute, mesh, like), exact_in="bfloat16" if is_bfloat16 else "float32"
    )
    rename = functools.partial(canonical, config=files.config)

    fill = _weight_reader(address.name, small, decoder, str if like else rename, fp8=files.fp8)
    local = Path(address.name).expanduser()
    if local.is_dir():
        address = Address(str(local.resolve()))
    elif "://" not in address.name:
        address = Address(address.name, small.name)  # Record the hub's commit, because a branch moves.
    return ModelSource(files, decoder, fill, address=address)


def _weight_reader(
    name: str,
    small: Path | None,
    decoder: Network,
    rename: Callable[[str], str | None],
    overlay: Overlay | None = None,
    fp8: Fp8 | None = None,
) -> Fill:
    """Return a function that reads the model's safetensors files. `rename` maps a stored name to ours."""

    def fill(abstract: Params) -> Params:
        folder = hosts.agreed(lambda: weight_files(name, small or small_files(name, None)))
        return read_weights(folder, decoder.table(), abstract, rename, overlay=overlay, fp8=fp8)

    return fill


def _from_adapter(address: Address, small: Path, compute: Compute, mesh: Mesh, with_tokenizer: bool) -> ModelSource:
    """Open a PEFT adapter and its base. As in transformers, a whole model in the adapter's folder is the base."""
    holds_base = (small / "config.json").exists() and holds_weights(address.name)
    base_address, settings, heads = peft.read_config(small, address if holds_base else None)
    base_small = small if holds_base else _small_files(base_address, compute)
    base = _from_files(base_address, compute, mesh, with_tokenizer=False, small=base_small)
    folder = weight_files(address.name, small, peft.WEIGHTS)
    header = peft.Header.read(folder / peft.WEIGHTS)
    overlay, files = peft.read_whole_modules(small, header, base.files)
    if overlay:
        network = _network(files, compute, mesh, None)
        rename = functools.partial(canonical, config=files.config)
        exact = dataclasses.replace(network, exact_in="float32")
        reader = _weight_reader(base_address.name, base_small, exact, rename, overlay, files.fp8)
        base = ModelSource(files, exact, reader)
    if with_tokenizer:
        if has_tokenizer(small):
            files = files.with_tokenizer(load_tokenizer(address.name, small))
        else:
            files = files.with_tokenizer(load_tokenizer(base_address.name, base_small))
    table = base.decoder.table()
    lora = Lora(**settings, targets=peft.read_targets(small, header, table)).resolved(table)
    decoder = dataclasses.replace(base.decoder, lora=lora, heads=heads)
    tower_names = peft.tower_names(header, decoder.vision)
    if tower_names and decoder.vision:
        decoder = _training_tower(decoder, decoder.vision, adapted_modules(tower_names.values()))

    def rename_adapter(name: str) -> str | None:
        if name in tower_names:
            return tower_names[name]
        canonical_name = peft.canonical(name)
        return None if overlay and (canonical_name == HEAD or name in overlay.names) else canonical_name

    def fill(abstract: Params) -> Params:
        return read_weights(folder, decoder.trained_table(), abstract, rename_adapter, peft.WEIGHTS)

    def fill_base(abstract: Params) -> Params:
        expected = header.base_fingerprint(base_address)
        if expected is None:
            return base.fill(abstract)
        weights = base.fill(decoder.abstract_base() | abstract)  # Load everything that the fingerprint covers.
        check_base({name: weights[name] for name in decoder.abstract_base()}, expected, base_address.name)
        return {name: weights[name] for name in abstract}

    files = files.with_generation_config_in(small).with_heads(heads)
    source = ModelSource(files, decoder, fill, fill_base, base.address)
    return source.with_image_processor(header.image_processor()) if source.decoder.vision else source


def _from_run(
    run: Location, config: JsonObject, step: Callable[[], int], compute: Compute, mesh: Mesh, like: Model | None
) -> ModelSource:
    """Open the policy in a run's checkpoint. `step` returns the checkpoint's step, once weights are needed."""
    files = like.files if like else ModelFiles.open(str(run / "tokenizer"))
    if not like:
        files = files.with_stops([*files.stops, *(config.get("rollout") or {}).get("stop", ())])
        files = files.with_towers(kept_towers(run))
    decoder = _network(files, compute, mesh, like)

    def fill(abstract: Params) -> Params:
        params = read_averaged(run, step(), decoder.abstract_params() | unquantized_shapes(abstract))
        return _place_like(params, abstract)

    def with_any_tower(network: Network) -> Network:
        """Return the network with its vision tower among its weights, if the run trained that."""
        if not config["model"].get("train_tower"):
            return network
        if files.towers is None:
            raise ConfigError(f"{run} trained its vision tower, but its folder {TOWERS} is missing. Put that back.")
        return _training_tower(network, VisionFiles(files.towers), config["record"].get("tower_modules"))

    if not config["model"].get("lora"):
        decoder = with_any_tower(decoder)
        return ModelSource(files, decoder, fill)
    address = Address(**config["record"]["base"] or {"name": str(run / "base")})
    base = _from_files(address, compute, mesh, with_tokenizer=False)

    def fill_base(abstract: Params) -> Params:
        weights = base.fill(decoder.abstract_base() | abstract)  # Load everything that the fingerprint covers.
        check_base(weights, read_host(run, step()).base, address.name)
        return {name: weights[name] for name in abstract}

    lora = Lora(**config["model"]["lora"]).resolved(decoder.table())
    files = dataclasses.replace(files, language_model=base.files.language_model)
    files = files.with_towers(files.towers or base.files.towers)
    decoder = with_any_tower(dataclasses.replace(base.decoder, lora=lora, heads=decoder.heads, image_encoder=None))
    source = ModelSource(files, decoder, fill, fill_base, address).with_quantized_base(config["model"].get("quantize"))
    # The run's towers have these settings already, but an export of its adapter must record them too.
    changes = config.get("data", {}).get("image_processor") or {}
    return source.with_image_processor(changes) if source.decoder.vision else source


def _in_memory(model: Model, decoder: Network) -> ModelSource:
    """Wrap a model that is already loaded. Its trained weights are copied, because training donates them."""

    def fill(abstract: Params) -> Params:
        return jax.tree.map(jax.numpy.copy, _place_like(model.params, abstract))

    decoder = dataclasses.replace(decoder, expects_images=False)  # That is for each run's own data to decide.
    if model.base is None:  # The model may have been trained since it was read, so only float32 holds it exactly.
        return ModelSource(model.files, dataclasses.replace(decoder, exact_in="float32"), fill)
    return ModelSource(model.files, decoder, fill, functools.partial(_place_like, model.base), model.base_address)


def _place_like(arrays: Params, abstract: Params) -> Params:
    """Return the arrays that `abstract` names, with its shardings and dtypes, and quantised where it is."""

    def place(array: Array, leaf: jax.ShapeDtypeStruct) -> Array:
        return hosts.place(array, leaf.sharding).astype(leaf.dtype)

    def convert(stored: Any, like: Any) -> Array | Quantized:
        if not is_quantized(like):
            return place(dequantize(stored, "float32"), like)
        if is_quantized(stored) and stored.is_nf4 == like.is_nf4:
            return jax.tree.map(place, stored, like)
        return quantize(place(dequantize(stored, "float32"), unquantized_shapes(like)), like)

    return jax.tree.map(convert, {name: arrays[name] for name in abstract}, abstract, is_leaf=is_quantized)


def check_base(base: Params, expected: int | None, name: str) -> int:
    """Return the base's fingerprint, which is the same in bfloat16 and float32. Raise if another is `expected`."""
    actual = int(fingerprint(base, "bfloat16"))
    if expected not in (None, actual):
        raise ConfigError(
            f"The weights of {name} have changed since the adapter was trained on them. Put the old ones back, or use "
            "the merged model that its run wrote when it ended."
        )
    return actual
