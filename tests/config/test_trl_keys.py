"""A key of TRL's, transformers' or PEFT's is refused with the name of ours."""

import dataclasses
import re

import optax
import pytest

import jaxrl_llm as jr
from jaxrl_llm.config import trl_keys
from jaxrl_llm.config.method_config import PARTS
from jaxrl_llm.config.optimizer_config import OptimizerConfig
from jaxrl_llm.config.schema import Config
from jaxrl_llm.parts import spec_of

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gradient_accumulation_steps": 4}, "^gradient_accumulation_steps is not a setting. Set batch_size"),
        ({"num_train_epochs": 3}, "Set epochs in its place"),
        ({"learning_rate": 1e-5}, "Set optimizer.learning_rate in its place"),
        ({"optimizer": {"lr_scheduler_type": "cosine"}}, "^optimizer.lr_scheduler_type is not.*optimizer.schedule"),
        ({"optimizer": {"warmup_steps": 5}}, "Set optimizer.warmup in its place"),
        ({"rollout": {"num_generations": 4}}, "Set rollout.group_size in its place"),
        ({"method": {"name": "grpo", "epsilon": 0.1}}, "Set method.clip_low in its place"),
        ({"model": {"name": "any", "lora": {"r": 8}}}, "^model.lora.r is not a setting. Set model.lora.rank"),
        ({"data": {"train": "any", "max_length": 8}}, "Set data.max_tokens in its place"),
        ({"method": {"name": "sft", "beta": 0.1}}, "^method.beta is not a setting. (Did you mean|Choose from)"),
    ],
)
def test_the_error_names_our_key(job, no_weights, keys, message):
    with pytest.raises(jr.ConfigError, match=message):
        jr.train(**job | keys)


def test_the_model_is_named_even_if_there_is_no_key_model():
    with pytest.raises(jr.ConfigError, match=r"Set model\.name in its place"):
        jr.train(model_name_or_path="any")


def test_every_key_in_the_advice_exists_and_no_key_of_trls_has_two_answers():
    fields = {field.name: field for field in dataclasses.fields(Config)}
    sections = {
        "method": {*PARTS, *(name for preset in jr.methods.PRESETS.values() for name in spec_of(preset).parameters)},
        "optimizer": {*spec_of(OptimizerConfig).parameters, *spec_of(optax.adamw).parameters},
        "model": set(spec_of(fields["model"].type).parameters),
    }
    in_prose = re.findall(r"\b[a-z]+\.[a-z_.]*[a-z]", " ".join(trl_keys.ADVICE))
    for key in (*trl_keys.SAME_VALUES, *in_prose):
        section, *inner = key.split(".")
        assert section in fields, key
        if inner:
            assert inner[0] in (sections.get(section) or spec_of(fields[section].default_factory).parameters), key
    theirs = " ".join((*trl_keys.SAME_VALUES.values(), *trl_keys.ADVICE.values())).split()
    assert len(theirs) == len(set(theirs))
    assert not fields.keys() & set(theirs)
