"""Methods that take their responses from the data, through `jr.train`. Expected values are tiny's, in float64."""

import numpy as np
import pytest
import tiny
from observing import change
from pairs import PAIRS, ids, prompt, reply, total

import jaxrl_llm as jr
from jaxrl_llm.models import passes
from jaxrl_llm.training.learner import Learner

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("other"), seed=1)


def test_dpo_trains_and_evaluates_against_its_reference(offline, folder, other, tmp_path):
    ours, theirs = tiny.read(folder), tiny.read(other)
    sides = [[total(ours, r, r[side]) - total(theirs, r, r[side]) for side in ("chosen", "rejected")] for r in PAIRS]
    gaps = 0.1 * np.subtract(*np.transpose(sides))
    keys = offline | {"reference": str(other), "eval": {"batch_size": 4}, "data": offline["data"] | {"eval": PAIRS}}
    before, after = jr.train(**keys, output=tmp_path, checkpoint={"best": "eval/accuracy"}).metrics
    assert after["loss"] == pytest.approx(np.logaddexp(0, -gaps[:4]).mean(), abs=1e-5)
    assert before["eval/loss"] == pytest.approx(np.logaddexp(0, -gaps).mean(), abs=1e-5)
    assert (before["eval/accuracy"], before["eval/count"]) == (pytest.approx((gaps > 0).mean()), 6)
    again = jr.evaluate(
        **keys | {"model": str(tmp_path / "model"), "reference": None}
    )  # which finds the run's own reference
    assert again["eval/loss"] == pytest.approx(after["eval/loss"], abs=1e-5)
    assert "reward" not in after


def test_the_reference_reads_each_row_once_until_it_changes(offline, monkeypatch):
    seen, compute = [], Learner.reference_logp

    def counted(self, reference, batch):
        seen.extend(e.index for e, kept in zip(batch.examples, batch.keep[:, 0], strict=True) if kept)
        return compute(self, reference, batch)

    monkeypatch.setattr(Learner, "reference_logp", counted)
    jr.train(**offline | {"steps": 6, "data": {"train": PAIRS}})
    assert sorted(seen) == list(range(6))
    losses = [line["loss"] for line in jr.train(**offline | {"steps": 4, "method": "sdpo"}).metrics]
    assert losses[::2] == pytest.approx([np.log(2)] * 2, abs=1e-5)  # each round opens at its own reference
    assert abs(losses[3] - np.log(2)) > 0.01


def test_pairs_in_several_microbatches_take_one_pass_and_their_prompt_once(offline, model, monkeypatch, request):
    rows = [row | {"prompt": str(n) + "x" * 60} for n, row in enumerate(PAIRS)]
    keys = offline | {"method": "cpo", "data": {"train": rows}, "microbatch_tokens": 128}
    expected, gradient, sizes = change(model, jr.train(**keys)), passes.GradientSum.add, []

    def spy(self, program, microbatch, *given):
        sizes.append(int((microbatch.rows.tokens == ids("x")[0]).sum()))
        return gradient(self, program, microbatch, *given)

    request.getfixturevalue("one_pass")
    monkeypatch.setattr(passes.MinibatchPass, "forward", lambda *_: pytest.fail("there was a second pass"))
    monkeypatch.setattr(passes.GradientSum, "add", spy)
    tiny.assert_close(change(model, jr.train(**keys)), expected, 1e-4)
    assert sizes == [60] * 4


def test_ktos_reference_point_sets_each_prompt_with_the_response_before(offline, folder, other):
    rows = [{"prompt": r["prompt"], "completion": r["chosen"], "label": n % 2} for n, r in enumerate(PAIRS[:4])]
    for policy, reference in ((folder, other), (other, folder)):  # the point is clamped in one of the two
        ours, theirs = tiny.read(policy), tiny.read(reference)
        d = np.array(
            [[total(ours, a, b["completion"]) - total(theirs, a, b["completion"]) for b in rows] for a in rows]
        )
        z = 0.1 * (np.diag(d) - max(np.mean([d[n, n - 1] for n in range(4)]), 0)) * [-1, 1, -1, 1]
        models = {"model": str(policy), "reference": str(reference)}
        run = jr.train(**offline | models | {"method": "kto", "data": {"train": rows, "shuffle": False}})
        assert run.metrics[0]["loss"] == pytest.approx(np.mean(1 / (1 + np.exp(z))), abs=1e-5)


