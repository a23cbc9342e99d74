"""A run compiles a few programs at its start, and none later."""

import dataclasses
import logging

import jax
import jax.extend
import numpy as np
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.config.build_job import build_job
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import parse
from jaxrl_llm.environments import Step
from jaxrl_llm.models import costs, decoder, tuning
from jaxrl_llm.plan.hardware import Hardware
from jaxrl_llm.plan.workload import Workload
from jaxrl_llm.runtime.compilation import Program
from jaxrl_llm.sampler import kv_cache
from jaxrl_llm.sampler.engine import Engine
from jaxrl_llm.sampler.paged.choice import XLA
from jaxrl_llm.training import precompile
from jaxrl_llm.training.abstract_inputs import update_programs
from jaxrl_llm.training.minibatches import Packer

pytestmark = pytest.mark.slow

LARGE = {"feed", "decode", "gradient", "outputs", "apply"}  # Those that hold the whole model.
RANDOM = np.random.default_rng(0)


def text(median):
    return "".join(RANDOM.choice(list("cdfgjklm"), min(int(median * RANDOM.lognormal(0, 0.8)) + 1, 6 * median)))


PROMPTS = [{"prompt": text(25)} for _ in range(60)]
DEMONSTRATIONS = [{"prompt": text(25), "completion": text(30)} for _ in range(60)]
PAIRS = [{"prompt": text(25), "chosen": "a" + text(15), "rejected": "b" + text(15)} for _ in range(60)]


class Verbose:
    """A tool whose output has any length, for up to three turns."""

    def reset(self):
        self.turns = 0

    def step(self, action):
        self.turns += 1
        return Step("x" * (7 * len(action) % 23 + 1) if self.turns < 3 else None)


SAMPLED = {"reward": tiny.vowels, "rollout": {"group_size": 4, "max_new_tokens": 96}}
RUNS = {
    "grpo": SAMPLED | {"method": "grpo", "rows": PROMPTS},
    "episodes": SAMPLED
    | {"method": "grpo", "rows": PROMPTS, "environment": Verbose, "episode": {"max_turn_tokens": 40}},
    "sft": {"method": "sft", "rows": DEMONSTRATIONS},
    "dpo": {"method": "dpo", "rows": PAIRS},
}


