"""The norms of flash-linear-attention. A norm has x's dtype, also under autocast, which the Linear forms follow."""

from .fused_norm_gate import (
    FusedLayerNormGated,
    FusedLayerNormGatedLinear,
    FusedLayerNormSwishGate,
    FusedLayerNormSwishGateLinear,
    FusedRMSNormGated,
    FusedRMSNormGatedLinear,
    FusedRMSNormSwishGate,
    FusedRMSNormSwishGateLinear,
    layer_norm_gated,
    layer_norm_gated_linear,
    layer_norm_swish_gate_linear,
    rms_norm_gated,
    rms_norm_gated_linear,
    rms_norm_swish_gate_linear,
)
from .l2 import L2Norm, l2_norm, l2norm
from .layernorm import (
    GroupNorm,
    GroupNormLinear,
    LayerNorm,
    LayerNormLinear,
    RMSNorm,
    RMSNormLinear,
    group_norm,
    group_norm_linear,
    layer_norm,
    layer_norm_linear,
    rms_norm,
    rms_norm_linear,
)
from .layernorm_gated import LayerNormGated, RMSNormGated, layernorm_fn, rmsnorm_fn

__all__ = [
    "FusedLayerNormGated", "FusedLayerNormGatedLinear", "FusedLayerNormSwishGate", "FusedLayerNormSwishGateLinear",
    "FusedRMSNormGated", "FusedRMSNormGatedLinear", "FusedRMSNormSwishGate", "FusedRMSNormSwishGateLinear", "GroupNorm",
    "GroupNormLinear", "L2Norm", "LayerNorm", "LayerNormGated", "LayerNormLinear", "RMSNorm", "RMSNormGated",
    "RMSNormLinear", "group_norm", "group_norm_linear", "l2_norm", "l2norm", "layer_norm", "layer_norm_gated",
    "layer_norm_gated_linear", "layer_norm_linear", "layer_norm_swish_gate_linear", "layernorm_fn", "rms_norm",
    "rms_norm_gated", "rms_norm_gated_linear", "rms_norm_linear", "rms_norm_swish_gate_linear", "rmsnorm_fn",
]  # fmt: skip
