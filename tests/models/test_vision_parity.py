"""Each family with images against transformers: prompts, log-probs, greedy tokens, a GRPO update and the export."""

import numpy as np
import pictures
import PIL.Image
import PIL.ImageDraw
import pytest
import qwen_vision_models as qwen
from observing import observed
from pictures import asking, picture

import jaxrl_llm as jr

pytestmark = pytest.mark.parity
torch = pytest.importorskip("torch", reason="the parity extra is not installed")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft", reason="the parity extra is not installed")

ONE = {"mesh": {"fsdp": 1}}
FAMILIES = ("idefics3", "smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5")
A, B = picture(0, 50, 17), picture(1, 23, 31)
# The first two prompts share an image and then part. The third has the first's tokens, but for its pixels.
PROMPTS = [asking(A, "and", B, "differ?"), asking(A, "why?"), asking(picture(2, 50, 17), "why?"), asking("say a")]


def written(family, folder):
    return qwen.write(folder, family) if family.startswith("qwen") else pictures.write_model(folder, family)


def loaded(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def their_inputs(folder, messages):
    images = [part["image"] for part in messages[0]["content"] if part["type"] == "image"]
    if transformers.AutoConfig.from_pretrained(folder).model_type.startswith("qwen"):
        return qwen.torch_inputs(folder, messages, images)
    # SmolVLM's own processor writes the same tokens, but it needs torchvision for videos.
    processor = transformers.Idefics3Processor.from_pretrained(folder)
    text = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return dict(processor(text=text, images=images or None, add_special_tokens=False, return_tensors="pt"))


def their_logp(peer, inputs, response):
    more = torch.tensor([response[:-1]], dtype=torch.long)
    added = {"input_ids": more, "attention_mask": torch.ones_like(more), "mm_token_type_ids": torch.zeros_like(more)}
    whole = inputs | {name: torch.cat([inputs[name], added[name]], 1) for name in added.keys() & inputs.keys()}
    logits = peer(**whole).logits[0, -len(response) :]
    return logits[:, : len(transformers.AutoTokenizer.from_pretrained(peer.name_or_path))].log_softmax(-1)


def their_greedy_text(peer, inputs, tokenizer, tokens):
    unknown = list(range(len(tokenizer), peer.config.text_config.vocab_size))
    settings = {"eos_token_id": tokenizer.eos_token_id, "suppress_tokens": unknown or None}
    ids = peer.generate(**inputs, max_new_tokens=tokens, do_sample=False, **settings)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_log_probs_and_greedy_text_match(family, tmp_path):
    folder = written(family, tmp_path / "start")
    model, peer = jr.load(folder, **ONE), loaded(folder)
    every_letter = [[token, 7] for token in range(5, 48)]
    logp, _ = jr.logprobs(model, PROMPTS, [every_letter] * len(PROMPTS))
    texts = jr.generate(model, PROMPTS, max_new_tokens=12)
    for prompt, own, text in zip(PROMPTS, np.asarray(logp), texts, strict=True):
        inputs = their_inputs(folder, prompt)
        first, second = their_logp(peer, inputs, every_letter[0]).detach().numpy()
        np.testing.assert_allclose([*own[:, 0], own[0, 1]], [*first[5:48], second[7]], atol=1e-4)
        assert text == their_greedy_text(peer, inputs, model.tokenizer, 12)
    assert np.abs(logp[1] - logp[2]).max() > 1e-2


def grpo_step(job, model, peer, mesh=ONE["mesh"]):
    """Return our run after one step of SGD at rate 1, and leave the same batch's gradient in torch's `peer`."""
    data = {"train": [{"prompt": prompt} for prompt in PROMPTS], "shuffle": False}
    image_token = peer.config.image_token_id
    rollout = job["rollout"] | {"stop": [image_token]}  # transformers could not read a response that goes on after it.
    keys = {"model": model, "mesh": mesh, "data": data, "batch_size": 4, "rollout": rollout}
    run, (batch,) = observed(job | keys, jr.methods.grpo(beta=0))
    assert run.metrics[0]["sampler_gap"] < 1e-4

    rewards = np.asarray(batch.rewards)
    peer.get_input_embeddings().padding_idx = None  # torch would give the pad token's embedding no gradient.
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-6)
    for p, prompt in enumerate(PROMPTS):
        inputs, ids = their_inputs(peer.name_or_path, prompt), batch.examples[p].ids
        assert np.where(ids < 0, image_token, ids).tolist() == inputs["input_ids"][0].tolist()
        for g in range(4):
            response = batch.tokens[p, g, : batch.lengths[p, g]].tolist()
            logp = their_logp(peer, inputs, response)[range(len(response)), response]
            (-advantages[p, g] * logp.mean() / 16).backward()
    return run


