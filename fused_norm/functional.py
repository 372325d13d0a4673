"""The norms as functions. They share these keyword-only options:

zero_centered        Multiply by `1 + weight`, added in fp32.
round_before_weight  Round as Hugging Face's Llama does: the normalized value, then the product, then the bias sum.
out_dtype            By default the input's dtype or, under autocast, the autocast dtype.
memory_efficient     Save the output for backward in place of the input, where the parameters make that safe.
persistent           True: a grid sized to the GPU loops over the rows. False: the grid grows with the rows.
                     None: the planner chooses. The output and the input's gradient have the same bits either way.
"""

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from ._core import arguments, checks, dropout
from ._core.call import FLOAT8, Settings, Shape, Tensors, output_dtype, sum_dtype
from ._routing import route
from ._routing.context import intercept, is_intercepted

__all__ = [
    "add_layer_norm",
    "add_layer_norm_",
    "add_rms_norm",
    "add_rms_norm_",
    "layer_norm",
    "layer_norm_fp8",
    "rms_norm",
    "rms_norm_fp8",
]


def layer_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float | None = 1e-5,
    *,
    out: Tensor | None = None,
    zero_centered: bool = False,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
    persistent: bool | None = None,
) -> Tensor:
    """LayerNorm over the trailing `normalized_shape`. `out` is for inference, and may be `input`."""
    if has_torch_function_unary(input) and is_intercepted(input):
        return intercept(layer_norm, **locals())
    operands = {"input": input, "weight": weight, "bias": bias}
    settings = (normalized_shape, True, eps, zero_centered, round_before_weight, persistent)
    if out is not None:
        return _write(out, operands, settings, out_dtype)
    return route.forward(operands, {"output": output_dtype(input, out_dtype)}, settings, memory_efficient)["output"]


def rms_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    zero_centered: bool = False,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
    persistent: bool | None = None,
) -> Tensor:
    """RMSNorm over the trailing `normalized_shape`. `eps=None` is float32's machine epsilon."""
    if has_torch_function_unary(input) and is_intercepted(input):
        return intercept(rms_norm, **locals())
    operands = {"input": input, "weight": weight, "bias": bias}
    settings = (normalized_shape, False, eps, zero_centered, round_before_weight, persistent)
    if out is not None:
        return _write(out, operands, settings, out_dtype)
    return route.forward(operands, {"output": output_dtype(input, out_dtype)}, settings, memory_efficient)["output"]


