"""This module imports the optional package that an adapter needs."""

import importlib
from types import ModuleType

from jaxrl_llm.errors import ConfigError, summary


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module, or raise `ConfigError` with the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{module} cannot be imported ({summary(error)}). Run: pip install 'jaxrl-llm[{extra}]'"
        ) from None
