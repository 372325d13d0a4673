"""The gated norms and `l2norm` of flash-linear-attention. The output has x's dtype, also under autocast."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import functional
from .._core import arguments
from .._core.call import statistics_dtype
from . import mamba_ssm
from ._affine import RowNorm, row_shape
from ._dtypes import stream_dtype
from .mamba_ssm import LayerNormGated, layernorm_fn, rmsnorm_fn

__all__ = [
    "FusedLayerNormGated", "FusedLayerNormSwishGate", "FusedRMSNormGated", "FusedRMSNormSwishGate", "L2Norm",
    "LayerNormGated", "RMSNormGated", "l2_norm", "l2norm", "layer_norm_gated", "layernorm_fn", "rms_norm_gated",
    "rmsnorm_fn",
]  # fmt: skip


def _as_activation(activation: str) -> Any:
    if activation not in ("swish", "silu", "sigmoid"):
        raise ValueError(f"activation must be 'swish', 'silu' or 'sigmoid', got {activation!r}")
    return "silu" if activation == "swish" else activation


def _gated(
    norm: Callable[..., Tensor], x: Tensor, g: Tensor, weight: Tensor | None, bias: Tensor | None, activation: str,
    residual: Tensor | None, prenorm: bool, residual_in_fp32: bool, eps: float,
) -> Any:  # fmt: skip
    shape = row_shape("x", x, weight=weight, bias=bias)
    if isinstance(g, Tensor) and g.dim() != x.dim() and g.numel() == x.numel():  # such as a gate with its heads merged
        g = g.reshape(x.shape)
    total = x
    if residual is not None:
        arguments.check_like("residual", residual, x.shape, "x", x)
        total = x + residual
    if residual is not None or prenorm:
        total = total.to(stream_dtype(x, residual, residual_in_fp32))
    y = norm(total, g, shape, weight, bias=bias, eps=eps, activation=_as_activation(activation), out_dtype=x.dtype)
    return (y, total) if prenorm else y


def layer_norm_gated(
    x: Tensor, g: Tensor, weight: Tensor | None, bias: Tensor | None, activation: str = "swish",
    residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False, eps: float = 1e-6,
) -> Any:  # fmt: skip
    """Returns `layer_norm(x + residual) * activation(g)` and, if `prenorm`, the sum too."""
    return _gated(functional.gated_layer_norm, x, g, weight, bias, activation, residual, prenorm, residual_in_fp32, eps)


def rms_norm_gated(
    x: Tensor, g: Tensor, weight: Tensor | None, bias: Tensor | None, activation: str = "swish",
    residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False, eps: float = 1e-6,
) -> Any:  # fmt: skip
    """`layer_norm_gated` with RMSNorm."""
    return _gated(functional.gated_rms_norm, x, g, weight, bias, activation, residual, prenorm, residual_in_fp32, eps)


class _FusedNormGated(RowNorm):
    _is_rms_norm: bool

    def __init__(
        self, hidden_size: int, elementwise_affine: bool = True, bias: bool = False, activation: str = "swish",
        eps: float = 1e-5, device: Any = None, dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        _as_activation(activation)
        super().__init__(hidden_size, eps, device, dtype, elementwise_affine, elementwise_affine and bias)
        self.hidden_size, self.elementwise_affine, self.activation = hidden_size, elementwise_affine, activation

    def forward(
        self, x: Tensor, g: Tensor, residual: Tensor | None = None, prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:  # fmt: skip
        norm = rms_norm_gated if self._is_rms_norm else layer_norm_gated
        return norm(x, g, self.weight, self.bias, self.activation, residual, prenorm, residual_in_fp32, self.eps)


class FusedLayerNormGated(_FusedNormGated):
    _is_rms_norm = False


class FusedRMSNormGated(_FusedNormGated):
    _is_rms_norm = True

    def __init__(
        self, hidden_size: int, elementwise_affine: bool = True, eps: float = 1e-5, activation: str = "swish",
        device: Any = None, dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, elementwise_affine, False, activation, eps, device, dtype)


class FusedLayerNormSwishGate(FusedLayerNormGated):
    def __init__(
        self, hidden_size: int, elementwise_affine: bool = True, bias: bool = False, eps: float = 1e-5,
        device: Any = None, dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, elementwise_affine, bias, "swish", eps, device, dtype)


class FusedRMSNormSwishGate(FusedRMSNormGated):
    def __init__(
        self, hidden_size: int, elementwise_affine: bool = True, eps: float = 1e-5, device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, elementwise_affine, eps, "swish", device, dtype)


class RMSNormGated(mamba_ssm.RMSNormGated):
    """Unlike mamba's class, it gates before the norm by default."""

    def __init__(
        self, hidden_size: int, eps: float = 1e-5, group_size: int | None = None, norm_before_gate: bool = False,
        device: Any = None, dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, eps, group_size, norm_before_gate, device, dtype)


def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    """Returns `x / sqrt(sum(x ** 2) + eps)`, which is RMSNorm with `eps / width` and a weight of `width ** -0.5`."""
    shape = row_shape("x", x)
    weight = torch.full(shape, shape[0] ** -0.5, dtype=statistics_dtype(x), device=x.device)
    return functional.rms_norm(x, shape, weight, arguments.as_eps(eps) / shape[0], out_dtype=output_dtype or x.dtype)


l2_norm = l2norm


class L2Norm(torch.nn.Module):
    def __init__(self, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.eps, self.output_dtype = eps, output_dtype

    def forward(self, x: Tensor) -> Tensor:
        return l2norm(x, self.eps, self.output_dtype)