def is_of_tower(name):
    return any(tower in name for tower in ("vision_model", "vision_tower", "connector", "visual", "projector"))


def assert_moved_by_gradient(peer, trained, moves=lambda name: True):
    after = dict(trained.named_parameters())
    for name, start in peer.named_parameters():
        change = (start - after[name]).detach().numpy()
        if moves(name):
            assert np.linalg.norm(change - start.grad.numpy()) <= 1e-3 * start.grad.norm() + 2e-6, name
        else:
            assert not change.any(), name


SPLIT = {"fsdp": 2, "tensor": 2, "sequence": 2}


@pytest.mark.parametrize(
    ("family", "mesh", "train_tower"),
    [
        ("idefics3", ONE["mesh"], False),
        ("qwen3_vl", SPLIT, False),
        *((family, ONE["mesh"], True) for family in FAMILIES if family != "qwen3_vl"),
        ("qwen3_vl", SPLIT, True),
    ],
    ids=str,
)
def test_a_grpo_update_has_the_gradient_that_torch_gives(family, mesh, train_tower, job, tmp_path):
    folder = written(family, tmp_path / "start")
    peer = loaded(folder)
    grpo_step(job, {"name": folder, "train_tower": train_tower}, peer, mesh).save(tmp_path / "trained")
    assert_moved_by_gradient(peer, loaded(tmp_path / "trained"), lambda name: train_tower or not is_of_tower(name))


@pytest.mark.parametrize(
    ("family", "targets"), [("idefics3", ["q_proj", "v_proj"]), ("qwen3_vl", "all-linear")], ids=str
)
def test_an_adapter_from_peft_that_covers_the_tower_trains_as_in_torch(family, targets, job, tmp_path):
    folder = written(family, tmp_path / "start")
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets, init_lora_weights=False)
    peer = peft.get_peft_model(loaded(folder), config)
    peer.save_pretrained(tmp_path / "theirs")
    assert any(is_of_tower(name) and "lora_" in name for name, _ in peer.named_parameters())
    run = grpo_step(job, tmp_path / "theirs", peer)
    run.model.save(tmp_path / "adapter", adapter=True)
    trained = peft.PeftModel.from_pretrained(loaded(folder), tmp_path / "adapter")
    assert_moved_by_gradient(peer, trained, lambda name: "lora_" in name)

    run.save(tmp_path / "merged")
    merged = dict(loaded(tmp_path / "merged").named_parameters())
    for name, expected in trained.merge_and_unload().named_parameters():
        np.testing.assert_allclose(merged[name].detach(), expected.detach(), atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("idefics3", {"max_image_size": {"longest_edge": 24}}), ("qwen3_vl", {"max_pixels": 6 * 64})],
    ids=["idefics3", "qwen3_vl"],
)
def test_an_export_and_an_adapter_see_as_their_run_did(family, settings, offline, tmp_path):
    folder = written(family, tmp_path / "start")
    data = {"train": [{"prompt": PROMPTS[0], "chosen": "a", "rejected": "b"}], "image_processor": settings}
    model = {"name": folder, "lora": {"rank": 2}, "train_tower": family == "idefics3"}
    run = jr.train(**offline | {"model": model, "data": data, "steps": 2, "output": tmp_path / "run"})
    expected = np.asarray(jr.logprobs(run, PROMPTS[:1], [[9, 8, 7]])[0]).ravel()

    export = tmp_path / "run/model"
    inputs = their_inputs(export, PROMPTS[0])
    assert inputs["input_ids"].shape != their_inputs(folder, PROMPTS[0])["input_ids"].shape
    for peer in (loaded(export), peft.PeftModel.from_pretrained(loaded(folder), tmp_path / "run/adapter")):
        logp = their_logp(peer, inputs, [9, 8, 7])[range(3), [9, 8, 7]]
        np.testing.assert_allclose(logp.detach(), expected, atol=1e-4)


def test_smolvlm_writes_the_same_greedy_text():
    image = PIL.Image.new("RGB", (400, 300), "white")
    PIL.ImageDraw.Draw(image).ellipse((50, 50, 150, 150), "red")
    PIL.ImageDraw.Draw(image).rectangle((250, 120, 350, 220), "blue")
    name, messages = "HuggingFaceTB/SmolVLM-256M-Instruct", asking(image, "What shapes are in the picture?")
    settings = {"do_image_splitting": False}  # The default of 13 tiles would take a minute on a CPU.
    processor = transformers.AutoProcessor.from_pretrained(name)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[image], return_tensors="pt", **settings)
    expected = their_greedy_text(loaded(name), inputs, processor.tokenizer, 16)
    assert "red circle and a blue square" in expected
    assert jr.generate(jr.load(name, image_processor=settings, **ONE), messages, max_new_tokens=16) == expected
