"""Write docs/reference/methods.md from the presets' docstrings, signatures and parts."""

import itertools
from pathlib import Path

import jaxrl_llm as jr
from jaxrl_llm.cli import catalogue

# The page's sections, in order: the title for each module of presets.
FAMILIES = {
    "reinforce_family": "REINFORCE and its variants",
    "grpo_family": "GRPO and its variants",
    "grpo_steering": "GRPO with entropy control, length control, curricula or demonstrations",
    "sequence_level": "Sequence-level objectives",
    "ppo_family": "PPO and other methods with a critic",
    "supervised": "SFT, distillation, reward models and offline Q-learning",
    "dpo_family": "DPO and other offline preference methods",
    "online_preferences": "Online preferences, judges and learned rewards",
    "process_rewards": "Process rewards and tree rollouts",
    "label_free": "Self-play and label-free RL",
}
HEAD = """<!-- `make docs` writes this page from the presets. Edit those. -->

# Methods

A preset is a ready-made training method, such as GRPO or DPO. Each of these {count} presets is a function in
`jr.methods`, and also a name for the config's `method` key. Settings are shown at their defaults, which come from the
method's paper or its authors' code unless the text says otherwise. The table under each preset lists the
[parts](kernels.md#parts) in which it differs from its parent preset. `jaxrl-llm methods NAME` shows all of a preset's
parts, and `jaxrl-llm methods dapo grpo` compares any two presets.

- A policy-gradient method with `beta` 0 loads no reference model.
- `form` says [what a row of data must hold](../how-to/data.md#what-each-method-takes).
- `passes` and `minibatches` set the [number of updates per batch](kernels.md#updates-a-batch). Where we could not
  confirm the authors' numbers, a preset uses its parent's. No preset sets the sampling temperature.
- A method that reads `correct` counts a reward above 0.5 as correct, unless you [change that](kernels.md#scoring).

See also [how well each preset learns a small task](../explanation/learning.md), and
[the equivalents of TRL's and verl's settings](../explanation/peers.md).
"""


def section(name: str) -> list[str]:
    """Return one preset's lines: its text, its settings, and the parts that differ from its parent."""
    entry = catalogue.entry(name)
    parts = catalogue.spelled_parts(entry)
    parent = entry["parent"]
    inherited = catalogue.spelled_parts(catalogue.entry(parent)) if parent else dict.fromkeys(parts, "none")
    settings = ", ".join(f"{key}={value!r}" for key, value in entry["settings"].items())
    heading = f"{'Alias of' if entry['alias'] else 'Changes from'} [`{parent}`](#{parent})" if parent else "Part"
    rows = [f"| {key} | `{part}` |" for key, part in parts.items() if part != inherited[key]]
    about = f"{entry['about']} {entry['notes']}".strip()
    return [f"### {name}", "", about, "", f"`{name}({settings})`", "", f"| {heading} | |", "|---|---|", *rows, ""]


def page() -> str:
    presets = sorted(jr.methods.PRESETS.values(), key=lambda preset: preset.__wrapped__.__code__.co_firstlineno)
    names = {title: [p.__name__ for p in presets if p.__module__.endswith(key)] for key, title in FAMILIES.items()}
    if missing := set(jr.methods.PRESETS).difference(*names.values()):
        raise SystemExit(f"{min(missing)} is in a module that FAMILIES lacks. Add a title for that module.")
    lines = [HEAD.format(count=len(presets)), "| Family | Presets |", "|---|---|"]
    lines += [f"| {title} | {', '.join(f'[`{n}`](#{n})' for n in own)} |" for title, own in names.items()] + [""]
    for title, own in names.items():
        lines += [f"## {title}", "", *itertools.chain(*map(section, own))]
    return "\n".join(lines)


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs/reference/methods.md").write_text(page())
