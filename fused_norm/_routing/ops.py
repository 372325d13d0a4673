"""`eager` as registered ops, for torch.compile, torch.export, dispatch modes and tensor subclasses.

Exported programs name these ops, so a schema never changes once it is released: a call that none can carry gets a new
op. Arguments are matched to tensors and options by name. An op cannot return None, so an empty tensor takes its place.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core import blocks, eager
from .._core.call import FLOAT8, OVERWRITES, Options, Results, Tensors, allocate, is_quantized, saved_rows
from . import autograd

# The argument that gives a result's dtype. A gradient's is its name with "_dtype".
_DTYPE_ARGUMENTS = {"output": "out_dtype", "residual_out": "residual_dtype"}
_OPTION_NAMES = Options._fields


class _Op:
    """`implied` has the dtypes of results that no argument gives."""

    def __init__(self, name: str, arguments: str, results: str, **implied: torch.dtype) -> None:
        self.name, self.results, self.implied = name, results.split(), implied
        self.types = {argument.split()[1]: argument.split()[0] for argument in arguments.split(", ")}
        self.direction = "backward" if "grad_output" in self.types else "forward"
        self.mutated = [name for name, kind in self.types.items() if "!" in kind]
        schema = f"({arguments}) -> ({', '.join(['Tensor'] * len(self.results))})"
        self.definition = torch.library.custom_op(
            f"fused_norm::{name}", self._run, mutates_args=self.mutated, schema=schema
        )
        self.definition.register_fake(self._fake)

    def unpack(self, arguments: tuple) -> tuple[Tensors, Results, Options]:
        values = dict(zip(self.types, arguments, strict=True))
        tensors = {name: values[name] for name, kind in self.types.items() if kind.startswith("Tensor")}
        if "saved" in tensors:
            tensors["output" if values["from_output"] else "source"] = tensors.pop("saved")
        results = {name: self.implied.get(name, values.get(_dtype_argument(name))) for name in self.results}
        results.update({name: tensors[operand] for name, operand in OVERWRITES.items() if operand in self.mutated})
        if tensors.get("scale") is not None:
            del results["row_scales"]
        shape = tuple(arguments[0].shape[-values["dims"] :])
        options = Options(shape, **{name: values[name] for name in _OPTION_NAMES if name in values})
        return tensors, {name: result for name, result in results.items() if result is not None}, options

    def _returned(self, results: Tensors, like: Tensor) -> Any:
        return tuple(results[name] if name in results else like.new_empty(0) for name in self.results) or None

    def _run(self, *arguments: Any) -> Any:
        return self._returned(eager.run(self.direction, arguments[0], *self.unpack(arguments)), arguments[0])

    def _fake(self, *arguments: Any) -> Any:
        tensors, results, options = self.unpack(arguments)
        if "values" in results:
            results.update(blocks.allocate(arguments[0], options))
        return self._returned(allocate(arguments[0], tensors, results, options), arguments[0])


def _dtype_argument(result: str) -> str:
    return _DTYPE_ARGUMENTS.get(result, result + "_dtype")


_OPERANDS = "Tensor input, Tensor? residual, Tensor? weight, Tensor? bias"
_OPTIONS = (
    "int dims, bool subtract_mean, float eps, bool zero_centered, bool round_before_weight, bool? persistent, "
    "float dropout_p, ScalarType out_dtype, ScalarType? residual_dtype"
)
_FUSION_OPTIONS = f"{_OPTIONS}, SymInt? group_size, str? activation, bool? gate_first"
_DIFFERENTIABLE = [
    _Op(name, f"{_OPERANDS}, Tensor? seed, {more}", "output residual_out statistics", statistics=torch.float32)
    for name, more in [
        ("forward", _OPTIONS),
        ("forward_v2", f"Tensor? multiplier, Tensor? gate, Tensor? addend, {_FUSION_OPTIONS}"),
    ]
]
_QUANTIZING = [
    _Op(
        "forward_fp8",
        f"{_OPERANDS}, Tensor? scale, {_OPTIONS}",
        "output row_scales residual_out",
        output=FLOAT8,
        row_scales=torch.float32,
    ),
    _Op(
        "forward_blocks",
        f"{_OPERANDS}, Tensor? tensor_scale, {_OPTIONS.replace('ScalarType out_dtype', 'ScalarType? out_dtype')}, "
        "str format, bool power_of_two, ScalarType norm_dtype, SymInt scale_alignment",
        "values scales output residual_out",
        values=torch.uint8,
        scales=torch.uint8,
    ),
]
_IN_PLACE = [
    _Op(name, f"Tensor(a!) input, Tensor(b!) residual, Tensor? weight, Tensor? bias, {more}", "")
    for name, more in [("add_", _OPTIONS), ("add_v2_", f"Tensor? multiplier, {_OPTIONS}, SymInt? group_size")]
]
_BACKWARD_ARGUMENTS = (
    "Tensor grad_output, Tensor? grad_residual_out, Tensor saved, bool from_output, Tensor? weight, Tensor? bias, "
    "Tensor statistics, Tensor? seed, ScalarType? grad_input_dtype, ScalarType? grad_residual_dtype, "
    "ScalarType? grad_weight_dtype, ScalarType? grad_bias_dtype"
)
_BACKWARD = [
    _Op("backward", f"{_BACKWARD_ARGUMENTS}, {_OPTIONS}", "grad_input grad_residual grad_weight grad_bias"),
    _Op(
        "backward_v2",
        f"{_BACKWARD_ARGUMENTS}, Tensor? multiplier, Tensor? gate, Tensor? input, "
        f"ScalarType? grad_multiplier_dtype, ScalarType? grad_gate_dtype, {_FUSION_OPTIONS}",
        "grad_input grad_residual grad_weight grad_bias grad_multiplier grad_gate",
    ),
]


def _call(ops: list[_Op], arguments: dict[str, Any], results: Results, options: Options) -> Tensors:
    """Calls the first of `ops` that has an argument for everything that is given."""
    values = {"dims": len(options.shape), **arguments}
    for name in _OPTION_NAMES:
        if name != "shape":
            values[name] = getattr(options, name)
    given = [name for name, value in values.items() if value is not None]
    for name, dtype in results.items():
        values[_dtype_argument(name)] = dtype
    for op in ops:
        if all(name in op.types for name in given):
            packed = [float(values[name]) if kind == "float" else values.get(name) for name, kind in op.types.items()]
            returned = getattr(torch.ops.fused_norm, op.name)(*packed)
            return {name: returned[index] for index, name in enumerate(op.results) if name in results}
    raise NotImplementedError(f"no op of fused_norm takes {given}")


def forward(operands: Tensors, results: Results, options: Options) -> Tensors:
    return _call(_QUANTIZING if is_quantized(results) else _DIFFERENTIABLE, operands, results, options)


def forward_in_place(operands: Tensors, options: Options) -> None:
    """Writes each output over its operand."""
    _call(_IN_PLACE, operands, {name: operands[operand].dtype for name, operand in OVERWRITES.items()}, options)


def backward(tensors: Tensors, results: Results, options: Options) -> Tensors:
    arguments = {name: tensor for name, tensor in tensors.items() if name not in ("source", "output")}
    saved = {
        "saved": saved_rows(tensors),
        "from_output": "output" in tensors,
        "out_dtype": tensors["grad_output"].dtype,
    }
    return _call(_BACKWARD, {**arguments, **saved}, results, options)


def _save(op: _Op, ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    operands, wanted, options = op.unpack(inputs)
    results = {name: result for name, result in zip(op.results, output, strict=True) if name in wanted}
    autograd.save(ctx, operands, results, options)
    ctx.mark_non_differentiable(*output[len(autograd.outputs(results)) :])
    ctx.set_materialize_grads(False)


def register_gradients(gradients: Callable[..., tuple]) -> None:
    """`gradients` is the backward of an autograd.Function."""
    for op in _DIFFERENTIABLE:
        op.definition.register_autograd(gradients, setup_context=functools.partial(_save, op))
