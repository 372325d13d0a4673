"""fla's norms of `x + residual`. With `prenorm`, a call returns that sum as well."""

from typing import Any

import torch
from torch import Tensor

from ... import functional
from ..._core.call import output_dtype
from .._affine import RowNorm, row_shape
from .._dtypes import stream_dtype
from .._linear import project


def _group_size(width: int, num_groups: int) -> int | None:
    if num_groups < 1 or width % num_groups != 0:
        raise ValueError(f"num_groups must be positive and divide the width, {width}, got {num_groups}")
    return None if num_groups == 1 else width // num_groups


def _add_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, eps: float, prenorm: bool,
    residual_in_fp32: bool, is_rms_norm: bool, num_groups: int = 1, zero_centered: bool = False,
    linear: tuple[Tensor, Tensor | None] | None = None,
) -> Any:  # fmt: skip
    shape = row_shape("x", x, weight=weight, bias=bias)
    add_norm = functional.add_rms_norm if is_rms_norm else functional.add_layer_norm
    y, total = add_norm(
        x, residual, shape, weight, bias=bias, eps=eps, group_size=_group_size(shape[0], num_groups),
        zero_centered=zero_centered, out_dtype=x.dtype if linear is None else output_dtype(x),
        residual_dtype=stream_dtype(x, residual, residual_in_fp32 and prenorm),
    )  # fmt: skip
    if linear is not None:
        y = project(y, *linear)
    return (y, total) if prenorm else y


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None = None, eps: float = 1e-5,
    prenorm: bool = False, residual_in_fp32: bool = False, is_rms_norm: bool = False,
) -> Any:  # fmt: skip
    return _add_norm(x, weight, bias, residual, eps, prenorm, residual_in_fp32, is_rms_norm)


def rms_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None = None, eps: float = 1e-5,
    prenorm: bool = False, residual_in_fp32: bool = False,
) -> Any:  # fmt: skip
    return _add_norm(x, weight, bias, residual, eps, prenorm, residual_in_fp32, is_rms_norm=True)


def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None = None, eps: float = 1e-5,
    prenorm: bool = False, residual_in_fp32: bool = False, is_rms_norm: bool = False, num_groups: int = 1,
) -> Any:  # fmt: skip
    """Normalizes each group of the last dimension, for each token. This is not torch's GroupNorm."""
    return _add_norm(x, weight, bias, residual, eps, prenorm, residual_in_fp32, is_rms_norm, num_groups)


def layer_norm_linear(
    x: Tensor, norm_weight: Tensor | None, norm_bias: Tensor | None, linear_weight: Tensor, linear_bias: Tensor | None,
    residual: Tensor | None = None, eps: float = 1e-5, prenorm: bool = False, residual_in_fp32: bool = False,
    is_rms_norm: bool = False, num_groups: int = 1,
) -> Any:  # fmt: skip
    return _add_norm(
        x, norm_weight, norm_bias, residual, eps, prenorm, residual_in_fp32, is_rms_norm, num_groups,
        linear=(linear_weight, linear_bias),
    )  # fmt: skip


group_norm_linear = layer_norm_linear


def rms_norm_linear(
    x: Tensor, norm_weight: Tensor | None, norm_bias: Tensor | None, linear_weight: Tensor, linear_bias: Tensor | None,
    residual: Tensor | None = None, eps: float = 1e-5, prenorm: bool = False, residual_in_fp32: bool = False,
) -> Any:  # fmt: skip
    return layer_norm_linear(
        x, norm_weight, norm_bias, linear_weight, linear_bias, residual, eps, prenorm, residual_in_fp32, True
    )


class _Norm(RowNorm):
    is_rms_norm = False
    num_groups = 1

    def __init__(
        self, hidden_size: int, elementwise_affine: bool = True, bias: bool = False, eps: float = 1e-5,
        device: Any = None, dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, eps, device, dtype, elementwise_affine, elementwise_affine and bias)
        self.hidden_size, self.elementwise_affine = hidden_size, elementwise_affine


class _Grouped(_Norm):
    def __init__(
        self, num_groups: int, hidden_size: int, elementwise_affine: bool = True, bias: bool = False, eps: float = 1e-5,
        is_rms_norm: bool = False, device: Any = None, dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, elementwise_affine, bias, eps, device, dtype)
        _group_size(hidden_size, num_groups)
        self.num_groups, self.is_rms_norm = num_groups, is_rms_norm


class _Plain(_Norm):
    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        return _add_norm(
            x, self.weight, self.bias, residual, self.eps, prenorm, residual_in_fp32, self.is_rms_norm, self.num_groups,
            zero_centered=self.zero_centered_weight and self.weight is not None,
        )  # fmt: skip


class _Linear(_Norm):
    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None, prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:  # fmt: skip
        """`weight` and `bias` are the linear layer's."""
        return layer_norm_linear(
            x, self.weight, self.bias, weight, bias, residual, self.eps, prenorm, residual_in_fp32, self.is_rms_norm,
            self.num_groups,
        )  # fmt: skip


class LayerNorm(_Plain):
    pass


class RMSNorm(_Plain):
    is_rms_norm = True

    def __init__(
        self, hidden_size: int, elementwise_affine: bool = True, bias: bool = False, eps: float = 1e-5,
        device: Any = None, dtype: torch.dtype | None = None, *, zero_centered_weight: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, elementwise_affine, bias, eps, device, dtype)
        self.zero_centered_weight = zero_centered_weight
        self.reset_parameters()


class GroupNorm(_Grouped, _Plain):
    pass


class LayerNormLinear(_Linear):
    pass


class RMSNormLinear(_Linear):
    is_rms_norm = True


class GroupNormLinear(_Grouped, _Linear):
    pass
