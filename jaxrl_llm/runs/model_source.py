"""Where a model comes from: the hub, a folder, an adapter, a run's checkpoint, or memory."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models import peft
from jaxrl_llm.models.architecture import canonical
from jaxrl_llm.models.decoder import Compute, Decoder
from jaxrl_llm.models.files import ModelFiles, has_tokenizer, holds_weights, load_tokenizer, small_files, weight_files
from jaxrl_llm.models.heads import TARGET, Heads, initial_heads, read_heads
from jaxrl_llm.models.lora import Lora, initial_adapter
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.network import Network, Params
from jaxrl_llm.models.peft import Address
from jaxrl_llm.models.weights import HEAD, Overlay, fingerprint, read_weights
from jaxrl_llm.runs import model_pinning, oom
from jaxrl_llm.runs.folder import saved_config
from jaxrl_llm.runs.recovery import read_host
from jaxrl_llm.runs.schedule_free import read_averaged
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import Location, locate

Fill = Callable[[Params], Params]  # from shapes, dtypes and shardings to arrays; it may be asked for only some keys


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """A model whose small files have been read and checked, and whose weights have not."""

    files: ModelFiles
    decoder: Network
    fill: Fill  # what is trained, in arrays that nothing else holds, since training donates them
    fill_base: Fill | None = None  # what LoRA freezes
    address: Address | None = None  # of the weights that are no adapter, if they will last there
    untrained: bool = False  # whether the adapter is new, so that the model is its base

    def __post_init__(self) -> None:
        if self.files.tokenizer is not None:  # Ids that the tokenizer lacks are never sampled or counted.
            object.__setattr__(self, "decoder", self.decoder.for_tokenizer(self.files.tokenizer))

    def read(self) -> Params:
        return _loaded(self.fill, self.decoder.abstract_params())

    def read_base(self) -> Params | None:
        return _loaded(self.fill_base, self.decoder.abstract_base()) if self.fill_base else None

    def model(self, params: Params | None = None, base: Params | None = None) -> Model:
        """With the given weights, or else its own."""
        base = self.read_base() if base is None else base
        return Model(self.read() if params is None else params, self.decoder, self.files, base, self.address)

    def frozen(self, base: Params | None = None) -> Model:
        """The model as a reference: in the dtype of computation, and on `base` if that is loaded already."""
        if not self.fill_base:
            return self.model(_loaded(self.fill, self.decoder.abstract_frozen()))
        if self.untrained and not self.decoder.classifies:
            plain = dataclasses.replace(self.decoder, lora=None, heads=None)
            return Model(base or _loaded(self.fill_base, plain.abstract_frozen()), plain, self.files)
        return self.model(base=base)

    def abstract(self) -> "ModelSource":
        """Return a source that reads nothing, and gives only the shapes and shardings of its weights."""
        return dataclasses.replace(self, fill=dict, fill_base=self.fill_base and dict)

    def with_base_in(self, folder: Location, saved: bool) -> "ModelSource":
        """With its base at a new address, from which it is also read if it has been `saved` there."""
        address, files = Address(str(folder)), dataclasses.replace(self.files, has_vision=False)
        fill = _reader(address.name, None, self.decoder, str) if saved else self.fill_base
        return dataclasses.replace(self, files=files, address=address, fill_base=fill)

    def with_template(self, template: str) -> "ModelSource":
        """With another chat template, which exports then carry."""
        tokenizer = copy.deepcopy(self.files.tokenizer)
        tokenizer.chat_template = template
        return dataclasses.replace(self, files=dataclasses.replace(self.files, tokenizer=tokenizer))

    def with_lora(self, lora: Lora, seed: int) -> "ModelSource":
        """With a new adapter. One that it has already goes on if its settings are the same, and is merged if not."""
        lora, fill = lora.resolved(self.decoder.table()), self.fill
        if lora == self.decoder.lora:
            return self
        if self.decoder.lora:

            def fill(abstract: Params) -> Params:
                def merge(model: Model) -> Params:
                    return jax.tree.map_with_path(lambda path, _: model.merged(tuple(k.key for k in path)), abstract)

                return _placed(jax.jit(merge)(self.model()), abstract)

        exact_in = "float32" if self.decoder.lora else self.decoder.exact_in
        decoder = dataclasses.replace(self.decoder, lora=lora, exact_in=exact_in)

        def adapter(abstract: Params) -> Params:
            heads = {name: leaf for name, leaf in abstract.items() if name != "layers"}
            return (initial_adapter(abstract, seed) if "layers" in abstract else {}) | (fill(heads) if heads else {})

        return ModelSource(self.files, decoder, adapter, fill, None if self.decoder.lora else self.address, True)

    def with_heads(self, heads: Heads | None, seed: int) -> "ModelSource":
        """With these heads in place of its own. Those of the same name and shape go on as they are."""
        if heads == self.decoder.heads:
            return self
        if not isinstance(self.decoder, Decoder):
            raise ConfigError("The method adds heads, which a Flax NNX module cannot take. Choose another method.")
        if self.decoder.classifies and not (heads and heads.classifies):
            raise ConfigError(
                f"model {self.files.name} is a reward model, so it cannot write or give log-probs. Name it as "
                "`reward`, or choose a method that trains one."
            )
        decoder, old = dataclasses.replace(self.decoder, heads=heads), self.decoder.head_table()
        new = {name for name, weight in decoder.head_table().items() if old.get(name) != weight}
        copies = {name: own for name in new if (own := name.removeprefix(TARGET)) not in new}

        def fill(abstract: Params) -> Params:
            kept = self.fill({name: leaf for name, leaf in abstract.items() if name not in new})
            fresh = initial_heads({name: leaf for name, leaf in abstract.items() if name in new}, seed)
            return kept | fresh | {name: kept[own].copy() for name, own in copies.items() if name in abstract}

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
    """`like` stands in for the files of a folder that holds a user's own module."""
    config = None if isinstance(model, Model) else saved_config(locate(model))
    if config is None and checkpoint is not None:
        raise ConfigError(f"checkpoint is {checkpoint!r}, but the model is not a run folder. Leave it out.")
    on_hub = isinstance(model, str) and "://" not in model and not Path(model).expanduser().is_dir()
    if (
        revision is not None and not on_hub and model_pinning.active().recorded is None
    ):  # A stored run keeps its settings.
        raise ConfigError(f"revision is {revision!r}, but the model is not on the hub. Leave it out.")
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
    noted = model_pinning.active()
    small = small_files(address.name, noted.revision(*address))
    noted.note_files(*address, small, role)
    return small


