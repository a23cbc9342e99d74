import json
import shutil

import jax
import numpy as np
import pytest
import tiny
from observing import change, observed, scored

import jaxrl_llm as jr
from jaxrl_llm.cli.main import main
from jaxrl_llm.training import loop

pytestmark = pytest.mark.slow

ONE = {"mesh": {"fsdp": 1}}
LORA = {"rank": 4, "alpha": 6}


@pytest.fixture
def job(job, tmp_path):
    base = shutil.copytree(job["model"], tmp_path / "start")
    return job | {"model": {"name": base, "lora": LORA}, "method": {"name": "grpo", "beta": 0.5}}


def logp(model):
    return np.asarray(jr.logprobs(model, ["hi"], ["there"])[0])


@pytest.mark.quick
def test_only_the_adapter_trains_and_the_reference_is_the_base_itself(job, model, monkeypatch):
    loops, train = [], loop.Loop.train
    monkeypatch.setattr(loop.Loop, "train", lambda self, *a: loops.append(self) or train(self, *a))
    run = jr.train(**job)
    assert run.metrics[0]["kl"] == 0 < run.metrics[1]["kl"]
    assert max(metrics["sampler_gap"] for metrics in run.metrics) < 1e-5
    np.testing.assert_array_equal(tiny.flat(run.model.base), tiny.flat(model.params))
    assert loops[0].models.frozen.reference.params["layers"]["q"] is run.model.base["layers"]["q"]
    size = 2 * 4 * (2 * 64 + 2 * 48 + 3 * 96)  # layers * rank * (inputs + outputs of each product)
    assert (tiny.flat(run.params).size, tiny.flat(loops[0].models.state.optimizer).size) == (size, 2 * size + 1)


def test_the_gradient_is_the_merged_models_by_the_chain_rule_on_any_mesh(job, one_pass, tmp_path):
    start, method = jr.train(**job), jr.methods.grpo(beta=0)
    start.save(tmp_path / "merged")
    run, (batch,) = observed(job | {"model": start}, method, mesh={"fsdp": 4, "tensor": 2})

    def loss(model):
        logp, mask = scored(model, batch, 1.0)
        return method.loss(logp, mask=mask, rewards=batch.rewards)[0]

    full, adapter = jax.grad(loss)(jr.load(tmp_path / "merged", **ONE)).params["layers"], start.params["layers"]
    expected = {
        name: 1.5
        * (
            adapter[f"{name[:-2]}_b"].mT @ full[name[:-2]]
            if name[-1] == "a"
            else full[name[:-2]] @ adapter[f"{name[:-2]}_a"].mT
        )
        for name in adapter
    }
    tiny.assert_close(change(start, run), expected, 1e-4)


def test_a_trained_adapter_goes_on_with_itself_as_the_reference(job, model, tmp_path):
    first = jr.train(**job)
    first.save(tmp_path / "adapter", adapter=True)
    assert np.abs(logp(first) - logp(model)).max() > 0.01
    seen = []
    for source in (tmp_path / "adapter", {"name": first, "lora": {"rank": 2, "targets": ["q_proj", "down"]}}):
        run = jr.train(**job | {"model": source, "optimizer": {"learning_rate": 0.0}, "steps": 1})
        assert run.metrics[0]["kl"] == pytest.approx(0, abs=1e-9)
        np.testing.assert_allclose(logp(run), logp(first), atol=1e-5)
        seen.append({name: array.shape for name, array in run.params["layers"].items()})
    assert len(seen[0]) == 14
    assert seen[1] == {"down_a": (2, 2, 64), "down_b": (2, 32, 2), "q_a": (2, 2, 32), "q_b": (2, 32, 2)}


def test_a_run_resumes_exactly_and_exports_both_forms(job, tmp_path):
    run = tmp_path / "run"
    jr.train(**job | {"steps": 1}, output=run)
    resumed, whole = jr.train(**job, output=run), jr.train(**job)
    assert not change(whole, resumed).any()
    assert not (run / "base").exists()
    assert main(["export", str(run), str(tmp_path / "out"), "--adapter"]) == 0
    for folder in (run, run / "adapter", run / "model", tmp_path / "out"):
        np.testing.assert_allclose(logp(jr.load(folder, **ONE)), logp(whole), atol=1e-5)
    with pytest.raises(jr.ConfigError, match="holds an adapter"):
        whole.save(tmp_path / "out", overwrite=True)
    with pytest.raises(jr.ConfigError, match=r"model\.lora\.rank: was 4, now 8"):
        jr.train(**job | {"model": job["model"] | {"lora": LORA | {"rank": 8}}}, output=run)

    tiny.write_model(job["model"]["name"], seed=5)
    for use in (lambda: jr.load(run), lambda: jr.train(**job | {"steps": 3}, output=run)):
        with pytest.raises(jr.ConfigError, match="have changed since the adapter"):
            use()


def test_a_base_with_no_lasting_address_is_kept_in_the_run_folder(job, folder, tmp_path):
    first = job | {"model": folder, "output": tmp_path / "first", "checkpoint": {"keep": 1, "export": False}}
    jr.train(**first)
    assert not (tmp_path / "first/model").exists()
    job |= {"model": {"name": tmp_path / "first", "lora": LORA}}
    whole = jr.train(**job)
    jr.train(**job | {"steps": 1}, output=tmp_path / "run")
    jr.train(**first | {"steps": 3})  # which deletes the checkpoint that the adapter started from
    assert not change(whole, jr.train(**job, output=tmp_path / "run")).any()
    for name in ("run", "run/adapter"):
        np.testing.assert_array_equal(logp(jr.load(tmp_path / name, **ONE)), logp(whole))


def test_the_base_is_held_in_bfloat16_only_where_that_loses_nothing(folder, tmp_path):
    published = jr.load(tiny.write_model(tmp_path / "half", dtype="bfloat16"), dtype="bfloat16", lora={}, **ONE)
    assert (published.base["layers"]["q"].dtype, published.base["norm"].dtype) == ("bfloat16", "float32")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(published.params)} == {"float32"}
    jr.load(folder, dtype="bfloat16", lora={}, **ONE).save(tmp_path / "merged")
    np.testing.assert_equal(tiny.read(tmp_path / "merged"), tiny.read(folder))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora is True"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"base_model_name_or_path": None}, "needs base_model_name_or_path"),
        ({"r": 8}, r"has shape \(4, 64\)"),
    ],
)
def test_an_adapter_that_means_something_else_is_refused(folder, tmp_path, changes, message):
    jr.load(folder, lora=LORA, **ONE).save(tmp_path, adapter=True)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(jr.ConfigError, match=message):
        jr.load(tmp_path, **ONE)


@pytest.mark.parametrize(
    ("lora", "message"), [({"rank": 0}, "model.lora.rank is 0"), ({"targets": "gat"}, "mean 'gate'")]
)
def test_wrong_settings_are_refused(job, no_weights, lora, message):
    with pytest.raises(jr.ConfigError, match=message):
        jr.train(**job | {"model": job["model"] | {"lora": lora}})
