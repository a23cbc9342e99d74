"""With sums in a fixed order, a GPU runs a scatter one index at a time unless its indices are known to be unique."""

import re

import lowered
import pytest
import tiny

from jaxrl_llm.config.schema import parse
from jaxrl_llm.plan.hardware import Hardware
from jaxrl_llm.plan.workload import Workload
from jaxrl_llm.training.abstract_inputs import update_programs

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
EXPERTS = tiny.EXPERTS | {"moe_intermediate_size": 128}
SCATTER = re.compile(r'"stablehlo.scatter".*?unique_indices = (\w+).*?\n(.*?)\}\) : \((tensor<.*?>)', re.DOTALL)


def serial_scatters(text):
    """Integer sums and maxima come out the same in any order, so XLA leaves them parallel."""
    found = SCATTER.findall(text)
    assert len(found) == text.count('"stablehlo.scatter"')
    return [
        operand
        for unique, body, operand in found
        if unique == "false" and not (operand.endswith("i32>") and re.search("add|maximum", body))
    ]


@pytest.mark.parametrize(
    ("hardware", "family", "settings", "keys"),
    [
        ("h100-2", "qwen3_moe", EXPERTS, {"mesh": {"expert": 2}}),
        ("h100", "qwen3", {}, {"method": {"name": "ppo", "critic": {"network": "shared", "reads": "mean"}}}),
        ("a100", "qwen3_moe", EXPERTS, {}),
    ],
)
def test_no_program_of_a_run_has_a_serial_scatter(tmp_path, one_pass, hardware, family, settings, keys):
    job = {"model": str(tiny.write_family(tmp_path, family, **SIZES | settings)), "rollout": {"max_new_tokens": 128}}
    work = Workload.of(parse(job | keys), Hardware.named(hardware), 64)
    sampling = work.sampler.programs(lambda function, *arguments: function.trace(*arguments).out_info)
    updating = update_programs(work.learner, work.reference, work.view, 1)
    for mesh, programs in ((work.sampler.network.mesh, sampling), (work.decoder.mesh, updating)):
        for program in {program.name: program for program in programs}.values():
            text = lowered.lower(program.function, mesh, *program.arguments, **program.keywords)
            assert serial_scatters(text) == [], program.name
