"""Keeps the tensors that a step returned, and measures how far two sets of them are apart."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

_CHUNK = 2**22  # elements at a time, since a model's logits may take gigabytes in float64


def _tensors(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor) and not tree.is_nested:
        yield tree.full_tensor() if hasattr(tree, "full_tensor") else tree  # of a DTensor
    elif isinstance(tree, Mapping):
        yield from _tensors(list(tree.values()))
    elif isinstance(tree, (tuple, list, Tensor)):
        for item in tree.unbind() if isinstance(tree, Tensor) else tree:
            yield from _tensors(item)
    elif dataclasses.is_dataclass(tree):
        yield from _tensors([getattr(tree, field.name, None) for field in dataclasses.fields(tree)])


@torch.no_grad()
def copies(results: Any) -> list[Tensor]:
    """On the CPU, where they add to no peak and the next step cannot overwrite them."""
    tensors = [tensor.detach().to("cpu", copy=True).to_dense() for tensor in _tensors(results)]
    if not tensors:
        raise TypeError(f"step must return a tensor or a tree of them, got a {type(results).__name__} without any")
    return tensors


def _relative_difference(original: Tensor, converted: Tensor) -> float:
    """Equal infinities and NaNs count as no difference, and any others as an infinite one."""
    if original.shape != converted.shape:
        return math.inf
    error = size = 0.0
    for chunks in zip(original.flatten().split(_CHUNK), converted.flatten().split(_CHUNK), strict=True):
        theirs, ours = (chunk.to(torch.complex128 if chunk.is_complex() else torch.float64) for chunk in chunks)
        differs = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
        error = math.hypot(error, float((ours - theirs).where(differs, 0).norm()))
        size = math.hypot(size, float(theirs.where(theirs.isfinite(), 0).norm()))
    if error == 0:
        return 0.0
    return error / size if size > 0 and math.isfinite(error) else math.inf


def difference(original: list[Tensor], converted: list[Tensor]) -> float:
    return max(map(_relative_difference, original, converted)) if len(original) == len(converted) else math.inf
