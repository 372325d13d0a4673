"""What forward saves and how backward finds it: the same for the eager route, the registered ops and torch.func.

The operands are the first arguments of the autograd Function, in the order of their dict.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core import memory_efficient
from .._core.call import OPERANDS, OUTPUTS, SAVED, Options, Results, Settings, Tensors, resolve

# Whether the output was saved in place of the source. It is saved beside the tensor that it describes: a flag on ctx
# would be the first forward's, while under activation checkpointing the tensor is the second's.
with torch.inference_mode(False):
    _NO, _YES = torch.tensor(False, device="cpu"), torch.tensor(True, device="cpu")

_SAVED_OR_SOURCE = frozenset(["input", *SAVED])
_INCOMING = tuple("grad_" + name for name in OUTPUTS)


def outputs(results: Tensors) -> tuple[Tensor, ...]:
    """Those of the results that an autograd Function returns."""
    return (results["output"], results["residual_out"]) if "residual_out" in results else (results["output"],)


def save(ctx: Any, operands: Tensors, results: Tensors, settings: Settings, may_drop_source: bool = False) -> None:
    input = rows = operands["input"]
    is_output = None
    if "residual_out" in results:
        rows = results["residual_out"]
        ctx.set_materialize_grads(False)
    if may_drop_source:
        drops = memory_efficient.may_drop(rows, results["output"], operands, Options(*settings))
        rows, is_output = (results["output"], _YES) if drops else (rows, _NO)
    ctx.save_for_backward(rows, is_output, results.get("statistics"), *map(operands.get, SAVED))
    # A gradient has its operand's dtype, which backward reads from the operand if that was saved.
    dtypes = None
    if rows is not input or not _SAVED_OR_SOURCE.issuperset(operands):
        dtypes = {name: tensor.dtype for name, tensor in operands.items() if tensor is not None}
    ctx.call = tuple(operands), dtypes, settings


def gradients(ctx: Any, incoming: tuple, backward: Callable[[Tensors, Results, Options], Tensors]) -> tuple:
    """What the Function's backward returns, given the gradients of its outputs."""
    names, dtypes, settings = ctx.call
    rows, is_output, statistics, *saved = ctx.saved_tensors
    tensors = {"output" if is_output is not None and is_output else "source": rows, "statistics": statistics}
    tensors.update(zip(SAVED, saved, strict=True))
    tensors.update(zip(_INCOMING, incoming, strict=False))

    needs = ctx.needs_input_grad
    if tensors["grad_output"] is None and tensors.get("grad_residual_out") is None:
        return (None,) * len(needs)
    if dtypes is None:
        dtypes = {"input": rows.dtype, **{name: tensors[name].dtype for name in SAVED if tensors[name] is not None}}
    wanted: Results = {}
    returned: list[Any] = []
    for name, needed in zip(names, needs, strict=False):
        gradient: Any = OPERANDS[name].gradient
        dtype = dtypes.get(name)
        if needed and dtype is not None:
            if name == "residual" and dtype == wanted.get("grad_input") and tensors["seed"] is None:
                gradient = "grad_input"  # the two terms of a plain sum have one gradient
            wanted[gradient] = dtype
        returned.append(gradient if needed else None)
    found = backward(tensors, wanted, resolve(settings, dtypes["input"]))
    return *[found.get(name) for name in returned], *[None] * (len(needs) - len(names))
