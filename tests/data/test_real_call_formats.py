"""Under each family's real chat template, as TRL carries it, an episode reads back the turns that SFT trains on."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
from chats import MARKER, byte_tokenizer, examples_of, scripted_episode, trained_texts

from jaxrl_llm.kernels import Origin
from jaxrl_llm.rewards.response_text import answer_part, thinking_part
from jaxrl_llm.rollouts.actor import responses_as_read

pytestmark = pytest.mark.parity
TRL = importlib.util.find_spec("trl")
if TRL is None:
    pytest.skip("TRL is not installed: run `make parity`", allow_module_level=True)

# Each pattern of template names has the stop tokens that the family's checkpoints list.
STOPS = {
    r"deepseekv3(_v[2456])?|deepseekv4.*": ["<\uff5cend▁of▁sentence\uff5c>"],
    r"gemma4.*": ["<eos>", "<turn|>", "<|tool_response>"],
    r"glm.*": ["<eos>", "<|user|>", "<|observation|>"],
    r"gptoss": ["<|return|>", "<eos>", "<|call|>"],
    r"llama3_[12]": ["<|eot_id|>"],
    r"mistral_(medium|large).*": ["<eos>"],
    r"olmo3_instruct.*": ["<|im_end|>", "<eos>"],
    r"qwen(2_5|3|3_5_think|3_5_nothink|3_6|3_coder_next)": ["<|im_end|>"],
}
FOLDER = Path(TRL.origin).parent / "chat_templates"
TEMPLATES = {
    path.stem: (path, stops)
    for path in sorted(FOLDER.glob("*.jinja"))
    for pattern, stops in STOPS.items()
    if re.fullmatch(pattern, path.stem) and not path.stem.endswith("_training")
}
ONE_CALL = ("gptoss", "llama")  # These formats allow one call in a turn.
THINKING = {"enable_thinking": True, "thinking": True}
CALLS = [
    (
        "note",
        {
            "text": "Zoë said: \"雨, {a: [1]}\"\n\n  x = f('\\n') < 2",
            "code": "007",
            "times": -3,
            "share": 0.25,
            "urgent": False,
            "more": {"größe": [1, None, True, "a,b"], "empty": {}},
        },
    ),
    ("clock", {}),
    ("note", {"text": "", "code": "true"}),
]
RESULTS = ["noted 007", "noon ☀", "noted true"]


def note(text: str, code: str, times: int = 1, share: float = 1, urgent: bool = True, more: dict | None = None) -> str:
    """Write a note.

    Args:
        text: What.
        code: Its label.
        times: How often.
        share: How much.
        urgent: Whether to hurry.
        more: Anything else.
    """
    return f"noted {code}"


def clock() -> str:
    """Tell the time."""
    return "noon ☀"


def family(name):
    """A tokenizer in which every marker of the template is a special token, and the family's stop ids."""
    path, stops = TEMPLATES[name]
    template = path.read_text("utf-8")
    tokenizer = byte_tokenizer(template, sorted({*MARKER.findall(template), *stops}))
    return tokenizer, tuple(tokenizer.convert_tokens_to_ids(stops))


