"""Random pictures, and a tiny Idefics3 or SmolVLM checkpoint that sees them. Neither needs PyTorch."""

import io
import json

import numpy as np
import PIL.Image
import tiny
from safetensors.numpy import load_file, save_file

TAGS = ["<image>", "<fake_token_around_image>", "<global-img>"]
TAGS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
TEMPLATE = (
    "<s>{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<user>' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)
VISION = {"hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 4, "layer_norm_eps": 1e-3}
# A tile has 16 pixels and 2 tokens on a side. An image has up to 2 tiles on a side, and one more for the whole.
PROCESSOR = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}, "image_mean": [0.4, 0.5, 0.6]}


def picture(seed, width=20, height=20):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def asking(*parts):
    """Return a conversation of one user turn, whose parts are the given texts and images."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": content}]


def write_model(folder, model_type="idefics3", seed=0, template=TEMPLATE):
    vocab = len(tiny.VOCAB) + len(TAGS)
    tiny.write_family(folder, "llama", vocab_size=vocab, tie_word_embeddings=False)
    text = load_file(folder / "model.safetensors")
    tensors = {name.replace("model.", "model.text_model."): tensor for name, tensor in text.items()}
    save_file(tensors | _tower(seed), folder / "model.safetensors", {"format": "pt"})
    prefix = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}[model_type]
    config = {
        "architectures": [f"{prefix}ForConditionalGeneration"],
        "model_type": model_type,
        "image_token_id": len(tiny.VOCAB),
        "pad_token_id": 0,
        "scale_factor": 2,
        "tie_word_embeddings": False,
        "text_config": json.loads((folder / "config.json").read_text()),
        "vision_config": VISION,
    }
    files = {
        "config.json": config,
        "preprocessor_config.json": PROCESSOR | {"image_processor_type": f"{prefix}ImageProcessor"},
        "processor_config.json": {"image_seq_len": 4, "processor_class": f"{prefix}Processor"},
        "tokenizer_config.json": json.loads((folder / "tokenizer_config.json").read_text()),
    }
    files["tokenizer_config.json"]["chat_template"] = template
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))

    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def _tower(seed):
    modules = {"embeddings.patch_embedding": (12, 3, 4, 4), "post_layernorm": (12,)}
    layer = {f"self_attn.{name}_proj": (12, 12) for name in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (12,), "layer_norm2": (12,), "mlp.fc1": (20, 12), "mlp.fc2": (12, 20)}
    modules |= {f"encoder.layers.{number}.{name}": shape for number in range(2) for name, shape in layer.items()}
    shapes = {"vision_model.embeddings.position_embedding.weight": (16, 12)}
    shapes["connector.modality_projection.proj.weight"] = (32, 48)
    for name, shape in modules.items():
        shapes |= {f"vision_model.{name}.weight": shape, f"vision_model.{name}.bias": shape[:1]}
    random = np.random.default_rng(seed)
    return {f"model.{name}": random.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