def _loaded(fill: Fill, abstract: Params) -> Params:
    with oom.loading():
        return jax.block_until_ready(fill(abstract))  # or a failure would surface at their first use


def _network(files: ModelFiles, compute: Compute, mesh: Mesh, like: Model | None) -> Network:
    if like:
        return compute.place(like.decoder, mesh)
    return dataclasses.replace(compute.decoder(files.architecture, mesh), heads=read_heads(files.config))


def _from_files(
    address: Address,
    compute: Compute,
    mesh: Mesh,
    like: Model | None = None,
    with_tokenizer: bool = True,
    small: Path | None = None,
) -> ModelSource:
    small = small or _small_files(address, compute)
    files = like.files if like else ModelFiles.open(*address, with_tokenizer, small)
    published = "bfloat16" if "bfloat16" in (files.config.get("dtype"), files.config.get("torch_dtype")) else "float32"
    decoder = dataclasses.replace(_network(files, compute, mesh, like), exact_in=published)
    rename = functools.partial(canonical, family=files.config["model_type"])

    fill = _reader(address.name, small, decoder, str if like else rename)
    local = Path(address.name).expanduser()
    if local.is_dir():
        address = Address(str(local.resolve()))
    elif "://" not in address.name:
        address = Address(address.name, small.name)  # the hub's commit, since a branch moves
    return ModelSource(files, decoder, fill, address=address)


def _reader(
    name: str,
    small: Path | None,
    decoder: Network,
    rename: Callable[[str], str | None],
    overlay: Overlay | None = None,
) -> Fill:
    def fill(abstract: Params) -> Params:
        folder = hosts.agreed(lambda: weight_files(name, small or small_files(name, None)))
        return read_weights(folder, decoder.table(), abstract, rename, overlay=overlay)

    return fill


