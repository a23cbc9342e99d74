"""Each trained turn follows the prompt that generation would see, under the chat templates of TRL and Axolotl."""

import importlib.util
import random
import re
import sys
from pathlib import Path

import pytest
from chats import MARKER, byte_tokenizer, examples_of, trained_texts

import jaxrl_llm as jr
from jaxrl_llm.data import turn_passages

pytestmark = pytest.mark.parity
AXOLOTL = Path(sys.prefix, "axolotl/axolotl/utils/chat_templates/templates")
TRL = importlib.util.find_spec("trl")
if TRL is None or not AXOLOTL.is_dir():
    pytest.skip("TRL or Axolotl is not installed: run `make parity`", allow_module_level=True)

OF_TRL = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja"))
TEMPLATES = {f"trl {path.stem}": path for path in OF_TRL if not path.stem.endswith("_training")}
TEMPLATES |= {f"axolotl {path.stem}": path for path in sorted(AXOLOTL.glob("*.jinja"))}
NEED_PARTS = {"trl idefics2", "trl idefics3", "trl smolvlm", "trl llava_next"}  # They show text only in content parts.
WORD = re.compile(r"(?:said|thought|argued)\d+x")
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The tide's height.", "parameters": PORT}}]


def conversation(seed):
    """Every text is a word of its own. Seed 0 has no tools, reasoning or system turn."""
    rng, messages = random.Random(seed), []

    def add(role, **more):
        messages.append({"role": role, "content": f"said{len(messages)}x"} | more)

    def sometimes(chance):
        return seed and rng.random() < chance

    if sometimes(0.4):
        add(rng.choice(["system", "developer"]))
    for _ in range(rng.randint(2, 3)):
        add("user")
        if sometimes(0.3):
            function = {"name": "tide", "arguments": f'{{"port": "argued{len(messages)}x"}}'}
            add("assistant", content=None, tool_calls=[{"id": "call00001", "type": "function", "function": function}])
            add("tool", tool_call_id="call00001")
        number = len(messages)
        forms = [{"content": f"<think>\nthought{number}x\n</think>\n\nsaid{number}x"}, {"weight": 0}]
        add("assistant", **rng.choice([*forms, {"reasoning_content": f"thought{number}x"}]) if sometimes(0.4) else {})
    messages[-1].pop("weight", None)
    return {"messages": messages} | ({"tools": TOOLS} if "tool_calls" in str(messages) else {})


def rendered(tokenizer, row):
    """The trained turns behind their prompts, or the reason for a refusal."""
    try:
        return trained_texts(tokenizer, examples_of(tokenizer, [row])[0])
    except jr.ConfigError as error:
        return str(error)


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_trained_turn_is_whole_and_behind_the_prompt_of_generation(name):
    template = TEMPLATES[name].read_text("utf-8")
    tokenizer = byte_tokenizer(template, sorted(set(MARKER.findall(template))))
    for seed in range(12):
        row = conversation(seed)
        messages, runs = row["messages"], rendered(tokenizer, row)
        if isinstance(runs, str):
            assert seed
            assert re.match(r"data.train, row 1 (has turn \d+ |cannot be used. The chat template refused)", runs)
            continue
        trained = [n for n, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight", 1)]
        assert [set(WORD.findall(text)) for _, text in runs] == [set(WORD.findall(str(messages[n]))) for n in trained]
        for turn, (prompt, text) in zip(trained, runs, strict=True):
            before = messages[:turn]
            assert {word for word in WORD.findall(str(before)) if "thought" not in word} <= set(WORD.findall(prompt))
            assert '\\"port\\"' not in text
            if "tools" not in row and not re.search("developer|reasoning_content", str(before)):
                if name in NEED_PARTS:
                    before = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in before]
                assert prompt == tokenizer.apply_chat_template(before, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_long_conversation_rendered_in_windows_has_the_tokens_of_one_rendered_whole(name, monkeypatch):
    template = TEMPLATES[name].read_text("utf-8")
    tokenizer = byte_tokenizer(template, sorted(set(MARKER.findall(template))))
    for seeds in ([0] * 4, [1, 2, 3, 4]):
        parts = [conversation(seed)["messages"] for seed in seeds]
        messages = [message for part in parts for message in part if message["role"] not in ("system", "developer")]
        row = {"messages": messages} | ({"tools": TOOLS} if "tool_calls" in str(messages) else {})
        monkeypatch.setattr(turn_passages, "_WINDOW_TURNS", 2)
        in_windows = rendered(tokenizer, row)
        monkeypatch.setattr(turn_passages, "_WINDOW_TURNS", 100)
        assert in_windows == rendered(tokenizer, row)
