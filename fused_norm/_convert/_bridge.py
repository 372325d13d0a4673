"""All that `convert` takes from the package's private layers. Its norms run through the public functions."""

from typing import Any

import torch
from torch import Tensor

from .._accuracy import Truth, truths
from .._core import reference, torch_private
from .._core.arguments import is_number
from .._core.devices import has_kernels
from .._core.options import Options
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
    *,
    normalized_shape: tuple[int, ...],
    weight: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    gate: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """The plain or gated public function in torch ops, so that a trial depends on no backend."""
    operands = {"input": input, "weight": weight, "bias": bias, "gate": gate}
    results = reference.forward(operands, {"output": out_dtype}, Options(normalized_shape, subtract_mean, **options))
    return results["output"]
