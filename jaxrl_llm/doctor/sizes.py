"""How large the checks are on each kind of device."""

import dataclasses
from typing import Any

from jaxrl_llm.doctor.random_model import QWEN3_0_6B
from jaxrl_llm.sampler.sizes import Demand


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The sizes of all checks. A model is a Hugging Face config, and a `Demand` is that of one device.

    Attributes:
        checked_model: The model whose results are checked. The kernels' checks take its heads and its width.
        kernel_tokens: The length of a row or a sequence in the kernels' checks. It is at least four pages.
        rollout: What the checked model samples.
        timed_name: What the report calls the timed model.
        timed_model: The model whose speed is measured.
        update_lengths: The lengths at which to time the update, longest first. The first that fits is used.
        decoding: What the timed model samples. Its `new_tokens` is the limit of the responses' uneven lengths.
    """

    checked_model: dict[str, Any]
    kernel_tokens: int
    rollout: Demand
    timed_name: str
    timed_model: dict[str, Any]
    update_lengths: tuple[int, ...]
    decoding: Demand


# Decoding reads about 16 TB a device, which is 5 s at an H100's peak and 20 s at a v5e's.
# The update's four steps are about 1.2 PFLOP a device, which is 4 s on an H100 and 20 s on a v5e at an MFU of 30%.
ACCELERATOR = Sizes(
    checked_model=QWEN3_0_6B | {"num_hidden_layers": 2, "vocab_size": 32_768},
    kernel_tokens=2048,
    rollout=Demand(groups=4, group_size=4, prompt_tokens=200, new_tokens=512),
    timed_name="Qwen3-0.6B",
    timed_model=QWEN3_0_6B,
    update_lengths=(16_384, 8192, 4096, 2048, 1024),
    decoding=Demand(groups=32, group_size=8, prompt_tokens=150, new_tokens=2048),
)

_SMALL = QWEN3_0_6B | {
    "num_hidden_layers": 2,
    "vocab_size": 2048,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
_SMALL_ROLLOUT = Demand(groups=4, group_size=4, prompt_tokens=80, new_tokens=64)
CPU = Sizes(
    checked_model=_SMALL,
    kernel_tokens=256,
    rollout=_SMALL_ROLLOUT,
    timed_name="a 2-layer Qwen3 of width 128",
    timed_model=_SMALL,
    update_lengths=(1024,),
    decoding=_SMALL_ROLLOUT,  # The sampler's programs are then compiled only once.
)
