"""Checks the memory of real tensors: that it is there, and that what a call writes shares none."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor

from .call import OVERWRITES, Results, Tensors


class OverlapError(ValueError):
    """A tensor that the call would write shares memory with itself or with another."""


def extent(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last. It must not be empty."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _has_elements(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.numel() > 0 and not tensor.is_meta


def check_storage(tensors: Tensors) -> None:
    """FSDP frees a storage while views of it live on. Even copying such a view would crash."""
    for name, tensor in tensors.items():
        if _has_elements(tensor):
            needed, held = tensor.storage_offset() * tensor.element_size() + extent(tensor), tensor.untyped_storage()
            if held.nbytes() < needed:
                raise ValueError(f"{name} has no storage for its elements: it needs {needed} bytes of {held.nbytes()}")


def _share_memory(first: Tensor, second: Tensor) -> bool:
    """numpy solves this exactly from addresses and strides. It reads no element, so the device does not matter."""
    if first.data_ptr() + extent(first) <= second.data_ptr() or second.data_ptr() + extent(second) <= first.data_ptr():
        return False
    import numpy

    def addresses(tensor: Tensor) -> Any:
        size = tensor.element_size()
        layout = {"shape": tuple(tensor.shape), "strides": tuple(stride * size for stride in tensor.stride())}
        interface = {"version": 3, "data": (tensor.data_ptr(), True), "typestr": f"|V{size}", **layout}
        return numpy.asarray(SimpleNamespace(__array_interface__=interface))

    return bool(numpy.shares_memory(addresses(first), addresses(second)))


def _overlaps_itself(tensor: Tensor) -> bool:
    """Every slice has the same layout, so it is enough to compare the first with the rest, and to look into it."""
    if tensor.is_contiguous():
        return False
    return (len(tensor) > 1 and _share_memory(tensor[0], tensor[1:])) or _overlaps_itself(tensor[0])


def _coincide(first: Tensor, second: Tensor) -> bool:
    strides = zip(first.shape, first.stride(), second.stride(), strict=True)
    return (first.data_ptr(), first.dtype) == (second.data_ptr(), second.dtype) and all(
        size == 1 or one == other for size, one, other in strides
    )


def check_writable(operands: Tensors, results: Results) -> None:
    """A result may coincide exactly with the operand that it replaces, and overlap nothing else."""
    for result, replaced in OVERWRITES.items():
        tensor: Any = results.get(result)
        if not _has_elements(tensor):
            continue
        name = replaced if tensor is operands.get(replaced) else "out"
        if _overlaps_itself(tensor):
            raise OverlapError(
                f"{name} is written, so its elements must not overlap, as those of an expanded tensor do; "
                f"got shape {tuple(tensor.shape)} with strides {tensor.stride()}"
            )
        for other_name, other in operands.items():
            is_replaced = other_name == replaced and _coincide(tensor, other)
            if other is not None and not is_replaced and _share_memory(tensor, other):
                raise OverlapError(f"{name} is written, so it must not overlap {other_name}, but they share memory")
