"""Exports in a dtype other than float32."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file

import jaxrl_llm as jr
from jaxrl_llm.cli.main import main
from jaxrl_llm.models import weights

ONE = {"mesh": {"fsdp": 1}}


def stored(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_rounded(folder, exact, dtype):
    tensors = stored(folder)
    assert tensors.keys() == exact.keys()
    for name, tensor in tensors.items():
        assert tensor.dtype.name == dtype
        assert tensor.tobytes() == exact[name].astype(jnp.dtype(dtype)).tobytes()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_an_export_holds_the_rounded_weights_and_names_their_dtype(model, folder, tmp_path, dtype):
    model.save(tmp_path, dtype=dtype)
    assert_rounded(tmp_path, stored(folder), dtype)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == dtype
    np.testing.assert_array_equal(
        tiny.flat(jr.load(tmp_path, **ONE).params), tiny.flat(model.params).astype(jnp.dtype(dtype))
    )


def test_shards_and_their_index_count_the_bytes_of_the_dtype(model, folder, tmp_path, monkeypatch):
    size = 2 * sum(tensor.size for tensor in stored(folder).values())
    monkeypatch.setattr(weights, "SHARD_BYTES", size)
    model.save(tmp_path, dtype="bfloat16")
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]

    monkeypatch.setattr(weights, "SHARD_BYTES", size - 1)
    model.save(tmp_path, dtype="bfloat16", overwrite=True)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == size
    assert len(set(index["weight_map"].values())) == 2
    assert_rounded(tmp_path, stored(folder), "bfloat16")


def test_an_adapter_is_rounded_by_itself_and_a_merged_weight_only_after_the_merge(folder, tmp_path):
    adapted = jr.load(folder, lora={"rank": 2}, **ONE)
    adapted = adapted.replace(params=jax.tree.map(lambda weight: weight + 0.01, adapted.params))
    for adapter in (True, False):
        adapted.save(tmp_path / f"exact{adapter}", adapter=adapter)
        adapted.save(tmp_path / f"rounded{adapter}", adapter=adapter, dtype="bfloat16")
        assert_rounded(tmp_path / f"rounded{adapter}", stored(tmp_path / f"exact{adapter}"), "bfloat16")
    tiny.assert_close(jr.load(tmp_path / "roundedTrue", **ONE).params, adapted.params, 2**-8)


def test_a_value_that_overflows_float16_is_not_exported(model, tmp_path):
    large = model.replace(params=model.params | {"norm": model.params["norm"].at[3].set(-70000)})
    with pytest.raises(jr.ConfigError, match=r"model\.norm\.weight has a value of size 70000.*float16 is 65504"):
        large.save(tmp_path / "out", dtype="float16")
    assert not (tmp_path / "out").exists()
    large.save(tmp_path / "out", dtype="bfloat16")


def test_an_unknown_dtype_is_refused_before_anything_is_read(model, tmp_path, capsys):
    with pytest.raises(jr.ConfigError, match=r"dtype is 'int8'.*float32, bfloat16, float16"):
        model.save(tmp_path / "out", dtype="int8")
    assert main(["export", str(tmp_path), str(tmp_path / "out"), "--dtype", "bf16"]) == 1
    assert "dtype is 'bf16'" in capsys.readouterr().err


def test_a_run_and_the_command_take_a_dtype(job, tmp_path):
    run = jr.train(**job, output=tmp_path / "run")
    run.save(tmp_path / "saved", dtype="float16")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "exported"), "--dtype", "bfloat16"]) == 0
    exact = stored(tmp_path / "run/model")
    assert {tensor.dtype.name for tensor in exact.values()} == {"float32"}
    assert_rounded(tmp_path / "saved", exact, "float16")
    assert_rounded(tmp_path / "exported", exact, "bfloat16")
