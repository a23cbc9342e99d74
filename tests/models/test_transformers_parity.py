"""Every family, and LoRA, against transformers and PEFT on checkpoints that they wrote."""

import copy
import json

import jax
import numpy as np
import pytest
import tiny
from observing import observed

import jaxrl_llm as jr
from jaxrl_llm.sampler.generate import Sampler, sample_keys
from jaxrl_llm.sampler.sampling import Sampling

pytestmark = pytest.mark.parity
torch = pytest.importorskip("torch", reason="the parity extra is not installed")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft", reason="the parity extra is not installed")

ONE = {"mesh": {"fsdp": 1}}
IDS = np.random.default_rng(0).integers(3, 48, 1024).tolist()
SHAPE = {k: v for k, v in tiny.CONFIG.items() if k.endswith(("size", "heads", "layers", "embeddings", "token_id"))}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 256}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
MIXED = {"sliding_window": 10, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = MIXED | {"head_dim": 16, "query_pre_attn_scalar": 24}
GEMMA3 = GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
PIXTRAL = VISION | {"model_type": "pixtral", "head_dim": 8, "patch_size": 16}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
GEMMA4_VISION = VISION | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4}
FUSED_EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
MINISTRAL3 = {
    "head_dim": 8,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3},
    "sliding_window": 300,
    "pad_token_id": 0,
}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 100.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.5], "long_factor": [2.0, 4.0, 8.0]}
PHI4 = {
    "max_position_embeddings": 8192,
    "original_max_position_embeddings": 1024,
    "partial_rotary_factor": 0.75,
    "rope_scaling": LONGROPE,
}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4, "logits_scaling": 2.0}
LATENT_MODULES = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
CASES = {
    "llama2": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}, "head_dim": 16}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "pad_token_id": 0}),
    "mistral": ("mistral", {"sliding_window": 10}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 1, "vocab_size": 49}),
    "qwen3": ("qwen3", {"head_dim": 16, "rope_parameters": YARN, "tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", tiny.EXPERTS),
    "qwen3_moe_raw_gates": ("qwen3_moe", tiny.EXPERTS | {"norm_topk_prob": False}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3_with_vision": ("gemma3", {"text_config": SHAPE | GEMMA3, "vision_config": VISION}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", MIXED | {"rope_scaling": YARN}),
    "olmo3_own_theta": ("olmo3", MIXED | {"rope_parameters": dict.fromkeys(MIXED["layer_types"], PLAIN_ROPE)}),
    "phi3": ("phi3", {"sliding_window": 10, "pad_token_id": 0}),
    "phi4_mini": ("phi3", PHI4 | {"pad_token_id": 0, "tie_word_embeddings": True}),
    "ministral3": ("ministral3", MINISTRAL3),
    "mistral3": (
        "mistral3",
        {"text_config": SHAPE | MINISTRAL3 | {"model_type": "ministral3"}, "vision_config": PIXTRAL},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 10}),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "glm4_moe": ("glm4_moe", tiny.SIGMOID_EXPERTS | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True}),
    "deepseek_v3": ("deepseek_v3", tiny.DEEPSEEK | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}),
    "moonlight": (
        "deepseek_v3",
        tiny.DEEPSEEK
        | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "attention_bias": True},
    ),
    "gpt2": ("gpt2", {}),
    "qwen3_moe_with_dense_layers": ("qwen3_moe", tiny.EXPERTS | {"num_hidden_layers": 4, "decoder_sparse_step": 2}),
    "qwen3_5": ("qwen3_5_text", tiny.HYBRID | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", tiny.HYBRID_EXPERTS | tiny.EXTRA_TOKEN),
    "qwen3_5_with_vision": (
        "qwen3_5",
        {"text_config": SHAPE | tiny.HYBRID | tiny.EXTRA_TOKEN, "vision_config": QWEN_VISION},
    ),
    "qwen3_5_moe_with_vision": (
        "qwen3_5_moe",
        {"text_config": SHAPE | tiny.HYBRID_EXPERTS | tiny.EXTRA_TOKEN, "vision_config": QWEN_VISION},
    ),
    "qwen3_next": ("qwen3_next", tiny.HYBRID_EXPERTS),
    "gemma4": ("gemma4_text", tiny.GEMMA4),
    "gemma4_moe": ("gemma4_text", tiny.GEMMA4_EXPERTS),
    "gemma4_with_vision": ("gemma4", {"text_config": SHAPE | tiny.GEMMA4, "vision_config": GEMMA4_VISION}),
    "gpt_oss": ("gpt_oss", tiny.GPT_OSS),
}


def written(case, folder):
    family, settings = CASES[case]
    shape = {k: v for k, v in SHAPE.items() if "text_config" not in settings or k.endswith("id")}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(shape | settings))
    peer = auto_class(config).from_config(config)
    buffers = [buffer for name, buffer in peer.named_buffers() if name.endswith(("correction_bias", "layer_scalar"))]
    for parameter in [*peer.parameters(), *buffers]:
        parameter.data += 0.2 * torch.randn_like(parameter)
    for name, parameter in peer.named_parameters():
        if name.endswith("A_log"):  # Some heads must remember for hundreds of tokens, or a lost state would not show.
            parameter.data = torch.linspace(-7, 1, len(parameter))
    peer.to(torch.bfloat16).save_pretrained(folder, max_shard_size="20KB")
    tiny.write_tokenizer(folder)
    return folder


