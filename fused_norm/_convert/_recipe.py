"""A recipe says how the kernels reproduce a module, and for which calls. `follow` makes such a call.

Pickles hold recipes, so a key never changes its meaning, and a new key is optional. Every recipe has:

    subtract_mean, zero_centered   LayerNorm or RMSNorm, and whether it multiplies by `1 + weight`
    weight, bias                   the attributes that hold them, or None
    absent                         the parameters that were None
    eps, eps_attribute             the value, and the attribute to read it from if there is one
    shape                          of a row when converted; None if it has one dimension, of any width
    keeps_layout                   whether a permuted input gives an output that is permuted alike
    forms                          (output dtype, rounding) by `dtypes_key`, and by `autocast_key` where that differs;
                                   None if the module's own forward must serve

The optional keys are:

    reasons                        why, for each form that is None
    settings                       the other attributes that forward reads, with the values that were tried
    functions                      the names of the Python functions that were tried
    kernels_under_compile          as given to `convert`
    ranks                          of the inputs that forward takes, if it refuses some
    group_size                     the channels that are normalized together, if they are fewer than a row's. With a
                                   `shape` of several dimensions it is the last of them: a weight for each head.
    activation                     if forward's second argument is a gate, as the gated functions take it. Then also:
      gate_first                   likewise
      gate_is_optional             whether a gate of None gives the plain norm
      gate_sets_layout             whether `keeps_layout` speaks of the gate, not of the input
    channels_first                 if it normalizes dimension 1, the ranks of input for which it does. Then also:
      parameter_shape              as the module holds them, such as (C, 1, 1); None if that is unknown
      needs_channels_last          whether its own forward reads other layouts without a copy, as the kernels cannot
      contiguous_output            whether it ends by making its output contiguous
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..functional import gated_layer_norm, gated_rms_norm, layer_norm, rms_norm
from . import _layout
from ._bridge import has_kernels, is_number, torch_private, uses_torch_ops

Recipe = dict[str, Any]
Form = tuple[str, str]
Dtypes = tuple[torch.dtype, torch.dtype, torch.dtype | None]  # of the input, the parameters and the gate

DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
# The last is T5's, given an input wider than its weight: the normalized value is rounded to the output's dtype.
ROUNDINGS = ("once", "before_weight", "to_output_before_weight")
DEFAULT_EPS = torch.finfo(torch.float32).eps  # what eps=None means to nn.RMSNorm
OTHER_ROUNDING = "the kernels cannot reproduce its rounding"
_CUDA_HAS_KERNELS = has_kernels(torch.device("cuda"))


def dtypes_key(dtypes: Dtypes) -> str:
    key = DTYPE_NAMES.get(dtypes[0], "other") + " " + DTYPE_NAMES.get(dtypes[1], "other")
    return key if dtypes[2] is None else key + " " + DTYPE_NAMES.get(dtypes[2], "other")


def autocast_key(key: str, device_type: str, dtype: torch.dtype) -> str:
    return key + " " + device_type + " " + DTYPE_NAMES.get(dtype, "other")


def why_no_form(recipe: Recipe, key: str, dtypes: Dtypes) -> str:
    input_dtype, parameter_dtype, gate_dtype = dtypes
    for dtype in (parameter_dtype, input_dtype, gate_dtype):
        if dtype is not None and dtype not in DTYPE_NAMES:
            return f"the kernels do not take {dtype}"
    reason = recipe.get("reasons", {}).get(key, "no trial matched it")
    parameters = f" and {DTYPE_NAMES[parameter_dtype]} parameters" if recipe["weight"] or recipe["bias"] else ""
    gate = "" if gate_dtype is None else f", {DTYPE_NAMES[gate_dtype]} gate"
    autocast = "" if key == dtypes_key(dtypes) else " under autocast"
    return f"with {DTYPE_NAMES[input_dtype]} input{gate}{parameters}{autocast}, {reason}"


def compute(
    norm: Callable[..., Tensor],
    recipe: Recipe,
    form: Form,
    shape: tuple[int, ...],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rows: Tensor,
    gate: Tensor | None = None,
) -> Tensor:
    """`norm` is one of the public functions, or in a trial its equal in torch ops."""
    out_dtype, rounding, zero_centered = _DTYPES[form[0]], form[1], recipe["zero_centered"]
    if gate is not None:
        norm = functools.partial(norm, gate=gate, activation=recipe["activation"], gate_first=recipe["gate_first"])
    if "group_size" in recipe and len(shape) == 1:
        norm = functools.partial(norm, group_size=recipe["group_size"])
    elif "group_size" in recipe:  # parameters that vary by head must have the input's rank
        index, shape = (None,) * (rows.dim() - len(shape)), shape[-1:]
        weight = None if weight is None else weight[index]
        bias = None if bias is None else bias[index]
    if rounding != "to_output_before_weight":
        return norm(
            rows,
            normalized_shape=shape,
            weight=weight,
            bias=bias,
            eps=eps,
            zero_centered=zero_centered,
            round_before_weight=rounding == "before_weight",
            out_dtype=out_dtype,
        )
    output = norm(rows, normalized_shape=shape, weight=None, bias=None, eps=eps, out_dtype=out_dtype)
    if weight is not None:
        output = output * (weight + 1 if zero_centered else weight)
    return output if bias is None else output + bias


def _form(recipe: Recipe, input: Tensor, parameter: Tensor | None, gate: Tensor | None) -> Form | str:
    parameter_dtype = torch.float32 if parameter is None else parameter.dtype
    dtypes = (input.dtype, parameter_dtype, None if gate is None else gate.dtype)
    key, forms = dtypes_key(dtypes), recipe["forms"]
    if torch_private.any_autocast():
        kind = "cuda" if input.is_cuda else "cpu"
        if torch.is_autocast_enabled(kind):
            special = autocast_key(key, kind, torch.get_autocast_dtype(kind))
            key = special if special in forms else key
    return forms.get(key) or why_no_form(recipe, key, dtypes)


def _unsuitable_input(input: Any) -> str | None:
    if not isinstance(input, Tensor):
        return "its input is not a tensor"
    if input.is_nested:
        return "its input is a nested tensor"
    if not (input.is_cpu or (input.is_cuda and _CUDA_HAS_KERNELS)):
        return f"there are no kernels for its input's device, {input.device}"
    if uses_torch_ops({"input": input}):  # its own are as good as the reference's, and ONNX has a single op for torch's
        return "forward-mode AD and functionalization need plain torch ops"
    return None


def _unsuitable_gate(recipe: Recipe, input: Tensor, gate: Any) -> str | None:
    if gate is None:
        return None if recipe["gate_is_optional"] else "it was not found to be a norm without a gate"
    if not isinstance(gate, Tensor) or gate.is_nested or gate.shape != input.shape:
        return "its gate is not a tensor of its input's shape"
    if type(gate) is not Tensor and _is_sharded_along_rows(
        gate, 1 if recipe["shape"] is None else len(recipe["shape"])
    ):
        return "its gate is sharded along the dimensions that it normalizes"
    return None


def changed_setting(recipe: Recipe, module: nn.Module) -> str | None:
    for name in recipe["absent"]:
        if getattr(module, name, None) is not None:
            return name
    for name, tried in recipe.get("settings", {}).items():
        value = getattr(module, name, None)
        may_differ = isinstance(tried, int) or value is not tried  # torch 2.4 cannot compile `is` of symbolic ints
        if may_differ and (isinstance(value, Tensor) or value != tried):
            return name
    return None


def _unsuitable_parameters(recipe: Recipe, weight: Any, bias: Any) -> str | None:
    if weight is None and recipe["weight"] is not None:
        return f"its `{recipe['weight']}` has been removed"
    parameter = bias if weight is None else weight
    if parameter is None:
        return None
    if not isinstance(parameter, Tensor):
        return "its parameters are no longer tensors"
    if bias is not None and (bias.dtype != parameter.dtype or bias.shape != parameter.shape):
        return "its parameters differ in dtype or shape"
    tried = recipe.get("parameter_shape", recipe["shape"])
    if parameter.dim() != 1 if tried is None else parameter.shape != tried:
        return f"its parameters have shape {tuple(parameter.shape)}, which `convert` did not try"
    return None


def _is_sharded_along_rows(rows: Any, row_dims: int) -> bool:
    """The functions would gather such a DTensor, and the model expects it to stay sharded."""
    dims = [place.dim % rows.dim() for place in getattr(rows, "placements", ()) if place.is_shard()]
    return any(dim >= rows.dim() - row_dims for dim in dims)


def follow(recipe: Recipe, module: nn.Module, input: Any, gate: Any) -> Tensor | str:
    """Returns the output or, for a call unlike those that were tried, the reason to run the module's own forward."""
    weight = None if recipe["weight"] is None else getattr(module, recipe["weight"])
    bias = None if recipe["bias"] is None else getattr(module, recipe["bias"])
    reason = _unsuitable_input(input) or _unsuitable_parameters(recipe, weight, bias)
    if reason is None and "activation" in recipe:
        reason = _unsuitable_gate(recipe, input, gate)
    if reason is not None:
        return reason

    eps = recipe["eps"] if recipe["eps_attribute"] is None else getattr(module, recipe["eps_attribute"])
    if eps is None and recipe["eps"] == DEFAULT_EPS:
        eps = DEFAULT_EPS
    if not (is_number(eps) and eps >= 0):  # torch.compile takes a numpy scalar for an array
        return "its eps is not a number of at least 0"
    parameter = bias if weight is None else weight
    form = _form(recipe, input, parameter, gate)
    if isinstance(form, str):
        return form

    rows, channels_first = input, "channels_first" in recipe
    ranks = recipe["channels_first"] if channels_first else recipe.get("ranks")
    if ranks and all(input.dim() != rank for rank in ranks):  # with dynamic shapes, torch 2.4 compiles `in` wrongly
        return f"it was not found to be a norm for an input of {input.dim()} dimensions"
    if channels_first:
        rows = input.movedim(1, -1)
        weight = None if weight is None else weight.flatten()
        bias = None if bias is None else bias.flatten()
    shape = recipe["shape"]
    if shape is None:
        shape = tuple(rows.shape[-1:] if parameter is None else parameter.shape)
        if len(shape) == 0 or not _layout.is_certain(shape[-1] > 0):
            return "its input's rows are empty"
        if "group_size" in recipe and shape[-1] % recipe["group_size"] != 0:
            return f"its input's rows are not whole groups of {recipe['group_size']}"
    if rows.shape[-len(shape) :] != shape:
        return f"its input's rows do not have shape {shape}"
    if type(rows) is not Tensor and _is_sharded_along_rows(rows, len(shape)):
        return "its input is sharded along the dimensions that it normalizes"

    if gate is None:
        function: Callable[..., Tensor] = layer_norm if recipe["subtract_mean"] else rms_norm
    else:
        function = gated_layer_norm if recipe["subtract_mean"] else gated_rms_norm
    output: Tensor | str
    if _layout.is_known_contiguous(_layout.leader(rows, gate, recipe)):
        output = compute(function, recipe, form, shape, weight, bias, eps, rows, gate)
    else:
        norm = functools.partial(compute, function, recipe, form, shape, weight, bias, eps)
        output = _layout.normalize(norm, rows, gate, len(shape), recipe)
    return _layout.restore_channels(output, recipe) if channels_first and not isinstance(output, str) else output
