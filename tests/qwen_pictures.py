"""A tiny Qwen2.5-VL checkpoint that is written without PyTorch."""

import json

import numpy as np
import qwen_vision_models as qwen
import tiny
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

VISION = {"depth": 2, "hidden_size": 24, "intermediate_size": 20, "num_heads": 2, "out_hidden_size": 32}
VISION |= {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}


def write_model(folder):
    vocab = len(tiny.VOCAB) + len(qwen.SPECIAL)
    rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [1, 2, 1]}
    tiny.write_family(folder, "qwen2_5_vl_text", vocab_size=vocab, tie_word_embeddings=False, rope_parameters=rope)
    save_file(load_file(folder / "model.safetensors") | _tower(), folder / "model.safetensors", {"format": "pt"})
    config = {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "model_type": "qwen2_5_vl",
        "tie_word_embeddings": False,
        "text_config": json.loads((folder / "config.json").read_text()),
        "vision_config": VISION,
    }
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    files = {
        "config.json": config | qwen.TOKEN_IDS,
        "preprocessor_config.json": qwen.PROCESSOR,
        "tokenizer_config.json": settings | {"chat_template": qwen.TEMPLATE},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(qwen.SPECIAL.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def _tower():
    shapes = {"patch_embed.proj.weight": (24, 3, 2, 4, 4), "merger.ln_q.weight": (24,)}
    modules = {"merger.mlp.0": (96, 96), "merger.mlp.2": (32, 96)}
    layer = {"attn.qkv": (72, 24), "attn.proj": (24, 24)}
    layer |= {"mlp.gate_proj": (20, 24), "mlp.up_proj": (20, 24), "mlp.down_proj": (24, 20)}
    for number in range(2):
        shapes |= {f"blocks.{number}.{norm}.weight": (24,) for norm in ("norm1", "norm2")}
        modules |= {f"blocks.{number}.{name}": shape for name, shape in layer.items()}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = np.random.default_rng(0)
    return {f"visual.{name}": random.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
