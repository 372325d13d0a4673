"""fla's `l2norm`. A module of that name would hide the function in this package."""

import torch
from torch import Tensor

from ... import functional
from ..._core import arguments
from ..._core.call import statistics_dtype
from .._affine import row_shape


def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    """Returns `x / sqrt(sum(x ** 2) + eps)`, which is RMSNorm with `eps / width` and a weight of `width ** -0.5`."""
    shape = row_shape("x", x)
    weight = torch.full(shape, shape[0] ** -0.5, dtype=statistics_dtype(x), device=x.device)
    return functional.rms_norm(x, shape, weight, arguments.as_eps(eps) / shape[0], out_dtype=output_dtype or x.dtype)


l2_norm = l2norm


class L2Norm(torch.nn.Module):
    def __init__(self, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.eps, self.output_dtype = eps, output_dtype

    def forward(self, x: Tensor) -> Tensor:
        return l2norm(x, self.eps, self.output_dtype)
