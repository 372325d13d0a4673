"""The inputs and parameters of a trial. They have their own generator, so the global one is not disturbed."""

import math

import torch
from torch import Tensor


def noise(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def leading_shape(count: int, dims: int) -> tuple[int, ...]:
    """Spreads `count` rows over `dims` dimensions. It must be a multiple of 2 ** (dims - 1)."""
    return (2,) * (dims - 1) + (count >> (dims - 1),)


def rows(leading: tuple[int, ...], shape: tuple[int, ...], sizes: tuple[float, ...]) -> Tensor:
    """Rows of each size in turn, with means far from zero. Small rows show eps, and the means tell the norms apart."""
    count = math.prod(leading)
    factors = torch.tensor([sizes[row % len(sizes)] for row in range(count)], dtype=torch.float32)
    return ((noise((count, math.prod(shape)), 0) + 0.75) * factors[:, None]).reshape(*leading, *shape)


def gate(like: Tensor) -> Tensor:
    """Of both signs, and mostly where the activations curve."""
    return noise(tuple(like.shape), 4) * 2


def layouts(rows: Tensor) -> list[Tensor]:
    """The same values in rows that are contiguous, out of order and strided."""
    return [rows, rows.transpose(0, 1).contiguous().transpose(0, 1), rows.movedim(-1, 1).contiguous().movedim(1, -1)]


def parameters(names: list[str], shape: tuple[int, ...]) -> dict[str, Tensor]:
    """Far from 0 and 1, at which different formulas agree."""
    return {name: noise(shape, seed) * 0.5 + 0.5 for seed, name in enumerate(names, 1)}
