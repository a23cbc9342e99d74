"""Running a recipe's script twice: once to check every stage, and once to do them."""

import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxrl_llm.config.launch import joined_config
from jaxrl_llm.config.names import resolve
from jaxrl_llm.config.schema import Config
from jaxrl_llm.config.values import checked, convert
from jaxrl_llm.config.yaml_text import SHIPPED, read_config
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import spec_of
from jaxrl_llm.recipes.alignment import break_fix, constitutional, iterated_dpo, iterated_rlhf, rlhf, tulu3
from jaxrl_llm.recipes.reasoning import qwen3, r1, r1_zero
from jaxrl_llm.recipes.rows import Section, spelled_out
from jaxrl_llm.recipes.self_instruct import rleif, selfcodealign
from jaxrl_llm.recipes.stages import Recipe
from jaxrl_llm.runs import folder
from jaxrl_llm.runtime import hosts, process_settings

_SCRIPTS = (rlhf, iterated_rlhf, iterated_dpo, r1_zero, r1, qwen3, tulu3, constitutional, break_fix, rleif)
RECIPES = {script.__name__: script for script in (*_SCRIPTS, selfcodealign)}
_SHARED = tuple(key for key in spec_of(Config).parameters if key not in ("method", "reward", "judge", "reference"))
_SHIPPED = {"small": "{}-small.yaml", "full": "{}.yaml"}


def run(recipe: Any, /, **keys: Any) -> dict[str, str]:
    """Run a recipe, or the rest of it, and return what each stage made: a model's folder, or a file of rows.

    Args:
        recipe: A name such as "rlhf", `file.py:function`, or the function.
        keys: Those of its config.
    """
    process_settings.configure()  # before the user's file is imported, which may start JAX's backend
    if not callable(script := resolve(recipe, "recipe", RECIPES)) or not spec_of(script).parameters:
        raise ConfigError(f"recipe is {recipe!r}. It must be a function that takes a Recipe.")
    own = list(spec_of(script).parameters)[1:]
    shared = {key: keys.pop(key) for key in _SHARED if key in keys and key not in own}
    settings = checked(script, keys, "", also=_SHARED)
    if missing := [key for key in spec_of(script).required[1:] if key not in settings]:
        raise ConfigError(f"{missing[0]} is not set, and the recipe needs it. Its own keys are: {', '.join(own)}.")
    for key, parameter in spec_of(script).parameters.items():
        if settings.get(key) is not None and parameter.annotation == Section | None:
            convert(settings[key], Section, key)
    config = joined_config(shared)
    if sources := [key for key in ("train", "eval", "pretraining") if getattr(config.data, key) is not None]:
        raise ConfigError(f"data.{sources[0]} is set for every stage. Set it in those that are to read it.")
    if not config.output or "://" in config.output:
        raise ConfigError(f"output is {config.output!r}, but stages hand over in a local or mounted folder. Name one.")
    output, shared = Path(config.output).expanduser().resolve(), spelled_out(shared)
    with tempfile.TemporaryDirectory(prefix="jaxrl-llm-recipe-") as scratch:
        script(Recipe(output, shared, Path(scratch)), **settings)
    with contextlib.ExitStack() as held:
        hosts.lead(lambda: held.enter_context(folder.claim(output)))
        script(stages := Recipe(output, shared), **settings)
    return stages.made


def run_file(name: str, config: str, overrides: Sequence[str] = ()) -> dict[str, str]:
    """Run a recipe of several stages. The same command again resumes."""
    if config in _SHIPPED and not Path(config).is_file():
        resolve(name, "recipe", RECIPES)
        if name not in RECIPES:
            raise ConfigError(f"{name} is your own recipe, so it has no {config} config. Name a YAML file.")
        config = str(SHIPPED / "recipes" / _SHIPPED[config].format(name))
    return run(name, **read_config(config, overrides))
