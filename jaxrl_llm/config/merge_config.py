"""Checks the arguments of `jr.merge` and opens its models. `models/merging.py` does the arithmetic."""

import contextlib
import itertools
import logging
from collections.abc import Sequence

import numpy as np

from jaxrl_llm.config.schema import ModelConfig
from jaxrl_llm.config.values import build, convert
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.kernels.protocol import check_settings
from jaxrl_llm.models.merging import merge
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.sharding import MeshShape
from jaxrl_llm.models.towers import open_towers
from jaxrl_llm.models.weights import fingerprint
from jaxrl_llm.runs.model_source import ModelSource


def merge_models(
    names: Sequence[object], base: object, density: float | None, scale: float, weights: Sequence[float] | None
) -> Model:
    """Return the merge of the named models. `jr.merge` documents the arguments."""
    if weights is not None and density is not None:
        raise ConfigError("density is for TIES, and weights for a plain average. Leave one out.")
    density = float(convert(0.2 if density is None else density, float, "density"))
    scale = convert(scale, float, "scale")
    check_settings("merge", {"density": density, "scale": scale}, ConfigError)
    if not isinstance(names, list | tuple) or len(names) < 2:
        raise ConfigError("Merging takes a list of two models or more.")
    if weights is not None:
        weights = tuple(convert(weights, tuple[float, ...], "weights"))
        if len(weights) != len(names) or abs(sum(weights) - 1) > 1e-6:
            raise ConfigError(
                f"weights is {list(weights)}. Give one for each of the {len(names)} models, summing to 1."
            )

    sources = _open_all(names if base is None else [*names, base], only_adapters=base is None and weights is None)
    if base is not None:
        *models, base_model = (source.model() for source in sources)
        return merge(models, base_model, density, scale, weights)
    if all(map(_is_only_adapter, sources)):
        return merge(_on_shared_base(sources), None, density, scale, weights)
    # Only a weighted average is left. Its weights sum to 1, so any of the models can stand for the base.
    if scale != 1:
        raise ConfigError("scale multiplies the change from the base. Name the model that they started from as base.")
    models = [source.model() for source in sources]
    return merge(models, models[0], density, scale, weights)


def _open_all(names: Sequence[object], only_adapters: bool) -> list[ModelSource]:
    """Open the models on one mesh, and check that their weights have the same shapes."""
    configs = [build(ModelConfig, name, "model") for name in names]
    loaded = [config.name for config in configs if isinstance(config.name, Model)]
    mesh = loaded[0].decoder.mesh if loaded else MeshShape().build()
    sources = _with_differing_towers([config.open(mesh) for config in configs])
    first = sources[0]
    for source in sources:
        if source.decoder.table() != first.decoder.table():
            raise ConfigError(f"{source.files.name} and {first.files.name} differ in shape. Merge models of one base.")
        if only_adapters and not _is_only_adapter(source):
            raise ConfigError(
                f"{source.files.name} is not an adapter alone. Name the model that it started from as base."
            )
    return sources


def _with_differing_towers(sources: list[ModelSource]) -> list[ModelSource]:
    """Return the sources, with their vision towers among their weights if those differ and so must be merged too."""
    is_trained = any(source.decoder.tower for source in sources)
    if not is_trained and _have_equal_towers(sources):
        return sources
    blind = [source for source in sources if not (source.decoder.vision and source.decoder.vision.is_supported)]
    if blind and not is_trained:
        message = "The models' towers differ, but only their language models can be merged. The first's are kept."
        logging.getLogger(__name__).warning(message)
        return sources
    if blind:
        raise ConfigError(
            f"{blind[0].files.name} has no vision tower to merge with another model's trained one. Merge models of one "
            "base."
        )
    for source in sources:
        if source.decoder.lora:
            raise ConfigError(
                f"The models' vision towers differ, so the adapter {source.files.name} cannot be merged as it is. "
                "Export it as a whole model, and merge the export."
            )
    return [source.with_trained_tower(seed=0) for source in sources]


def _have_equal_towers(sources: list[ModelSource]) -> bool:
    """Return whether the models' stored towers are all the same, so that the first model's can stand for them."""
    addresses = {source.files.towers: source.files for source in sources if source.files.towers}
    if len(addresses) < 2:
        return True
    consequence = "It is assumed to equal the other models'."
    with contextlib.ExitStack() as stack:
        opened = [stack.enter_context(open_towers(files, consequence)) for files in addresses.values()]
        stored = [towers.tensors for towers in opened if towers]
        return all(
            first.keys() == second.keys() and all(np.array_equal(first[name][...], second[name][...]) for name in first)
            for first, second in itertools.pairwise(stored)
        )


def _is_only_adapter(source: ModelSource) -> bool:
    return bool(source.decoder.lora) and not source.decoder.heads


def _on_shared_base(adapters: list[ModelSource]) -> list[Model]:
    """Load adapters over one copy of their base model, which must be the same for all."""
    shared = adapters[0].read_base()
    for adapter in adapters[1:]:
        if fingerprint(adapter.read_base(), "bfloat16") != fingerprint(shared, "bfloat16"):
            raise ConfigError(f"{adapter.files.name} is an adapter of another base than the first. Name one as base.")
    return [adapter.model(base=shared) for adapter in adapters]
