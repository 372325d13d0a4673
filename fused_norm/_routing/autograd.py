"""What forward saves and how backward finds it: the same for the eager route, the registered ops and torch.func.

The operands are the first arguments of the autograd Function, in the order of their dict.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core import memory_efficient
from .._core.call import OUTPUTS, SAVED, Options, Results, Settings, Tensors, resolve

# Whether the output was saved in place of the source. It is saved beside the tensor that it describes: a flag on ctx
# would be the first forward's, while under activation checkpointing the tensor is the second's.
with torch.inference_mode(False):
    _NO, _YES = torch.tensor(False, device="cpu"), torch.tensor(True, device="cpu")

_INCOMING = tuple("grad_" + name for name in OUTPUTS)


def outputs(results: Tensors) -> tuple[Tensor, ...]:
    """Those of the results that an autograd Function returns, in the order of OUTPUTS."""
    return (results["output"], results["residual_out"]) if "residual_out" in results else (results["output"],)


def save(ctx: Any, operands: Tensors, results: Tensors, settings: Settings, may_drop_source: bool = False) -> None:
    """A plain norm saves its input, weight and bias as they came. Any other call saves what the table says."""
    saved, dtypes = operands, None
    if may_drop_source or "residual_out" in results or len(operands) > 3 or "addend" in operands:
        dtypes = _dtypes(operands)
        saved = {"source": results.get("residual_out", operands["input"])}
        if may_drop_source:
            drops = memory_efficient.may_drop(saved["source"], results["output"], operands, Options(*settings))
            saved = {"source": results["output"], "is_output": _YES} if drops else {**saved, "is_output": _NO}
        for name in SAVED:
            if name in operands:
                saved[name] = operands[name]
        if saved.get("multiplier") is not None and saved["multiplier"].requires_grad:
            saved["input"] = operands["input"]
        ctx.set_materialize_grads(False)
    ctx.save_for_backward(*saved.values(), results.get("statistics"))
    ctx.call = [*saved], dtypes, settings


def _dtypes(operands: Tensors) -> dict[str, Any]:
    return {name: None if tensor is None else tensor.dtype for name, tensor in operands.items()}


def _is_plain_sum(tensors: Tensors) -> bool:
    """Whether the input and the residual have one gradient."""
    return tensors.get("seed") is None and tensors.get("multiplier") is None


def gradients(ctx: Any, incoming: tuple, backward: Callable[[Tensors, Results, Options], Tensors]) -> tuple:
    """What the Function's backward returns, given the gradients of its outputs."""
    names, dtypes, settings = ctx.call
    *saved, statistics = ctx.saved_tensors
    tensors = dict(zip(names, saved, strict=True))
    if dtypes is None:
        dtypes = _dtypes(tensors)
        tensors["source"] = tensors.pop("input")
    if tensors.pop("is_output", False):
        tensors["output"] = tensors.pop("source")
    tensors["statistics"] = statistics
    for index, name in enumerate(_INCOMING):  # torch 2.4 cannot compile a zip of unequal lengths
        tensors[name] = incoming[index] if index < len(incoming) else None

    needs, grad_output = ctx.needs_input_grad, tensors["grad_output"]
    if grad_output is None and tensors["grad_residual_out"] is None:
        return (None,) * len(needs)
    wanted: Results = {}
    found: Tensors = {}
    returned: list[Any] = []
    for name, needed in zip(dtypes, needs[: len(dtypes)], strict=True):
        gradient, dtype = "grad_" + name, dtypes[name]
        if needed and dtype is not None:
            if name == "addend":
                found[gradient] = grad_output if grad_output.dtype == dtype else grad_output.to(dtype)
            elif name == "residual" and dtype == wanted.get("grad_input") and _is_plain_sum(tensors):
                gradient = "grad_input"
            else:
                wanted[gradient] = dtype
        returned.append(gradient if needed else None)
    if "grad_multiplier" not in wanted:
        tensors.pop("input", None)
    if wanted:
        found.update(backward(tensors, wanted, resolve(settings, dtypes["input"])))
    return *[found.get(name) for name in returned], *[None] * (len(needs) - len(dtypes))
