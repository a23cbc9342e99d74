"""The stock client reads responses, plain and streamed, and the policy sees what chat completions would show it."""

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from served import ADD, CALL, END, TOKENIZER, user

TOOLS = [{"type": "function", **ADD["function"], "strict": False}]
TURNS = (f"<think>think</think>the sums:{CALL}{CALL}{END}", f"three{END}")


def respond(agent, stream, **settings):
    if not stream:
        return Response.model_validate(agent.client.responses.create(model="policy", **settings).to_dict())
    with agent.client.responses.stream(model="policy", **settings) as events:
        return events.get_final_response()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stored", [False, True])
def test_a_tool_loop_has_the_tokens_of_the_same_loop_in_chat_completions(served, stream, stored):
    chat = served.open(*TURNS)
    messages = [{"role": "system", "content": "Add."}, user("1+2?")]
    reply = chat.ask(messages, tools=[ADD]).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "3"} for call in reply.tool_calls]
    chat.ask([*messages, reply, *results], tools=[ADD])

    agent = served.open(*TURNS)
    first = respond(agent, stream, instructions="Add.", input="1+2?", tools=TOOLS)
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (first.output[0].content[0].text, first.output_text) == ("think", "the sums:")
    assert (first.output[2].name, first.output[2].arguments) == ("add", '{"a": 1, "b": 2}')
    outputs = [{"type": "function_call_output", "call_id": call.call_id, "output": "3"} for call in first.output[2:]]
    history = {"input": outputs, "previous_response_id": first.id}
    if not stored:
        history = {"input": [user([{"type": "input_text", "text": "1+2?"}]), *first.output, *outputs]}
    second = respond(agent, stream, instructions="Add.", tools=TOOLS, **history)
    assert (second.output_text, second.status, second.usage.output_tokens) == ("three", "completed", 6)
    assert agent.session.exchanges == chat.session.exchanges


def test_each_event_is_valid_and_in_order(served):
    events = list(served.open(TURNS[0]).client.responses.create(model="policy", input="q", tools=TOOLS, stream=True))
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "the sums:"
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output


def test_a_response_that_runs_out_of_tokens_is_incomplete(served):
    agent = served.open(f"abcdef{END}", f"abcdef{END}")
    *_, last = agent.client.responses.create(model="policy", input="q", max_output_tokens=3, stream=True)
    assert last.type == "response.incomplete"
    for response in (last.response, respond(agent, False, input="q", max_output_tokens=3)):
        assert (response.output_text, response.status) == ("abc", "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"


def test_an_empty_turn_is_a_message_and_instructions_are_not_carried_over(served):
    agent = served.open(END, END)
    first = respond(agent, False, instructions="Secret.", input="q")
    assert [item.type for item in first.output] == ["message"]
    respond(agent, False, input="r", previous_response_id=first.id)
    turns = [f"user\nq{END}\n", f"assistant\n{END}\n", f"user\nr{END}\n", "assistant\n"]
    assert TOKENIZER.decode(agent.policy.requests[1].ids) == "".join(f"<|im_start|>{turn}" for turn in turns)


def test_another_sessions_response_is_not_found(served):
    first = respond(served.open(f"a{END}"), False, input="q")
    with pytest.raises(openai.BadRequestError) as caught:
        respond(served.open(), False, input="r", previous_response_id=first.id)
    assert caught.value.code == "previous_response_not_found"
