"""Write docs/reference/methods.md from the presets' docstrings, signatures and parts."""

import itertools
from pathlib import Path

import jaxrl_llm as jr
from jaxrl_llm.cli import catalogue

FAMILIES = {
    "basics": "REINFORCE and its relatives",
    "groups": "GRPO and its heirs",
    "sequences": "One ratio for a response",
    "entropy": "Entropy control",
    "critics": "With a critic",
    "supervised": "Supervised, distillation and reward models",
    "pairs": "Pairs, with a reference",
    "referenceless": "Pairs, with none",
    "singles": "Single responses",
    "lists": "Ranked lists",
    "online": "Online preferences",
    "q_learning": "Offline Q-learning",
    "lengths": "Length control",
    "dense": "Step and token rewards",
    "feedback": "Judges, learned rewards and costs",
    "unlabelled": "Agreement and confidence",
    "guided": "Guided by demonstrations",
    "trees": "Trees",
    "turns": "Turns",
    "curricula": "Curricula, selection and replay",
    "selfplay": "Self-play",
}
HEAD = """<!-- `make docs` writes this page from the presets. Edit those. -->

# Methods

Each of these {count} presets is a function in `jr.methods`, and a name for the config's `method` key. Its settings are
shown at their defaults, which are its paper's or its authors' code's unless the text says otherwise. Below them are the
[parts](kernels.md#parts) in which it differs from its parent. `jaxrl-llm methods NAME` shows them all, and
`jaxrl-llm methods dapo grpo` compares any two.

- A policy gradient with `beta` 0 loads no reference.
- `form` says [what a row of data must hold](data.md#what-each-method-takes).
- `passes` and `minibatches` are the [updates a batch](kernels.md#updates-a-batch). Where we could not confirm the
  authors' numbers, a preset has its parent's. The temperature belongs to the run, and no preset sets it.
- A method that reads `correct` takes a reward above 0.5 for correct, unless [told otherwise](kernels.md#scoring).

[How each learns](learning.md) is measured, and [verl's and TRL's settings](peers.md) are mapped to these.
"""


def section(name: str) -> list[str]:
    entry = catalogue.entry(name)
    parts, parent = catalogue.spelled_parts(entry), entry["parent"]
    inherited = catalogue.spelled_parts(catalogue.entry(parent)) if parent else dict.fromkeys(parts, "none")
    settings = ", ".join(f"{key}={value!r}" for key, value in entry["settings"].items())
    heading = f"{'Alias of' if entry['alias'] else 'Against'} [`{parent}`](#{parent})" if parent else "Part"
    rows = [f"| {key} | `{part}` |" for key, part in parts.items() if part != inherited[key]]
    about = f"{entry['about']} {entry['notes']}".strip()
    return [f"### {name}", "", about, "", f"`{name}({settings})`", "", f"| {heading} | |", "|---|---|", *rows, ""]


def page() -> str:
    presets = sorted(jr.methods.PRESETS.values(), key=lambda preset: preset.__wrapped__.__code__.co_firstlineno)
    names = {title: [p.__name__ for p in presets if p.__module__.endswith(key)] for key, title in FAMILIES.items()}
    if missing := set(jr.methods.PRESETS).difference(*names.values()):
        raise SystemExit(f"{min(missing)} is in none of FAMILIES. Add its module.")
    lines = [HEAD.format(count=len(presets)), "| Family | Presets |", "|---|---|"]
    lines += [f"| {title} | {', '.join(f'[`{n}`](#{n})' for n in own)} |" for title, own in names.items()] + [""]
    for title, own in names.items():
        lines += [f"## {title}", "", *itertools.chain(*map(section, own))]
    return "\n".join(lines)


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs/reference/methods.md").write_text(page())
