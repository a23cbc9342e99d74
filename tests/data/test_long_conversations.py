"""Rendering a long conversation in windows gives the tokens of rendering every turn whole, with linear work."""

import pytest
from chats import CHATML, byte_tokenizer, examples_of, trained_texts, turns

from jaxrl_llm.data.template_adaptation import Template

TURN = "<|im_start|>{{ m.role }}\nCONTENT<|im_end|>\n"
OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def template(content):
    return "{% for m in messages %}" + TURN.replace("CONTENT", content) + "{% endfor %}" + OPENING


TEMPLATES = {
    "appends": CHATML,
    "drops earlier reasoning": template("{{ m.content if loop.last else m.content.split('</think>')[-1] }}"),
    "numbers its turns": template("{{ loop.index if m.role == 'user' }}{{ m.content }}"),
}


def conversation(count):
    exchanges = [(f"ask {number}", f"<think>why {number}</think>say {number}") for number in range(count)]
    return turns(*(text for exchange in exchanges for text in exchange))


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_turn_of_a_long_conversation_follows_its_own_prompt(name):
    tokenizer = byte_tokenizer(TEMPLATES[name])
    messages = conversation(35)
    expected = [
        (
            tokenizer.apply_chat_template(messages[:turn], tokenize=False, add_generation_prompt=True),
            messages[turn]["content"] + "<|im_end|>",
        )
        for turn in range(1, len(messages), 2)
    ]
    assert trained_texts(tokenizer, examples_of(tokenizer, [{"messages": messages}])[0]) == expected


@pytest.mark.parametrize("name", ["appends", "drops earlier reasoning"])
def test_the_messages_rendered_grow_linearly_with_the_turns(name, monkeypatch):
    tokenizer = byte_tokenizer(TEMPLATES[name])
    rendered = []
    render = Template._render
    monkeypatch.setattr(
        Template, "_render", lambda self, *args, **keys: rendered.append(len(args[0])) or render(self, *args, **keys)
    )

    def work(count):
        rendered.clear()
        examples_of(tokenizer, [{"messages": conversation(count)}])
        return sum(rendered)

    assert work(256) < 4.5 * work(64)  # Rendering every turn whole would take 16 times as much.
