"""The inputs and parameters of a trial. They have their own generator, so the global one is not disturbed."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._recipe import Formula


class Sample(NamedTuple):
    rows: Tensor
    second: Tensor | None  # a gate or a residual
    tensors: dict[Any, Tensor]  # in place of the module's, by name


def _noise(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def make(
    formula: Formula,
    leading: tuple[int, ...],
    shape: tuple[int, ...],
    sizes: tuple[float, ...],
    names: list[str],
    dtypes: tuple,
) -> Sample:
    """`dtypes` are those of the rows, the parameters and any second operand."""
    # No leading size equals one of a row's, which a forward is allowed to see.
    leading = tuple(
        next(size for size in itertools.count(least) if size == 1 or size not in shape) for least in leading
    )
    # Rows of each size in turn, with means far from zero. Small rows show eps, and the means tell the norms apart.
    factors = torch.tensor([sizes[row % len(sizes)] for row in range(math.prod(leading))], dtype=torch.float32)
    rows = ((_noise((len(factors), math.prod(shape)), 0) + 0.75) * factors[:, None]).reshape(*leading, *shape)
    # A gate of both signs, mostly where the activations curve. A residual of its row's size, so that eps shows.
    spread = 2 if formula.second == "gate" else rows.abs()
    second = None if dtypes[2] is None else (_noise(rows.shape, 4) * spread).to(dtypes[2])
    # Parameters far from 0 and 1, at which different formulas agree.
    tensors = {name: (_noise(shape, seed) * 0.5 + 0.5).to(dtypes[1]) for seed, name in enumerate(names, 1)}
    return Sample(rows.to(dtypes[0]), second, tensors)


def layouts(rows: Tensor) -> list[Tensor]:
    """The same values in rows that are contiguous, out of order and strided."""
    return [rows, rows.transpose(0, 1).contiguous().transpose(0, 1), rows.movedim(-1, 1).contiguous().movedim(1, -1)]
