import dataclasses

import jax
import numpy as np
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.training import loop

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("method", [pytest.param("grpo", marks=pytest.mark.quick), "dr_grpo", "rloo"])
def test_each_preset_learns(job, method):
    data = {"train": tiny.ROWS[:4], "eval": tiny.ROWS[4:]}
    run = jr.train(**job | {"method": {"name": method, "beta": 0.001}, "data": data, "steps": 50})
    rewards = [metrics["reward"] for metrics in run.metrics[1:]]
    assert np.mean(rewards[:5]) < 0.3
    assert np.mean(rewards[-5:]) > 0.6
    assert run.metrics[-1]["eval/reward"] > 0.6


@pytest.mark.parametrize("mesh", [{"fsdp": 1}, {"data": 2, "fsdp": 2, "tensor": 2}], ids=str)
def test_nothing_compiles_after_the_first_step(job, mesh):
    compiled, counts = [], []

    def listen(event, seconds, **_):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    data = {"train": tiny.ROWS, "eval": tiny.ROWS[:5]}
    settings = {"data": data, "eval": {"every": 3, "batch_size": 2}, "steps": 7, "mesh": mesh, "method": "grpo"}
    jr.train(**job | settings | {"callbacks": lambda metrics: counts.append(len(compiled))})
    jax.monitoring.unregister_event_duration_listener(listen)
    assert counts[0] > 0
    assert counts == counts[:1] * 7


def test_updates_reuse_the_weights_memory_but_never_the_callers(job, model):
    seen = []
    first = jr.train(**job | {"model": model, "callbacks": lambda metrics, run: seen.append(run.params["embed"])})
    assert [array.is_deleted() for array in seen] == [True, False]
    before = tiny.flat(first.params)
    second = jr.train(**job | {"model": first, "optimizer": {"learning_rate": 0.0}})
    np.testing.assert_array_equal(tiny.flat(first.params), before)
    np.testing.assert_array_equal(tiny.flat(second.params), before)
    assert (tiny.flat(model.params) != before).any()


def test_the_seed_and_the_step_decide_the_samples(job):
    def samples(seed):
        seen = []
        reward = lambda responses: seen.extend(responses) or [0] * 8  # noqa: E731
        jr.train(**job | {"data": tiny.ROWS[:1], "seed": seed, "reward": reward})
        return seen

    assert samples(0) == samples(0)
    assert len({*samples(0), *samples(1)}) > 28


def test_a_run_folder_holds_the_documented_files_and_metrics(job, tmp_path):
    data = {"train": tiny.ROWS, "eval": {"few": tiny.ROWS[:2], "more": tiny.ROWS}}
    settings = {"data": data, "eval": {"every": 2, "limit": 5, "batch_size": 2}, "method": "grpo", "steps": 3}
    run = jr.train(**job | settings | {"output": tmp_path, "log": {"quiet": True, "samples": 1}})
    metrics = tiny.lines(tmp_path / "metrics.jsonl")
    assert metrics == run.metrics
    assert [(m["step"], m.get("eval/count")) for m in metrics] == [(0, 7), (1, None), (2, 7), (3, 7)]
    timings = {f"time/{phase}" for phase in ("step", "generate", "score", "update")}
    assert metrics[1].keys() >= {"loss", "grad_norm", "reward", "kl", "entropy", "completion_length", *timings}
    assert metrics[3]["eval/more/reward"] == pytest.approx(
        np.mean(tiny.vowels(run.generate([r["prompt"] for r in tiny.ROWS[:5]])))
    )
    samples = tiny.lines(tmp_path / "samples.jsonl")
    assert [sample["step"] for sample in samples] == [1, 2, 3]
    assert samples[0]["rewards"] == pytest.approx(tiny.vowels(samples[0]["responses"]))
    for stored in (tmp_path, tmp_path / "model"):
        np.testing.assert_array_equal(tiny.flat(jr.load(stored).params), tiny.flat(run.params))


def test_without_output_nothing_is_written(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert jr.train(**job).step == 2
    assert not list(tmp_path.iterdir())


def test_evaluation_does_not_depend_on_its_batch_size(job):
    def reward(**settings):
        return jr.evaluate(**job | {"data": {"eval": tiny.ROWS}, "eval": settings})["eval/reward"]

    assert reward(temperature=1, batch_size=4) == reward(temperature=1, batch_size=2) != reward(batch_size=2)


def test_a_callback_stops_the_run_which_can_then_go_on(job, tmp_path):
    job |= {"steps": 4, "output": tmp_path, "data": {"train": tiny.ROWS, "eval": tiny.ROWS[:2]}}
    stopped = jr.train(**job, callbacks=[lambda metrics: 1, lambda metrics, run: run.step == 2])
    assert [(m["step"], "eval/reward" in m) for m in stopped.metrics] == [(0, True), (1, False), (2, True)]
    assert (tmp_path / "model/model.safetensors").exists()
    assert [m["step"] for m in jr.train(**job).metrics] == [0, 1, 2, 3, 4]


@dataclasses.dataclass(frozen=True)
class ByLastLength:
    """A prompt source whose next prompt depends on how the last step went."""

    def init(self, size):
        return {"seen": []}

    def draw(self, state, order, count):
        return state, [order[sum(state["seen"])]] * count

    def observe(self, state, batch):
        return {"seen": [*state["seen"], int(batch.tokens.sum())]}


def test_a_prompt_source_observes_each_batch_and_its_state_is_resumed(job, tmp_path):
    job |= {"method": jr.methods.grpo(beta=0).replace(prompts=ByLastLength()), "steps": 4}
    jr.train(**job, output=tmp_path / "whole")
    jr.train(**job | {"steps": 2}, output=tmp_path / "parts")
    jr.train(**job, output=tmp_path / "parts")
    samples = tiny.lines(tmp_path / "whole/samples.jsonl")
    assert samples == tiny.lines(tmp_path / "parts/samples.jsonl")
    assert len({sample["prompt"] for sample in samples}) > 1


def test_the_output_is_plain_lines_in_which_text_cannot_command_the_terminal(job, capsys):
    rows = [{"prompt": "\x1b[2J[bold]hi"}]
    job |= {"data": {"train": rows, "eval": rows}, "reward": lambda responses: [1] * len(responses), "steps": 3}
    jr.train(**job | {"log": {"show_every": 2}})
    out = capsys.readouterr().out
    assert "\x1b" not in out
    assert out.count(r"prompt: '\x1b[2J[bold]hi'") == 2
    for expected in (
        "<s><user>",
        "step 2/3",
        "reward 1.000",
        "tokens/s",
        "left",
        "accuracy: 100.0% before, 100.0% after",
    ):
        assert expected in out
    jr.train(**job)
    assert capsys.readouterr().out == ""


def test_grain_is_imported_before_any_thread_traces(job, monkeypatch):
    """While it loads, an import in any thread gets a lazy stand-in, which breaks JAX's tracing."""

    class Started(Exception):
        pass

    def start(*_):
        raise Started(bool(orders))

    orders = []
    monkeypatch.setattr("jaxrl_llm.training.job.Order", lambda *arguments: orders.append(arguments))
    monkeypatch.setattr(loop, "Precompilation", start)
    with pytest.raises(Started, match="True"):
        jr.train(**job)
