"""Forward and backward on plain tensors.

A call goes to the binding unchecked, since that checks it and allocates its results far faster than Python can. If it
refuses, `fallback` looks for the reason.
"""

from torch import Tensor

from . import devices, fallback
from .call import Options, Results, Settings, Tensors
from .torch_private import is_profiling, profiler_range


def run(direction: str, rows: Tensor, tensors: Tensors, results: Results, settings: Settings) -> Tensors:
    """Runs "forward" or "backward" on the device of `rows`, fills in `results` and returns them."""
    kernels = devices.kernels_for(rows)
    if kernels is not None:
        try:
            if is_profiling():
                norm = "layer_norm" if Options(*settings).subtract_mean else "rms_norm"
                with profiler_range(f"fused_norm::{norm}_{direction}"):
                    kernels.launch(direction, tensors, results, settings)
            else:
                kernels.launch(direction, tensors, results, settings)
            return results
        except kernels.refusal:
            pass
    fallback.run(direction, rows, tensors, results, settings)
    return results
