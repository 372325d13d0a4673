"""Makes a call by a recipe. Each check gives None, or the reason to run the module's own forward."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._core import torch_private
from .._core.arguments import is_number
from .._core.call import output_dtype
from .._core.devices import has_kernels
from .._core.options import FLOAT32_EPS
from .._routing.route import uses_torch_ops
from ..functional import add_layer_norm, add_rms_norm, gated_layer_norm, gated_rms_norm, layer_norm, rms_norm
from . import _layout
from ._recipe import Formula, Mix, Recipe, compute

CUDA_HAS_KERNELS = has_kernels(torch.device("cuda"))
_PLAIN_TYPES = (Tensor, nn.Parameter, type(None))


def mix_of(input: Tensor, parameter: Tensor | None, second: Tensor | None) -> Mix:
    parameter_dtype = torch.float32 if parameter is None else parameter.dtype
    second_dtype = None if second is None else second.dtype
    if torch_private.any_autocast():
        kind = "cuda" if input.is_cuda else "cpu"
        if torch.is_autocast_enabled(kind):
            return input.dtype, parameter_dtype, second_dtype, kind, torch.get_autocast_dtype(kind)
    return input.dtype, parameter_dtype, second_dtype, None, None


def _unsuitable_input(formula: Formula, input: Any, second: Any) -> str | None:
    if not isinstance(input, Tensor):
        return "its input is not a tensor"
    if input.is_nested:
        return "its input is a nested tensor"
    if not (input.is_cpu or (input.is_cuda and CUDA_HAS_KERNELS)):
        return f"there are no kernels for its input's device, {input.device}"
    if uses_torch_ops({"input": input}):  # its own are as good as the reference's, and ONNX has a single op for torch's
        return "forward-mode AD and functionalization need plain torch ops"
    # With dynamic shapes, torch 2.4 compiles `in` wrongly.
    if len(formula.ranks) > 0 and all(input.dim() != rank for rank in formula.ranks):
        return f"it was not found to be a norm for an input of {input.dim()} dimensions"
    if second is None:
        is_missing = formula.second is not None and not formula.second_is_optional
        return f"it was not found to be a norm without a {formula.second}" if is_missing else None
    if not isinstance(second, Tensor) or second.is_nested or second.shape != input.shape:
        return f"its {formula.second} is not a tensor of its input's shape"
    if formula.second == "residual" and not (_layout.is_in_order(input) and _layout.is_in_order(second)):
        return "its input or its residual is permuted"
    return None


def _unsuitable_parameters(formula: Formula, weight: Any, bias: Any) -> str | None:
    for name, parameter in ((formula.weight, weight), (formula.bias, bias)):
        if name is None:
            continue
        if not isinstance(parameter, Tensor):
            return f"its `{name}` is no longer a tensor"
        if parameter.dim() != 1 if formula.parameter_shape is None else parameter.shape != formula.parameter_shape:
            return f"its parameters have shape {tuple(parameter.shape)}, which `convert` did not try"
    if weight is not None and bias is not None and (bias.dtype != weight.dtype or bias.shape != weight.shape):
        return "its parameters differ in dtype or shape"
    return None


def _unsuitable_subclasses(rows: Any, row_dims: int, second: Any, weight: Any, bias: Any) -> str | None:
    """The functions refuse a mix of DTensors and others, and gather what the model expects to stay sharded."""
    tensors = [tensor for tensor in (rows, second, weight, bias) if tensor is not None]
    if any(torch_private.may_refuse_our_ops(tensor) for tensor in tensors):
        return "one of its tensors is of a subclass that has its own ops"
    if not any(hasattr(tensor, "placements") for tensor in tensors):
        return None
    if not all(hasattr(tensor, "placements") and tensor.device_mesh == rows.device_mesh for tensor in tensors):
        return "its arguments and parameters are not all DTensors on one mesh"
    for place in rows.placements:
        if not (place.is_replicate() or (place.is_shard() and place.dim % rows.dim() < rows.dim() - row_dims)):
            return "its input is a partial sum, or sharded along the dimensions that it normalizes"
    if second is not None and second.placements != rows.placements:
        return "its gate or residual is sharded otherwise than its input"
    if not all(place.is_replicate() for tensor in (weight, bias) if tensor is not None for place in tensor.placements):
        return "its parameters are sharded"
    return None


def _operands(recipe: Recipe, args: tuple, kwargs: dict[str, Any]) -> tuple | None:
    """The input and the second operand, if every other argument is at its default."""
    names, count = recipe.arguments, 1 if recipe.formula.second is None else 2
    if kwargs or len(args) != count:
        if len(args) > len(names) or any(name not in names[len(args) :] for name in kwargs):
            return None
        # torch 2.4 cannot compile a zip of unequal lengths.
        given = {**recipe.defaults, **dict(zip(names[: len(args)], args, strict=True)), **kwargs}
        if len(given) < len(names) or any(given[name] is not recipe.defaults[name] for name in names[count:]):
            return None
        args = tuple([given[name] for name in names[:count]])
    return args if count == 2 else (args[0], None)


def eps_of(formula: Formula, module: nn.Module) -> Any:
    """As the module holds it now."""
    eps = formula.eps if formula.eps_attribute is None else getattr(module, formula.eps_attribute, None)
    return FLOAT32_EPS if eps is None and formula.eps == FLOAT32_EPS else eps


def in_autocast_dtype(recipe: Recipe, output: Any) -> Any:
    """For a result that no kernel has narrowed already. A residual's sum keeps its dtype."""
    if isinstance(output, tuple) and recipe.formula.returns_sum:
        return in_autocast_dtype(recipe, output[0]), *output[1:]
    return output.to(output_dtype(output)) if isinstance(output, Tensor) else output


