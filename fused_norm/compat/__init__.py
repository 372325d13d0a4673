"""Stand-ins for other libraries' norms, and for the classes that frameworks build on them. See docs/migration.md.

Each is a module that is imported on first use.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from ._install import install, uninstall

__all__ = [
    "apex", "colossalai", "dropout_layer_norm", "fast_layer_norm", "fla", "flash_attn", "flashinfer",
    "fused_layer_norm_cuda", "install", "ipex", "lightop", "mamba_ssm", "mamba_ssm_v1", "megatron", "tgi", "uninstall",
    "vllm",
]  # fmt: skip

if TYPE_CHECKING:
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
        mamba_ssm_v1,
        megatron,
        tgi,
        vllm,
    )
else:  # a type checker that saw this function would accept any name

    def __getattr__(name: str) -> ModuleType:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f".{name}", __name__)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
