"""The norms of `intel_extension_for_pytorch.llm.functional`. The residual comes first, and only y is returned."""

from torch import Tensor

from .._core.call import sum_dtype
from .._core.memory import OverlapError
from .._core.options import options_for
from .._routing import route
from ._affine import row_shape

__all__ = ["add_layer_norm", "add_rms_norm"]


def _add_norm(
    subtract_mean: bool,
    residual: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    add_back: bool,
) -> Tensor:
    options = options_for(x, row_shape("x", x, weight=weight, bias=bias), subtract_mean=subtract_mean, eps=eps)
    wanted = {"output": x.dtype}
    operands = {"input": x, "residual": residual, "weight": weight, "bias": bias}
    if residual is not None:
        wanted["residual_out"] = sum_dtype(x, residual)
    if residual is None or not add_back:
        return route.forward(operands, wanted, options)["output"]
    try:
        return route.forward_into(operands, wanted, options, {"residual_out": residual})["output"]
    except OverlapError:  # ipex lets x share memory with the residual
        return route.forward_into({**operands, "input": x.clone()}, wanted, options, {"residual_out": residual})[
            "output"
        ]


def add_layer_norm(
    residual: Tensor | None, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, add_back: bool = False
) -> Tensor:
    """The LayerNorm of `x + residual`. `add_back` also stores that sum in `residual`."""
    return _add_norm(True, residual, x, weight, bias, eps, add_back)


def add_rms_norm(
    residual: Tensor | None, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, add_back: bool = False
) -> Tensor:
    """The RMSNorm of `x + residual`. `add_back` also stores that sum in `residual`."""
    return _add_norm(False, residual, x, weight, bias, eps, add_back)