def auto_class(config):
    takes_images = config.model_type in ("mistral3", "qwen3_5", "qwen3_5_moe")
    return transformers.AutoModelForImageTextToText if takes_images else transformers.AutoModelForCausalLM


def loaded(name):
    auto = auto_class(transformers.AutoConfig.from_pretrained(name))
    return auto.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")


@jax.jit
def ours(model, ids):
    hidden = tiny.run_alone(model, ids).hidden
    return model.decoder.logits(model.decoder.head(model.weights), hidden)[0]


def theirs(peer, ids):
    with torch.no_grad():
        return peer(torch.tensor([list(ids)])).logits[0].numpy()


def assert_same_greedy_tokens(model, peer, prompt, count):
    samples = Sampler(model, Sampling(count, temperature=0)).generate(
        [prompt], sample_keys(jax.random.key(0), np.arange(1), 1)
    )
    tokens = samples.tokens[0, 0, : samples.lengths[0, 0]].tolist()
    expected = peer.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :]
    assert tokens == expected.tolist()
    log_probs = jax.nn.log_softmax(theirs(peer, prompt + tokens)[len(prompt) - 1 : -1])
    np.testing.assert_allclose(samples.logp[0, 0, : len(tokens)], np.asarray(log_probs).max(-1), atol=3e-4)


