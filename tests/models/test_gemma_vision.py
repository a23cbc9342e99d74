"""The settings that Gemma 3's vision model refuses."""

import gemma_vision_models as gemma
import pytest

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.files import ModelFiles
from jaxrl_llm.models.vision.vision_files import VisionFiles


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({}, {"size": {"height": 24, "width": 24}}, "takes only squares of 26 pixels"),
        ({}, {"do_resize": False}, "do_resize is False"),
        ({}, {"pan_and_scan_max_num_crops": 0}, "pan_and_scan_max_num_crops is 0"),
        ({"mm_tokens_per_image": 8}, {}, "mm_tokens_per_image is 8"),
        ({"mm_tokens_per_image": 16}, {}, "6 by 6 patches cannot be pooled"),
    ],
)
def test_settings_that_would_be_computed_wrongly_are_refused(config, settings, message, tmp_path):
    files = ModelFiles.open(str(gemma.write(tmp_path, **config)))
    with pytest.raises(ConfigError, match=message):
        VisionFiles(files.towers, settings).check()
