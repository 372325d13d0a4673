"""The ops that programs exported by 0.1.0 name. Nothing emits them, and each decomposes into one of `ops`."""

import functools
from typing import Any

import torch

from .._core.call import FLOAT8, OVERWRITES
from .._core.options import OPTION_NAMES, Options
from . import ops

_OPERANDS = "Tensor input, Tensor? residual, Tensor? weight, Tensor? bias"
_WRITTEN = "Tensor(a!) input, Tensor(b!) residual, Tensor? weight, Tensor? bias"
_OPTIONS = (
    "int dims, bool subtract_mean, float eps, bool zero_centered, bool round_before_weight, bool? persistent, "
    "float dropout_p, ScalarType out_dtype, ScalarType? residual_dtype"
)
_FUSIONS = f"{_OPTIONS}, SymInt? group_size, str? activation, bool? gate_first"
_BACKWARD = (
    "Tensor grad_output, Tensor? grad_residual_out, Tensor saved, bool from_output, Tensor? weight, Tensor? bias, "
    "Tensor statistics, Tensor? seed, ScalarType? grad_input_dtype, ScalarType? grad_residual_dtype, "
    "ScalarType? grad_weight_dtype, ScalarType? grad_bias_dtype"
)
# Each op's arguments and results. An empty tensor stands for a result that is not wanted.
_OPS = {
    "forward": (f"{_OPERANDS}, Tensor? seed, {_OPTIONS}", "output residual_out statistics"),
    "forward_v2": (
        f"{_OPERANDS}, Tensor? seed, Tensor? multiplier, Tensor? gate, Tensor? addend, {_FUSIONS}",
        "output residual_out statistics",
    ),
    "forward_fp8": (f"{_OPERANDS}, Tensor? scale, {_OPTIONS}", "output row_scales residual_out"),
    "forward_blocks": (
        f"{_OPERANDS}, Tensor? tensor_scale, {_OPTIONS.replace('ScalarType out_dtype', 'ScalarType? out_dtype')}, "
        "str format, bool power_of_two, ScalarType norm_dtype, SymInt scale_alignment",
        "values scales output residual_out",
    ),
    "add_": (f"{_WRITTEN}, {_OPTIONS}", ""),
    "add_v2_": (f"{_WRITTEN}, Tensor? multiplier, {_OPTIONS}, SymInt? group_size", ""),
    "backward": (f"{_BACKWARD}, {_OPTIONS}", "grad_input grad_residual grad_weight grad_bias"),
    "backward_v2": (
        f"{_BACKWARD}, Tensor? multiplier, Tensor? gate, Tensor? input, "
        f"ScalarType? grad_multiplier_dtype, ScalarType? grad_gate_dtype, {_FUSIONS}",
        "grad_input grad_residual grad_weight grad_bias grad_multiplier grad_gate",
    ),
}


def _decompose(names: list[str], returned: list[str], *arguments: Any) -> Any:
    given, rows = dict(zip(names, arguments, strict=True)), arguments[0]
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    settings = {name: given[name] for name in OPTION_NAMES if given.get(name) is not None}
    options = Options(tuple(rows.shape[-given["dims"] :]), **settings)
    dtypes = {
        **{name.removesuffix("_dtype"): dtype for name, dtype in given.items() if name.startswith("grad_")},
        "output": FLOAT8 if "scale" in given else given["out_dtype"],
        "residual_out": given["residual_dtype"],
        "row_scales": None if "scale" in tensors else torch.float32,
        **dict.fromkeys(("values", "scales"), torch.uint8),
    }
    wanted = {name: dtypes[name] for name in returned or OVERWRITES if dtypes.get(name) is not None}
    if "saved" in tensors:
        tensors["output" if given["from_output"] else "source"] = tensors.pop("saved")
    found = (ops.backward if "grad_output" in tensors else ops.forward)(tensors, wanted, options)
    if returned:
        return tuple(found[name] if name in found else rows.new_empty(0) for name in returned)
    for name, operand in OVERWRITES.items():
        tensors[operand].copy_(found[name])


for _name, (_arguments, _results) in _OPS.items():
    _names, _returned = [argument.split()[1] for argument in _arguments.split(", ")], _results.split()
    torch.library.define(f"fused_norm::{_name}", f"({_arguments}) -> ({', '.join(['Tensor'] * len(_returned))})")
    torch.library.impl(
        f"fused_norm::{_name}", "CompositeImplicitAutograd", functools.partial(_decompose, _names, _returned)
    )
