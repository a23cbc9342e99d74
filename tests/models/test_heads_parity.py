"""Reward models, Q heads and merges, to and from transformers and PEFT."""

import json

import numpy as np
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.models.families import FAMILIES
from jaxrl_llm.models.heads import Heads, with_heads

pytestmark = pytest.mark.parity
torch = pytest.importorskip("torch", reason="the parity extra is not installed")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft", reason="the parity extra is not installed")

ONE = {"mesh": {"fsdp": 1}}
PROMPTS, RESPONSES = ["say 1?", "the other one:", "2"], ["ab.cd.", "x.", "it is.the third.step 3."]
PAIRS = [{"prompt": p, "chosen": r, "rejected": "no"} for p, r in zip(PROMPTS, RESPONSES, strict=True)]
STEPS = [{"prompt": p, "completions": ["so", "no"], "labels": [True, False]} for p in PROMPTS]
AUTO = {
    "response": transformers.AutoModelForSequenceClassification,
    "step": transformers.AutoModelForTokenClassification,
    "token": transformers.AutoModelForCausalLM,
}
LABELS = {"response": {"num_labels": 1, "pad_token_id": tiny.EOS}, "step": {"num_labels": 2}}
SETTINGS = {
    "qwen3_moe": tiny.EXPERTS,
    "smollm3": {"pad_token_id": 0},
    "phi3": {"pad_token_id": 0},
    "qwen2": {"vocab_size": 49},
    "glm4_moe": tiny.SIGMOID_EXPERTS,
    "deepseek_v3": tiny.DEEPSEEK,
    "qwen3_next": tiny.HYBRID_EXPERTS,
    "qwen3_5_text": tiny.RECURRENT | {"layer_types": ["linear_attention", "full_attention"]},
    "qwen3_5_moe_text": tiny.HYBRID_EXPERTS | tiny.EXTRA_TOKEN,
    "gemma4_text": tiny.GEMMA4,
    "gpt_oss": tiny.GPT_OSS,
}
# docs/explanation/peers.md names these.
NO_CLASS = {(family, "step") for family in ("qwen3_5_text", "gemma3_text", "olmo2", "olmo3", "granite", "glm4_moe")}
NO_CLASS |= {("granite", "response"), ("glm4_moe", "response")}
NO_CLASS |= {(family, rates) for family in ("qwen3_5_moe_text", "gemma4_text") for rates in LABELS}
NO_CLASS |= {(family, rates) for family in ("qwen2_5_vl_text", "qwen3_vl_text") for rates in LABELS}
MULTIMODAL = ("gemma3", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe", "gemma4")
MULTIMODAL += ("idefics3", "smolvlm")
KINDS = [(family, rates) for family in FAMILIES if family not in MULTIMODAL for rates in LABELS]


def written(folder, family="llama", rates="token", **changes):
    """By transformers, with random weights."""
    shape = {k: v for k, v in tiny.CONFIG.items() if k.endswith(("size", "heads", "layers", "embeddings", "token_id"))}
    settings = shape | {"head_dim": 8} | SETTINGS.get(family, {}) | LABELS.get(rates, {}) | changes
    torch.manual_seed(0)
    peer = AUTO[rates].from_config(transformers.AutoConfig.for_model(family, **settings))
    shaken(peer).save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return folder


def shaken(peer):
    for parameter in peer.parameters():
        parameter.data += 0.2 * parameter.requires_grad * torch.randn_like(parameter)
    return peer.eval()


def loaded(folder, rates, unexpected=()):
    peer, report = AUTO[rates].from_pretrained(folder, output_loading_info=True, attn_implementation="eager")
    assert {name: set(found) for name, found in report.items()} == {name: set() for name in report} | {
        "unexpected_keys": set(unexpected)
    }
    assert peer.config.architectures == [type(peer).__name__]
    return peer


def trained(base, method, rows, lora=None):
    model, optimizer = {"name": base, "lora": lora}, {"name": "adam", "learning_rate": 0.02}
    return jr.train(model=model, method=method, data=rows, optimizer=optimizer, steps=3, log={"quiet": True}, **ONE)


@torch.no_grad()
def assert_same_scores(model, peer, rates):
    """One by one and in a padded batch, as a user of transformers would write the text."""
    tokenizer = model.tokenizer
    texts = [f"<s><user>{prompt}\n<bot>{answer}\n" for prompt, answer in zip(PROMPTS, RESPONSES, strict=True)]
    found = jr.score(model, PROMPTS, RESPONSES, step_separator=".", steps="product")
    assert np.ptp(found) > 1e-3

    def scores(texts):
        batch = tokenizer(texts, add_special_tokens=False, padding=True, padding_side="right", return_tensors="pt")
        logits, ids = peer(input_ids=batch.input_ids, attention_mask=batch.attention_mask).logits, batch.input_ids
        if rates == "response":
            return logits[:, 0].tolist()
        stop = tokenizer.convert_tokens_to_ids(".")
        return torch.where(ids == stop, logits.softmax(-1)[..., 1], 1).prod(1)

    np.testing.assert_allclose(found, scores(texts), atol=2e-5)
    np.testing.assert_allclose(found, [scores([text])[0] for text in texts], atol=2e-5)


@pytest.mark.parametrize(("family", "rates"), KINDS)
def test_the_class_that_an_export_names_exists(family, rates):
    (name,) = with_heads({"model_type": family}, Heads(rates=rates), 0)["architectures"]
    hint = f"NO_CLASS must list {(family, rates)} if, and only if, transformers has no {name}."
    assert hasattr(transformers, name) == ((family, rates) not in NO_CLASS), hint


@pytest.mark.parametrize(("family", "rates"), [kind for kind in KINDS if kind not in NO_CLASS])
def test_transformers_classifiers_load_and_survive_export(family, rates, tmp_path):
    model = jr.load(written(tmp_path / "theirs", family, rates), **ONE)
    assert_same_scores(model, loaded(tmp_path / "theirs", rates), rates)
    model.save(tmp_path / "ours")
    assert_same_scores(model, loaded(tmp_path / "ours", rates), rates)


@pytest.mark.parametrize(
    ("rates", "family", "tied", "lora"),
    [
        ("response", "llama", True, None),
        ("response", "llama", False, {"rank": 2}),
        ("step", "llama", False, None),
        ("step", "gpt2", True, {"rank": 2}),
    ],
)
def test_trained_reward_models_load_in_transformers_and_peft(rates, family, tied, lora, tmp_path):
    base = written(tmp_path / "base", family, tie_word_embeddings=tied)
    run = trained(base, *(("reward_model", PAIRS) if rates == "response" else ("process_reward_model", STEPS)), lora)
    run.save(tmp_path / "whole")
    assert_same_scores(run.model, loaded(tmp_path / "whole", rates), rates)
    if lora:
        run.save(tmp_path / "adapter", adapter=True)
        peer = peft.PeftModel.from_pretrained(AUTO[rates].from_pretrained(base, **LABELS[rates]), tmp_path / "adapter")
        assert_same_scores(run.model, peer, rates)
        assert_same_scores(jr.load(tmp_path / "adapter", **ONE), peer, rates)


@pytest.mark.parametrize(
    ("rates", "task", "on_classifier"),
    [("response", "SEQ_CLS", False), ("response", "SEQ_CLS", True), ("step", "TOKEN_CLS", False)],
)
def test_pefts_classifier_adapters_load(rates, task, on_classifier, tmp_path):
    base = written(tmp_path / "base", rates=rates if on_classifier else "token")
    config = peft.LoraConfig(task_type=task, r=2, target_modules=["q_proj", "down_proj"])
    peer = shaken(peft.get_peft_model(AUTO[rates].from_pretrained(base, **LABELS[rates]), config))
    peer.save_pretrained(tmp_path / "adapter")
    model = jr.load(tmp_path / "adapter", **ONE)
    assert_same_scores(model, peer, rates)
    model.save(tmp_path / "merged")
    assert_same_scores(model, loaded(tmp_path / "merged", rates), rates)


def test_an_export_keeps_none_of_the_settings_of_the_head_that_it_replaces(tmp_path):
    base = written(tmp_path / "base", rates="response", problem_type="regression", token_classification_bias=False)
    (base / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | {"num_labels": 1}))
    run = trained(base, "process_reward_model", STEPS)
    run.save(tmp_path / "ours")
    assert_same_scores(run.model, loaded(tmp_path / "ours", "step"), "step")


