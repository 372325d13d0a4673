"""`mamba_ssm.ops.triton.layer_norm` and `layernorm_gated`. A norm has x's dtype, also under autocast.

Both modules have a class named RMSNorm, so the gated classes are named RMSNormGated and LayerNormGated here.
"""

from typing import Any

import torch
from torch import Tensor

from .. import functional
from . import flash_attn
from ._affine import RowNorm, row_shape
from .flash_attn import layer_norm_linear_fn

__all__ = [
    "LayerNormGated", "RMSNorm", "RMSNormGated", "layer_norm_fn", "layer_norm_linear_fn", "layernorm_fn", "rms_norm_fn",
    "rmsnorm_fn",
]  # fmt: skip


def layer_norm_fn(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None = None, x1: Tensor | None = None,
    weight1: Tensor | None = None, bias1: Tensor | None = None, eps: float = 1e-6, dropout_p: float = 0.0,
    rowscale: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False, is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> Any:  # fmt: skip
    """flash-attn's function without `zero_centered_weight`, so the last two arguments are in other positions."""
    return flash_attn.layer_norm_fn(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm, residual_in_fp32,
        is_rms_norm=is_rms_norm, return_dropout_mask=return_dropout_mask,
    )  # fmt: skip


def rms_norm_fn(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None = None, x1: Tensor | None = None,
    weight1: Tensor | None = None, bias1: Tensor | None = None, eps: float = 1e-6, dropout_p: float = 0.0,
    rowscale: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:  # fmt: skip
    """`layer_norm_fn` with RMSNorm."""
    return flash_attn.rms_norm_fn(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm, residual_in_fp32,
        return_dropout_mask=return_dropout_mask,
    )  # fmt: skip


class RMSNorm(flash_attn.RMSNorm):
    def __init__(
        self, hidden_size: int, eps: float = 1e-5, dropout_p: float = 0.0, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(hidden_size, eps, dropout_p, device=device, dtype=dtype)


def layernorm_fn(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, z: Tensor | None = None, eps: float = 1e-6,
    group_size: int | None = None, norm_before_gate: bool = True, is_rms_norm: bool = False,
) -> Tensor:  # fmt: skip
    """Returns `norm(x) * silu(z)` or, unless `norm_before_gate`, `norm(x * silu(z))`."""
    shape = row_shape("x", x, weight=weight, bias=bias)
    norm = functional.gated_rms_norm if is_rms_norm else functional.gated_layer_norm
    return norm(
        x, z, shape, weight, bias=bias, eps=eps, gate_first=not norm_before_gate, group_size=group_size,
        out_dtype=x.dtype,
    )  # fmt: skip


def rmsnorm_fn(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, z: Tensor | None = None, eps: float = 1e-6,
    group_size: int | None = None, norm_before_gate: bool = True,
) -> Tensor:  # fmt: skip
    """`layernorm_fn` with RMSNorm."""
    return layernorm_fn(x, weight, bias, z, eps, group_size, norm_before_gate, is_rms_norm=True)


class _GatedNorm(RowNorm):
    _is_rms_norm: bool

    def __init__(
        self, hidden_size: int, eps: float = 1e-5, group_size: int | None = None, norm_before_gate: bool = True,
        device: Any = None, dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, eps, device, dtype, has_bias=not self._is_rms_norm)
        self.group_size, self.norm_before_gate = group_size, norm_before_gate

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        options = (self.eps, self.group_size, self.norm_before_gate, self._is_rms_norm)
        return layernorm_fn(x, self.weight, self.bias, z, *options)


class LayerNormGated(_GatedNorm):
    _is_rms_norm = False


class RMSNormGated(_GatedNorm):
    _is_rms_norm = True
