"""What a run says of its own speed. No test here depends on how fast it is."""

import itertools
import types

import jax
import pytest
import tiny
from observing import observed

import jaxrl_llm as jr
from jaxrl_llm.models.costs import model_flops, peak
from jaxrl_llm.sampler import engine

pytestmark = pytest.mark.slow

ATTENTION, MLP, HEAD, PAIR = 2 * 32 * 32 + 2 * 16 * 32, 3 * 32 * 64, 32 * len(tiny.VOCAB), 4 * 32


def test_rates_count_each_distinct_prefix_once_and_no_padding(job):
    run, (batch,) = observed(job | {"log": {"quiet": True, "peak_tflops": 0.5}}, jr.methods.grpo(beta=0.0))
    read, predicting = set(), set()
    for example, group, lengths in zip(batch.examples, batch.tokens, batch.lengths, strict=True):
        for tokens, length in zip(group, lengths, strict=True):
            ids = (*example.ids, *tokens[:length])
            read |= {ids[:end] for end in range(1, len(ids) + 1)}
            predicting |= {ids[: end + 1] for end in range(len(example.ids), len(ids))}
    forward = 2 * (2 * (ATTENTION + MLP) * len(read) + PAIR * sum(map(len, read)) + HEAD * len(predicting))
    (line,) = run.metrics
    assert line["tokens_per_second/update"] * line["time/update"] == pytest.approx(len(read))
    assert line["time/tflops"] * line["time/update"] * 1e12 == pytest.approx(3 * forward)
    assert line["time/mfu"] == pytest.approx(line["time/tflops"] / 0.5)
    assert line["tokens_per_second/generate"] * line["time/generate"] == pytest.approx(batch.lengths.sum())
    room = len(read) / (1 - line["padding"])
    assert room == pytest.approx(round(room))
    assert room >= len(read)


def test_decodings_bandwidth_counts_the_weights_once_a_step_and_each_sequences_cache(job, model, monkeypatch):
    monkeypatch.setattr(engine, "time", types.SimpleNamespace(perf_counter=itertools.count().__next__))
    run, (batch,) = observed(job | {"log": {"quiet": True, "peak_gbps": 0.5}}, jr.methods.grpo(beta=0.0))
    groups = zip(batch.examples, batch.lengths, strict=True)
    seen = sum(len(example.ids) + step for example, lengths in groups for n in lengths for step in range(n))
    read = batch.lengths.max() * 4 * tiny.flat(model.params).size + seen * 2 * 2 * 16 * 4
    assert run.metrics[0]["time/gbps"] * 1e9 == pytest.approx(read)  # The one chunk took a second by this clock.
    assert run.metrics[0]["time/mbu"] == pytest.approx(read / 0.5e9)


def test_only_active_experts_count_and_frozen_weights_cost_two_thirds(folder, tmp_path):
    rows = types.SimpleNamespace(tokens=10, targets=4, pairs=55)
    experts = jr.load(tiny.write_family(tmp_path, "qwen3_moe", **tiny.EXPERTS), mesh={"fsdp": 1}).decoder
    layer = ATTENTION + 8 * 32 + 2 * 3 * 32 * 16
    assert model_flops(experts, rows) == 2 * (10 * 2 * layer + 4 * HEAD) + 2 * 55 * PAIR
    adapted = jr.load(folder, mesh={"fsdp": 1}, lora={"rank": 2, "targets": ["k"]}).decoder
    frozen, adapter = 10 * 2 * (ATTENTION + MLP) + 4 * HEAD, 10 * 2 * 2 * (32 + 16)
    assert model_flops(adapted, rows, backward=True) == 4 * frozen + 6 * adapter + 3 * 2 * 55 * PAIR


def test_a_peak_is_known_only_for_the_very_chip():
    kinds = ("TPU v5 lite", "TPU v5", "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "cpu")
    assert [peak(kind).flops for kind in kinds] == [197e12, 459e12, 989e12, 0, 0]


def test_a_profile_has_the_phases_of_three_warm_steps_and_may_be_added_on_resume(job, tmp_path):
    job |= {"output": tmp_path, "checkpoint": {"export": False}, "rollout": job["rollout"] | {"lag": 1}}
    assert "time/mfu" not in jr.train(**job | {"steps": 1}).metrics[0]
    jr.train(**job | {"steps": 7, "profile": True})
    data = jax.profiler.ProfileData.from_file(str(tmp_path / "profile/plugins/profile/step_4/process_0.xplane.pb"))
    events = [event for plane in data.planes for line in plane.lines for event in line.events]
    assert [int(dict(event.stats)["step_num"]) for event in events if event.name == "step"] == [4, 5, 6]
    assert [sum(event.name == name for event in events) for name in ("generate", "score", "update")] == [3, 3, 3]


def test_a_reference_pass_counts_only_in_the_steps_that_make_it(offline):
    rows = {"train": offline["data"]["train"][:4], "shuffle": False}
    first, second = (
        m["time/tflops"] * m["time/update"] for m in jr.train(**offline | {"data": rows, "steps": 2}).metrics
    )
    assert first / second == pytest.approx(4 / 3)
