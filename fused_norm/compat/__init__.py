"""Stand-ins for other libraries' norms, and for the classes that frameworks build on them. See docs/migration.md."""

from . import (
    apex,
    colossalai,
    dropout_layer_norm,
    fast_layer_norm,
    fla,
    flash_attn,
    flashinfer,
    fused_layer_norm_cuda,
    ipex,
    lightop,
    mamba_ssm,
    megatron,
    tgi,
    vllm,
)
from ._install import install, uninstall

__all__ = [
    "apex",
    "colossalai",
    "dropout_layer_norm",
    "fast_layer_norm",
    "fla",
    "flash_attn",
    "flashinfer",
    "fused_layer_norm_cuda",
    "install",
    "ipex",
    "lightop",
    "mamba_ssm",
    "megatron",
    "tgi",
    "uninstall",
    "vllm",
]
