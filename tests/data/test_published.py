"""Real sets, with SmolLM2's tokenizer and template. The counts are those that their sources give."""

import collections
import itertools
from pathlib import Path

import pytest
import tiny
import transformers

from jaxrl_llm.config.data_config import DataConfig
from jaxrl_llm.data.chat_templates import Chat, Renderer
from jaxrl_llm.data.encoding import Encoder

pytestmark = pytest.mark.slow

MAPS = Path(__file__).parents[2] / "examples/published.py"


@pytest.fixture(scope="module")
def render():
    return Renderer(transformers.AutoTokenizer.from_pretrained(tiny.SMOL), Chat(), (2,))


def load(render, source, form, function=None, **settings):
    if function and not MAPS.exists():
        pytest.skip("the tests are not in a checkout")
    data = DataConfig(source, map=function and f"{MAPS}:{function}", **settings)
    return data.examples(data.sets(source, "data.train", "train"), Encoder(render, form, data.prompt, 8192), 8192)[0]


def trained(render, response):
    runs = itertools.groupby(zip(response.ids.tolist(), response.trained, strict=True), lambda token: token[1])
    return [render.tokenizer.decode([token for token, _ in run]) for on, run in runs if on]


def rewards(examples):
    return collections.Counter(response.reward for example in examples for response in example.given)


def test_smollm2_trains_on_assistant_turns_and_tool_calls_alone(render):
    said = {"human": "Hi é", "function_call": '{"name": "f", "arguments": {}}', "observation": "1", "gpt": "One 🙂"}
    row = {"conversations": [{"from": k, "value": v} for k, v in said.items()], "tools": '[{"name": "f"}]'}
    (example,) = load(render, [row], "demonstrations")
    assert render.tokenizer.decode([*example.ids, *example.given[0].ids]) == (
        '<|im_start|>system\nTools: [{"type": "function", "function": {"name": "f"}}]<|im_end|>\n'
        "<|im_start|>user\nHi é<|im_end|>\n"
        '<|im_start|>assistant\n{"name": "f", "arguments": {}}<|im_end|>\n<|im_start|>tool\n1<|im_end|>\n'
        "<|im_start|>assistant\nOne 🙂<|im_end|>"
    )
    assert trained(render, example.given[0]) == ['{"name": "f", "arguments": {}}<|im_end|>', "One 🙂<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "form", "settings", "count", "scores"),
    [
        ("gsm8k/test.jsonl", "answers", {"prompt": "question", "rename": {"answer": "completion"}}, 1319, {1: 1319}),
        ("gsm8k/example_model_solutions.jsonl", "rewards", {"function": "gsm8k_solutions"}, 600, {1: 906, 0: 1494}),
        ("gsm8k/example_model_solutions.jsonl", "pairs", {"function": "gsm8k_solutions"}, 318, {1: 318, 0: 318}),
        ("instructions/instruction-data.json", "demonstrations", {}, 1100, {1: 1100}),
        ("instructions/instruction-data-with-preference.json", "pairs", {}, 1100, {1: 1100, 0: 1100}),
        ("llamafactory/dpo_en_demo.json", "pairs", {}, 100, {1: 100, 0: 100}),
        ("llamafactory/kto_en_demo.json", "labels", {}, 300, {1: 150, 0: 150}),
        ("llamafactory/kto_en_demo.json", "demonstrations", {}, 150, {1: 150}),
        ("humaneval/HumanEval.jsonl.gz", "prompts", {}, 164, {}),
        ("ifeval/en_input_data.jsonl", "prompts", {}, 541, {}),
        ("math500/test.jsonl", "prompts", {"prompt": "problem"}, 500, {}),
    ],
)
def test_a_set_loads_whole(render, real_data, name, form, settings, count, scores):
    examples = load(render, real_data / name, form, **settings)
    assert (len(examples), rewards(examples)) == (count, scores)


def test_every_assistant_turn_of_glaive_is_trained_on(render, real_data):
    examples = load(render, real_data / "llamafactory/glaive_toolcall_en_demo.json", "demonstrations")
    assert len(examples) == 150
    for example in examples:
        said = [turn for turn in example.row["conversations"] if turn["from"] in ("gpt", "function_call")]
        for turn, text in zip(said, trained(render, example.given[0]), strict=True):
            assert text.strip() == turn["value"].lstrip() + "<|im_end|>" if turn["from"] == "gpt" else '"name"' in text


def test_pandalm_by_majority(render, real_data):
    examples = load(render, real_data / "pandalm/testset-v1.json", "pairs", "pandalm_pair")
    winners = [sorted(example.row[f"annotator{n}"] for n in (1, 2, 3))[1] for example in examples]
    assert collections.Counter(winners) == {1: 422, 2: 472}
    for example, winner in zip(examples, winners, strict=True):
        expected = [example.row[f"response{n}"] for n in (winner, 3 - winner)]
        assert [r.text.lower() for r in example.given] == [str(text).lower() for text in expected]  # some are booleans


def test_steps_are_labelled_up_to_the_first_mistake(render, real_data):
    examples = load(render, real_data / "bigbench_mistake/multistep_arithmetic.jsonl", "steps", "mistake_steps")
    assert rewards(examples) == {1: 62, 0: 238}
    for example in examples:
        mistake, response = example.row["mistake_index"], example.given[0]
        assert response.labels.tolist() == ([1] * len(example.row["steps"]) if mistake is None else [1] * mistake + [0])
        assert response.trained.sum() == len(response.labels)


def test_movie_snippets_with_column_names(render, real_data):
    path = real_data / "movie_snippets/movieReviewSnippets_GroundTruth.txt"
    examples = load(render, {"name": path, "columns": ["id", "score", "text"]}, "labels", "movie_sentiment")
    assert rewards(examples) == {1: 5242, 0: 5326}
    assert examples[2].given[0].text == "Effective but too tepid biopic"
