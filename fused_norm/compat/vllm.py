"""The norms of `vllm._custom_ops`. They write into their arguments and record no gradient."""

from torch import Tensor

from .. import functional
from .._core import arguments
from .._routing.context import without_gradients
from ._affine import row_shape
from ._dtypes import dtype_of

__all__ = ["fused_add_rms_norm", "rms_norm"]


@without_gradients
def rms_norm(out: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> None:
    """Writes the norm of `input` to `out`. A 2-D weight has a row for each index of the input's first dimension."""
    out_dtype = dtype_of("out", out)
    is_per_row = isinstance(weight, Tensor) and weight.dim() == 2
    shape = row_shape("input", input, weight=None if is_per_row else weight)
    if weight is not None and is_per_row and input.dim() >= 2:
        arguments.check_like("weight", weight, (len(input), *shape), "input's first and last dimensions", input)
        weight = weight.reshape(len(input), *[1] * (input.dim() - 2), *shape)
    functional.rms_norm(input, shape, weight, epsilon, out=out, out_dtype=out_dtype)


@without_gradients
def fused_add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float) -> None:
    """Adds `input` into `residual`, and overwrites `input` with the norm of that sum."""
    functional.add_rms_norm_(input, residual, row_shape("input", input, weight=weight), weight, epsilon)