@pytest.mark.parametrize("case", CASES)
def test_logits_and_greedy_decoding_match_at_long_positions_and_survive_export(case, tmp_path):
    peer, model = loaded(written(case, tmp_path)), jr.load(tmp_path, **ONE)
    expected = theirs(peer, IDS)
    np.testing.assert_allclose(ours(model, np.array(IDS)), expected, atol=3e-4)
    assert_same_greedy_tokens(model, peer, IDS[:1000], 16)
    model.save(tmp_path / "export")
    np.testing.assert_array_equal(theirs(loaded(tmp_path / "export"), IDS), expected)
    np.testing.assert_array_equal(tiny.flat(jr.load(tmp_path / "export", **ONE).params), tiny.flat(model.params))


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama2", {"target_modules": "all-linear", "use_rslora": True}),
        ("phi3", {"target_modules": "all-linear"}),
        ("deepseek_v3", {"target_modules": [*LATENT_MODULES, "mlp.up_proj", "shared_experts.down_proj"]}),
        ("qwen3_5", {"target_modules": "all-linear"}),
        ("qwen3_5_with_vision", {"target_modules": r".*language_model.*\.(in_proj_a|in_proj_qkv|q_proj)"}),
        ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba"], "target_parameters": FUSED_EXPERTS}),
        ("gemma4", {"target_modules": ["q_proj", "v_proj", "up_proj", "per_layer_input_gate", "per_layer_projection"]}),
        ("gemma4_moe", {"target_modules": ["k_proj", "up_proj"], "target_parameters": FUSED_EXPERTS[:1]}),
        ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": FUSED_EXPERTS}),
        ("mixtral", {"target_modules": [], "target_parameters": FUSED_EXPERTS[1:]}),
        ("gpt2", {"target_modules": ["c_attn", "mlp.c_proj"], "fan_in_fan_out": True}),
        ("gemma3_with_vision", {"target_modules": r".*language_model.*\.(q|down)_proj"}),
    ],
)
def test_adapters_pass_to_and_from_peft(case, settings, tmp_path):
    base, ids = written(case, tmp_path / "base"), np.array(IDS[:64])
    peer = peft.get_peft_model(loaded(base), peft.LoraConfig(r=4, lora_alpha=3, init_lora_weights=False, **settings))
    peer.eval().save_pretrained(tmp_path / "theirs")
    model, expected = jr.load(tmp_path / "theirs", **ONE), theirs(peer, ids)
    assert np.abs(expected - theirs(loaded(base), ids)).max() > 0.1
    np.testing.assert_allclose(ours(model, ids), expected, atol=3e-4)
    assert_same_greedy_tokens(model, peer, IDS[:8], 16)

    model.save(tmp_path / "ours", adapter=True)
    assert json.loads((tmp_path / "ours/adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    np.testing.assert_allclose(
        theirs(peft.PeftModel.from_pretrained(loaded(base), tmp_path / "ours"), ids), expected, atol=1e-5
    )
    model.save(tmp_path / "merged")
    np.testing.assert_allclose(theirs(loaded(tmp_path / "merged"), ids), expected, atol=3e-4)


ON_EIGHT_DEVICES = {
    "olmo3": {"fsdp": 2, "sequence": 2, "tensor": 2},
    "phi4_mini": {"data": 2, "fsdp": 2, "tensor": 2},
    "ministral3": {"fsdp": 2, "sequence": 2, "tensor": 2},
    "mixtral": {"fsdp": 2, "expert": 2, "tensor": 2},
    "granite": {"fsdp": 4, "tensor": 2},
    "glm4_moe": {"data": 2, "fsdp": 2, "expert": 2},
    "deepseek_v3": {"fsdp": 1, "expert": 2, "sequence": 2, "tensor": 2},
    "qwen3_5": {"fsdp": 2, "sequence": 2, "tensor": 2},
    "qwen3_5_moe": {"data": 2, "fsdp": 1, "expert": 2, "tensor": 2},
    "qwen3_next": {"fsdp": 2, "expert": 2, "sequence": 2},
    "gemma4": {"fsdp": 2, "sequence": 2, "tensor": 2},
    "gemma4_moe": {"fsdp": 2, "expert": 2, "tensor": 2},
    "gpt_oss": {"fsdp": 1, "expert": 2, "sequence": 2, "tensor": 2},
}
ON_ONE_DEVICE = [(case, ONE["mesh"]) for case in ("deepseek_v3", "qwen3_5", "gemma4", "gpt_oss")]


@pytest.mark.parametrize(("case", "mesh"), [*ON_EIGHT_DEVICES.items(), *ON_ONE_DEVICE], ids=str)
def test_a_grpo_update_has_the_gradient_that_torch_gives(case, mesh, job, tmp_path):
    folder = written(case, tmp_path / "start")
    run, (batch,) = observed(job | {"model": folder, "mesh": mesh}, jr.methods.grpo(beta=0))
    run.save(tmp_path / "trained")
    assert run.metrics[0]["sampler_gap"] < 1e-4

    peer, rewards = loaded(folder), np.asarray(batch.rewards)
    for module in peer.modules():
        if isinstance(module, torch.nn.Embedding):
            module.padding_idx = None  # torch would give the pad token's embedding no gradient.
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-6)
    for p, g in np.ndindex(2, 4):
        prompt, response = batch.examples[p].ids.tolist(), batch.tokens[p, g, : batch.lengths[p, g]].tolist()
        logits = peer(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
        (-advantages[p, g] * logits.log_softmax(-1)[range(len(response)), response].mean() / 8).backward()
    trained = dict(loaded(tmp_path / "trained").named_parameters())
    for name, start in peer.named_parameters():
        change = (start - trained[name]).detach().numpy()
        assert np.linalg.norm(change - start.grad.numpy()) <= 1e-3 * start.grad.norm() + 1e-6, name


def test_the_balance_loss_and_its_gradient_follow_from_transformers_router(job, tmp_path):
    folder = written("qwen3_moe", tmp_path / "start")
    job |= {"model": folder, "reward": lambda responses: [0] * 8, "moe": {"balance": 0.5}}
    (run, (batch,)), peer, logits = observed(job, jr.methods.grpo(beta=0)), loaded(folder), []
    for p, g in np.ndindex(2, 4):
        prompt = batch.examples[p].ids.tolist()
        ids = torch.tensor([prompt + batch.tokens[p, g, : batch.lengths[p, g]].tolist()])
        logits.append(torch.stack(peer(ids, output_router_logits=True).router_logits)[:, len(prompt) - 1 : -1])
    shares = torch.cat(logits, 1).softmax(-1)  # [layers, tokens, experts]
    load = torch.nn.functional.one_hot(shares.topk(2).indices, 8).float().mean((1, 2))
    balance = (8 * load * shares.mean(1)).sum(-1).mean()  # Switch Transformer, eq. 4, averaged over layers
    (0.5 * balance).backward()
    assert (run.metrics[0]["balance"], run.metrics[0]["loss"]) == pytest.approx(
        (balance.item(), balance.item() / 2), rel=1e-5
    )
    change = jr.load(folder, **ONE).params["layers"]["router"] - run.params["layers"]["router"]
    tiny.assert_close(change, [layer.mlp.gate.weight.grad.numpy() for layer in peer.model.layers], 1e-3)


def test_smollm2_matches_in_logits_greedy_text_and_export(tmp_path):
    model, peer = jr.load(tiny.SMOL, **ONE), loaded(tiny.SMOL)
    chat = [{"role": "user", "content": "Natalia sold 48 clips in April and half as many in May. How many in all?"}]
    prompt = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    ids = np.array((prompt * 5)[:256])
    assert np.abs(ours(model, ids) - theirs(peer, ids)).max() < 1e-3

    greedy = peer.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)[0, len(prompt) :]
    assert jr.generate(model, chat[0]["content"], max_new_tokens=16) == model.tokenizer.decode(greedy)

    changed = model.replace(params=jax.tree.map(lambda w: w * 1.001, model.params))  # which bfloat16 would round away
    changed.save(tmp_path / "export")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert exported.dtype == torch.float32
    assert np.abs(ours(changed, ids) - theirs(exported, ids)).max() < 1e-3


def test_the_published_gpt2_matches_though_its_names_have_no_prefix():
    model, name = jr.load("openai-community/gpt2", **ONE), "openai-community/gpt2"
    ids = np.array(model.tokenizer.encode("The film was long, but the last half hour made up for it."))
    assert np.abs(ours(model, ids) - theirs(loaded(name), ids)).max() < 1e-3
