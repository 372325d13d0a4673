"""Gives the kernels a tensor's rows in memory order, and gives the output the strides that the module's own had."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_TRACES_CERTAINTY = torch.__version__ >= "2.9"  # an older torch.compile cannot follow statically_known_true
_UNKNOWN_ORDER = "the compiler cannot tell the order of its input's strides"
_BROADCAST = (
    "its input is broadcast, and also permuted or gated, so the strides of its output depend on the order of its ops"
)
_SCATTERED_HEADS = "its input's heads and channels are not innermost, so its weight affects the strides of its output"
_NOT_CHANNELS_LAST = (
    "its input is not in channels-last memory format, so the kernels would need copies that its own forward does not"
)


def is_certain(condition: Any) -> bool:
    """Under the compiler a size may depend on data, and then it is an error to branch on it."""
    if not (_TRACES_CERTAINTY and torch.compiler.is_compiling()):
        return True if condition else False  # noqa: SIM210, since torch 2.4 cannot compile bool() of a size
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # which is slow to import

    return statically_known_true(condition)


def is_known_contiguous(tensor: Tensor) -> bool:
    """False under the compiler, where to ask is to branch on the sizes."""
    return not torch.compiler.is_compiling() and tensor.is_contiguous()


def _memory_order(tensor: Tensor) -> list[int] | None:
    """The dimensions from outermost to innermost, as an elementwise op would lay out its result."""
    strides = torch.empty_like(tensor).stride()  # torch settles ties and broadcast dimensions
    order: list[int] = []
    for dim in range(len(strides)):
        place = len(order)
        while place > 0 and not is_certain(strides[order[place - 1]] >= strides[dim]):
            place -= 1
            if not is_certain(strides[order[place]] <= strides[dim]):
                return None
        order.insert(place, dim)
    return order


def _is_broadcast(tensor: Tensor) -> bool:
    return any(is_certain(tensor.stride(dim) == 0) and is_certain(tensor.shape[dim] > 1) for dim in range(tensor.dim()))


def _copied_if_need_be(rows: Tensor, row_dims: int) -> Tensor:
    """The functions copy strided rows, and three permuted dimensions, but are slow to find that they must.

    With gradients on it is left to them, so that backward keeps the input and not a copy.
    """
    if torch.is_grad_enabled():
        return rows
    strides = [rows.stride(dim) for dim in range(rows.dim() - row_dims) if not is_certain(rows.shape[dim] == 1)]
    is_permuted = len(strides) > 2 and any(is_certain(strides[i] < strides[i + 1]) for i in range(len(strides) - 1))
    return rows.contiguous() if is_permuted or is_certain(rows.stride(-1) != 1) else rows


def leader(rows: Tensor, gate: Tensor | None, recipe: dict[str, Any]) -> Tensor:
    """The tensor whose strides the output's follow. For a product, torch takes the left operand."""
    return gate if gate is not None and recipe["gate_sets_layout"] else rows


def normalize(
    norm: Callable[[Tensor, Tensor | None], Tensor],
    rows: Tensor,
    gate: Tensor | None,
    row_dims: int,
    recipe: dict[str, Any],
) -> Tensor | str:
    """Returns `norm(rows, gate)`, or the reason to leave the call to the module's own forward.

    `rows` is the input, with the channels moved last if they came first. `norm` returns a contiguous tensor.
    """
    if recipe.get("needs_channels_last") and not is_certain(rows.stride(-1) == 1):
        return _NOT_CHANNELS_LAST
    if not recipe["keeps_layout"]:
        return norm(_copied_if_need_be(rows, row_dims), gate)
    model = leader(rows, gate, recipe)
    order, dims = _memory_order(model), list(range(rows.dim()))
    if order is None:
        return _UNKNOWN_ORDER
    if (order != dims or gate is not None) and _is_broadcast(model):
        return _BROADCAST
    if order == dims:
        return norm(rows, gate)
    if order[-row_dims:] == dims[-row_dims:]:
        output = norm(rows.permute(order), None if gate is None else gate.permute(order))
        return output.permute([order.index(dim) for dim in dims])
    if row_dims > 1 and "group_size" in recipe:
        return _SCATTERED_HEADS
    output = norm(_copied_if_need_be(rows, row_dims), gate)
    return torch.empty_like(model, dtype=output.dtype).copy_(output)


def restore_channels(output: Tensor, recipe: dict[str, Any]) -> Tensor:
    output = output.movedim(-1, 1)
    return output.contiguous() if recipe["contiguous_output"] else output
