import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxrl_llm as jr

pytestmark = pytest.mark.quick
ROOT = Path(jr.__file__).parent
# Each line may import only from the lines above it, so packages form no cycle.
# A public namespace, such as `judges`, shares a line with the package whose names it lists.
LAYERS = [
    ["redaction"],
    ["errors"],
    ["parts"],
    ["runtime"],
    ["storage"],
    ["kernels"],
    ["models"],
    ["sampler"],
    ["data"],
    ["serving"],
    ["rewards", "judges"],
    ["rollouts", "prompts", "environments", "tools"],
    ["methods"],
    ["runs"],
    ["evaluation", "search"],
    ["training"],
    ["config"],
    ["experiments"],
    ["api"],
    ["__init__"],
    ["report"],
    ["plan"],
    ["doctor"],
    ["recipes"],
    ["cli"],
    ["__main__"],
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_only_downward():
    for path in ROOT.rglob("*.py"):
        home = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for name in imports(path):
            package, target, *_ = [*name.split("."), "__init__"]
            assert package not in ("torch", "trl"), path
            if package == "jaxrl_llm" and home != "__init__":
                assert LEVEL.get(target, LEVEL["__init__"]) <= LEVEL[home], f"{path} imports {name}"
            if home == "kernels":
                assert package in {"jax", *sys.stdlib_module_names} or name.startswith(
                    ("jaxrl_llm.kernels", "jaxrl_llm.parts")
                ), path


def test_the_loop_knows_no_methods_name():
    source = "".join(path.read_text().lower() for path in (ROOT / "training").glob("*.py"))
    assert not set(jr.methods.PRESETS) & {*re.findall(r"\w+", source), *re.findall(r"[a-z]+", source)}


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import jaxrl_llm.cli.main", {"jax", "numpy"}),
        (
            "import jaxrl_llm as jr; [f() for f in jr.methods.PRESETS.values()]",
            {"transformers", "datasets", "orbax", "grain"},
        ),
    ],
)
def test_light_uses_import_nothing_heavy(code, absent):
    listing = subprocess.check_output([sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True)
    assert not absent & set(listing.split())


def test_only_parts_py_reads_a_parts_signature():
    """The decorator `kernel` also binds the arguments of the function that it wraps."""
    readers = {
        path.relative_to(ROOT).as_posix() for path in ROOT.rglob("*.py") if "inspect.signature(" in path.read_text()
    }
    assert readers == {"parts.py", "kernels/protocol.py"}
