"""Episodes in which a tool returns images, against transformers."""

import numpy as np
import pictures
import pytest
import qwen_vision_models as qwen
from agent_harnesses import watched
from looking import Looking, look
from pictures import picture

from jaxrl_llm.kernels import Origin

pytestmark = pytest.mark.parity
torch = pytest.importorskip("torch", reason="the parity extra is not installed")
transformers = pytest.importorskip("transformers")


def their_inputs(folder, messages, images):
    if transformers.AutoConfig.from_pretrained(folder).model_type.startswith("qwen"):
        return qwen.torch_inputs(folder, messages, images)
    processor = transformers.Idefics3Processor.from_pretrained(folder)
    text = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return dict(processor(text=text, images=images, add_special_tokens=False, return_tensors="pt"))


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_the_tokens_and_log_probs_after_a_tools_images_match(family, job, tmp_path):
    folder = qwen.write(tmp_path, family) if family.startswith("qwen") else pictures.write_model(tmp_path, family)
    first = picture(0, 23, 31)
    job |= {"model": str(folder), "data": [{"prompt": "what?", "image": first}], "environment": Looking}
    job |= {"episode": {"max_turns": 3, "max_turn_tokens": 2}, "batch_size": 1, "steps": 1}
    run, (batch,) = watched(job, rollout={"group_size": 4, "max_new_tokens": 128})
    assert run.metrics[0]["sampler_gap"] < 1e-4

    peer = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = batch.examples[0].ids
    compared = 0
    for g, episode in enumerate(batch.episodes[0]):
        response = batch.tokens[0, g, : batch.lengths[0, g]]
        is_sampled = batch.origin[0, g, : len(response)] == Origin.SAMPLED
        if {tokenizer.eos_token_id, peer.config.image_token_id} & set(response[is_sampled].tolist()):
            continue
        # Sampled text may be tokenised otherwise, so transformers renders each turn as "zz", and is then given our ids.
        messages = pictures.asking(first, "what?")
        for turn in episode.turns[:-1]:
            result = look(sum(map(ord, turn.text)))
            messages += [{"role": "assistant", "content": "zz"}, {"role": "tool", "content": result}]
        images = [first, *(message["content"][1]["image"] for message in messages[2::2])]
        inputs = their_inputs(folder, messages, images)
        sampled = torch.tensor(response[is_sampled])
        inputs["input_ids"][inputs["input_ids"] == tokenizer.convert_tokens_to_ids("z")] = sampled[:4]
        ids = np.concatenate([prompt, response])
        ids = np.where(ids < 0, peer.config.image_token_id, ids)
        assert inputs["input_ids"][0].tolist() == ids[:-2].tolist()

        # The logits reach the first token of the last turn, which follows all three images.
        logits = peer(**inputs).logits[0, len(prompt) - 1 :, : len(tokenizer)]
        targets = ids[len(prompt) : -1]
        expected = logits.log_softmax(-1).detach().numpy()[np.arange(len(targets)), targets]
        own = batch.sampler_logp[0, g, : len(targets)]
        np.testing.assert_allclose(own[is_sampled[:-1]], expected[is_sampled[:-1]], atol=1e-4)
        compared += 1
    assert compared
