"""Chunked loading and the early checks give the same results and errors as reading every row in turn."""

import gc

import pytest
import tiny
import transformers

import jaxrl_llm as jr
from jaxrl_llm.config.data_checks import check_needed_columns
from jaxrl_llm.config.data_config import DataConfig
from jaxrl_llm.config.schema import parse
from jaxrl_llm.data import dataset
from jaxrl_llm.data.chat_templates import Chat, Renderer
from jaxrl_llm.data.encoding import Encoder
from jaxrl_llm.rewards.specification import Reward


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def test_rows_keep_their_order_and_count_over_many_chunks(tokenizer, monkeypatch, caplog):
    monkeypatch.setattr(dataset, "_ROWS_AT_ONCE", 3)
    rows = [(f"row {n}", {"prompt": "x" * (n + 1), "completion": "y" * (n % 4 != 2)}) for n in range(11)]
    encoder = Encoder(Renderer(tokenizer, Chat(False), (tiny.EOS,)), "demonstrations")
    examples = dataset.build_examples(iter(rows), "data", encoder, 99)
    assert [len(example.ids) for example in examples] == [2, 3, 5, 6, 7, 9, 10, 11]  # with BOS
    assert "Dropped 3 of the 11 rows of data for having an empty response; the first is row 2" in caplog.text
    with pytest.raises(jr.ConfigError, match="last has no response"):
        dataset.build_examples(iter([*rows, ("last", {"prompt": "x"})]), "data", encoder, 99)
    assert gc.isenabled()


@pytest.mark.parametrize("form", ["prompts", "pairs", "demonstrations"])
def test_a_first_row_is_refused_without_a_tokenizer_in_the_same_words(tokenizer, form):
    data = DataConfig([{"question": "a", "answer": "b"}])
    with pytest.raises(jr.ConfigError, match="row 1 has no") as early:
        check_needed_columns(parse({"model": "m"}), form, [], data.sets(data.train, "data.train", "train"), [])
    with pytest.raises(jr.ConfigError) as late:
        data.examples(data.sets(data.train, "data.train", "train"), Encoder(Renderer(tokenizer, Chat()), form), 99)
    assert str(early.value) == str(late.value)


def test_a_rewards_column_is_looked_for_in_every_row_and_none_is_used_up():
    rows = [{"prompt": "a"}] * 600 + [{"prompt": "b", "answer": "c"}]
    config, rewards = parse({"model": "m"}), [Reward("mine", lambda responses, answer: [])]
    whole, lacking = (config.data.sets(each, "data.train", "train") for each in (rows, rows[:-1]))
    check_needed_columns(config, "prompts", rewards, whole, [])
    check_needed_columns(config, "prompts", rewards, lacking, [whole])
    assert [row for _, row in whole[0].rows] == rows
    with pytest.raises(jr.ConfigError, match="mine takes 'answer', which is neither a column"):
        check_needed_columns(config, "prompts", rewards, lacking, [])
