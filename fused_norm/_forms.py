"""What LayerNorm and RMSNorm both do in each form of `fused_norm.functional`, apart from the plainest."""

import torch
from torch import Tensor

from ._core import arguments, blocks, checks, dropout
from ._core.call import FLOAT8, Options, Results, Settings, Tensors, output_dtype, promoted_dtype, resolve, sum_dtype
from ._routing import route


def norm(
    operands: Tensors,
    settings: Settings,
    out_dtype: torch.dtype | None,
    memory_efficient: bool,
    group_size: int | None,
    addend: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    input = operands["input"]
    dtype, without_autocast = output_dtype(input, out_dtype), input.dtype
    if group_size is not None:
        settings = (*settings, 0.0, group_size)
    if addend is not None:
        operands["addend"] = addend
        if out_dtype is None:
            without_autocast = promoted_dtype(input, "addend", addend)
            dtype = dtype if dtype is addend.dtype else torch.promote_types(dtype, addend.dtype)
    if out is None:
        return route.forward(operands, {"output": dtype}, settings, memory_efficient)["output"]

    if out_dtype is not None or not isinstance(out, Tensor) or out.dtype != without_autocast:
        source = "out_dtype" if out_dtype is not None else "input" if addend is None else "input and addend"
        arguments.check_tensor("out", out, dtype, source)
    if torch.is_grad_enabled():
        checks.check_no_gradient("out=", {**operands, "out": out})
    route.forward_into(operands, {}, settings, {"output": out})
    return out


def gated(
    operands: Tensors,
    settings: Settings,
    out_dtype: torch.dtype | None,
    memory_efficient: bool,
    group_size: int | None,
    gate: Tensor | None,
    activation: str,
    gate_first: bool,
) -> Tensor:
    arguments.check_choice("activation", activation, arguments.ACTIVATIONS)
    if gate is None:
        return norm(operands, settings, out_dtype, memory_efficient, group_size, None, None)
    operands["gate"] = gate
    settings = (*settings, 0.0, group_size, activation, bool(gate_first))
    return route.forward(operands, {"output": output_dtype(operands["input"], out_dtype)}, settings)["output"]


def add(
    operands: Tensors,
    settings: Settings,
    out_dtype: torch.dtype | None,
    residual_dtype: torch.dtype | None,
    dropout_p: float,
    memory_efficient: bool,
    group_size: int | None,
    multiplier: Tensor | None,
) -> tuple[Tensor, Tensor]:
    input, residual = operands["input"], operands["residual"]
    results = {"output": output_dtype(input, out_dtype), "residual_out": sum_dtype(input, residual, residual_dtype)}
    if dropout_p != 0:
        settings = (*settings, arguments.as_dropout_p(dropout_p), group_size)
        operands["seed"] = dropout.draw_seed(input)
    elif group_size is not None:
        settings = (*settings, 0.0, group_size)
    if multiplier is not None:
        operands["multiplier"] = multiplier
    elif residual is None and dropout_p == 0 and results["residual_out"] == input.dtype:
        return route.forward(operands, {"output": results["output"]}, settings, memory_efficient)["output"], input
    found = route.forward(operands, results, settings, memory_efficient)
    return found["output"], found["residual_out"]


def add_in_place(
    operands: Tensors,
    settings: Settings,
    out_dtype: torch.dtype | None,
    residual_dtype: torch.dtype | None,
    group_size: int | None,
    multiplier: Tensor | None,
) -> tuple[Tensor, Tensor]:
    input, residual = operands["input"], operands["residual"]
    if group_size is not None:
        settings = (*settings, 0.0, group_size)
    if multiplier is not None:
        operands["multiplier"] = multiplier
    if out_dtype is not None or not isinstance(input, Tensor):
        arguments.check_tensor("input", input, out_dtype, "out_dtype")
    if residual_dtype is not None or not isinstance(residual, Tensor):
        arguments.check_tensor("residual", residual, residual_dtype, "residual_dtype")
    if torch.is_grad_enabled():
        checks.check_no_gradient("The in-place form", operands)
    route.forward_into(operands, {}, settings, {"output": input, "residual_out": residual})
    return input, residual


def _for_inference(form: str, operands: Tensors, residual_dtype: torch.dtype | None) -> Results:
    """Checks a call that quantizes, and returns what it wants of the residual add."""
    input, residual = operands["input"], operands["residual"]
    if not isinstance(input, Tensor):
        arguments.check_tensor("input", input)
    if torch.is_grad_enabled():
        checks.check_no_gradient(form, operands)
    if residual is not None:
        return {"residual_out": sum_dtype(input, residual, residual_dtype)}
    if residual_dtype is not None:
        arguments.check_dtype("residual_dtype", residual_dtype)
    return {}


def _as_constant(name: str, scale: Tensor) -> Tensor:
    if not isinstance(scale, Tensor):
        raise TypeError(f"{name} must be a Tensor or None, got {type(scale).__name__}")
    return scale.detach() if scale.requires_grad else scale


def to_fp8(
    operands: Tensors, settings: Settings, scale: Tensor | None, residual_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    results = _for_inference("FP8 output", operands, residual_dtype)
    results["output"] = FLOAT8
    if scale is None:
        results["row_scales"] = torch.float32
    else:
        operands["scale"] = _as_constant("scale", scale)
    found = route.forward(operands, results, settings)
    return found["output"], found["row_scales"] if scale is None else scale, found.get("residual_out")


def to_blocks(
    operands: Tensors,
    settings: Settings,
    residual_dtype: torch.dtype | None,
    inplace: bool,
    keep_output: bool,
    format: str,
    tensor_scale: Tensor | None,
    scale_alignment: int,
    power_of_two: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    results = _for_inference("Block-scaled output", operands, residual_dtype)
    input, residual = operands["input"], operands["residual"]
    plain, dtype = resolve(settings, input.dtype), output_dtype(input)
    alignment = arguments.as_alignment(scale_alignment)
    blocks.check(format, plain.shape, tensor_scale, alignment, power_of_two)
    options = Options(
        *plain[:6], format=format, power_of_two=bool(power_of_two), norm_dtype=dtype, scale_alignment=alignment
    )
    results["values"] = results["scales"] = torch.uint8
    if keep_output:
        results["output"] = dtype
    if tensor_scale is not None:
        operands["tensor_scale"] = _as_constant("tensor_scale", tensor_scale)
    if not inplace:
        found = route.forward(operands, results, options)
    elif residual is None:
        raise ValueError("inplace writes the sum over residual, so it needs one, got None")
    else:
        if residual_dtype is not None:
            arguments.check_tensor("residual", residual, residual_dtype, "residual_dtype")
        found = route.forward_into(operands, results, options, {"residual_out": residual})
    return found["values"], found["scales"], found.get("residual_out"), found["output"] if keep_output else None