def follow(recipe: Recipe, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Tensor | tuple | str:
    """Returns the output or, for a call unlike those that were tried, the reason to run the module's own forward."""
    arguments, reason = _operands(recipe, args, kwargs), recipe.reads.change(module)
    if reason is not None or arguments is None:
        return reason or "it was given other arguments than `convert` tried"
    (input, second), formula, layout = arguments, recipe.formula, recipe.layout
    weight = None if formula.weight is None else getattr(module, formula.weight, None)
    bias = None if formula.bias is None else getattr(module, formula.bias, None)
    reason = _unsuitable_input(formula, input, second) or _unsuitable_parameters(formula, weight, bias)
    if reason is not None:
        return reason

    eps = eps_of(formula, module)
    if eps is None or not (is_number(eps) and eps >= 0):  # torch.compile takes a numpy scalar for an array
        return "its eps is not a number of at least 0"
    parameter, device = bias if weight is None else weight, input.device
    for tensor in (weight, bias, second):
        if tensor is not None and tensor.device != device:  # its own forward may move them
            return "its arguments and parameters are not all on one device"
    form = recipe.form(mix_of(input, parameter, second))
    if isinstance(form, str):
        return form

    rows, shape = input, formula.shape
    if formula.channels_first:
        rows = input.movedim(1, -1)
        weight = None if weight is None else weight.flatten()
        bias = None if bias is None else bias.flatten()
    if shape is None:
        shape = tuple(rows.shape[-1:] if parameter is None else parameter.shape)
        if len(shape) == 0 or not _layout.is_certain(shape[-1] > 0):
            return "its input's rows are empty"
        if formula.group_size is not None and shape[-1] % formula.group_size != 0:
            return f"its input's rows are not whole groups of {formula.group_size}"
    if rows.shape[-len(shape) :] != shape:
        return f"its input's rows do not have shape {shape}"
    is_plain = type(rows) is Tensor and type(second) in _PLAIN_TYPES and type(weight) in _PLAIN_TYPES
    if not (is_plain and type(bias) in _PLAIN_TYPES):
        reason = _unsuitable_subclasses(rows, len(shape), second, weight, bias)
        if reason is not None:
            return reason

    if second is None:
        function: Callable[..., Any] = layer_norm if formula.subtract_mean else rms_norm
    elif formula.second == "gate":
        function = gated_layer_norm if formula.subtract_mean else gated_rms_norm
    else:
        function = add_layer_norm if formula.subtract_mean else add_rms_norm
    if not formula.channels_first and _layout.is_known_contiguous(_layout.leader(rows, second, layout)):
        return compute(function, formula, form, shape, weight, bias, eps, rows, second)
    norm = functools.partial(compute, function, formula, form, shape, weight, bias, eps)
    return _layout.normalize(norm, rows, second, len(shape), formula, layout)