@pytest.fixture
def compiled():
    """The name of each program that is compiled."""
    names = []

    def listen(event, seconds, fun_name="", **_):
        names.extend([fun_name.removeprefix("jit(").removesuffix(")")] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("name", RUNS)
def test_100_uneven_steps_compile_nothing_after_the_first_and_evaluation_adds_one_program(
    name, tmp_path, one_pass, compiled, monkeypatch
):
    monkeypatch.setattr(tuning, "_CPU", dataclasses.replace(tuning._CPU, fewest_slots=1, chunk=8, page=16))
    lengths, widths, pack, decode = set(), set(), Packer.__call__, Engine.decode

    def packing(*given, **named):
        minibatch = pack(*given, **named)
        lengths.update(microbatch.rows.tokens.shape[1] for microbatch in minibatch.packed)
        return minibatch

    monkeypatch.setattr(Packer, "__call__", packing)
    monkeypatch.setattr(Engine, "decode", lambda s, slots, **k: widths.add(slots.tokens.size) or decode(s, slots, **k))
    keys = dict(RUNS[name])
    rows = keys.pop("rows")
    folder = tiny.write_model(tmp_path, rms_norm_eps=(2 + list(RUNS).index(name)) * 1.1e-6)  # No other test's model.
    keys |= {"model": str(folder), "batch_size": 4, "mesh": {"fsdp": 1}, "log": {"quiet": True}}
    keys |= {"microbatch_tokens": 512, "optimizer": {"learning_rate": 1e-4}}

    metrics = jr.train(**keys, data=rows, steps=100).metrics
    large = [each for each in compiled if each in LARGE]
    assert metrics[0]["compilations"] > len(large) > 0
    assert metrics[-1]["compilations"] == metrics[0]["compilations"]
    assert len(lengths) == 2
    assert widths == {"grpo": {16, 4}, "episodes": {16}}.get(name, set())  # Exact episodes use one decode program.
    assert len(large) == {"grpo": 8, "episodes": 8, "sft": 3, "dpo": 5}[name]

    compiled.clear()
    held_out = {"data": {"train": rows, "eval": rows[:23]}, "eval": {"every": 2, "batch_size": 10}}
    metrics = jr.train(**keys, **held_out, steps=5).metrics
    assert metrics[-1]["compilations"] == metrics[1]["compilations"]
    # The gradient and the optimizer belong to a run, and so are compiled again.
    assert len([each for each in compiled if each in LARGE - {"gradient", "apply"}]) <= 1


def test_every_large_program_is_compiled_before_the_first_step_asks_for_it(job, tmp_path, one_pass, monkeypatch):
    early, compile_program = [], Program.compile
    monkeypatch.setattr(Program, "compile", lambda self: early.append(self.name) or compile_program(self))
    at_first_reward = []

    def reward(responses):
        at_first_reward.append(None if at_first_reward else sorted(early))
        return tiny.vowels(responses)

    jr.train(**job | {"method": "grpo", "reward": reward})
    assert {"feed", "decode", "reference", "gradient", "optimizer"} <= set(at_first_reward[0])
    assert sorted(early) == at_first_reward[0]


def test_a_sequence_that_cannot_fit_stops_the_run_before_weights_load(job, tmp_path, no_weights, monkeypatch):
    monkeypatch.setattr(decoder, "capacity", lambda mesh: 2**21)
    with pytest.raises(jr.ConfigError, match=r"longest sequence of this run has 9\d\d tokens.*Raise mesh.sequence"):
        jr.train(**job | {"rollout": {"group_size": 4, "max_new_tokens": 900}, "output": tmp_path / "run"})
    assert not (tmp_path / "run/config.yaml").exists()


def test_the_room_for_a_sequence_counts_the_optimizer_that_the_run_has(offline, model, monkeypatch):
    weights = 4 * tiny.flat(model.params).size
    monkeypatch.setattr(decoder, "capacity", lambda mesh: 3 * weights + 128 * costs.token_bytes(model.decoder, "full"))
    adamw, sgd = (parse(offline | {"method": "cpo", "optimizer": name}) for name in ("adamw", "sgd"))
    with pytest.raises(jr.ConfigError, match="longest sequence"):
        build_job(adamw, RunStart.of(adamw))
    assert build_job(sgd, RunStart.of(sgd))[0].updates.lengths.sequence < 128


def test_an_update_that_is_too_large_as_compiled_stops_the_run_before_it_samples(job, monkeypatch):
    monkeypatch.setattr(decoder, "capacity", lambda mesh: 2**34)
    monkeypatch.setattr(precompile, "bytes_in_use", lambda mesh: 2**34 - 1000)
    with pytest.raises(jr.ConfigError, match=r"As compiled, an update on rows of 128 tokens.*mesh.sequence"):
        jr.train(**job | {"reward": lambda responses: pytest.fail("a step began")})


def test_a_microbatch_has_no_gather_or_scatter_over_the_whole_batch(folder, one_pass):
    def indexed(batch_size):
        keys = {"model": str(folder), "batch_size": batch_size, "microbatch_tokens": 512}
        keys |= {"rollout": {"group_size": 8, "max_new_tokens": 256}, "mesh": {"fsdp": 1}}
        work = Workload.of(parse(keys), Hardware.named("a100"), 16)
        programs = update_programs(work.learner, work.reference, work.view, 1)
        jaxpr = next(program for program in programs if program.name == "gradient").trace().jaxpr

        def sizes(jaxpr):
            for equation in jaxpr.eqns:
                if equation.primitive.name.startswith(("gather", "scatter")):
                    yield equation.invars[1].aval.size
                for inner in jax.extend.core.jaxprs_in_params(equation.params):
                    yield from sizes(inner)

        return sorted(sizes(jaxpr))

    assert indexed(16) == indexed(1024) != []


def test_a_run_names_its_kernels_and_says_why_one_is_slow(job, capsys, caplog, monkeypatch):
    slow = dataclasses.replace(XLA, reason="This chip is unknown.")
    monkeypatch.setattr(kv_cache, "paged_kernel", lambda *_: slow)
    with caplog.at_level(logging.WARNING):
        jr.train(**job | {"steps": 1, "log": {}})
    line = "Kernels for attention: blockwise (plain XLA); decoding: plain XLA. Rows have 128 tokens."
    assert line in capsys.readouterr().out
    assert caplog.messages == ["This run has the slow kernel for decoding. This chip is unknown."]
