import json
import shutil

import jax
import numpy as np
import pairs
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.cli.main import main
from jaxrl_llm.experiments.step_replay import replay_step
from jaxrl_llm.storage.checksums import checksums

pytestmark = pytest.mark.slow


def logged(run, step):
    line = next(line for line in tiny.lines(run / "metrics.jsonl") if line["step"] == step)
    return {name: line[name] for name in ("loss", "grad_norm")}


def test_a_replay_gives_the_logged_step_and_grpos_coefficients(plain, tmp_path, capsys):
    before = checksums(plain)
    assert main(["replay", str(plain), "3", "--into", str(tmp_path / "step.jsonl"), "--top", "2"]) == 0
    said = capsys.readouterr().out
    assert "replayed from step 2" in said
    assert said.count(f"{logged(plain, 3)['grad_norm']:.9g}") == 2
    assert checksums(plain) == before

    lines = tiny.lines(tmp_path / "step.jsonl")
    samples = [line for line in tiny.lines(plain / "samples.jsonl") if line["step"] == 3]
    assert [line["text"] for line in lines] == [text for group in samples for text in group["responses"]]
    for line in lines:  # On policy, a token's coefficient is its advantage over (responses * its response's length).
        advantage = samples[line["group"]]["advantages"][line["response"]]
        np.testing.assert_allclose(line["coefficients"]["logp"], advantage / (8 * len(line["ids"])), rtol=1e-4)
    largest = max(lines, key=lambda line: abs(line["share"]))
    assert said.partition("Responses:\n")[2].splitlines()[1].split()[1] == f"{largest['group']}.{largest['response']}"


def test_a_step_with_a_lag_and_several_updates_is_replayed_past_a_checkpoint(elaborate):
    replayed = replay_step(str(elaborate), 4)
    assert replayed.replayed == logged(elaborate, 4)
    assert (replayed.first_step, replayed.first_mismatch) == (2, None)
    assert sum(response.share for response in replayed.responses) == pytest.approx(1, abs=0.01)
    assert replayed.responses[0].coefficients.keys() == {"logp", "values"}


def test_each_tokens_share_is_the_projection_of_its_own_gradient(keys, model, tmp_path):
    """The epoch's last batch is short, and the run has no earlier checkpoint."""
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs.PAIRS)))
    data = {"train": str(tmp_path / "pairs.jsonl"), "shuffle": False}
    job = keys | {"method": "dpo", "reward": None, "rollout": {}, "data": data, "batch_size": 4, "steps": None}
    still = {"name": "sgd", "learning_rate": 0.0}
    jr.train(**job | {"optimizer": still, "epochs": 1, "checkpoint": {"export": False}}, output=tmp_path / "run")
    replayed = replay_step(str(tmp_path / "run"), 2)
    assert replayed.replayed == logged(tmp_path / "run", 2)
    assert (replayed.first_step, len(replayed.responses)) == (0, 4)

    rows = pairs.PAIRS[4:]
    responses = [[pairs.reply(row["chosen"]), pairs.reply(row["rejected"])] for row in rows]
    # At the reference, DPO's slope is beta / 2, and the loss is a mean over two pairs.
    coefficients = np.array([0.025, -0.025])[None, :, None]

    def terms(params):
        return coefficients * jr.logprobs(model.replace(params=params), list(map(pairs.prompt, rows)), responses)[0]

    values, pull = jax.vjp(terms, model.params)
    whole = tiny.flat(pull(np.ones_like(values)))
    assert np.linalg.norm(whole) == pytest.approx(replayed.logged["grad_norm"], rel=1e-4)
    for response in replayed.responses:
        np.testing.assert_allclose(
            np.array(response.coefficients["logp"])[response.trained], 0.025 * (-1) ** response.response, 1e-4
        )
        one_token = np.zeros_like(values)
        one_token[response.group, response.response, 1] = 1
        assert response.shares[1] == pytest.approx(tiny.flat(pull(one_token)) @ whole / (whole @ whole), rel=0.01)


def test_a_fork_is_replayed_through_its_parent_once_its_first_checkpoint_is_gone(plain, tmp_path, capsys):
    parent = shutil.copytree(plain, tmp_path / "parent")
    new = tmp_path / "new"
    jr.fork(f"{parent}@2", new, optimizer={"learning_rate": 5e-3}, steps=4, checkpoint={"keep": 1})
    replayed = replay_step(str(new), 4)
    assert (replayed.replayed, replayed.first_step) == (logged(new, 4), 2)
    assert replay_step(str(new), 2).run == str(parent)
    shutil.rmtree(parent)
    assert main(["replay", str(new), "3"]) == 1
    assert "is gone. Put the parent back, or choose a step after 4." in capsys.readouterr().err


def test_a_replay_that_differs_says_so(plain, tmp_path, capsys):
    run = shutil.copytree(plain, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/2")
    lines = [line | {"loss": 1.0} for line in tiny.lines(run / "metrics.jsonl")]
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert main(["replay", str(run), "3"]) == 1
    said = capsys.readouterr().out
    assert "They do not match" in said
    assert "Step 2 was the first to differ" in said


def overflowing(log_ratio, advantage, logp):
    return -advantage * log_ratio / (jax.lax.stop_gradient(logp) != jax.lax.stop_gradient(logp[0, 1, 0]))


def test_a_gradient_that_is_not_finite_is_traced_to_its_token(keys, tmp_path, capsys):
    method = keys["method"] | {"surrogate": overflowing}
    jr.train(**keys | {"method": method, "steps": 1}, output=tmp_path / "run")
    assert main(["replay", str(tmp_path / "run"), "1", "--top", "1"]) == 0
    said = capsys.readouterr().out
    assert "The gradient is not finite" in said
    assert said.splitlines()[-1].split()[:2] == ["0.1", "0"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["4"], "Choose a step from 1 to 3"),
        (["0"], "Choose a step from 1 to 3"),
        (["2", "seed=1"], "seed: was 0, now 1"),
        (["2", "--top", "0"], "--top is 0"),
        (["2", "--into", __file__], "exists already"),
    ],
)
def test_bad_arguments_are_refused_before_weights_load(plain, arguments, message, capsys, no_weights):
    assert main(["replay", str(plain), *arguments]) == 1
    assert message in capsys.readouterr().err
