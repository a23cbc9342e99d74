"""The stock client reads chat completions, plain and streamed, from a scripted policy."""

import json
import random

import openai
import pytest
from chats import CHATML, SPECIALS, byte_tokenizer
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion
from served import ADD, CALL, END, TOKENIZER, spelled, user

from jaxrl_llm.data.chat_templates import Chat, Renderer
from jaxrl_llm.serving.replies import ReplyReader

SUM = [("add", {"a": 1, "b": 2})]
BARE = '{"name": "add", "arguments": {"a": 1, "b": 2}}'
MALFORMED = '<tool_call>{"name": "add", "argu</tool_call>'
HARMONY = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>")
TAGGED = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n</function>"


def completed(agent, stream, **settings):
    """A completion. A stream's chunks are put together by the client's own helper."""
    if not stream:
        completion = agent.ask([user("q")], **settings)
        return ChatCompletion.model_validate(completion.to_dict())
    state = ChatCompletionStreamState()
    for chunk in agent.ask([user("q")], stream=True, stream_options={"include_usage": True}, **settings):
        state.handle_chunk(type(chunk).model_validate(chunk.to_dict()))
    return state.current_completion_snapshot


def parts(choice):
    message = choice.message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", ""), message.content or "", calls


both = pytest.mark.parametrize("stream", [False, True], ids=["plain", "stream"])


@both
@pytest.mark.parametrize(
    ("turn", "specials", "expected"),
    [
        (" Zoë 雨 🙂\n", (), ("", " Zoë 雨 🙂\n", [])),
        ("\n<think>\na < b\n</think>\n\nyes <thin", (), ("a < b", "yes <thin", [])),
        ("<think>never closed", (), ("never closed", "", [])),
        (f"Adding.\n{CALL}\n{CALL}", (), ("", "Adding.", SUM * 2)),
        (f"<think>{CALL}</think>No.", (), (CALL, "No.", [])),
        (f'\\frac{{1}}{{2}}, {{"x": 1}}:\n```json\n[{BARE}]\n```', (), ("", '\\frac{1}{2}, {"x": 1}:', SUM)),
        (f"{TAGGED}\n</tool_call>", (), ("", "", SUM)),
        (f"So {MALFORMED}", (), ("", f"So {MALFORMED}", [])),
        (CALL + MALFORMED, (), ("", CALL + MALFORMED, [])),
        ('{"name": "add", "arguments": [1]}', (), ("", '{"name": "add", "arguments": [1]}', [])),
        ('{"name": "add", "arguments": {"a": NaN}}', (), ("", '{"name": "add", "arguments": {"a": NaN}}', [])),
        (
            '[THINK]hm[/THINK]So[TOOL_CALLS]add[ARGS]{"a": 1, "b": 2}',
            ("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"),
            ("hm", "So", SUM),
        ),
        (
            "<|channel>thought\nhm<channel|><|tool_call>call:add{a:1,b:2}<tool_call|>",
            ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
            ("hm", "", SUM),
        ),
        (
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>commentary to=functions.add "
            '<|constrain|>json<|message|>{"a": 1, "b": 2}',
            HARMONY,
            ("hm", "", SUM),
        ),
        (
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>3",
            HARMONY,
            ("hm", "3", []),
        ),
    ],
)
def test_a_turn_is_read_as_reasoning_content_and_calls(served, stream, turn, specials, expected):
    agent = served.open(turn + END, tokenizer=byte_tokenizer(specials=(*SPECIALS, *specials)))
    [choice] = completed(agent, stream, tools=[ADD]).choices
    assert parts(choice) == expected
    assert choice.finish_reason == ("tool_calls" if expected[2] else "stop")
    assert len({call.id for call in choice.message.tool_calls or ()}) == len(expected[2])


def test_a_stream_never_sends_text_that_the_whole_reply_lacks():
    pieces = ["<think>", "</think>", CALL, BARE, MALFORMED, "STOP", "ST", *' \n{}["<`a雨', "```", "to=", "<tool"]
    render = Renderer(TOKENIZER, Chat(), tuple(TOKENIZER.encode(END)))
    rng = random.Random(0)
    for _ in range(400):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 7)))
        tokens = spelled(text + END)
        prompt = spelled(rng.choice(["q", "q<think>\n"]))
        reader = ReplyReader(render, prompt, ("STOP",), rng.choice([{}, {"add": {}}]))
        message = reader.finished(tokens).message
        for count in range(1, len(tokens)):
            reasoning, content = reader.so_far(tokens[:count])
            assert message.get("reasoning_content", "").startswith(reasoning), (text, count)
            assert message["content"].startswith(content), (text, count)


