"""Calls in each family's format, spelled out here: what is read from them, and what a broken call gets."""

import json
import random
import time

import pytest
from chats import MARKER, byte_tokenizer, examples_of, scripted_episode, trained_texts

from jaxrl_llm.data.json_scanning import object_at
from jaxrl_llm.environments import ToolCalls
from jaxrl_llm.kernels import Origin
from jaxrl_llm.rollouts.tool_calls import read_calls

pytestmark = pytest.mark.quick


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "▁")


ARGUMENTS = '{"text": "é\\n", "times": 2}'
WRITTEN = {
    "mistral": f"[TOOL_CALLS]echo[ARGS]{ARGUMENTS}",
    "mistral with an id": f"[TOOL_CALLS]echo[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}",
    "mistral's list": f'[TOOL_CALLS][{{"name": "echo", "arguments": {ARGUMENTS}}}]',
    "granite": f'<|tool_call|>[{{"name": "echo", "arguments": {ARGUMENTS}}}]',
    "glm": (
        "<tool_call>echo\n<arg_key>text</arg_key>\n<arg_value>é\n</arg_value>\n"
        "<arg_key>times</arg_key>\n<arg_value>2</arg_value>\n</tool_call>"
    ),
    "olmo": '<function_calls>echo(text="é\\n", times=2)</function_calls>',
    "deepseek v3": deepseek(f"<|tool_call_begin|>function<|tool_sep|>echo\n```json\n{ARGUMENTS}\n```<|tool_call_end|>"),
    "deepseek v3.1": deepseek(f"<|tool_call_begin|>echo<|tool_sep|>{ARGUMENTS}<|tool_call_end|>"),
    "deepseek v3.2": deepseek(
        '<|DSML|invoke name="echo">\n<|DSML|parameter name="text" string="true">é\n</|DSML|parameter>\n'
        '<|DSML|parameter name="times" string="false">2</|DSML|parameter>\n</|DSML|invoke>'
    ),
    "gemma": '<|tool_call>call:echo{text:<|"|>é\n<|"|>,times:2}<tool_call|>',
    "harmony": f"<|channel|>commentary to=functions.echo <|constrain|>json<|message|>{ARGUMENTS}",
    "harmony's template": f" to=functions.echo<|channel|>commentary json<|message|>{ARGUMENTS}",
    "harmony's analysis channel": f"<|channel|>analysis to=functions.echo code<|message|>{ARGUMENTS}",
}


def echo(text: str, times: int = 1) -> str:
    """Repeat a text.

    Args:
        text: What.
        times: How often.
    """
    return text * times


def results(action):
    return [call.result for call in ToolCalls([echo]).step(action).calls]