def _from_adapter(address: Address, small: Path, compute: Compute, mesh: Mesh, with_tokenizer: bool) -> ModelSource:
    """As in transformers, a whole model in the adapter's own folder is its base."""
    beside = (small / "config.json").exists() and holds_weights(address.name)
    base_address, settings, heads = peft.read_config(small, address if beside else None)
    base_small = small if beside else _small_files(base_address, compute)
    base = _from_files(base_address, compute, mesh, with_tokenizer=False, small=base_small)
    folder = weight_files(address.name, small, peft.WEIGHTS)
    header = peft.Header.read(folder / peft.WEIGHTS)
    overlay, files = peft.read_whole_modules(small, header, base.files)
    if overlay:
        network = _network(files, compute, mesh, None)
        rename = functools.partial(canonical, family=files.config["model_type"])
        exact = dataclasses.replace(network, exact_in="float32")
        base = ModelSource(files, exact, _reader(base_address.name, base_small, exact, rename, overlay))
    if with_tokenizer:
        name, holder = (address.name, small) if has_tokenizer(small) else (base_address.name, base_small)
        files = files.with_tokenizer(load_tokenizer(name, holder))
    table = base.decoder.table()
    lora = Lora(**settings, targets=peft.read_targets(header, table)).resolved(table)
    decoder = dataclasses.replace(base.decoder, lora=lora, heads=heads)

    def rename_own(name: str) -> str | None:
        ours = peft.canonical(name)
        return None if overlay and (ours == HEAD or name in overlay.names) else ours

    def fill(abstract: Params) -> Params:
        return read_weights(folder, decoder.trained_table(), abstract, rename_own, peft.WEIGHTS)

    def fill_base(abstract: Params) -> Params:
        if (expected := header.base_fingerprint(base_address)) is None:
            return base.fill(abstract)
        weights = base.fill(decoder.abstract_base() | abstract)  # all that the fingerprint covers
        check_base({name: weights[name] for name in decoder.abstract_base()}, expected, base_address.name)
        return {name: weights[name] for name in abstract}

    return ModelSource(files.with_generation_config_in(small).with_heads(heads), decoder, fill, fill_base, base.address)


def _from_run(
    run: Location, config: dict[str, Any], step: Callable[[], int], compute: Compute, mesh: Mesh, like: Model | None
) -> ModelSource:
    files = like.files if like else ModelFiles.open(str(run / "tokenizer"))
    if not like:
        files = files.with_stops([*files.stops, *(config.get("rollout") or {}).get("stop", ())])
    decoder = _network(files, compute, mesh, like)

    def fill(abstract: Params) -> Params:
        params = read_averaged(run, step(), decoder.abstract_params() | abstract)
        return {name: params[name] for name in abstract}

    if not config["model"].get("lora"):
        return ModelSource(files, decoder, fill)
    address = Address(**config["record"]["base"] or {"name": str(run / "base")})
    base = _from_files(address, compute, mesh, with_tokenizer=False)

    def fill_base(abstract: Params) -> Params:
        weights = base.fill(decoder.abstract_base() | abstract)  # all that the run's fingerprint covers
        check_base(weights, read_host(run, step()).base, address.name)
        return {name: weights[name] for name in abstract}

    lora = Lora(**config["model"]["lora"]).resolved(decoder.table())
    files = dataclasses.replace(files, has_vision=base.files.has_vision)
    decoder = dataclasses.replace(base.decoder, lora=lora, heads=decoder.heads)
    return ModelSource(files, decoder, fill, fill_base, address)


def _in_memory(model: Model, decoder: Network) -> ModelSource:
    def fill(abstract: Params) -> Params:
        return jax.tree.map(jax.numpy.copy, _placed(model.params, abstract))

    if model.base is None:  # it may have been trained since it was read
        return ModelSource(model.files, dataclasses.replace(decoder, exact_in="float32"), fill)
    return ModelSource(model.files, decoder, fill, functools.partial(_placed, model.base), model.base_address)


def _placed(arrays: Params, abstract: Params) -> Params:
    wanted = {name: arrays[name] for name in abstract}
    return jax.tree.map(lambda x, leaf: hosts.place(x, leaf.sharding).astype(leaf.dtype), wanted, abstract)


def check_base(base: Params, expected: int | None, name: str) -> int:
    """The base's fingerprint, which must be the expected one. It is the same in either dtype."""
    found = int(fingerprint(base, "bfloat16"))
    if expected not in (None, found):
        raise ConfigError(
            f"The weights of {name} have changed since the adapter was trained on them. Put the old ones back, or use "
            "the merged model that its run wrote when it ended."
        )
    return found
