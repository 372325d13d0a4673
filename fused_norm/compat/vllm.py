"""The norms of `vllm._custom_ops`. They write into their arguments and record no gradient."""

import torch
from torch import Tensor

from .. import functional
from .._core import arguments
from .._routing.context import without_gradients
from ._dtypes import dtype_of

__all__ = ["fused_add_rms_norm", "rms_norm"]


@without_gradients
def rms_norm(out: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> None:
    """Writes the norm of `input` to `out`. A 2-D weight has a row for each index of the input's first dimension."""
    out_dtype = dtype_of("out", out)
    dtype_of("input", input)
    shape = input.shape[-1:]
    if not (isinstance(weight, Tensor) and weight.dim() == 2 and input.dim() >= 2):
        functional.rms_norm(input, shape, weight, epsilon, out=out, out_dtype=out_dtype)
        return
    arguments.check_like("weight", weight, (len(input), *shape), "input's first and last dimensions", input)
    arguments.check_like("out", out, input.shape, "input", input)
    unscaled = functional.rms_norm(input, shape, None, epsilon, out_dtype=torch.promote_types(out_dtype, torch.float32))
    out.copy_(unscaled.mul_(weight.reshape(len(input), *[1] * (input.dim() - 2), *shape)))


@without_gradients
def fused_add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float) -> None:
    """Adds `input` into `residual`, and overwrites `input` with the norm of that sum."""
    dtype_of("input", input)
    functional.add_rms_norm_(input, residual, input.shape[-1:], weight, epsilon)
