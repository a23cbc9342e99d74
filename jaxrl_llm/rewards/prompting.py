"""How a reward model was prompted in training, so that it can be prompted in the same way when it scores."""

import dataclasses
from typing import Any

from jaxrl_llm.data.chat import Chat
from jaxrl_llm.data.limits import NotYaml, read_yaml
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.files import ModelFiles
from jaxrl_llm.storage import locate

_KEY = "jaxrl_llm_prompting"  # in the model's config.json


@dataclasses.dataclass(frozen=True)
class Prompting:
    """The keys of `data` that shape a reward model's input. The defaults suit one that was trained elsewhere."""

    chat: bool = True
    system: str | None = None
    template_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    step_separator: str | None = None  # None if it is not known

    def overridden(
        self,
        chat: bool | None = None,
        system: str | None = None,
        template_args: dict[str, Any] | None = None,
        step_separator: str | None = None,
    ) -> "Prompting":
        """Return a copy with the settings that are not None. A `system` of "" means no system turn."""
        if system is None and chat is not False:
            system = self.system
        return Prompting(
            self.chat if chat is None else chat,
            system or None,
            self.template_args if template_args is None else template_args,
            self.step_separator if step_separator is None else step_separator,
        )

    def as_chat(self) -> Chat:
        return Chat(self.chat, self.system, self.template_args)

    def recorded_in(self, files: ModelFiles) -> ModelFiles:
        """Return the files with this in their config, which run folders and exports then carry."""
        return dataclasses.replace(files, config=files.config | {_KEY: dataclasses.asdict(self)})


def trained_prompting(files: ModelFiles) -> Prompting:
    """Return what the model's own config records, or else the config of the run folder that it is in."""
    recorded = files.config.get(_KEY) or _data_settings_of_run(files.name)
    if not isinstance(recorded, dict):
        raise ConfigError(f"{_KEY} in the config.json of {files.name} is not a mapping. Export the model again.")
    names = [field.name for field in dataclasses.fields(Prompting)]
    return Prompting(**{name: recorded[name] for name in names if recorded.get(name) is not None})


def _data_settings_of_run(folder: str) -> Any:
    """Return the `data` section of the run that wrote `folder` as its model, or nothing if no run did."""
    run, _, last = folder.rstrip("/").rpartition("/")
    if last not in ("model", "adapter", "tokenizer"):
        return {}
    path = locate(run or ".") / "config.yaml"
    if not path.is_file():
        return {}
    try:
        config = read_yaml(path.read_bytes(), str(path))
    except NotYaml:
        return {}
    return config.get("data", {}) if isinstance(config, dict) and "record" in config else {}
