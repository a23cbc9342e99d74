"""Pure functions of arrays: unreduced, float32, and importing only JAX.

Axes are P prompts, G responses per prompt and T tokens. Arrays are positional and take their names from
`VOCABULARY`; hyperparameters are keyword-only.
"""

from jaxrl_llm.kernels.advantages import centre, loo, zscore
from jaxrl_llm.kernels.penalties import k1, k2, k3, kl_cost
from jaxrl_llm.kernels.protocol import VOCABULARY, per_response, scales_with_advantage
from jaxrl_llm.kernels.surrogates import clipped, plain, token_ratio
from jaxrl_llm.kernels.weights import constant, prompt_mean, response_mean, response_sum, token_mean

__all__ = [
    "VOCABULARY",
    "centre",
    "clipped",
    "constant",
    "k1",
    "k2",
    "k3",
    "kl_cost",
    "loo",
    "per_response",
    "plain",
    "prompt_mean",
    "response_mean",
    "response_sum",
    "scales_with_advantage",
    "token_mean",
    "token_ratio",
    "zscore",
]