def exchange(count, arguments_as=dict, ids=False):
    """A question, a turn with the first `count` calls, and their results."""
    calls = []
    results = []
    for number, (name, arguments) in enumerate(CALLS[:count]):
        calls.append({"type": "function", "function": {"name": name, "arguments": arguments_as(arguments)}})
        results.append({"role": "tool", "content": RESULTS[number]})
        if ids:
            calls[-1]["id"] = f"call0000{number}"
            results[-1] |= {"name": name, "tool_call_id": f"call0000{number}"}
    return [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def sft_turns(tokenizer, stops, messages, **template_args):
    row = {"messages": messages, "tools": [note, clock]}
    return trained_texts(tokenizer, examples_of(tokenizer, [row], stops=stops, template_args=template_args)[0])


def inserted_text(tokenizer, batch):
    return tokenizer.decode(batch.tokens[0, 0][batch.origin[0, 0] == Origin.INSERTED])


def test_every_family_has_a_template():
    assert {tuple(stops) for _, stops in TEMPLATES.values()} == set(map(tuple, STOPS.values()))


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_episode_runs_the_calls_that_sft_trains_on_and_gets_the_templates_results(name):
    tokenizer, stops = family(name)
    count = 1 if name.startswith(ONE_CALL) else len(CALLS)
    messages = [*exchange(count), {"role": "assistant", "content": "Done."}]
    (prompt, calling), (next_prompt, answer) = sft_turns(tokenizer, stops, messages)

    batch, _ = scripted_episode(tokenizer, [calling, answer], [note, clock], stops)
    calls = batch.episodes[0][0].calls
    assert [call.result for call in calls] == RESULTS[:count]
    assert json.dumps([call[:2] for call in calls], sort_keys=True) == json.dumps(CALLS[:count], sort_keys=True)
    assert tokenizer.decode(batch.examples[0].ids) == prompt
    assert answer_part(responses_as_read(tokenizer, batch)[0][0]) == "Done."

    arguments_as = (lambda value: json.dumps(value, ensure_ascii=False)) if "deepseekv3" in name else dict
    expected = tokenizer.apply_chat_template(
        exchange(count, arguments_as, ids=True), tools=[note, clock], tokenize=False, add_generation_prompt=True
    )
    inserted = inserted_text(tokenizer, batch)
    before = expected.removesuffix(inserted)
    assert all(result in inserted for result in RESULTS[:count])
    assert expected.endswith(inserted)
    assert next_prompt.endswith(inserted)
    assert name.startswith("olmo") or before.endswith(calling[-10:])  # Olmo ends the last turn with another token.
    assert before.endswith(tuple(TEMPLATES[name][1]))
    assert tokenizer.decode(tokenizer.encode(calling)[:-1])[-40:] in before


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name.startswith(("gemma", "glm", "gptoss", "mistral"))])
def test_thinking_is_trained_in_the_familys_syntax_and_is_neither_a_call_nor_an_answer(name):
    tokenizer, stops = family(name)
    thought = 'Maybe {"name": "clock", "arguments": {}}.'
    question, calling, result = exchange(1)
    messages = [question, calling | {"reasoning_content": thought}, result]
    messages.append({"role": "assistant", "content": "Done.", "reasoning_content": thought})
    turns = [text for _, text in sft_turns(tokenizer, stops, messages, **THINKING)]
    assert name.startswith("glm") or "think>" not in "".join(turns)

    batch, _ = scripted_episode(tokenizer, turns, [note, clock], stops, **THINKING)
    ((response,),) = responses_as_read(tokenizer, batch)
    assert [call.result for call in batch.episodes[0][0].calls] == RESULTS[:1]
    assert (thinking_part(response), answer_part(response)) == (thought, "Done.")


@pytest.mark.parametrize("name", ["deepseekv3_v2", "gemma4_v10", "glm4moe", "gptoss", "olmo3_instruct"])
def test_a_call_that_is_cut_short_gets_an_error_as_its_result(name):
    tokenizer, stops = family(name)
    messages = [*exchange(1), {"role": "assistant", "content": "Done."}]
    (_, calling), (_, answer) = sft_turns(tokenizer, stops, messages)
    stop = tokenizer.decode(tokenizer.encode(calling)[-1:])
    batch, _ = scripted_episode(tokenizer, [calling.partition("007")[0], stop, answer], [note, clock], stops)
    assert [call.failed for call in batch.episodes[0][0].calls] == [True]
    assert "Error: write a call as" in inserted_text(tokenizer, batch)


@pytest.mark.parametrize(
    ("name", "written", "opening"),
    [
        ("glm4moe", "<tool_call>clock</tool_call><|user|>", "<|observation|>\n<tool_response>"),
        ("gemma4_v10", "<|tool_call>call:clock{}<tool_call|><turn|>", "<|tool_response>response:clock"),
        ("olmo3_instruct", "<function_calls>clock()</function_calls><eos>", "\n<|im_start|>environment"),
    ],
)
def test_a_result_keeps_its_opening_token_after_another_stop_token(name, written, opening):
    tokenizer, stops = family(name)
    batch, _ = scripted_episode(tokenizer, [written, "Done.<eos>"], [clock], stops)
    assert inserted_text(tokenizer, batch).startswith(opening)


def test_phi_4_mini_gets_its_tools_and_calls_between_its_own_tokens():
    specials = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>", "<|tool|>", "<|tool_call|>", "<|/tool_call|>"]
    tokenizer = byte_tokenizer((FOLDER / "phi4_mini.jinja").read_text("utf-8"), specials)
    stops = tuple(tokenizer.convert_tokens_to_ids(["<|end|>", "<eos>"]))
    messages = [*exchange(3), {"role": "assistant", "content": "Done."}]
    (prompt, calling), (next_prompt, answer) = sft_turns(tokenizer, stops, messages)
    offered = re.fullmatch(r"<\|system\|><\|tool\|>(.*)<\|/tool\|><\|end\|><\|user\|>Well\?.*", prompt)
    listed = re.fullmatch(r"<\|tool_call\|>(.*)<\|/tool_call\|><\|end\|>", calling)
    assert [tool["name"] for tool in json.loads(offered[1])] == ["note", "clock"]
    assert json.loads(listed[1]) == [{"name": name, "arguments": arguments} for name, arguments in CALLS]

    batch, _ = scripted_episode(tokenizer, [calling, answer], [note, clock], stops)
    assert [call[:2] for call in batch.episodes[0][0].calls] == CALLS
    assert prompt + calling + inserted_text(tokenizer, batch) == next_prompt
