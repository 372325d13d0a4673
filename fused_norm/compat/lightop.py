"""The RMSNorm of `lightop`, Hygon's operator library."""

import torch
from torch import Tensor

from .._core.options import options_for
from .._routing import route
from .._routing.context import without_gradients
from . import _raw
from ._dtypes import dtype_of

__all__ = ["rmsnorm_backward", "rmsnorm_forward"]


@without_gradients
def rmsnorm_forward(
    x: Tensor, weight: Tensor, output: Tensor | None = None, eps: float = 1e-5, training: bool = True
) -> tuple[Tensor, Tensor | None]:
    """Returns (y, rstd). y is `output` if that is given, and rstd is None unless `training`."""
    wanted = {"output": dtype_of("x", x), "statistics": torch.float32} if training else {"output": dtype_of("x", x)}
    dtype_of("weight", weight)
    operands, options = {"input": x, "weight": weight}, options_for(x, weight.shape, subtract_mean=False, eps=eps)
    if output is None:
        results = route.forward(operands, wanted, options)
    else:
        dtype_of("output", output)
        results = route.forward_into(operands, wanted, options, {"output": output})
    return results["output"], results["statistics"][0] if training else None


def rmsnorm_backward(grad: Tensor, x: Tensor, rstd: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    """Returns (dx, dgamma)."""
    wanted = {"grad_input": dtype_of("x", x), "grad_weight": dtype_of("gamma", gamma)}
    dtype_of("grad", grad)
    options = options_for(x, gamma.shape, subtract_mean=False, eps=0.0)
    gradients = _raw.backward({"grad_output": grad, "weight": gamma}, x, None, rstd, wanted, options)
    return gradients["grad_input"], gradients["grad_weight"]
