"""`mamba_ssm.ops.triton.layernorm` of mamba 1, whose functions take their arguments in other positions than 2's.

`RMSNorm` is mamba 2's class, since blocks choose the norm by `isinstance` and a program may import from both modules.
"""

from typing import Any

from torch import Tensor

from . import flash_attn
from .mamba_ssm import RMSNorm, layer_norm_linear_fn

__all__ = ["RMSNorm", "layer_norm_fn", "layer_norm_linear_fn", "rms_norm_fn"]


def layer_norm_fn(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None = None, eps: float = 1e-6,
    prenorm: bool = False, residual_in_fp32: bool = False, is_rms_norm: bool = False,
) -> Any:  # fmt: skip
    """Returns the norm of `x + residual` and, if `prenorm`, the sum too."""
    return flash_attn.layer_norm_fn(
        x, weight, bias, residual, eps=eps, prenorm=prenorm, residual_in_fp32=residual_in_fp32, is_rms_norm=is_rms_norm
    )


def rms_norm_fn(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None = None, prenorm: bool = False,
    residual_in_fp32: bool = False, eps: float = 1e-6,
) -> Any:  # fmt: skip
    """`layer_norm_fn` with RMSNorm, and with `eps` last."""
    return layer_norm_fn(x, weight, bias, residual, eps, prenorm, residual_in_fp32, is_rms_norm=True)
