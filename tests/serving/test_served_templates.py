"""Under each family's real chat template, an agent sees the tokens that a built-in episode with tools sees."""

import json

import pytest
from chats import scripted_episode
from data.test_real_call_formats import (
    CALLS,
    ONE_CALL,
    RESULTS,
    TEMPLATES,
    THINKING,
    clock,
    exchange,
    family,
    note,
    sft_turns,
)
from served import user

from jaxrl_llm.data.conversations import schema

pytestmark = pytest.mark.parity
THINKERS = ("gemma", "glm", "gptoss", "mistral", "qwen3_5_think", "qwen3_6")
CASES = [(name, "") for name in TEMPLATES] + [(name, "Hm, {so}.") for name in TEMPLATES if name.startswith(THINKERS)]


@pytest.mark.parametrize(("name", "thought"), CASES)
def test_an_agent_and_a_built_in_episode_have_the_same_tokens(served, name, thought):
    tokenizer, stops = family(name)
    count = 1 if name.startswith(ONE_CALL) else len(CALLS)
    template_args = THINKING if thought else {}
    question, calling, *results = exchange(count)
    calling |= {"reasoning_content": thought} if thought else {}
    messages = [question, calling, *results, {"role": "assistant", "content": "Done."}]
    turns = [text for _, text in sft_turns(tokenizer, stops, messages, **template_args)]
    batch, _ = scripted_episode(tokenizer, turns, [note, clock], stops, **template_args)

    agent = served.open(*turns, tokenizer=tokenizer, stop_ids=stops, template_args=template_args)
    tools = [schema(note), schema(clock)]
    with agent.client.chat.completions.stream(model="policy", messages=[user("Well?")], tools=tools) as stream:
        reply = stream.get_final_completion().choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in reply.tool_calls]
    assert (calls, reply.content or "", getattr(reply, "reasoning_content", "")) == (CALLS[:count], "", thought)
    pairs = zip(reply.tool_calls, RESULTS, strict=False)
    results = [{"role": "tool", "tool_call_id": call.id, "content": result} for call, result in pairs]
    assert agent.ask([user("Well?"), reply, *results], tools=tools).choices[0].message.content == "Done."

    last = agent.session.exchanges[-1]
    response = batch.tokens[0, 0][batch.origin[0, 0] != 0]
    assert last.ids + last.tokens == [*batch.examples[0].ids, *response]
