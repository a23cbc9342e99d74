"""Every name on the pages about methods exists, and every exported kernel and preset is on those pages."""

import dataclasses
import inspect
import re
import sys
from pathlib import Path

import pytest
import tiny
import yaml
from manual import DOCS

import jaxrl_llm as jr
from jaxrl_llm.config.method_config import PARTS, build_method

pytestmark = pytest.mark.skipif(not DOCS.is_dir(), reason="the tests are not in a checkout")


def page(name, start="", end=r"\Z"):
    """Return the text of the page `name`, from the pattern `start` up to the pattern `end`."""
    (path,) = DOCS.glob(f"*/{name}.md")
    return re.search(f"{start}.*?(?={end})", path.read_text(), re.DOTALL)[0]


def column(text, place):
    """Return the code spans in column `place` of every table in `text`, without the header rows."""
    rows = re.findall(r"^\|.*\|$(?!\n\|---)", text, re.MULTILINE)
    return [code for row in rows for code in re.findall("`(.*?)`", row.split("|")[1:-1][place])]


def test_every_export_has_a_docstring_and_a_place_in_the_manual():
    written = set(re.findall(r"[`.@](\w+)", page("kernels") + page("writing-a-method") + page("methods")))
    for module in (jr.kernels, jr.methods):
        assert not set(module.__all__) - written
        for name in set(module.__all__) - {"VOCABULARY"}:
            own = getattr(module, name).__doc__
            assert own, name
            assert not own.startswith(f"{name}("), name  # what a dataclass writes for itself


def test_the_tables_have_every_array_and_every_part():
    assert sorted(column(page("kernels", "## Arrays", "## Parts"), 0)) == sorted(jr.kernels.VOCABULARY)
    assert sorted(column(page("kernels", "## Parts", "### Scoring"), 0)) == sorted(PARTS)


def test_each_method_that_stands_for_a_peers_can_be_built():
    cells = column(page("peers", "## Losses", "### Departures"), -1) + column(
        page("peers", r"\| `DPOConfig`", "### Departures"), -1
    )
    entries = [yaml.safe_load(cell if cell[0] == "{" else f"{{{cell}}}") for cell in cells if ": " in cell]
    assert len(entries) > 50
    for entry in entries:
        build_method(entry)


@pytest.mark.parity
def test_trl_runs_its_side_and_has_the_settings_named(folder, tmp_path, monkeypatch):
    trl = pytest.importorskip("trl", reason="the parity extra is not installed")
    known = {field.name for field in dataclasses.fields(trl.GRPOConfig)}
    known |= set(inspect.signature(trl.GRPOTrainer).parameters)
    assert not set(column(page("peers", "## Training settings", "## Losses"), 0)) - known
    monkeypatch.chdir(tmp_path)
    exec(page("peers", "from datasets", "```").replace(tiny.SMOL, str(folder)), names := {})
    assert names["trainer"].state.global_step == 3


@pytest.mark.parity
def test_verl_has_the_settings_named():
    if not (path := Path(sys.prefix, "verl/verl/trainer/config/_generated_ppo_trainer.yaml")).exists():
        pytest.skip("verl is not installed: run `make parity`")
    config = yaml.safe_load(path.read_text())
    keys = re.findall(r"([\w.]+)=", page("peers", "python -m verl", "```"))
    for key in keys + column(page("peers", "## Training settings", "## Losses"), 1):
        node = config | config["actor_rollout_ref"]
        for name in key.split("."):
            assert name in node, key
            node = node[name]
