"""Forward and backward without autograd, for the modules whose callers carry the statistics themselves."""

import math

import torch
from torch import Tensor

from .._core import arguments, checks
from .._core.call import Results, Tensors, statistics_dtype
from .._core.options import Options
from .._routing import route
from .._routing.context import without_gradients
from ._affine import check_shared
from ._dtypes import dtype_of


@without_gradients
def forward(operands: Tensors, wanted: Results, options: Options) -> Tensors:
    """The results include "statistics": a flat rstd, then for LayerNorm a flat mean."""
    dtype_of("input", operands["input"])
    check_shared(options.shape, weight=operands.get("weight"), bias=operands.get("bias"))
    return route.forward(operands, {**wanted, "statistics": torch.float32}, options)


@without_gradients
def backward(
    tensors: Tensors,
    saved: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    wanted: Results,
    options: Options,
    from_output: bool = False,
) -> Tensors:
    """`saved` is what forward normalized or, with `from_output`, forward's output: then no mean is needed."""
    check_shared(options.shape, weight=tensors.get("weight"), bias=tensors.get("bias"))
    checks.check_forward({**tensors, "input": saved}, {}, options)
    named = {"the saved rstd": rstd}
    if options.subtract_mean:
        named["the saved mean"] = rstd if from_output else mean  # type: ignore[assignment]
    rows = math.prod(saved.shape[: -len(options.shape)])
    for name, statistic in named.items():
        arguments.check_tensor(name, statistic, statistics_dtype(saved), "forward's")
        arguments.check_like(name, statistic, (rows,), "the rows", saved)
    arguments.check_tensor("grad_output", tensors["grad_output"])
    statistics = torch.stack(list(named.values())) if options.subtract_mean else rstd.unsqueeze(0)
    tensors = {**tensors, "output" if from_output else "source": saved, "statistics": statistics}
    return route.backward(tensors, dict(wanted), options)


def check_beta(beta: Tensor | None, from_output: bool) -> None:
    """For the calls whose forward adds a beta. Taking a missing one for zero would give wrong gradients."""
    if from_output and beta is None:
        raise TypeError(
            "beta must be a Tensor with memory_efficient=True, which subtracts it from the output, got None. "
            "Pass zeros if forward had no beta."
        )


def finish(partial: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A parameter's gradient, and the [1, width] table of partial sums that some libraries return beside it."""
    return partial.to(dtype, copy=True), partial.unsqueeze(0)
