"""Tiny random Qwen checkpoints with vision towers, written by transformers, and the inputs that transformers makes."""

import copy
import json

import tiny

MODEL_TYPES = ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe")
SPECIAL = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
TOKEN_IDS = {key: len(tiny.VOCAB) + number for number, key in enumerate(SPECIAL)}
TEMPLATE = (
    "<s>{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<user>' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)
TOKEN_SIDE = 8  # In pixels.
PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 4,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "min_pixels": 4 * TOKEN_SIDE**2,
    "max_pixels": 24 * TOKEN_SIDE**2,
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.2, 0.4],
}

_TEXT = {key: value for key, value in tiny.CONFIG.items() if key.endswith(("size", "heads", "embeddings", "token_id"))}
_TEXT |= {"vocab_size": 56, "num_hidden_layers": 3, "rms_norm_eps": 1e-4}
_ROPE = {"rope_type": "default", "rope_theta": 50.0}
_HYBRID_ROPE = {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.75, "mrope_section": [3, 2, 1]}}
_TEXTS = {
    "qwen2_5_vl": {"rope_parameters": _ROPE | {"mrope_section": [1, 2, 1]}},
    "qwen3_vl": {"head_dim": 16, "rope_parameters": _ROPE | {"mrope_section": [5, 2, 1], "mrope_interleaved": True}},
    "qwen3_5": tiny.TWO_LAYER_HYBRID | _HYBRID_ROPE,
    "qwen3_5_moe": tiny.HYBRID_EXPERTS | _HYBRID_ROPE,
}
_VISION = {"depth": 4, "hidden_size": 24, "intermediate_size": 20, "num_heads": 2, "out_hidden_size": 32}
_VISION |= {"patch_size": 4, "rope_parameters": {"rope_type": "axial", "rope_theta": 30.0}}
_VISIONS = {
    "qwen2_5_vl": {"window_size": 2 * TOKEN_SIDE, "fullatt_block_indexes": [1]},
    "qwen3_vl": {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 2]},
    "qwen3_5": {"num_position_embeddings": 25},
    "qwen3_5_moe": {"num_position_embeddings": 36, "hidden_act": "gelu"},
}


def write(folder, model_type, text=None, vision=None, processor=None, **outer):
    """Save a checkpoint in float32. The other arguments change its config and its processor's settings."""
    import torch
    import transformers

    settings = {
        "text_config": _TEXT | _TEXTS[model_type] | (text or {}),
        "vision_config": _VISION | _VISIONS[model_type] | (vision or {}),
    }
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings | TOKEN_IDS | outer))
    torch.manual_seed(0)
    peer = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in peer.named_parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
        if name.endswith("A_log"):  # Some heads must remember the image until the response.
            parameter.data = torch.linspace(-7, 1, len(parameter))
    peer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR | (processor or {})))
    _write_tokenizer(folder)
    return folder


def _write_tokenizer(folder):
    from tokenizers import Tokenizer

    tiny.write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(SPECIAL.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": TEMPLATE}))


def image_processor(folder):
    import transformers

    return transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)


def torch_inputs(folder, messages, images):
    """Return the tensors that transformers' model takes for a conversation with the generation prompt.

    transformers' whole processor has a video processor, which needs torchvision. So this joins its other two parts.
    """
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    pad = SPECIAL["image_token_id"]
    first, *rest = text.split(pad)
    inputs, counts = {}, []
    if images:
        processor = image_processor(folder)
        inputs = dict(processor(images=list(images), return_tensors="pt"))
        counts = (inputs["image_grid_thw"].prod(-1) // processor.merge_size**2).tolist()
    text = first + "".join(pad * count + after for count, after in zip(counts, rest, strict=True))
    ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
    is_image = ids == TOKEN_IDS["image_token_id"]
    return inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": is_image.int()}
