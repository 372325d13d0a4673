"""LayerNorm and RMSNorm for PyTorch, on CUDA and CPU kernels that take any width."""

from . import compat
from ._convert import convert
from ._version import __version__
from .functional import (
    Quantized,
    add_layer_norm,
    add_layer_norm_,
    add_rms_norm,
    add_rms_norm_,
    gated_layer_norm,
    gated_rms_norm,
    layer_norm,
    layer_norm_fp8,
    quantized_layer_norm,
    quantized_rms_norm,
    rms_norm,
    rms_norm_fp8,
)
from .modules import FastGatedRMSNorm, FastLayerNorm, FastLayerNormFN, FastRMSNorm

__all__ = [
    "FastGatedRMSNorm",
    "FastLayerNorm",
    "FastLayerNormFN",
    "FastRMSNorm",
    "Quantized",
    "__version__",
    "add_layer_norm",
    "add_layer_norm_",
    "add_rms_norm",
    "add_rms_norm_",
    "compat",
    "convert",
    "gated_layer_norm",
    "gated_rms_norm",
    "layer_norm",
    "layer_norm_fp8",
    "quantized_layer_norm",
    "quantized_rms_norm",
    "rms_norm",
    "rms_norm_fp8",
]