@both
@pytest.mark.parametrize(
    ("turn", "expected", "text"),
    [("hm\n</think>\n\n3", ("hm", "3", []), "hm\n</think>\n\n3"), (CALL, (CALL, "", []), f"<think>{CALL}")],
)
def test_thinking_that_the_prompt_opens_is_reasoning(served, stream, turn, expected, text):
    agent = served.open(turn + END, tokenizer=byte_tokenizer(CHATML.replace("assistant\n{%", "assistant\n<think>\n{%")))
    assert parts(completed(agent, stream, tools=[ADD]).choices[0]) == expected
    assert agent.session.exchanges[0].text == text


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("", CALL * 2, [])),
        ({"tools": [ADD], "tool_choice": "none"}, ("", CALL * 2, [])),
        ({"tools": [ADD], "parallel_tool_calls": False}, ("", "", SUM)),
    ],
)
def test_the_request_says_which_calls_are_read(served, settings, expected):
    assert parts(completed(served.open(CALL * 2 + END), False, **settings).choices[0]) == expected


@both
def test_a_stop_string_is_cut_from_the_text_and_kept_in_the_tokens(served, stream):
    agent = served.open(f"a STO b STOP c{END}")
    completion = completed(agent, stream, stop=["never", "STOP"])
    assert (completion.choices[0].message.content, completion.choices[0].finish_reason) == ("a STO b ", "stop")
    assert agent.session.exchanges[0].tokens == spelled("a STO b STOP")


@both
def test_n_choices_have_their_own_text_log_probs_and_seeds(served, stream):
    agent = served.open(f"abcdef{END}", f"é{END}", f"x{END}")
    completion = completed(agent, stream, n=3, logprobs=True, max_completion_tokens=4, seed=7)
    assert [(each.index, each.message.content, each.finish_reason) for each in completion.choices] == [
        (0, "abcd", "length"),
        (1, "é", "stop"),
        (2, "x", "stop"),
    ]
    scores = [(each.token, each.logprob, each.bytes) for each in completion.choices[2].logprobs.content]
    assert scores == [("x", -0.125, [120]), (END, -0.25, list(END.encode()))]
    prompt = len(TOKENIZER.encode(f"<|im_start|>user\nq{END}\n<|im_start|>assistant\n"))
    usage = completion.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, 4 + 3 + 2, prompt + 9)
    assert len({request.seed for request in agent.policy.requests}) == 3
    assert [exchange.text for exchange in agent.session.exchanges] == ["abcd", "é", "x"]


def test_settings_reach_the_policy_and_harmless_parameters_are_ignored(served):
    agent = served.open(f"a{END}", f"a{END}", models=[])
    harmless = {"user": "me", "store": True, "metadata": {"a": "b"}, "frequency_penalty": 0.0, "logit_bias": None}
    settings = {"temperature": 0.5, "top_p": 0.9, "seed": 3, "max_tokens": 9}
    text = [{"type": "text", "text": "q"}, {"type": "text", "text": "r"}]
    agent.ask([user(text)], model="critic", stop="z", extra_body={"top_k": 5}, **settings, **harmless)
    agent.ask([user("qr")])
    given, bare = agent.policy.requests
    assert given == bare._replace(role="critic", stop=("z",), top_k=5, **settings)
    assert bare == type(bare)(bare.ids, role="policy")
    assert [exchange.model for exchange in agent.session.exchanges] == ["critic", "policy"]


def test_models_are_listed_and_others_are_not_found(served):
    agent = served.open(models=["org/solver", "critic"])
    assert [model.id for model in agent.client.models.list()] == ["org/solver", "critic"]
    assert agent.client.models.retrieve("org/solver").id == "org/solver"
    with pytest.raises(openai.NotFoundError, match="Did you mean 'critic'") as caught:
        agent.ask([user("q")], model="critik")
    assert caught.value.code == "model_not_found"


@both
def test_a_plain_prompt_is_continued_without_the_template(served, stream):
    agent = served.open(f" <think>x\nmore{END}", chat=Chat(system="Unused."))
    answer = agent.client.completions.create(model="policy", prompt=["the"], stop="\n", logprobs=0, stream=stream)
    choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    assert "".join(choice.text for choice in choices) == " <think>x"
    assert [logp for choice in choices for logp in choice.logprobs.token_logprobs] == [-n / 8 for n in range(1, 11)]
    assert choices[-1].finish_reason == "stop"
    assert agent.policy.requests[0].ids == TOKENIZER.encode("the")
