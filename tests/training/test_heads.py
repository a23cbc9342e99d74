"""Reward models and Q heads: trained, stored, and used."""

import numpy as np
import pytest
import tiny
from observing import SGD, observed
from pairs import PAIRS, ids, prompt, reply

import jaxrl_llm as jr

pytestmark = pytest.mark.slow

STEPS = [{"prompt": row["prompt"], "steps": ["a e", "bc", "i"], "labels": [1, 0, None]} for row in PAIRS]


def states(weights, sequence):
    """The last hidden states, from the logits of an embedding that has full rank."""
    return tiny.logits(weights, sequence) @ np.linalg.pinv(weights["model.embed_tokens.weight"].T)


@pytest.fixture(scope="module")
def rater(folder, tmp_path_factory):
    output, quiet = tmp_path_factory.mktemp("rater"), {"mesh": {"fsdp": 1}, "log": {"quiet": True}}
    jr.train(model=str(folder), data=PAIRS, method="reward_model", batch_size=4, output=output, **quiet | SGD)
    return output


def rating(weights, row, text):
    return (states(weights, prompt(row) + ids(text + "\n"))[-1] @ weights["score.weight"].T).item()


def test_a_reward_model_scores_the_last_token_and_serves_as_a_reward(rater, job):
    weights, texts = tiny.read(rater / "model"), [row["chosen"] for row in PAIRS]
    expected = [rating(weights, row, row["chosen"]) for row in PAIRS]
    for stored in (rater, rater / "model"):
        found = jr.score(jr.load(stored, mesh={"fsdp": 1}), [row["prompt"] for row in PAIRS], texts)
        np.testing.assert_allclose(found, expected, rtol=1e-4)
    rewards = [{"name": str(rater), "weight": 2}, tiny.vowels]
    _, (batch,) = observed(job, jr.methods.grpo(beta=0), reward=rewards)
    plain = [g for g, text in enumerate(batch.responses[0]) if "ab" not in text and "th" not in text]
    expected = [2 * rating(weights, batch.examples[0].row, batch.responses[0][g]) for g in plain]
    assert plain
    np.testing.assert_allclose((batch.rewards - batch.scores["vowels"])[0, plain], expected, rtol=1e-4, atol=1e-4)


def test_a_critic_starts_from_a_reward_models_head(rater, job):
    method = jr.methods.actor_critic(lam=0.0).replace(critic={"model": str(rater), "targets": jr.kernels.returns})
    run, (batch,) = observed(job, method)
    weights, errors = tiny.read(rater / "model"), []
    for p, g in np.ndindex(batch.rewards.shape):
        start, own = batch.examples[p].ids, batch.tokens[p, g, : batch.lengths[p, g]]
        errors += list(
            states(weights, [*start, *own])[len(start) - 1 : -1] @ weights["score.weight"][0] - batch.rewards[p, g]
        )
    assert run.metrics[0]["loss/critic"] == pytest.approx(np.mean(np.square(errors)) / 2, rel=1e-4)


def test_a_reward_model_is_refused_where_text_is_needed(rater, job, folder, no_weights):
    for wrong in ({"model": str(rater / "model")}, {"reference": str(rater / "model"), "method": "grpo"}):
        with pytest.raises(jr.ConfigError, match="is a reward model"):
            jr.train(**job | wrong)
    with pytest.raises(jr.ConfigError, match="is not a reward model"):
        jr.train(**job | {"reward": str(folder)})


