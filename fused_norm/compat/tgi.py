"""The norm layers of text-generation-inference. They never write to their arguments, at any width or on any device."""

from typing import Any

import torch
from torch import Tensor

from .. import functional
from ._affine import check_shared
from ._dtypes import dtype_of

__all__ = ["FastLayerNorm", "FastRMSNorm"]


def _dtypes(hidden_states: Tensor, residual: Tensor | None) -> dict[str, Any]:
    """Each of the two streams keeps its dtype."""
    residual_dtype = None if residual is None else dtype_of("residual", residual)
    return {"out_dtype": dtype_of("hidden_states", hidden_states), "residual_dtype": residual_dtype}


class FastLayerNorm(torch.nn.LayerNorm):
    @classmethod
    def load(cls, prefix: str, weights: Any, eps: float) -> "FastLayerNorm":
        """`weights` has `get_tensor(name)`."""
        norm = cls.load_no_bias(prefix, weights, eps)
        norm.bias = torch.nn.Parameter(weights.get_tensor(f"{prefix}.bias"))
        return norm

    @classmethod
    def load_no_bias(cls, prefix: str, weights: Any, eps: float) -> "FastLayerNorm":
        weight = weights.get_tensor(f"{prefix}.weight")
        norm = cls(weight.shape, eps=eps, bias=False, device="meta")
        norm.weight = torch.nn.Parameter(weight)
        return norm

    def forward(self, hidden_states: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Returns the norm of `hidden_states + residual`, and that sum."""
        dtypes = _dtypes(hidden_states, residual)
        check_shared(self.normalized_shape, weight=self.weight, bias=self.bias)
        return functional.add_layer_norm(
            hidden_states, residual, self.normalized_shape, self.weight, self.bias, self.eps, **dtypes
        )


class FastRMSNorm(torch.nn.Module):
    def __init__(self, weight: Tensor, eps: float) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(weight)
        self.variance_epsilon = eps

    @classmethod
    def load(cls, prefix: str, weights: Any, eps: float = 1e-6) -> "FastRMSNorm":
        """`weights` has `get_tensor(name)`."""
        return cls(weights.get_tensor(f"{prefix}.weight"), eps)

    def forward(self, hidden_states: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the norm of `hidden_states + residual`, and that sum."""
        dtypes = _dtypes(hidden_states, residual)
        return functional.add_rms_norm(
            hidden_states, residual, self.weight.shape, self.weight, self.variance_epsilon, **dtypes
        )
