"""A quantised base under LoRA: its rounding, its size, and runs that train on it."""

import jax
import numpy as np
import pytest
import tiny
from observing import change, observed

import jaxrl_llm as jr
from jaxrl_llm.models.decoder import Compute
from jaxrl_llm.models.hf_config import read_architecture, text_config
from jaxrl_llm.models.lora import Lora
from jaxrl_llm.models.quantization import NF4_LEVELS, abstract_quantized, dequantize, quantize
from jaxrl_llm.models.sharding import STORED, MeshShape, device_bytes
from jaxrl_llm.models.weight_table import Weight

pytestmark = pytest.mark.slow

ONE = {"mesh": {"fsdp": 1}}
LORA = {"rank": 2}
# Appendix E of arXiv:2305.14314, to seven places.
PAPER = [-1, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0]
PAPER += [0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1]


def test_nf4_has_the_papers_levels():
    np.testing.assert_allclose(NF4_LEVELS, PAPER, atol=3e-7)


@pytest.mark.parametrize(("kind", "levels"), [("nf4", np.array(PAPER)), ("int8", np.arange(-127, 128) / 127)])
def test_each_weight_becomes_the_nearest_level_of_its_block(kind, levels):
    blocks = np.random.default_rng(0).normal(size=(2, 3, 2, 64)).astype(np.float32)
    blocks[0, 0, 1] = 0
    largest = np.abs(blocks).max(-1, keepdims=True)
    expected = largest * levels[np.abs((blocks / largest.clip(1e-30))[..., None] - levels).argmin(-1)]
    weight = Weight("{}.w", (2, 3, 128), "_ mlp embed", quantize=kind)
    held = quantize(blocks.reshape(weight.shape), abstract_quantized(weight, MeshShape(fsdp=4).build(), STORED))
    np.testing.assert_allclose(dequantize(held, "float32"), expected.reshape(weight.shape), atol=2e-6)


@pytest.mark.parametrize(("kind", "share"), [("nf4", 0.3), ("int8", 0.54)])
def test_the_base_of_smollm2_takes_a_share_of_its_bfloat16_bytes(kind, share):
    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    config = tiny.CONFIG | sizes | {"num_attention_heads": 9, "num_key_value_heads": 3}
    decoder = Compute().decoder(read_architecture(text_config(config)), MeshShape(fsdp=1).build())
    decoder = type(decoder)(**vars(decoder) | {"lora": Lora().resolved(decoder.table()), "quantize": kind})
    for weights in (decoder.abstract_base(), decoder.abstract_gathered()):  # the learner's and the sampler's
        assert device_bytes(weights) < share * 2 * 134_515_008


@pytest.mark.parametrize(
    ("family", "settings", "kind", "keys"),
    [
        ("llama", {}, "int8", ONE),
        ("deepseek_v3", tiny.DEEPSEEK | {"head_dim": 8}, "nf4", {"mesh": {"fsdp": 2, "expert": 2, "tensor": 2}}),
    ],
    ids=["int8", "nf4 with experts on 8 devices"],
)
def test_a_step_equals_that_on_a_plain_base_with_the_rounded_weights(job, tmp_path, family, settings, kind, keys):
    folder = tiny.write_family(tmp_path / "base", family, **settings)
    start = jr.load(folder, lora=LORA, quantize=kind, **ONE)
    start.save(tmp_path / "rounded")
    original, rounded = (tiny.flat(jr.load(path, **ONE).params) for path in (folder, tmp_path / "rounded"))
    assert 1e-3 < np.linalg.norm(rounded - original) / np.linalg.norm(original) < {"int8": 0.01, "nf4": 0.1}[kind]

    method = jr.methods.grpo(beta=0.1)
    held = {"name": folder, "lora": LORA, "quantize": kind}
    run, (batch,) = observed(job | keys | {"model": held}, method)
    plain, (same,) = observed(job | {"model": {"name": tmp_path / "rounded", "lora": LORA}}, method)
    np.testing.assert_array_equal(batch.tokens, same.tokens)
    tiny.assert_close(change(start, run), change(start, plain), 1e-4)
    assert run.metrics[0]["sampler_gap"] < 1e-5


def test_only_one_layer_of_a_weight_is_unquantised_while_it_loads(folder, monkeypatch):
    shapes = []

    def watched(array, like):
        shapes.append(array.shape)
        return quantize(array, like)

    monkeypatch.setattr("jaxrl_llm.models.weights.quantize", watched)
    assert jr.load(folder, lora=LORA, quantize="nf4", **ONE).base["layers"]["up"].shape == (2, 64, 32)
    assert [shape[0] for shape in shapes if len(shape) == 3] == [1] * 2 * 7


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_run_resumes_exactly_and_its_folder_and_exports_load(job, folder, model, tmp_path, in_memory):
    job |= {"model": {"name": model if in_memory else folder, "lora": LORA, "quantize": "nf4"}}
    whole = jr.train(**job)
    jr.train(**job | {"output": tmp_path / "run", "steps": 1})
    resumed = jr.train(**job | {"output": tmp_path / "run"})
    np.testing.assert_array_equal(tiny.flat(resumed.params), tiny.flat(whole.params))

    def logprobs(path, **keys):
        return jr.logprobs(jr.load(tmp_path / path, **keys | ONE), ["say 1?"], [["abc"]])

    expected = jr.logprobs(whole, ["say 1?"], [["abc"]])
    for found in (logprobs("run"), logprobs("run/model"), logprobs("run/adapter", quantize="nf4")):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    on_original = jr.load(tmp_path / "run/adapter", **ONE)
    np.testing.assert_array_equal(tiny.flat(on_original.base), tiny.flat(model.params))
    with pytest.raises(jr.ConfigError, match="quantize: was 'nf4', now 'int8'"):
        jr.train(**job | {"output": tmp_path / "run", "model": job["model"] | {"quantize": "int8"}})


def test_a_quantised_base_moves_to_other_devices_and_meshes_to_sample(job, folder):
    job |= {"model": {"name": folder, "lora": LORA, "quantize": "nf4"}, "steps": 1}
    rewards = jr.train(**job).metrics[0]["reward"]
    for keys in ({"devices": 2, "lag": 1}, {"mesh": {"tensor": 2}}):
        run = jr.train(**job | {"mesh": {"fsdp": 2}, "rollout": job["rollout"] | keys})
        assert run.metrics[0]["reward"] == pytest.approx(rewards)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(run.model.base["layers"]["up"])} >= {"uint8"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"quantize": "nf4"}, "Set model.lora"), ({"quantize": "int4", "lora": LORA}, "quantize is 'int4'.*int8")],
)
def test_a_form_that_cannot_be_trained_is_refused(job, folder, no_weights, keys, message):
    with pytest.raises(jr.ConfigError, match=message):
        jr.train(**job | {"model": {"name": folder} | keys})