def test_distillation_matches_a_teacher_over_the_whole_vocabulary(offline, folder, other):
    p, q = (
        np.exp(np.concatenate([tiny.distributions(tiny.read(f), prompt(r), reply(r["chosen"]), 2) for r in PAIRS[:4]]))
        for f in (other, folder)
    )
    middle = 0.3 * p + 0.7 * q
    expected = (0.3 * p * np.log(p / middle) + 0.7 * q * np.log(q / middle)).sum(-1).mean()
    method = jr.methods.distill(mix=0.3, on_policy=0, temperature=2)
    run = jr.train(**offline | {"method": method, "reference": str(other)})
    assert run.metrics[0]["loss"] == pytest.approx(expected, rel=1e-4)


def test_a_teacher_may_have_another_size(offline, tmp_path):
    teacher = tiny.write_family(tmp_path, "llama", hidden_size=48, num_hidden_layers=1, vocab_size=64)
    keys = offline | {"method": {"name": "distill", "on_policy": 0}, "reference": str(teacher), "steps": 4}
    first, *_, last = jr.train(**keys | {"data": {"train": PAIRS[:4]}}).metrics
    assert 0 < last["loss"] < 0.9 * first["loss"]


def test_paft_penalises_what_the_adapter_adds_and_merges_by_ties(offline, folder, tmp_path):
    keys, sizes = offline | {"model": {"name": str(folder), "lora": {"rank": 2, "targets": ["up"]}}}, []

    def added(run):
        return 2 * np.asarray(run.params["layers"]["up_b"]) @ np.asarray(run.params["layers"]["up_a"])

    sparse = {"method": {"name": "sft", "sparsity": 0.01}, "steps": 2}
    first = jr.train(**keys | sparse, callbacks=lambda _, run: sizes.append(np.abs(added(run)).sum()))
    assert [line["loss/sparsity"] for line in first.metrics] == pytest.approx([0, 0.01 * sizes[0]], rel=1e-4)
    second = jr.train(**keys, output=tmp_path)
    changes = np.stack([added(first), added(second)])
    changes *= np.abs(changes) >= np.median(np.abs(changes), (2, 3), keepdims=True)
    agree = np.sign(changes) == np.sign(changes.sum(0))
    expected = (changes * agree).sum(0) / np.maximum(agree.sum(0), 1)
    merged = jr.merge([first, tmp_path / "adapter"], density=0.5)
    tiny.assert_close(merged.params["layers"]["up"] - first.model.base["layers"]["up"], expected, 1e-3)
    np.testing.assert_array_equal(merged.params["embed"], first.model.base["embed"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"reward": tiny.vowels}, "reads one only to evaluate"),
        ({"rollout": {"group_size": 4}}, "takes its responses from the data"),
        ({"rollout": {"steer": 1}}, "has no Q heads"),
        ({"method": "online_dpo"}, "reward is not set"),
        ({"method": "distill"}, "Set reference to the teacher"),
        ({"method": "kto", "batch_size": 1}, "Raise batch_size"),
        ({"method": "rpo"}, "row 1 has no pair with 'score_chosen'"),
        ({"method": {"name": "dpo", "beta": 0}}, "beta is 0"),
        ({"method": {"name": "lipo", "loss": "lamda"}}, "Did you mean 'lambda'"),
        ({"method": {"name": "dpo", "form": "demonstrations"}}, "takes a pair"),
        ({"method": {"name": "sft", "sparsity": 0.1}}, "Set model.lora"),
        ({"method": {"name": "sft", "heads": {"rates": "response"}}}, "which a reward model lacks"),
        ({"method": {"name": "ilql", "heads": {"twin": False}}}, "'twin_q', which its heads do not give"),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(offline, no_weights, keys, message):
    with pytest.raises(jr.ConfigError, match=message):
        jr.train(**offline | keys)


@pytest.mark.presets
@pytest.mark.parametrize("method", ["tdpo", "ilql", "reward_model"])
def test_heads_and_divergences_train_alike_when_split_by_tensor_and_sequence_or_narrow(offline, tmp_path, method):
    folder = str(tiny.write_family(tmp_path, "qwen3_moe", **tiny.EXPERTS))
    keys = offline | {
        "model": folder,
        "method": method,
        "steps": 2,
        "optimizer": {"name": "sgd", "learning_rate": 0.05},
    }
    changes = [{}, {"mesh": {"fsdp": 1, "tensor": 2, "sequence": 2}}, {"model": {"name": folder, "dtype": "bfloat16"}}]
    plain, split, narrow = (jr.train(**keys | each).metrics[-1] for each in changes)
    for name in ("loss", "grad_norm"):
        assert (split[name], narrow[name]) == (
            pytest.approx(plain[name], rel=1e-4),
            pytest.approx(plain[name], rel=0.1),
        )
