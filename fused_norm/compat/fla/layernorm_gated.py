"""fla's copy of mamba's gated norms."""

from typing import Any

import torch

from .. import mamba_ssm
from ..mamba_ssm import LayerNormGated, layernorm_fn, rmsnorm_fn

__all__ = ["LayerNormGated", "RMSNormGated", "layernorm_fn", "rmsnorm_fn"]


class RMSNormGated(mamba_ssm.RMSNormGated):
    """Unlike mamba's class, it gates before the norm by default."""

    def __init__(
        self, hidden_size: int, eps: float = 1e-5, group_size: int | None = None, norm_before_gate: bool = False,
        device: Any = None, dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, eps, group_size, norm_before_gate, device, dtype)
