"""A tokenizer with a token for each byte, and what an example trains on, as text."""

import itertools

import numpy as np

from jaxrl_llm.config.data_config import DataConfig
from jaxrl_llm.data.chat_templates import Chat, Renderer
from jaxrl_llm.data.encoding import Encoder
from jaxrl_llm.models.files import with_turn_end

CHATML = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}<|im_start|>{{ m.role }}\n"
    "{{ m.content }}{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "</call>{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIALS = ("<|im_start|>", "<|im_end|>")


def byte_tokenizer(template=CHATML, specials=SPECIALS, merges=()):
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, list(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<bos>", "<eos>", *specials])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<bos>", eos_token="<eos>", chat_template=template
    )


def turns(*said):
    """Turns of the user and the assistant in alternation. A mapping adds to its turn, or changes it."""
    roles = itertools.cycle(("user", "assistant"))
    return [{"role": next(roles)} | (each if isinstance(each, dict) else {"content": each}) for each in said]


def examples_of(tokenizer, source, form="demonstrations", limit=10**6, **settings):
    data = DataConfig(source, **settings)
    stops = with_turn_end((tokenizer.eos_token_id,), tokenizer)
    render = Renderer(tokenizer, Chat(system=data.system, template_args=data.template_args), stops)
    return data.examples(data.sets(source, "data.train", "train"), Encoder(render, form, limit=limit), limit)[0]


def trained_runs(example, response=0):
    """The ids of each run of trained tokens, after the ids that it is predicted from."""
    own = example.given[response]
    positions = np.arange(len(own.ids)) if own.positions is None else own.positions
    runs, path, going = [], [], False
    for token, trained, position in zip(own.ids.tolist(), own.trained, positions, strict=True):
        going = going and trained and position == len(path)
        path = path[:position]
        if trained and not going:
            runs.append(([*example.ids.tolist(), *path], []))
        if trained:
            runs[-1][1].append(token)
        path.append(token)
        going = trained
    return runs


def trained_texts(tokenizer, example, response=0):
    return [tuple(map(tokenizer.decode, run)) for run in trained_runs(example, response)]
