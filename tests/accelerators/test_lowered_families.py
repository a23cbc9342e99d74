"""Published models at full size, with abstract weights: their parameter counts, and their programs on TPUs and GPUs."""

import copy
import math

import jax
import lowered
import published
import pytest
import tiny
from learner_programs import gradient

from jaxrl_llm.models.architecture import weight_table
from jaxrl_llm.models.decoder import Compute
from jaxrl_llm.models.files import ModelFiles
from jaxrl_llm.models.hf_config import read_architecture, text_config
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.sharding import MeshShape
from jaxrl_llm.plan.hardware import Hardware
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.sampler.sampling import Sampling
from jaxrl_llm.sampler.sizes import DecodingShape, Demand

pytestmark = pytest.mark.slow


def architecture_of(name, **changes):
    family, config, _ = published.MODELS[name]
    return read_architecture(text_config({"model_type": family} | config | changes))


def count(name):
    return sum(math.prod(weight.shape) for weight in jax.tree.leaves(weight_table(architecture_of(name))))


@pytest.mark.parametrize("name", published.MODELS)
def test_the_count_of_parameters_is_the_published_one(name):
    assert count(name) / 1e9 == pytest.approx(published.MODELS[name][2], rel=0.011)


@pytest.mark.parity
@pytest.mark.parametrize("name", published.MODELS)
def test_the_count_of_parameters_is_exactly_that_of_transformers(name):
    torch = pytest.importorskip("torch", reason="the parity extra is not installed")
    import transformers

    family, config, _ = published.MODELS[name]
    with torch.device("meta"):
        peer = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(family, **copy.deepcopy(config))
        )
    buffers = [buffer for key, buffer in peer.named_buffers() if key.endswith(("correction_bias", "layer_scalar"))]
    assert count(name) == sum(tensor.numel() for tensor in [*peer.parameters(), *buffers])


@pytest.mark.parametrize("hardware", ["v6e-8", "h100-8"])
@pytest.mark.parametrize("name", published.MODELS)
def test_the_learner_and_the_sampler_lower_at_full_width(name, hardware, model):
    """The sampler unrolls its layers, so it gets only four of them, which include every kind."""
    mesh = Hardware.named(hardware).abstract_mesh(MeshShape())
    jitted, arguments = gradient(Compute().decoder(architecture_of(name), mesh), 2048)
    texts = [lowered.lower(jitted, mesh, *arguments)]

    four_layers = {"num_hidden_layers": 4}
    if name.startswith("Qwen"):  # Prefill skips the last layer's attention, whose result nothing reads.
        four_layers["layer_types"] = ["linear_attention", "full_attention"] * 2
    if name.startswith("gemma"):
        four_layers["layer_types"] = ["sliding_attention", "full_attention"] * 2
        four_layers["num_kv_shared_layers"] = 2 if name == "gemma-4-E2B" else 0
    decoder = Compute().decoder(architecture_of(name, **four_layers), mesh)
    files = ModelFiles(name, tiny.CONFIG, {}, model.tokenizer, decoder.architecture)
    layout = DecodingShape(tensor=8).build(mesh)
    demand = Demand(groups=4, group_size=8, prompt_tokens=300, new_tokens=512)
    sampler = Sampler(Model(decoder.abstract_params(), decoder, files), Sampling(512), demand, layout)
    for program in sampler.programs(lambda function, *given: function.trace(*given).out_info):
        if program.name in ("feed", "decode"):
            texts.append(lowered.lower(program.function, layout, *program.arguments))
    assert len(texts) == 3
    has_kernels = name != "DeepSeek-V3" or hardware == "v6e-8"  # Its latent is too wide for the GPU's attention.
    for text in texts:
        assert (
            any("attention" in kernel or "rpa" in kernel.lower() for kernel in lowered.kernel_names(text))
            == has_kernels
        )
