"""Run folders as the first release wrote them. If one stops working, mend the code, and leave the folder."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.cli.main import main
from jaxrl_llm.runs.folder import saved_config

pytestmark = pytest.mark.slow

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1"
ABOUT = json.loads((FIXTURE / "about.json").read_text())


def logp(export):
    return tiny.logp(tiny.read(export), ABOUT["prompt"], ABOUT["response"])


@pytest.mark.parametrize("name", ["full", pytest.param("lora", marks=pytest.mark.quick)])
def test_a_folder_of_format_1_loads_exports_and_resumes(name, tmp_path, caplog):
    run, about = shutil.copytree(FIXTURE / name, tmp_path / "run"), ABOUT[name]
    assert np.abs(logp(FIXTURE / "lora/base") - about["logp"]).max() > 0.01  # or the start would pass for the result
    found, _ = jr.logprobs(jr.load(run, mesh={"fsdp": 1}), [ABOUT["prompt"]], [[ABOUT["response"]]])
    np.testing.assert_allclose(found[0, 0, : len(about["logp"])], about["logp"], atol=1e-4)
    assert main(["export", str(run), str(tmp_path / "export")]) == 0
    np.testing.assert_allclose(logp(tmp_path / "export"), about["logp"], atol=1e-5)

    history, start = tiny.lines(run / "metrics.jsonl"), jr.load(FIXTURE / "lora/base", mesh={"fsdp": 1})
    model = about["job"].get("model", {}) | {"name": start}
    resumed = jr.train(**about["job"] | {"model": model, "steps": 3, "checkpoint": {}, "output": run})
    assert resumed.metrics[:-1] == history
    assert np.abs(logp(run / "model") - about["logp"]).max() > 0.01
    if name == "lora":  # which takes the saved batch, moments, critic and reference
        np.testing.assert_allclose(logp(run / "model"), about["next_logp"], atol=1e-3)
    assert "damaged" not in caplog.text
    assert saved_config(run)["record"]["format"] == 1  # so that a second resume also knows its age
