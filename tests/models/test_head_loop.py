"""What moves between devices around the head's loop, in programs compiled for 8 simulated devices."""

import dataclasses
import re

import lowered
import pytest
from learner_programs import SIZES, VOCAB, gradient, network

from jaxrl_llm.models.costs import scratch_bytes
from jaxrl_llm.models.heads import Heads
from jaxrl_llm.models.lora import Lora
from jaxrl_llm.models.sharding import MeshShape
from jaxrl_llm.models.tuning import tuning

pytestmark = pytest.mark.slow

WIDTH = SIZES["hidden_size"]


def compiled_gradient(**axes):
    decoder = network("qwen3", MeshShape(**axes).build(), {"tie_word_embeddings": False})
    jitted, arguments = gradient(decoder, 1024)
    return jitted.lower(*arguments).compile().as_text()


@pytest.mark.parametrize("axes", [{"data": 8, "fsdp": 1}, {"fsdp": 8}, {"data": 2, "fsdp": 2, "sequence": 2}], ids=str)
def test_the_head_is_gathered_once_and_its_gradient_is_reduced_once(axes):
    text = compiled_gradient(**axes)
    logits = rf"\b{VOCAB}\]"
    assert sum(bool(re.search(logits, loop)) for loop in lowered.loops(text)) == 2  # forward and backward
    assert not lowered.collectives_in_loops(text, logits)
    of_whole_head = [c.kind for c in lowered.collectives(text) if c.size == VOCAB * WIDTH]
    assert of_whole_head.count("all-gather") == (axes["fsdp"] > 1)
    assert of_whole_head.count("all-reduce") <= 1 + (axes["fsdp"] == 1)  # there the embedding's is as large


def test_a_split_vocabulary_adds_only_sums_for_each_token():
    inside = lowered.collectives_in_loops(compiled_gradient(fsdp=4, tensor=2), rf"\b{VOCAB // 2}\]")
    assert {collective.kind for collective in inside} == {"all-reduce"}
    chunk = tuning(MeshShape().build()).head_chunk
    # The softmax needs a number for each token, and the hidden state's gradient needs a vector.
    assert {collective.size for collective in inside} == {chunk, chunk * WIDTH}


def test_a_head_that_lora_freezes_has_no_sum():
    def sums_in_loops(**fields):
        jitted, arguments = gradient(network("qwen3", MeshShape().build(), dtype="bfloat16", **fields), 1024)
        loops = lowered.loops(jitted.lower(*arguments).compile().as_text())
        return any(re.search(rf"= f32\[1,{VOCAB},{WIDTH}\]\S* get-tuple-element", loop) for loop in loops)

    assert sums_in_loops()
    assert not sums_in_loops(lora=Lora(targets=("q",)))


def test_scratch_bytes_counts_each_gathered_head_and_the_sum_of_its_gradient():
    vocab, mesh = 2**17, MeshShape(fsdp=4, tensor=2).build()
    decoder = network("qwen3", mesh, {"vocab_size": vocab}, dtype="bfloat16")
    logits, weights = vocab // 2 * tuning(mesh).head_chunk, vocab // 2 * WIDTH
    frozen = 3 * 4 * logits + 2 * 2 * weights
    assert scratch_bytes(dataclasses.replace(decoder, lora=Lora())) == frozen
    assert scratch_bytes(decoder) == frozen + 4 * weights
    with_q = dataclasses.replace(decoder, heads=Heads(rates="token", target_rate=0.1))
    assert scratch_bytes(with_q) == 3 * (frozen + 4 * weights)