def test_a_process_model_on_an_adapter_comes_back_from_every_folder(offline, folder, tmp_path):
    changes = {"model": {"name": str(folder), "lora": {"rank": 2}}, "method": "process_reward_model", "steps": 2}
    run = jr.train(**offline | changes | {"data": STEPS}, output=tmp_path)
    assert run.metrics[0]["loss"] == pytest.approx(np.log(2))
    weights, start = tiny.read(tmp_path / "model"), prompt(PAIRS[0])
    logits = states(weights, start + ids("a e\nbc\n"))[[len(start) + 3, -1]] @ weights["score.weight"].T
    chances = 1 / (1 + np.exp(np.subtract(*(logits + weights["score.bias"]).T)))
    for stored in (tmp_path, tmp_path / "adapter"):
        model = jr.load(stored, mesh={"fsdp": 1})
        found = [jr.score(model, ["say 0?"], ["a e\nbc"], steps=steps)[0] for steps in ("min", "product", "last")]
        np.testing.assert_allclose(found, [chances.min(), chances.prod(), chances[-1]], rtol=1e-3)


def test_ilql_fits_its_heads_moves_their_copies_and_decodes_with_them(offline, folder, tmp_path):
    method = jr.methods.ilql(target_rate=0.25, steer=30.0)
    keys = offline | {"model": {"name": str(folder), "lora": {"rank": 2}}, "method": method, "output": tmp_path}
    jr.train(**keys)
    weights = tiny.read(tmp_path / "model")
    run = jr.train(**keys | {"steps": 2})
    after = tiny.read(tmp_path / "model")
    for name in ("q_head.weight", "twin_q_head.weight"):
        tiny.assert_close(after[f"target_{name}"], 0.75 * weights[f"target_{name}"] + 0.25 * after[name])

    penalties = []
    for row, side in ((row, side) for row in PAIRS[4:] + PAIRS[:2] for side in ("chosen", "rejected")):
        start, own = prompt(row), reply(row[side])
        hidden = states(weights, start + own)[len(start) - 1 : -1]
        q = np.stack([hidden @ weights[name].T for name in ("q_head.weight", "twin_q_head.weight")])
        gaps = (np.log(np.exp(q).sum(-1)) - q[:, np.arange(len(own)), own]).sum(0)
        penalties += list(0.25 * gaps - tiny.logp(weights, start, own))
    assert run.metrics[1]["loss/penalties"] == pytest.approx(np.mean(penalties), rel=1e-4)

    def decoded(steer):
        sequence = prompt(PAIRS[0])
        while len(sequence) < len(prompt(PAIRS[0])) + 8 and sequence[-1] != tiny.EOS:
            q = np.minimum(
                *(after[f"target_{name}q_head.weight"] @ states(after, sequence)[-1] for name in ("", "twin_"))
            )
            sequence.append(int((tiny.logits(after, sequence)[-1] + steer * q).argmax()))
        return "".join(tiny.VOCAB[token] for token in sequence[len(prompt(PAIRS[0])) :] if token > 4)

    assert decoded(30) != decoded(0) == run.generate("say 0?", steer=0)
    assert jr.generate(jr.load(tmp_path / "adapter", mesh={"fsdp": 1}), "say 0?", max_new_tokens=8) == decoded(30)


def test_a_reward_model_goes_on_from_the_adapter_of_an_untied_run(offline, tmp_path):
    untied = tiny.write_family(tmp_path / "untied", "llama", tie_word_embeddings=False)
    keys = offline | {"model": {"name": str(untied), "lora": {"rank": 2}}, "method": "sft"}
    jr.train(**keys, output=tmp_path / "run", checkpoint={"export": False})
    run = jr.train(**offline | {"model": str(tmp_path / "run"), "method": "reward_model"})
    assert (set(run.params), set(run.model.base)) == ({"layers", "score"}, {"embed", "layers", "norm"})


def test_a_reward_model_sees_a_rows_system_turn(rater, job):
    _, (batch,) = observed(job, jr.methods.grpo(beta=0), reward=rater, data=[{"prompt": "hi", "system": "be kind"}])
    expected = jr.score(jr.load(rater, mesh={"fsdp": 1}), ["hi"] * 4, batch.responses[0], system="be kind")
    np.testing.assert_allclose(batch.rewards[0], expected, atol=1e-5)