def add_layer_norm(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float | None = 1e-5,
    *,
    residual_dtype: torch.dtype | None = None,
    dropout_p: float = 0.0,
    zero_centered: bool = False,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
    persistent: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `(layer_norm(residual_out), residual_out)`, where `residual_out = dropout(input) + residual`.

    The sum is rounded to `residual_dtype`, by default the two dtypes promoted, before it is normalized.
    """
    if has_torch_function_unary(input) and is_intercepted(input):
        return intercept(add_layer_norm, **locals())
    operands = {"input": input, "residual": residual, "weight": weight, "bias": bias}
    settings = (normalized_shape, True, eps, zero_centered, round_before_weight, persistent)
    return _add(operands, settings, out_dtype, residual_dtype, dropout_p, memory_efficient)


def add_rms_norm(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    dropout_p: float = 0.0,
    zero_centered: bool = False,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
    persistent: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """`add_layer_norm` with RMSNorm."""
    if has_torch_function_unary(input) and is_intercepted(input):
        return intercept(add_rms_norm, **locals())
    operands = {"input": input, "residual": residual, "weight": weight, "bias": bias}
    settings = (normalized_shape, False, eps, zero_centered, round_before_weight, persistent)
    return _add(operands, settings, out_dtype, residual_dtype, dropout_p, memory_efficient)


def add_layer_norm_(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float | None = 1e-5,
    *,
    residual_dtype: torch.dtype | None = None,
    zero_centered: bool = False,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
    persistent: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """For inference: adds `input` into `residual`, overwrites `input` with the sum's norm, and returns both."""
    if has_torch_function_unary(input) and is_intercepted(input):
        return intercept(add_layer_norm_, **locals())
    operands = {"input": input, "residual": residual, "weight": weight, "bias": bias}
    settings = (normalized_shape, True, eps, zero_centered, round_before_weight, persistent)
    return _add_in_place(operands, settings, out_dtype, residual_dtype)


def add_rms_norm_(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    zero_centered: bool = False,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
    persistent: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """For inference: adds `input` into `residual`, overwrites `input` with the sum's norm, and returns both."""
    if has_torch_function_unary(input) and is_intercepted(input):
        return intercept(add_rms_norm_, **locals())
    operands = {"input": input, "residual": residual, "weight": weight, "bias": bias}
    settings = (normalized_shape, False, eps, zero_centered, round_before_weight, persistent)
    return _add_in_place(operands, settings, out_dtype, residual_dtype)


def layer_norm_fp8(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float | None = 1e-5,
    *,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    zero_centered: bool = False,
    persistent: bool | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """For inference: returns `(output, scale, residual_out)`, where `output * scale` approximates the norm.

    `output` is float8_e4m3fn. A given `scale` is one fp32 element on the device; `None` computes `max|y| / 448` for
    each row. `residual_out` is None without a residual.
    """
    if has_torch_function_unary(input) and is_intercepted(input):
        return intercept(layer_norm_fp8, **locals())
    operands = {"input": input, "residual": residual, "weight": weight, "bias": bias}
    settings = (normalized_shape, True, eps, zero_centered, False, persistent)
    return _to_fp8(operands, settings, scale, residual_dtype)


def rms_norm_fp8(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    zero_centered: bool = False,
    persistent: bool | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`layer_norm_fp8` with RMSNorm."""
    if has_torch_function_unary(input) and is_intercepted(input):
        return intercept(rms_norm_fp8, **locals())
    operands = {"input": input, "residual": residual, "weight": weight, "bias": bias}
    settings = (normalized_shape, False, eps, zero_centered, False, persistent)
    return _to_fp8(operands, settings, scale, residual_dtype)


# What both norms do in each form.


def _write(out: Tensor, operands: Tensors, settings: Settings, out_dtype: torch.dtype | None) -> Tensor:
    input = operands["input"]
    dtype = output_dtype(input, out_dtype)
    # Under autocast, `out` may still have the input's dtype.
    if out_dtype is not None or not isinstance(out, Tensor) or out.dtype != input.dtype:
        arguments.check_tensor("out", out, dtype, "input" if out_dtype is None else "out_dtype")
    if torch.is_grad_enabled():
        checks.check_no_gradient("out=", {**operands, "out": out})
    route.forward_into(operands, {}, settings, {"output": out})
    return out


def _add(
    operands: Tensors,
    settings: Settings,
    out_dtype: torch.dtype | None,
    residual_dtype: torch.dtype | None,
    dropout_p: float,
    memory_efficient: bool,
) -> tuple[Tensor, Tensor]:
    input, residual = operands["input"], operands["residual"]
    results = {"output": output_dtype(input, out_dtype), "residual_out": sum_dtype(input, residual, residual_dtype)}
    if dropout_p != 0:
        settings = (*settings, arguments.as_dropout_p(dropout_p))
        operands["seed"] = dropout.draw_seed(input)
    elif residual is None and results["residual_out"] == input.dtype:
        return route.forward(operands, {"output": results["output"]}, settings, memory_efficient)["output"], input
    found = route.forward(operands, results, settings, memory_efficient)
    return found["output"], found["residual_out"]


def _add_in_place(
    operands: Tensors, settings: Settings, out_dtype: torch.dtype | None, residual_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    input, residual = operands["input"], operands["residual"]
    if out_dtype is not None or not isinstance(input, Tensor):
        arguments.check_tensor("input", input, out_dtype, "out_dtype")
    if residual_dtype is not None or not isinstance(residual, Tensor):
        arguments.check_tensor("residual", residual, residual_dtype, "residual_dtype")
    if torch.is_grad_enabled():
        checks.check_no_gradient("The in-place form", operands)
    route.forward_into(operands, {}, settings, {"output": input, "residual_out": residual})
    return input, residual


def _to_fp8(
    operands: Tensors, settings: Settings, scale: Tensor | None, residual_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    input, residual, results = operands["input"], operands["residual"], {"output": FLOAT8}
    if not isinstance(input, Tensor):
        arguments.check_tensor("input", input)
    if torch.is_grad_enabled():
        checks.check_no_gradient("FP8 output", operands)
    if residual is not None:
        results["residual_out"] = sum_dtype(input, residual, residual_dtype)
    elif residual_dtype is not None:
        arguments.check_dtype("residual_dtype", residual_dtype)
    if scale is None:
        results["row_scales"] = torch.float32
    elif isinstance(scale, Tensor):
        operands["scale"] = scale.detach() if scale.requires_grad else scale
    else:
        raise TypeError(f"scale must be a Tensor or None, got {type(scale).__name__}")
    found = route.forward(operands, results, settings)
    return found["output"], found["row_scales"] if scale is None else scale, found.get("residual_out")
