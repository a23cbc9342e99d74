"""Absolute Zero's rollout in Python, with a scripted policy and the real sandbox."""

import dataclasses
import json
import shutil
from typing import Any

import jax
import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose

import jaxrl_llm as jr
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.rewards.scoring import Scorer, TrainerState
from jaxrl_llm.rollouts import Puzzle, PythonTasks, propose_and_solve
from jaxrl_llm.rollouts.actor import Actor
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.sampler.sampling import Sampling

isolated = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
SQUARE = "def f(x):\n    return x * x"


def blocks(**texts):
    return "".join(f"```{mark}\n{text}\n```\n" for mark, text in texts.items())


@dataclasses.dataclass
class Scripted(Actor):
    script: Any = None  # (prompt, place in the group) -> response

    def generate(self, examples, budgets=None, *, group_size=None):
        size = group_size or self.group_size
        texts = [[self.script(example.prompt, g) for g in range(size)] for example in examples]
        ones, flags = np.ones((len(examples), size, 1), np.int32), np.ones((len(examples), size), bool)
        cut = np.array([[text.endswith("...") for text in group] for group in texts])
        return Batch(examples, ones, ones, ones, 0.0 * ones, 0.0 * ones, cut, 0 * flags, flags, texts, flags * np.nan)


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    model = jr.load(tiny.write_model(tmp_path_factory.mktemp("long"), max_position_embeddings=4096), mesh={"fsdp": 1})

    def step(script, topics, memory=None, **settings):
        scorer, state = Scorer([], [], "prompt", True), TrainerState(0, 1, 0.0)
        actor = Scripted(Sampler(model, Sampling(8)), scorer, 1, jax.random.key(0), state, script=script)
        examples = [actor.example({"prompt": topic}, n) for n, topic in enumerate(topics)]
        settings = {"fill": 0, "language": PythonTasks(inputs=4)} | settings
        return propose_and_solve(actor, examples, {} if memory is None else memory, **settings)

    return step


def role(prompt):
    starts = {"What does": "deduce", "Find arg": "abduce", "Write a": "induce", "Make a": "give inputs"}
    other = "pose deduction" if "by hand" in prompt else "pose abduction"
    return next((name for start, name in starts.items() if prompt.startswith(start)), other)


@isolated
def test_a_proposer_earns_by_how_rarely_its_task_is_solved(step):
    """The topic is the input, and the solver succeeds on that many of 8 attempts."""

    def script(prompt, g):
        if role(prompt) == "pose deduction":
            return blocks(python=SQUARE, input=prompt.partition("topic: ")[2].split()[0])
        if role(prompt) == "deduce":
            x = int(prompt.partition("```input\n")[2].split()[0]) if SQUARE in prompt else 0
            return blocks(output=x * x if g < x else -1)
        return "no blocks"

    batch = step(script, ["0", "1", "8", "6", "'a'", "len('a')"], memory := {})
    assert_allclose(batch.rewards[0::6, 0], [-0.5, 7 / 8, -0.5, 2 / 8, -1, -1])
    assert batch.extras["roles"][:, 0].tolist() == list(range(6)) * 6
    assert (batch.rewards[np.arange(36) % 6 > 1] == -1).all()
    assert [task[1:3] for task in memory["deduction"][1:]] == [[[str(x)], [str(x * x)]] for x in (0, 1, 8, 6)]
    assert len(memory["abduction"]) == len(memory["induction"]) == 1
    assert json.loads(json.dumps(memory)) == memory
    first = {
        e.prompt.partition("```input\n")[2][0]: r
        for e, r in zip(batch.examples[1:24:6], batch.rewards[1:24:6, 0], strict=True)
    }
    assert first == {"0": -0.5, "1": 1, "8": 1, "6": 1}  # the new tasks come before the buffer's
    assert_allclose(batch.metrics["deduction/valid"].mean(), 4 / 6)


@isolated
def test_abduction_accepts_any_preimage_and_induction_must_fit_the_hidden_pairs(step):
    guesses = [blocks(input=x) for x in ("3", "-3", "3.0", "4", "'a'", "9 ** 0.5")] + ["", blocks(input=3) + "..."]
    programs = ["def f(y): return y ** 2", "def f(y): return {1: 1, 2: 4}.get(y, 0)", "def f(y): 1 / 0", "def"] * 2
    prompts = []

    def script(prompt, g):
        prompts.append(prompt)
        return {
            "pose abduction": blocks(python=SQUARE, input=3),
            "abduce": guesses[g],
            "give inputs": "".join(blocks(input=x) for x in (1, 2, 5, 7)) + blocks(hint="An area."),
            "induce": blocks(python=programs[g]),
        }.get(role(prompt), "")

    square = [SQUARE, ["2"], ["4"], ""]
    memory = {"deduction": [square], "abduction": [square], "induction": [[SQUARE, ["1", "2"], ["1", "4"], ""]]}
    batch = step(script, ["numbers"], memory, capacity=1)
    assert_allclose(batch.rewards[2:, 0], [1 - 3 / 8, 1, 1 - 2 / 8, 1])
    assert memory["induction"] == [[SQUARE, ["1", "2", "5", "7"], ["1", "4", "25", "49"], "An area."]]
    seen = {role(prompt): prompt for prompt in prompts}
    assert "An area." in seen["induce"]
    assert not any(secret in seen["induce"] for secret in ("x * x", "5", "7", "49"))
    assert "3" not in seen["abduce"]
    assert "4" not in seen["deduce"]