@pytest.mark.parametrize("name", WRITTEN)
def test_a_call_is_run_unless_it_is_inside_thinking(name):
    written = WRITTEN[name]
    assert results(written) == ["é\né\n"]
    for opening, closing in [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought\n", "<channel|>")]:
        if "harmony" not in name:
            assert results(f"{opening}{written}") == []
            assert results(f"{opening}{written}{closing}{written}") == ["é\né\n"]


@pytest.mark.parametrize("name", WRITTEN)
def test_a_call_that_is_cut_inside_its_arguments_is_an_error(name):
    written = WRITTEN[name]
    for end in range(written.index("text"), written.rindex("2") + 2):
        (result,) = results(written[:end])
        assert result.startswith("Error: write a call as")


@pytest.mark.parametrize("name", ["mistral", "glm", "olmo", "deepseek v3", "deepseek v3.2", "gemma", "harmony"])
def test_the_error_shows_the_format_that_the_policy_tried(name):
    (result,) = results(WRITTEN[name].partition("times")[0])
    assert MARKER.findall(result)[:1] == MARKER.findall(WRITTEN[name])[:1]
    assert '"arguments"' not in result


def test_a_broken_call_does_not_hide_the_next_call():
    broken, whole = results('[TOOL_CALLS]echo[ARGS]{"text": }' + WRITTEN["mistral"])
    assert broken.startswith("Error:")
    assert whole == "é\né\n"


@pytest.mark.parametrize("name", WRITTEN)
def test_an_argument_may_spell_a_call_in_another_format(name):
    text = WRITTEN[name]
    assert results(json.dumps({"name": "echo", "arguments": {"text": text}}, ensure_ascii=False))[0] == text
    assert results(f"<function=echo><parameter=text>{text}</parameter></function>")[0] == text
    assert results(f"[TOOL_CALLS]echo[ARGS]{json.dumps({'text': text}, ensure_ascii=False)}") == [text]


def test_a_bare_name_between_tags_is_a_call_only_if_it_names_a_tool_and_no_call_is_in_json():
    assert read_calls("<tool_call>f</tool_call>", ["f"]) == [("f", {})]
    assert read_calls("<tool_call>so</tool_call>", ["f"]) == [None]
    assert read_calls('<tool_call>f</tool_call>{"name": "g", "arguments": {}}', ["f"]) == [("g", {})]


def test_olmos_arguments_may_be_python_literals_but_are_never_evaluated():
    written = """<function_calls>f(a='it\\'s "x"', b=[True, None,], c={'d': -1e3})\ng()</function_calls>"""
    assert read_calls(written, []) == [("f", {"a": 'it\'s "x"', "b": [True, None], "c": {"d": -1000}}), ("g", {})]
    for arguments in ("a=1+1", "a=len('x')", "a=b", "1", "a=1 2"):
        assert read_calls(f"<function_calls>f({arguments})</function_calls>", []) == [None]


def test_no_mixture_of_the_formats_pieces_raises():
    rng = random.Random(0)
    texts = list(WRITTEN.values())
    environment = ToolCalls([echo])
    for _ in range(3000):
        pieces = [text[rng.choice([0, rng.randrange(len(text))]) :][: rng.randrange(200)] for text in texts]
        step = environment.step("".join(rng.sample(pieces, 3)))
        assert len(step.observation or ()) == len(step.calls)


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        ("", '{"'),
        ("", '{"a":'),
        ("", "{}<function=f></function>"),
        ("", "[TOOL_CALLS]f[ARGS]{"),
        ("", "<tool_call>f<arg_key>a</arg_key><arg_value>"),
        ("", "<function_calls>f(a=["),
        ("", '<|tool_call>call:f{a:<|"|>'),
        ("", "to=a "),
        ("<|tool_call>call:f{", "a "),
        ("<function_calls>f(a=", "["),
        ("[TOOL_CALLS]", " "),
    ],
)
def test_reading_takes_linear_time(start, repeated):
    def seconds(characters):
        text = start + repeated * (characters // len(repeated))
        before = time.process_time()
        read_calls(text, ["f"])
        return time.process_time() - before

    assert seconds(160_000) < 40 * seconds(10_000) + 0.2  # Quadratic time would take 256 times as long.


def test_an_object_is_read_wherever_a_window_ends():
    for padding in range(200, 540):
        value = {"a": "x" * padding, "b": [False, -1.5e-7, "😀", None, float("-inf")]}
        text = json.dumps(value)
        assert object_at(f"? {text} }}", 2) == (value, 2 + len(text))


# This template prints ids and takes thinking as a part of the content, as some of Mistral's templates do.
WITH_IDS = (
    "{{ tools | tojson }}{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}[RESULT]{{ m.tool_call_id + '=' + m.content }}{% else %}"
    "{% if m.content is string %}{{ m.content }}{% else %}[THINK]{{ m.content[0].thinking }}[/THINK]"
    "{{ m.content[1].text }}{% endif %}{% for c in m.tool_calls or [] %}"
    "[TOOL_CALLS]{{ c.function.name + '[CALL_ID]' + c.id }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}<eos>"
    "{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("written", "call_id"),
    [
        (WRITTEN["mistral with an id"], "a1b2c3d4e"),
        (WRITTEN["mistral's list"].replace('"name"', '"id": "a1b2c3d4e", "name"'), "a1b2c3d4e"),
        (WRITTEN["mistral with an id"].replace("a1b2c3d4e", "short"), "call00000"),
    ],
)
def test_a_result_repeats_the_id_that_the_policy_gave_its_call(written, call_id):
    tokenizer = byte_tokenizer(WITH_IDS, sorted(set(MARKER.findall(WITH_IDS))))
    batch, _ = scripted_episode(tokenizer, [written, "<eos>So.<eos>"], [echo])
    assert tokenizer.decode(batch.tokens[0, 0][batch.origin[0, 0] == Origin.INSERTED]) == f"[RESULT]{call_id}=é\né\n"


def test_sft_gives_a_template_the_ids_and_the_parts_that_it_needs():
    tokenizer = byte_tokenizer(WITH_IDS, sorted(set(MARKER.findall(WITH_IDS))))
    messages = [
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "tool_calls": [{"name": "f"}, {"name": "g"}]},
        {"role": "tool", "content": "1"},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "3", "reasoning_content": "Add."},
    ]
    (example,) = examples_of(tokenizer, [{"messages": messages, "tools": [echo]}])
    (_, calling), (prompt, answer) = trained_texts(tokenizer, example)
    assert calling == "[TOOL_CALLS]f[CALL_ID]call00000[ARGS]{}[TOOL_CALLS]g[CALL_ID]call00001[ARGS]{}<eos>"
    assert prompt.endswith("[RESULT]call00000=1[RESULT]call00001=2")
    assert answer == "[THINK]Add.[/THINK]3<eos>"


def test_sft_writes_calls_after_granites_token_if_the_template_writes_none():
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<eos>{% endfor %}"
    template += "{{ 'assistant:' if add_generation_prompt }}"
    tokenizer = byte_tokenizer(template, ["<|tool_call|>"])
    messages = [{"role": "user", "content": "Well?"}, {"role": "assistant", "tool_calls": [{"name": "f"}]}]
    ((_, calling),) = trained_texts(tokenizer, examples_of(tokenizer, [{"messages": messages}])[0])
    assert calling == '<|tool_call|>[{"name": "f", "arguments": {}}]<eos>'
