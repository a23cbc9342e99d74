"""Opening a multimodal checkpoint's image processor and vision config. No weights are read."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import PIL.Image

from jaxrl_llm.errors import ConfigError, suggest, summary
from jaxrl_llm.models.files import TowerAddress, small_files
from jaxrl_llm.models.hf_config import read_json
from jaxrl_llm.models.vision import gemma_vision, idefics_vision, qwen_vision
from jaxrl_llm.models.vision.vision_model import VisionModel

# The keys are values of `model_type` in a config.json.
VISION_MODELS: Mapping[str, type[VisionModel]] = (
    idefics_vision.VISION_MODELS | qwen_vision.VISION_MODELS | gemma_vision.VISION_MODELS
)

_PROCESSOR = "processor_config.json"  # transformers 5 nests the image processor's settings in this file.
_IMAGE_PROCESSOR = "preprocessor_config.json"  # transformers 4 has them in a file of their own.
_NESTED = "image_processor"
_USUAL_SIZE = (320, 240)


@dataclasses.dataclass(frozen=True, eq=False)
class VisionFiles:
    """The small files that say how a checkpoint sees. They are read only once there is an image.

    Attributes:
        address: Where the checkpoint's towers are.
        changes: The image processor's settings that replace those of the files.
    """

    address: TowerAddress
    changes: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def model(self) -> VisionModel:
        """The family's vision model. `ConfigError` is raised if the family has none, or the files describe none."""
        import transformers

        config = self._read("config.json")
        self.check_supported()
        model_class = VISION_MODELS[self._model_type]
        processor_class = getattr(transformers, model_class.processor_class)
        known = {*processor_class.valid_kwargs.__annotations__}
        for name in self.changes.keys() - known:
            raise ConfigError(f"The image processor has no setting {name!r}. {suggest(name, sorted(known))}")
        settings = self.settings
        try:
            whole = transformers.CONFIG_MAPPING[self._model_type].from_dict(config).to_dict()
            return model_class(whole, processor_class.from_dict(copy.deepcopy(settings)))
        except ConfigError:
            raise
        except Exception as error:  # transformers' validators raise many types of exception.
            raise ConfigError(
                f"The image processor of {self.address.name} is not valid ({summary(error)}). Correct its settings."
            ) from None

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The image processor's settings, with the changes."""
        stored = self._read(_PROCESSOR).get(_NESTED) or self._read(_IMAGE_PROCESSOR)
        if not stored:
            raise ConfigError(
                f"{self.address.name} has no {_IMAGE_PROCESSOR}. Save its processor into the same folder."
            )
        if "size" in self.changes:  # Qwen's older spelling of the size would overrule it.
            stored = {name: value for name, value in stored.items() if name not in ("min_pixels", "max_pixels")}
        return stored | dict(self.changes)

    @property
    def is_supported(self) -> bool:
        """Whether the checkpoint's family can be given images."""
        return self._model_type in VISION_MODELS

    def check_supported(self) -> None:
        """Raise `ConfigError` if the checkpoint's family cannot be given images."""
        if not self.is_supported:
            raise ConfigError(
                f"Images are not supported for {self._model_type}, only for {', '.join(VISION_MODELS)}. Choose such a "
                "model or, to use the text alone, remove the images or give their column another name with data.rename."
            )

    @functools.cached_property
    def _model_type(self) -> str:
        return self._read("config.json")["model_type"]

    def check(self) -> None:
        """Raise `ConfigError` if the image processor cannot work with its settings."""
        try:
            self.model.layout(*_USUAL_SIZE)
            self.model.processor(images=[PIL.Image.new("RGB", _USUAL_SIZE)])
        except ConfigError:
            raise
        except Exception as error:  # transformers checks most settings only when it is given an image.
            raise ConfigError(f"The image processor fails ({summary(error)}). Correct its settings.") from None

    def description(self) -> object:
        """Return all that decides an image's tokens, as plain data, whether or not it is valid."""
        return [self._read(file) for file in ("config.json", _PROCESSOR, _IMAGE_PROCESSOR)], dict(self.changes)

    @functools.cached_property
    def changed_files(self) -> dict[str, dict[str, Any]]:
        """The content of each file that an export must write anew, so that its processor has the changes."""
        if not self.changes:
            return {}
        processor = self._read(_PROCESSOR) | self.model.processor_settings
        if _NESTED in processor:
            processor[_NESTED] = self.settings
        return {_IMAGE_PROCESSOR: self.settings} | ({_PROCESSOR: processor} if processor else {})

    def _read(self, file: str) -> dict[str, Any]:
        path = (self.address.small or small_files(self.address.name, None)) / file
        return read_json(path) if path.exists() else {}