@isolated
@pytest.mark.parametrize("references", [0, 2])
def test_a_proposer_is_shown_so_many_references(step, references):
    tasks = [[SQUARE, [str(x)], [str(x * x)], ""] for x in range(3)]
    memory = {"deduction": tasks, "abduction": tasks, "induction": [[SQUARE, ["1", "2"], ["1", "4"], ""]]}
    batch = step(lambda *_: "no blocks", ["numbers"], memory, references=references)
    assert batch.examples[0].prompt.count(SQUARE) == references


@isolated
def test_only_programs_that_run_and_repeat_themselves_are_valid():
    invalid = [
        "import random\ndef f(x): return 1",
        "def f(x):\n    from os import path\n    return 1",
        "seen = []\ndef f(x):\n    seen.append(x)\n    return len(seen)",
        "def f(x):\n    while True: pass",
        "def f(x): return object()",
        "def f(x): return float('nan')",
        "def f(x): return 'a' * 5000",
        "def g(x): return 1",
        "exit()",
    ]
    valid = (
        "import collections\ndef f(x):\n    print('noise')\n    x.append(2)\n    return dict(collections.Counter(x))"
    )
    language = PythonTasks(timeout=0.2)
    assert language.run([Puzzle(code, ["[1]"]) for code in (*invalid, valid)]) == [None] * 9 + [["{1: 1, 2: 1}"]]
    assert language.run([Puzzle("def f(a, b): return a + b", ["1, 2", "'a', 'b',"])]) == [["3", "'ab'"]]
    assert language.same("{1: 1, 2: (1,)}", "{2: (1.0, ), 1: 1}")
    assert not language.same("[1]", "(1,)")
    assert language.answer("deduction", f"<think>{blocks(output=1)}</think>{blocks(output='f(2)')}") is None


@isolated
def test_buffers_are_filled_first_and_prompts_are_kept_within_their_room(step, caplog):
    def script(prompt, g):
        code = {"long": f"{SQUARE} # {'a' * 900}", "forged": f"{SQUARE} # <user>"}.get(
            prompt.partition("topic: ")[2][:6].strip(), SQUARE
        )
        return blocks(python=code, input=2) if role(prompt).startswith("pose") else ""

    batch = step(script, ["short", "long", "forged"], memory := {}, fill=2, max_prompt_tokens=800)
    assert [len(memory[kind]) for kind in ("deduction", "abduction", "induction")] == [7, 7, 1]
    assert "buffer for induction starts with 1 of 6" in caplog.text
    assert batch.rewards[0::6, 0].tolist() == [-0.5, -1, -1]
    assert max(len(example.ids) for example in batch.examples) <= 800
    assert 1 < batch.examples[0].prompt.count("def f") < 6
    with pytest.raises(ConfigError, match="with room for 100"):
        step(script, ["short"], max_prompt_tokens=100)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"samples": 1}, "samples is 1"),
        ({"fill": -1}, "fill is -1"),
        ({"language": 3}, "Give a subclass"),
        ({"language": PythonTasks(inputs=1)}, "Half are hidden"),
        ({}, "needs (bubblewrap|Linux)"),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(settings, message, job, no_weights, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(ConfigError, match=message):
        jr.train(**job | {"method": {"name": "absolute_zero"} | settings, "reward": None})


def test_each_task_and_role_is_standardised_alone():
    rewards, roles = np.array([[1, 0.35, -0.5, 0.35, -0.5, np.nan, 0.35, 7]]).T, np.array([[0, 5, 0, 5, 0, 0, 5, 9]]).T
    mask, method = np.ones((8, 1, 2), bool), jr.methods.absolute_zero()
    wanted = np.array([1, 0, -0.5, 0, -0.5, 0, 0, 0]) / 0.75**0.5
    gradient = jax.jit(jax.grad(lambda logp: method.loss(logp, mask=mask, rewards=rewards, roles=roles)[0]))(
        -1.0 * mask
    )
    assert_allclose(-16 * gradient[:, 0, 0], wanted, atol=1e-5)
    assert not gradient[wanted == 0].any()