def test_an_ilql_export_is_a_causal_model_with_its_q_heads_left_over(folder, tmp_path):
    run, ids = trained(folder, "ilql", PAIRS), [1, 9, 20, 7, 30, 11]
    run.save(tmp_path)
    heads = [f"{copy}{name}_head.weight" for copy in ("", "target_") for name in ("q", "twin_q")]
    logits = loaded(tmp_path, "token", heads)(torch.tensor([ids])).logits[0, :-1].detach()
    expected = logits.log_softmax(-1)[range(5), ids[1:]]
    np.testing.assert_allclose(jr.logprobs(run, [ids[:1]], [ids[1:]])[0][0, 0], expected, atol=2e-5)


@pytest.mark.parametrize(("density", "scale"), [(0.2, 1.0), (0.7, 0.5)])
def test_a_merge_is_pefts_ties_of_the_whole_changes(density, scale, folder, tmp_path):
    """At full rank, where the SVD that PEFT ends with loses nothing."""
    names, config = (
        ["one", "two", "three"],
        {"r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "o_proj", "down_proj"]},
    )
    peer = peft.get_peft_model(loaded(folder, "token"), peft.LoraConfig(**config))
    torch.manual_seed(0)
    for name in names:
        peer.add_adapter(name, peft.LoraConfig(**config, init_lora_weights=False))
    peer.save_pretrained(tmp_path)
    peer.add_weighted_adapter(names, [scale] * 3, "merged", "ties_svd", svd_rank=32, density=density)
    theirs = peer.merge_and_unload(adapter_names=["merged"]).state_dict()
    jr.merge([tmp_path / name for name in names], density=density, scale=scale).save(tmp_path / "ours")
    start, ours = tiny.read(folder), tiny.read(tmp_path / "ours")
    tiny.assert_close(*([np.asarray(weights[name]) - start[name] for name in start] for weights in (ours, theirs)))
