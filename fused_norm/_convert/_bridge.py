"""All that `convert` takes from the package's private layers. Its norms run through the public functions."""

import torch
from torch import Tensor

from .._accuracy import Truth, truths
from .._core import reference, torch_private
from .._core.arguments import is_number
from .._core.call import Options
from .._core.devices import has_kernels
from .._module_hooks import refuse_script
from .._routing.route import uses_torch_ops

__all__ = [
    "Truth",
    "has_kernels",
    "is_number",
    "reference_norm",
    "refuse_script",
    "torch_private",
    "truths",
    "uses_torch_ops",
]


def reference_norm(
    subtract_mean: bool,
    input: Tensor,
    shape: tuple[int, ...],
    weight: Tensor | None,
    *,
    bias: Tensor | None,
    eps: float,
    out_dtype: torch.dtype,
    zero_centered: bool = False,
    round_before_weight: bool = False,
) -> Tensor:
    """`layer_norm` or `rms_norm` in plain torch ops, so that a trial depends on no backend."""
    options = Options(shape, subtract_mean, eps, zero_centered, round_before_weight)
    return reference.forward({"input": input, "weight": weight, "bias": bias}, {"output": out_dtype}, options)["output"]
