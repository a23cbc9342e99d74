"""Agents for the tiny model, and a way to see the batches that a run trains on."""

import openai
import tiny

import jaxrl_llm as jr
from jaxrl_llm.prompts import Epochs


def watched(job, **keys):
    batches = []

    class Watching(Epochs):
        def observe(self, state, batch):
            batches.append(batch)
            return state

    return jr.train(**job | {"method": job["method"] | {"prompts": Watching()}} | keys), batches


def score(text):
    return sum(map(ord, text)) % 7


def ask(client, question):
    messages = [{"role": "user", "content": question}]
    return client.chat.completions.create(model="policy", messages=messages).choices[0].message.content


def ids_of(text):
    """The tiny tokenizer, by hand."""
    ids = []
    while text:
        token = max((token for token in tiny.VOCAB if text.startswith(token)), key=len)
        ids.append(tiny.VOCAB.index(token))
        text = text[len(token) :]
    return ids


def forgetful(base_url, api_key, prompt, *, log):
    """It asks, consults a sub-agent, goes on with its first answer replaced, and asks that last question again.

    `log` gets each call's key, prompt and sampled ids, as the client can work them out.
    """
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    for said in ([prompt], ["x?"], [prompt, "cut.", "so?"], [prompt, "cut.", "so?"]):
        roles = ["user", "assistant", "user"]
        messages = [{"role": role, "content": text} for role, text in zip(roles, said, strict=False)]
        choice = client.chat.completions.create(model="policy", messages=messages, logprobs=True).choices[0]
        tags = ["<user>", "<bot>", "<user>"]
        rendered = "<s>" + "".join(f"{tag}{text}\n" for tag, text in zip(tags, said, strict=False)) + "<bot>"
        tokens = [tiny.VOCAB.index(entry.token) for entry in choice.logprobs.content]
        if choice.finish_reason == "stop" and tokens[-1:] != [tiny.EOS]:
            tokens.append(tiny.EOS)
        log((api_key, ids_of(rendered), tokens))
    return score("".join(tiny.VOCAB[token] for token in tokens))
