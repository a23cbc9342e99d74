"""A tiny random Gemma 3 checkpoint with a vision tower and a processor. Writing it needs no PyTorch."""

import json

import numpy as np
import pictures
import tiny
from safetensors.numpy import load_file, save_file

# As in Gemma's own tokenizer, a run of line breaks is one token.
BREAKS = ["\n\n", "\n\n\n", "\n\n\n\n"]
TAGS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
TEMPLATE = (
    "<s>{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<user>' }}{{ '\\n' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)
IMAGE_TOKENS = 9
WINDOW = 6  # It is smaller than an image, so that it hides some of an image's earlier tokens but none of its later.
# Six patches on a side, and two pixels that no patch covers.
VISION = pictures.VISION | {"model_type": "siglip_vision_model", "image_size": 26, "vision_use_head": False}
PROCESSOR = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 26, "width": 26}}
PROCESSOR |= {"image_mean": [0.4, 0.5, 0.6], "do_pan_and_scan": None, "pan_and_scan_min_crop_size": None}
# The names of the language model and of the encoder, as published and as transformers 5 holds them.
NAMES = {
    "published": ("language_model.model.", "vision_tower.vision_model.", ""),
    "nested": ("model.language_model.", "model.vision_tower.vision_model.", "model."),
    "flat": ("model.language_model.", "model.vision_tower.", "model."),
}


def write(folder, names="published", text=None, **changes):
    """Save a checkpoint with one sliding layer and one full layer. `text` and `changes` alter its two configs."""
    first_tag = len(tiny.VOCAB) + len(BREAKS)
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
    sizes = {"vocab_size": first_tag + len(TAGS), "query_pre_attn_scalar": 6}
    tiny.write_family(folder, "gemma3_text", **layers | sizes | (text or {}))
    body, encoder, outer = NAMES[names]
    stored = load_file(folder / "model.safetensors")
    tensors = {name.replace("model.", body): tensor for name, tensor in stored.items()}
    save_file(tensors | _tower(encoder, outer), folder / "model.safetensors", {"format": "pt"})
    config = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "mm_tokens_per_image": IMAGE_TOKENS,
        "text_config": json.loads((folder / "config.json").read_text()),
        "vision_config": VISION,
    }
    config |= {f"{name}_index": first_tag + number for number, name in enumerate(TAGS)}
    tokenizer_config = json.loads((folder / "tokenizer_config.json").read_text())
    files = {
        "config.json": config | changes,
        "preprocessor_config.json": PROCESSOR,
        "processor_config.json": {"image_seq_length": IMAGE_TOKENS, "processor_class": "Gemma3Processor"},
        "tokenizer_config.json": tokenizer_config | {"chat_template": TEMPLATE, "extra_special_tokens": TAGS},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))

    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(BREAKS)
    tokenizer.add_special_tokens(list(TAGS.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def _tower(encoder, outer):
    modules = {"embeddings.patch_embedding": (12, 3, 4, 4), "post_layernorm": (12,)}
    layer = {f"self_attn.{name}_proj": (12, 12) for name in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (12,), "layer_norm2": (12,), "mlp.fc1": (20, 12), "mlp.fc2": (12, 20)}
    modules |= {f"encoder.layers.{number}.{name}": shape for number in range(2) for name, shape in layer.items()}
    shapes = {
        f"{encoder}embeddings.position_embedding.weight": (36, 12),
        f"{outer}multi_modal_projector.mm_soft_emb_norm.weight": (12,),
        f"{outer}multi_modal_projector.mm_input_projection_weight": (12, 32),
    }
    for name, shape in modules.items():
        shapes |= {f"{encoder}{name}.weight": shape, f"{encoder}{name}.bias": shape[:1]}
    random = np.random.default_rng(0)
    tensors = {name: random.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    tensors[f"{encoder}post_layernorm.weight"] += 1  # Otherwise the bias would make all the tokens of an image alike.
    return tensors
