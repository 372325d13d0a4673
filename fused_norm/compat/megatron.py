"""The norm classes of Megatron's forks, and one for megatron-core's layer specs. None of them follows autocast."""

from typing import Any

import torch
from torch import Tensor

from .. import functional
from .._core.options import Shape
from . import apex
from ._affine import AffineNorm, check_shared, reset
from ._dtypes import dtype_of, next_layer_dtype

__all__ = ["FusedNorm", "LightopRMSNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm", "RMSNorm"]


class _MegatronNorm(AffineNorm):
    def __init__(self, normalized_shape: Shape, eps: float, sequence_parallel: bool, *parameters: str) -> None:
        super().__init__(normalized_shape, eps, *parameters)
        self.eps, self.sequence_parallel = eps, sequence_parallel

    def _needs_its_forward(self) -> bool:
        return getattr(self, "apply_layernorm_1p", False) or getattr(self, "zero_centered_gamma", False)

    def _normalize(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, subtract_mean: bool, **options: Any
    ) -> Tensor:
        dtype = next_layer_dtype(input, weight)
        check_shared(self.normalized_shape, weight=weight, bias=bias)
        norm = functional.layer_norm if subtract_mean else functional.rms_norm
        return norm(input, self.normalized_shape, weight, bias=bias, eps=self.eps, out_dtype=dtype, **options)

    def extra_repr(self) -> str:
        return f"{tuple(self.normalized_shape)}, eps={self.eps}, sequence_parallel={self.sequence_parallel}"


class MixedFusedLayerNorm(_MegatronNorm):
    """Megatron-DeepSpeed's LayerNorm. `no_persist_layer_norm` selects the schedule, at any width."""

    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        no_persist_layer_norm: bool = True,
        sequence_parallel: bool = False,
        apply_layernorm_1p: bool = False,
        mem_efficient_ln: bool = True,
    ) -> None:
        super().__init__(normalized_shape, eps, sequence_parallel, "weight", "bias")
        self.no_persist_layer_norm = no_persist_layer_norm
        self.apply_layernorm_1p = apply_layernorm_1p
        self.mem_efficient_ln = mem_efficient_ln
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset(self.weight, self.bias, self.apply_layernorm_1p)

    def forward(self, input: Tensor) -> Tensor:
        return self._normalize(
            input,
            self.weight,
            self.bias,
            subtract_mean=True,
            zero_centered=self.apply_layernorm_1p,
            persistent=not self.no_persist_layer_norm,
            memory_efficient=self.mem_efficient_ln,
        )


class MixedFusedRMSNorm(_MegatronNorm):
    """Megatron-DeepSpeed's RMSNorm. It saves its parameter as `scale`, and loads it as `scale` or `weight`."""

    scale: Tensor
    norm_fn = apex.FusedRMSNormAffineFunction  # for subclasses whose forward calls it

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        no_persist_layer_norm: bool = True,
        sequence_parallel: bool = False,
        apply_rmsnorm_1p: bool = False,
        mem_efficient_rms: bool = True,
    ) -> None:
        super().__init__(normalized_shape, eps, sequence_parallel, "scale")
        self.no_persist_layer_norm = no_persist_layer_norm
        self.apply_rmsnorm_1p = apply_rmsnorm_1p
        self.mem_efficient_rms = mem_efficient_rms
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset(self.scale, None, self.apply_rmsnorm_1p)

    def forward(self, input: Tensor) -> Tensor:
        return self._normalize(
            input,
            self.scale,
            None,
            subtract_mean=False,
            zero_centered=self.apply_rmsnorm_1p,
            persistent=not self.no_persist_layer_norm,
            memory_efficient=self.mem_efficient_rms,
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if f"{prefix}weight" in state_dict and f"{prefix}scale" not in state_dict:
            state_dict[f"{prefix}scale"] = state_dict.pop(f"{prefix}weight")  # torch hands us a copy of the dict
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class RMSNorm(_MegatronNorm):
    """Megatron's RMSNorm in torch ops, with its results: it rounds before the weight, and promotes with its dtype."""

    weight: Tensor

    def __init__(self, dim: int, eps: float = 1e-6, sequence_parallel: bool = False, config: Any = None) -> None:
        super().__init__(dim, eps, sequence_parallel, "weight")
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.promote_types(dtype_of("x", x), self.weight.dtype)
        check_shared(self.normalized_shape, weight=self.weight)
        return functional.rms_norm(
            x, self.normalized_shape, self.weight, self.eps, round_before_weight=True, out_dtype=dtype
        )


class LightopRMSNorm(_MegatronNorm):
    """The RMSNorm of Megatron for Hygon's DCU."""

    weight: Tensor

    def __init__(self, dim: int, eps: float = 1e-6, sequence_parallel: bool = False) -> None:
        super().__init__(dim, eps, sequence_parallel, "weight")
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset(self.weight)

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        check_shared(self.normalized_shape, weight=self.weight)
        return functional.rms_norm(inp, self.normalized_shape, self.weight, self.eps, out_dtype=dtype_of("inp", inp))


class _LightopRMSNorm(torch.autograd.Function):
    """Leaves `ln_out` alone: returning an argument would make the output a view, which Megatron's pipeline rejects."""

    @staticmethod
    def forward(ctx: Any, inp: Tensor, weight: Tensor, ln_out: Any, eps: float, is_grad_enabled: bool) -> Tensor:
        dtype_of("weight", weight)
        if ctx is None:  # how the fork calls it under no_grad
            return functional.rms_norm(inp, weight.shape, weight, eps, out_dtype=dtype_of("inp", inp))
        return apex.FusedRMSNormAffineFunction.forward(ctx, inp, weight, weight.shape, eps)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:  # type: ignore[override]
        return apex.FusedRMSNormAffineFunction.backward(ctx, grad_output)


class FusedNorm(_MegatronNorm):
    """LayerNorm or RMSNorm for megatron-core's layer specs, as its `TransformerConfig` says."""

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        config: Any,
        hidden_size: Shape,
        eps: float = 1e-5,
        persist_layer_norm: bool = True,
        zero_centered_gamma: bool = False,
        normalization: str = "LayerNorm",
    ) -> None:
        """The last three are ignored, as megatron-core's own norms ignore them."""
        if config.normalization not in ("LayerNorm", "RMSNorm"):
            raise ValueError(f"config.normalization must be 'LayerNorm' or 'RMSNorm', got {config.normalization!r}")
        parameters = ("weight", "bias") if config.normalization == "LayerNorm" else ("weight",)
        super().__init__(hidden_size, eps, config.sequence_parallel, *parameters)
        if config.normalization == "RMSNorm":
            self.register_parameter("bias", None)
        self.normalization = config.normalization
        self.zero_centered_gamma = config.layernorm_zero_centered_gamma
        self.memory_efficient = config.memory_efficient_layer_norm
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset(self.weight, self.bias, self.zero_centered_gamma)

    def forward(self, input: Tensor) -> Tensor:
        return self._normalize(
            input,
            self.weight,
            self.bias,
            subtract_mean=self.normalization == "LayerNorm",
            zero_centered=self.zero_centered_gamma,
            memory_efficient=self.memory_efficient,
        )

    def extra_repr(self) -> str:
        return f"{self.normalization}, {super().extra_repr()}"
