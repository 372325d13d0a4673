"""The stand-ins' weights and biases: the check of their shape, and the base classes of the modules that hold them."""

from typing import Any

import torch
from torch import Tensor

from .._core import arguments
from .._core.options import Shape
from .._module_hooks import NormModule
from ._dtypes import dtype_of


def check_shared(normalized_shape: Shape, **parameters: Any) -> None:
    """Refuses parameters that vary by row. Our own functions take them, but to a replaced library they are a bug."""
    for name, parameter in parameters.items():
        if isinstance(parameter, Tensor) and parameter.dim() > 1:
            arguments.check_like(name, parameter, arguments.as_shape(normalized_shape), "normalized_shape", parameter)


def row_shape(name: str, input: Tensor, **parameters: Any) -> torch.Size:
    """The normalized shape of a library that normalizes the last dimension, with parameters shared by all rows."""
    dtype_of(name, input)
    if input.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension, got a scalar")
    shape = input.shape[-1:]
    check_shared(shape, **parameters)
    return shape


class AffineNorm(NormModule):
    """Not a torch.nn.LayerNorm, as the replaced classes are not: optimizer groups that go by class stay as saved."""

    def __init__(self, normalized_shape: Shape, eps: float | None, *parameters: str, **factory: Any) -> None:
        """`parameters` are the names of those to allocate. Subclasses give them their values."""
        super().__init__()
        self.normalized_shape = torch.Size(arguments.as_shape(normalized_shape))
        if eps is not None:
            arguments.as_eps(eps)
        for name in parameters:
            self.register_parameter(name, torch.nn.Parameter(torch.empty(self.normalized_shape, **factory)))


class RowNorm(AffineNorm):
    """A module of flash-attn, mamba or fla. It always has `weight` and `bias`, either of which may be None."""

    weight: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        eps: float,
        device: Any,
        dtype: torch.dtype | None,
        has_weight: bool = True,
        has_bias: bool = False,
        zero_centered_weight: bool = False,
    ) -> None:
        held = [name for name, is_held in (("weight", has_weight), ("bias", has_bias)) if is_held]
        super().__init__(hidden_size, eps, *held, device=device, dtype=dtype)
        for name in ("weight", "bias"):
            if name not in held:
                self.register_parameter(name, None)
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset(self.weight, self.bias, self.zero_centered_weight)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape[0]}, eps={self.eps}"


def reset(weight: Tensor | None, bias: Tensor | None = None, zero_centered: bool = False) -> None:
    """Makes the affine step the identity."""
    if weight is not None:
        (torch.nn.init.zeros_ if zero_centered else torch.nn.init.ones_)(weight)
    if bias is not None:
        torch.nn.init.zeros_(bias)
