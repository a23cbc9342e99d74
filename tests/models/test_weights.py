"""Reading and writing safetensors checkpoints, and refusing models that the decoder would compute wrongly."""

import json
import types

import jax
import ml_dtypes
import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file

import jaxrl_llm as jr
from jaxrl_llm.models import weights

ONE = {"mesh": {"fsdp": 1}}


def test_sharded_bfloat16_files_load_exactly(tmp_path):
    stored = {n: w.astype(ml_dtypes.bfloat16) for n, w in tiny.read(tiny.write_model(tmp_path)).items()}
    (tmp_path / "model.safetensors").unlink()
    homes = {name: f"model-{number % 3}.safetensors" for number, name in enumerate(stored)}
    for file in set(homes.values()):
        save_file({name: w for name, w in stored.items() if homes[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    params = jr.load(tmp_path).params
    assert len(params["embed"].sharding.device_set) == 8
    assert "head" not in params
    expected = stored["model.layers.1.mlp.down_proj.weight"].astype(np.float32)
    np.testing.assert_array_equal(params["layers"]["down"][1], expected)


@pytest.mark.quick
def test_an_export_holds_the_same_tensors(model, folder, tmp_path):
    model.save(tmp_path / "out")
    np.testing.assert_equal(tiny.read(tmp_path / "out"), tiny.read(folder))
    assert jr.load(tmp_path / "out", **ONE).tokenizer.chat_template == tiny.TEMPLATE


def test_a_large_export_is_sharded_and_replaces_only_old_weights(model, tmp_path, monkeypatch):
    model.save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    monkeypatch.setattr("jaxrl_llm.models.weights.SHARD_BYTES", 30_000)
    with pytest.raises(jr.ConfigError, match="not empty"):
        model.save(tmp_path)
    model.save(tmp_path, overwrite=True)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    assert not (tmp_path / "model.safetensors").exists()
    assert (tmp_path / "notes.txt").read_text() == "mine"
    np.testing.assert_array_equal(tiny.flat(jr.load(tmp_path, **ONE).params), tiny.flat(model.params))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "model_type is 'mamba'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "RoPE type is 'dynamic'"),
        ({"model_type": "olmo4"}, "model_type is 'olmo4'.* nearest family that works is olmo3\\."),
        ({"model_type": "glm4_moe", "n_routed_experts": 8, "n_group": 3}, "8 experts cannot form n_group=3"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok is 9, but it has 8"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "qwen3_5_text", "layer_types": ["linear_attention"] * 2}, "no layer of attention"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "layer_types has 'linear_attention'"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"hidden_size": "wide"}, "not valid.*hidden_size"),
        ({"num_key_value_heads": 3}, "heads that do not divide"),
        ({"quantization_config": {"bits": 4}}, "unquantised"),
        ({"vocab_size": 40}, "tokenizer has 48"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"num_hidden_layers": 1}, "holds model.layers.1"),
        ({"intermediate_size": 65}, r"has shape \(32, 64\)"),
    ],
)
def test_a_model_that_would_compute_something_else_is_refused(tmp_path, changes, message):
    with pytest.raises(jr.ConfigError, match=message):
        jr.load(tiny.write_model(tmp_path, **changes), **ONE)


def test_a_multi_token_prediction_layer_is_skipped_only_if_the_config_has_one(tmp_path):
    def written(name, **settings):
        folder = tiny.write_family(tmp_path / name, "glm4_moe", **tiny.SIGMOID_EXPERTS | settings)
        extra = {"model.layers.3.eh_proj.weight": np.ones((32, 64), np.float32)}
        save_file(load_file(folder / "model.safetensors") | extra, folder / "model.safetensors")
        return folder

    layers = jr.load(written("with", num_nextn_predict_layers=1), **ONE).params["layers"]
    assert [len(layers[name]) for name in ("q", "up", "layer1_q", "layer1_expert_up")] == [1, 1, 2, 2]
    with pytest.raises(jr.ConfigError, match=r"holds model\.layers\.3"):
        jr.load(written("without"), **ONE)


def test_gemma_4s_stored_keys_and_values_are_skipped_in_the_layers_that_read_others(tmp_path):
    file = tiny.write_family(tmp_path, "gemma4_text", **tiny.GEMMA4) / "model.safetensors"
    expected = tiny.flat(jr.load(tmp_path, **ONE).params)
    unused = {f"model.layers.4.self_attn.{name}.weight": np.ones((16, 32), np.float32) for name in ("k_proj", "v_proj")}
    save_file(load_file(file) | unused, file)
    np.testing.assert_array_equal(tiny.flat(jr.load(tmp_path, **ONE).params), expected)


def test_kimi_k2_is_deepseek_v3_and_exports_without_its_own_code(tmp_path):
    folder = tiny.write_family(tmp_path / "kimi", "deepseek_v3", **tiny.DEEPSEEK)
    expected = tiny.flat(jr.load(folder, **ONE).params)
    own_code = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own_code))
    model = jr.load(folder, **ONE)
    np.testing.assert_array_equal(tiny.flat(model.params), expected)
    model.save(tmp_path / "export")
    exported = json.loads((tmp_path / "export/config.json").read_text())
    assert (exported["model_type"], "auto_map" in exported) == ("deepseek_v3", False)


def test_a_head_that_differs_from_its_tied_embeddings_is_refused(tmp_path):
    file = tiny.write_model(tmp_path) / "model.safetensors"
    save_file(load_file(file) | {"lm_head.weight": np.ones((48, 32), np.float32)}, file)
    with pytest.raises(jr.ConfigError, match="tie_word_embeddings to false"):
        jr.load(tmp_path, **ONE)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_cut_file_is_reported(tmp_path, name):
    file = tiny.write_model(tmp_path) / name
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(jr.ConfigError, match=r"cannot be (read|loaded)"):
        jr.load(tmp_path, **ONE)


def test_a_device_reads_only_its_own_share_and_in_whole_rows(folder, monkeypatch):
    read, list_tensors = [], weights.list_tensors

    class Counted:
        def __init__(self, tensor):
            self.tensor, self.get_shape, self.get_dtype = tensor, tensor.get_shape, tensor.get_dtype

        def __getitem__(self, index):
            read.append(self.tensor[index])
            return read[-1]

    monkeypatch.setattr(weights, "list_tensors", lambda *a: {n: Counted(t) for n, t in list_tensors(*a).items()})
    monkeypatch.setattr(weights, "jax", types.SimpleNamespace(**vars(jax) | {"process_count": lambda: 2}))
    params = jr.load(folder, mesh={"fsdp": 4, "tensor": 2}).params
    assert params["layers"]["up"].addressable_shards[0].data.shape == (2, 32, 8)
    np.testing.assert_array_equal(params["layers"]["up"][1], tiny.read(folder)["model.layers.1.mlp.up_proj.weight"])
    assert {part.shape[-1] for part in read} == {32, 64}
    matrices = [w.size for w in tiny.read(folder).values() if w.ndim == 2]
    assert sorted(part.size for part in read if part.ndim == 2) == sorted([size // 8 for size in matrices] * 8)
