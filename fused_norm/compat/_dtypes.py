"""The dtypes that more than one stand-in needs."""

import torch
from torch import Tensor

from .._core import arguments
from .._core.call import statistics_dtype

HALVES = (torch.float16, torch.bfloat16)


def dtype_of(name: str, tensor: Tensor) -> torch.dtype:
    """Asks before the core has checked the tensor, so it raises the core's error for something else."""
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        arguments.check_tensor(name, tensor)
    return tensor.dtype


def next_layer_dtype(input: Tensor, weight: Tensor | None) -> torch.dtype:
    """The input's, except that a 16-bit model with an fp32 residual stream needs its 16 bits back from each norm."""
    dtype = dtype_of("input", input)
    return weight.dtype if dtype == torch.float32 and weight is not None and weight.dtype in HALVES else dtype


def stream_dtype(input: Tensor, residual: Tensor | None, residual_in_fp32: bool) -> torch.dtype:
    """flash-attn's rule for the sum: a residual keeps its dtype, so `residual_in_fp32` only starts an fp32 stream."""
    if residual is not None:
        return dtype_of("residual", residual)
    return statistics_dtype(input) if residual_in_fp32 else input.dtype
