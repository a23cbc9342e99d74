import jax
import numpy as np
import pytest
import tiny

import jaxrl_llm as jr

pytestmark = pytest.mark.parity
torch = pytest.importorskip("torch", reason="the parity extra is not installed")
transformers = pytest.importorskip("transformers")
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 256}


def ours(model, ids):
    @jax.jit
    def logits(params):
        positions = np.arange(len(ids))[None]
        hidden, _ = model.decoder.hidden(params, np.array([ids]), positions, np.full_like(positions, len(ids)))
        return model.decoder.logits(params, hidden)[0]

    return np.asarray(logits(model.params))


def theirs(name, ids):
    with torch.no_grad():
        peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return peer(torch.tensor([ids])).logits[0].numpy()


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}, "head_dim": 16},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    ],
)
def test_logits_match_at_long_positions_and_survive_export(settings, tmp_path):
    torch.manual_seed(0)
    shape = {
        key: value for key, value in tiny.CONFIG.items() if key.endswith(("size", "heads", "layers", "embeddings"))
    }
    peer = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape | {"tie_word_embeddings": False} | settings))
    for parameter in peer.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    peer.to(torch.bfloat16).save_pretrained(tmp_path, max_shard_size="20KB")
    tiny.write_tokenizer(tmp_path)
    model, ids = jr.load(tmp_path, mesh={"fsdp": 1}), np.random.default_rng(0).integers(0, 48, 1024).tolist()
    expected = theirs(tmp_path, ids)
    np.testing.assert_allclose(ours(model, ids), expected, atol=3e-4)
    model.save(tmp_path / "export")
    np.testing.assert_array_equal(theirs(tmp_path / "export", ids), expected)


def test_smollm2_matches_in_logits_greedy_text_and_export(tmp_path):
    model = jr.load(tiny.SMOL, mesh={"fsdp": 1})
    chat = [{"role": "user", "content": "Natalia sold 48 clips in April and half as many in May. How many in all?"}]
    prompt = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    ids = (prompt * 5)[:256]
    assert np.abs(ours(model, ids) - theirs(tiny.SMOL, ids)).max() < 1e-3

    peer = transformers.AutoModelForCausalLM.from_pretrained(tiny.SMOL, dtype=torch.float32)
    greedy = peer.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)[0, len(prompt) :]
    assert jr.generate(model, chat[0]["content"], max_new_tokens=16) == model.tokenizer.decode(greedy)

    changed = model.replace(params=jax.tree.map(lambda w: w * 1.001, model.params))  # which bfloat16 would round away
    changed.save(tmp_path / "export")
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export").dtype == torch.float32
    assert np.abs(ours(changed, ids) - theirs(tmp_path / "export", ids)).max() < 1e-3
