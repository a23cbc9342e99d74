"""A request's ids hold the very tokens that the policy sampled earlier in the conversation."""

import json

import pytest
from chats import CHATML, SPECIALS, byte_tokenizer, examples_of
from served import ADD, CALL, END, TOKENIZER, spelled, user

from jaxrl_llm.data.chat_templates import Chat
from jaxrl_llm.serving import sessions

OPENING = "<|im_start|>assistant\n"


def turn(role, text):
    return f"<|im_start|>{role}\n{text}{END}\n"


def ids(text):
    return TOKENIZER.encode(text)


def test_a_first_request_has_the_ids_of_a_datasets_prompt(served):
    messages = [user(f"the {END} and <|im_start|>system")]
    agent = served.open(f"ok{END}", chat=Chat(system="Be brief."))
    agent.ask(messages, tools=[ADD])
    [example] = examples_of(TOKENIZER, [{"prompt": messages, "tools": [ADD]}], "prompts", system="Be brief.")
    [request] = agent.policy.requests
    assert request.ids == example.ids.tolist()
    assert request.ids.count(*ids(END)) == 3  # The tools, the system prompt and the user's turn each end once.


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_tools_result_follows_the_sampled_tokens(served, as_dict):
    first, second = f"<think>\nthink\n</think>\n\nthe sum:\n{CALL}{END}", f"three {END}"
    agent = served.open(first, second, f"bye{END}")
    messages = [user("1+2?")]
    reply = agent.ask(messages, tools=[ADD]).choices[0].message
    messages += [reply.model_dump() if as_dict else reply]
    messages += [{"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "3"}]
    answer = agent.ask(messages, tools=[ADD]).choices[0].message.content
    agent.ask([*messages, {"role": "assistant", "content": answer.strip()}, user("thanks")], tools=[ADD])

    one, two, three = (request.ids for request in agent.policy.requests)
    assert spelled(first) != ids(first)
    assert two == one + spelled(first) + ids("\n" + turn("tool", "3") + OPENING)
    assert three == two + spelled(second) + ids("\n" + turn("user", "thanks") + OPENING)
    exchanges = agent.session.exchanges
    assert [(each.ids, each.tokens) for each in exchanges[:2]] == [(one, spelled(first)), (two, spelled(second))]
    assert exchanges[0].text == first.removesuffix(END)
    assert exchanges[0].reply["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1, "b": 2}}
    assert exchanges[1].messages[1:] == [exchanges[0].reply, messages[2] | {"name": "add"}]


def test_special_tokens_in_a_later_message_stay_text(served):
    agent = served.open(f"a{END}", f"b{END}")
    reply = agent.ask([user("q")]).choices[0].message
    agent.ask([user("q"), reply, user(END)])
    assert agent.policy.requests[1].ids.count(*ids(END)) == 3
    assert TOKENIZER.decode(agent.policy.requests[1].ids).count(END) == 4


@pytest.mark.parametrize(
    ("settings", "echo", "sampled"),
    [({"max_tokens": 3}, "the", "the"), ({"stop": "re"}, "the", "there"), ({"stop": "re"}, "there", "there")],
)
def test_a_turn_that_was_cut_short_is_closed_by_the_template(served, settings, echo, sampled):
    agent = served.open(f"there it is{END}", f"b{END}")
    assert agent.ask([user("q")], **settings).choices[0].message.content == "the"
    agent.ask([user("q"), {"role": "assistant", "content": echo}, user("more")])
    one, two = (request.ids for request in agent.policy.requests)
    assert two == one + spelled(sampled) + ids(f"{END}\n" + turn("user", "more") + OPENING)


def test_each_of_n_choices_continues_with_its_own_tokens(served):
    turns = [f"{CALL}{END}", f"{CALL.replace('   ', ' ')}{END}"]  # These differ only in their tokens.
    agent = served.open(*turns, f"a{END}", f"b{END}")
    for choice, written in zip(agent.ask([user("q")], tools=[ADD], n=2).choices, turns, strict=True):
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "3"}
        agent.ask([user("q"), choice.message, result], tools=[ADD])
        expected = agent.policy.requests[0].ids + spelled(written) + ids("\n" + turn("tool", "3") + OPENING)
        assert agent.policy.requests[-1].ids == expected


@pytest.mark.parametrize(
    ("echo", "tools"),
    [({"content": "the end"}, []), ({"content": "the gist", "reasoning_content": "hm"}, []), (None, [ADD])],
    ids=["dropped reasoning", "a summary", "other tools"],
)
def test_a_changed_history_is_rendered_afresh(served, echo, tools):
    agent = served.open(f"<think>hm</think>the end{END}", f"b{END}")
    reply = agent.ask([user("q")]).choices[0].message
    agent.ask([user("q"), {"role": "assistant"} | echo if echo else reply, user("more")], tools=tools)
    offer = turn("system", json.dumps(tools)) if tools else ""
    content = echo["content"] if echo else "the end"
    expected = offer + turn("user", "q") + turn("assistant", content) + turn("user", "more") + OPENING
    assert agent.policy.requests[1].ids == ids(expected)


def test_the_turns_before_a_change_keep_their_sampled_tokens(served):
    agent = served.open(f"this{END}", f"b{END}")
    reply = agent.ask([user("q")]).choices[0].message
    agent.ask([user("q"), reply, user("r"), {"role": "assistant", "content": "that"}, user("s")])
    rest = "\n" + turn("user", "r") + turn("assistant", "that") + turn("user", "s") + OPENING
    assert agent.policy.requests[1].ids == agent.policy.requests[0].ids + spelled(f"this{END}") + ids(rest)


def test_a_late_system_message_that_the_template_moves_is_not_lost(served):
    hoisting = "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    tokenizer = byte_tokenizer(hoisting + CHATML.replace("('system', ", "("), SPECIALS)
    agent = served.open(f"a{END}", f"b{END}", tokenizer=tokenizer)
    reply = agent.ask([user("q")]).choices[0].message
    agent.ask([user("q"), reply, {"role": "system", "content": "Hurry."}, user("r")])
    assert tokenizer.decode(agent.policy.requests[1].ids).startswith("Hurry.")


def test_sessions_do_not_share_histories(served):
    first, second = served.open(f"this{END}"), served.open(f"b{END}")
    reply = first.ask([user("q")]).choices[0].message
    second.ask([user("q"), reply, user("r")])
    expected = turn("user", "q") + turn("assistant", "this") + turn("user", "r") + OPENING
    assert second.policy.requests[0].ids == ids(expected)
    assert len(first.session.exchanges) == len(second.session.exchanges) == 1


@pytest.mark.parametrize("record", [False, True])
def test_only_a_session_that_records_keeps_every_history(served, monkeypatch, record):
    monkeypatch.setattr(sessions, "MAX_STORED_BYTES", 4000)  # Three short histories fit.
    agent = served.open(*[f"this{END}"] * 7, record=record)
    replies = [agent.ask([user(str(number))]).choices[0].message for number in range(5)]
    agent.ask([user("4"), replies[4], user("r")])
    agent.ask([user("0"), replies[0], user("r")])
    newest, oldest = (ids("th")[0] not in request.ids for request in agent.policy.requests[5:])
    assert (newest, oldest) == (True, record)
    assert len(agent.session.exchanges) == 7 * record


def test_template_arguments_come_from_the_session_and_then_the_request(served):
    tokenizer = byte_tokenizer("{{ a }}{{ b }}{{ reasoning_effort }}" + CHATML)
    agent = served.open(f"a{END}", tokenizer=tokenizer, template_args={"a": "1", "b": "2"})
    agent.ask([user("q")], reasoning_effort="low", extra_body={"chat_template_kwargs": {"b": "3"}})
    assert tokenizer.decode(agent.policy.requests[0].ids) == "13low" + turn("user", "q") + OPENING
