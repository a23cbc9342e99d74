"""Gemma 3 with images against transformers: the tower, prompts, two-way attention, a GRPO update and the export."""

import dataclasses

import gemma_vision_models as gemma
import numpy as np
import pytest
from observing import observed
from pictures import asking, picture

import jaxrl_llm as jr
from jaxrl_llm.models import tuning

pytestmark = pytest.mark.parity
torch = pytest.importorskip("torch", reason="the parity extra is not installed")
transformers = pytest.importorskip("transformers")

ONE = {"mesh": {"fsdp": 1}}
A, B = picture(0, 50, 17), picture(1, 23, 31)
PROMPTS = [
    asking(A, "\nand\n", B, "differ?"),  # The text's line breaks merge with those around the images.
    asking(A, A, B),
    asking("see", picture(2, 50, 17), "why?"),
    asking("say a"),
]
CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}  # A gets three crops, and B gets two.


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return gemma.write(tmp_path_factory.mktemp("gemma"))


def loaded(folder):
    auto = transformers.AutoModelForImageTextToText
    peer, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    return peer


def their_inputs(folder, messages, **settings):
    images = [part["image"] for part in messages[0]["content"] if part["type"] == "image"]
    processor = transformers.AutoProcessor.from_pretrained(folder)
    text = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return dict(processor(text=text, images=images or None, add_special_tokens=False, return_tensors="pt", **settings))


def their_logp(peer, inputs, response):
    more = torch.tensor([response[:-1]], dtype=torch.long)
    added = {"input_ids": more, "attention_mask": torch.ones_like(more), "token_type_ids": torch.zeros_like(more)}
    whole = inputs | {name: torch.cat([inputs[name], added[name]], 1) for name in added}
    return peer(**whole).logits[0, -len(response) :].log_softmax(-1)[range(len(response)), response]


def assert_same_log_probs(model, peer, prompts, inputs):
    response = [9, 8, 7, 30]
    logp, _ = jr.logprobs(model, prompts, [[response]] * len(prompts))
    expected = [their_logp(peer, own, response).detach() for own in inputs]
    np.testing.assert_allclose(np.asarray(logp)[:, 0], expected, atol=2e-5)


def assert_same_greedy_text(model, peer, prompts, inputs):
    for own, text in zip(inputs, jr.generate(model, prompts, max_new_tokens=12), strict=True):
        ids = peer.generate(**own, max_new_tokens=12, do_sample=False, eos_token_id=model.tokenizer.eos_token_id)
        assert text == model.tokenizer.decode(ids[0, own["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("names", gemma.NAMES)
def test_log_probs_and_greedy_text_match_under_each_naming_of_the_tensors(names, tmp_path):
    folder = gemma.write(tmp_path, names)
    model, peer = jr.load(folder, **ONE), loaded(folder)
    inputs = [their_inputs(folder, prompt) for prompt in PROMPTS]
    assert_same_log_probs(model, peer, PROMPTS, inputs)
    assert_same_greedy_text(model, peer, PROMPTS, inputs)


def test_causal_attention_would_fail_the_comparison(checkpoint):
    peer, inputs = loaded(checkpoint), their_inputs(checkpoint, PROMPTS[0])
    causal = inputs | {"token_type_ids": torch.zeros_like(inputs["token_type_ids"])}
    assert (their_logp(peer, inputs, [9, 8]) - their_logp(peer, causal, [9, 8])).abs().max() > 1e-3


def test_pan_and_scan_matches_and_is_exported(checkpoint, tmp_path):
    model, peer = jr.load(checkpoint, image_processor=CROPS, **ONE), loaded(checkpoint)
    prompts = [PROMPTS[0], asking(picture(3), "square")]
    inputs = [their_inputs(checkpoint, prompt, **CROPS) for prompt in prompts]
    assert [len(own["pixel_values"]) for own in inputs] == [7, 1]
    assert_same_log_probs(model, peer, prompts, inputs)
    assert_same_greedy_text(model, peer, prompts, inputs)

    model.save(tmp_path)
    # transformers' whole processor crops only when a call asks it to, whatever its image processor's settings are.
    exported = transformers.AutoProcessor.from_pretrained(tmp_path).image_processor
    assert {name: getattr(exported, name) for name in CROPS} == CROPS


def test_a_grpo_update_has_the_gradient_that_torch_gives(checkpoint, job, tmp_path, monkeypatch):
    # With these sizes, images straddle the learner's blocks and would straddle the sampler's prefill calls.
    monkeypatch.setattr(tuning, "_CPU", dataclasses.replace(tuning._CPU, blockwise=(8, 8), feed=16, page=8))
    peer = loaded(checkpoint)
    image_token = peer.config.image_token_id
    rollout = job["rollout"] | {"stop": [image_token]}  # transformers could not read a response that goes on after it.
    data = {"train": [{"prompt": prompt} for prompt in PROMPTS], "shuffle": False}
    mesh = {"fsdp": 2, "tensor": 2, "sequence": 2}
    model = {"name": checkpoint, "train_tower": True}
    keys = {"model": model, "mesh": mesh, "data": data, "batch_size": 4, "rollout": rollout}
    run, (batch,) = observed(job | keys, jr.methods.grpo(beta=0))
    run.save(export := tmp_path / "trained")
    assert run.metrics[0]["sampler_gap"] < 1e-5

    rewards = np.asarray(batch.rewards)
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-6)
    assert advantages.any(1).all()
    peer.get_input_embeddings().padding_idx = None  # torch would give the pad token's embedding no gradient.
    for p, prompt in enumerate(PROMPTS):
        inputs, ids = their_inputs(export, prompt), batch.examples[p].ids
        assert np.where(ids < 0, image_token, ids).tolist() == inputs["input_ids"][0].tolist()
        for g in range(4):
            logp = their_logp(peer, inputs, batch.tokens[p, g, : batch.lengths[p, g]].tolist())
            (-advantages[p, g] * logp.mean() / 16).backward()
    trained = dict(loaded(export).named_parameters())
    for name, start in peer.named_parameters():
        change = (start - trained[name]).detach().numpy()
        assert np.linalg.norm(change - start.grad.numpy()) <= 1e-3 * start.grad.norm() + 2e-6, name


def test_an_adapter_for_the_tower_loads_in_peft(checkpoint, offline, tmp_path):
    peft = pytest.importorskip("peft")
    model = {"name": checkpoint, "lora": {"rank": 2}, "train_tower": True}
    data = {"train": [{"prompt": PROMPTS[0], "chosen": "a", "rejected": "b"}]}
    run = jr.train(**offline | {"model": model, "data": data})
    run.model.save(tmp_path, adapter=True)
    peer = peft.PeftModel.from_pretrained(loaded(checkpoint), tmp_path)
    assert any(weight.any() for name, weight in peer.named_parameters() if "vision_tower" in name and "lora_B" in name)
    assert_same_log_probs(run.model, peer, PROMPTS[:1], [their_inputs(checkpoint, PROMPTS[0])])
