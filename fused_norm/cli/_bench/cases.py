"""What is timed: the shapes, the data, and the bytes that each case must move."""

import argparse
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

EPS = 1e-5
DROPOUT_P = round(0.1 * 2**16) / 2**16  # ours rounds p to such a value, so every contender then has the same factor

NORMS = ("layer", "rms")
OPS = ("plain", "add", "dropout", "fp8")
PASSES = ("forward", "backward", "both")
MIXED = "mixed"  # as under autocast: the residual stream and the parameters in fp32, the rest in bf16
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, MIXED: torch.bfloat16}

Shape = tuple[int, int]
SHAPE_SETS: dict[str, list[Shape]] = {
    "models": [(16384, 4096), (8192, 5120), (8192, 8192), (4096, 16384), (2048, 4096), (131072, 128), (1024, 12288)],
    # Past 2**28 elements more rows cost memory and change nothing. The first shape is narrow and yet outgrows any L2.
    "widths": [(2**20, 128), *((min(32768, 2**28 // n), n) for n in (256, 1024, 4096, 8192, 32768, 65536, 131072))],
    "decode": [(1, 4096), (8, 4096), (64, 8192), (256, 128)],
    "odd": [(65536, 771), (16384, 4097), (8192, 8200), (1024, 65537)],
}


@dataclass(frozen=True)
class Case:
    norm: str
    op: str
    pass_: str
    dtype: str
    rows: int
    width: int

    def __str__(self) -> str:
        return f"{self.norm} {self.op} {self.pass_} {self.dtype} {self.rows}x{self.width}"

    def as_record(self) -> dict[str, Any]:
        return {"case": str(self), **{name.rstrip("_"): value for name, value in asdict(self).items()}}

    @property
    def has_residual(self) -> bool:
        return self.op in ("add", "dropout")

    @property
    def has_backward(self) -> bool:
        return self.pass_ != "forward"

    @property
    def out_dtype(self) -> torch.dtype:
        return DTYPES[self.dtype]

    @property
    def residual_dtype(self) -> torch.dtype:
        """Of the row that is normalized, and of the parameters."""
        return torch.float32 if self.dtype == MIXED else self.out_dtype

    @property
    def input_dtype(self) -> torch.dtype:
        return self.out_dtype if self.has_residual else self.residual_dtype

    @property
    def input_bytes(self) -> int:
        return self.rows * self.width * self.input_dtype.itemsize

    @property
    def traffic(self) -> int:
        """Compulsory bytes, read plus written. Parameters and per-row values are left out."""
        input, total = self.input_dtype.itemsize, self.residual_dtype.itemsize
        forward = input + (1 if self.op == "fp8" else self.out_dtype.itemsize)
        backward = forward + total  # the gradient of each, and the saved row
        if self.has_residual:
            shares_gradient = self.op == "add" and input == total
            forward += 2 * total
            backward += total if shares_gradient else 2 * total
        return self.rows * self.width * (forward * (self.pass_ != "backward") + backward * self.has_backward)


def parse_shapes(text: str) -> list[Shape]:
    if text in SHAPE_SETS:
        return SHAPE_SETS[text]
    if sizes := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text):
        return [(int(sizes[1]), int(sizes[2]))]
    raise argparse.ArgumentTypeError(
        f"a shape is ROWSxWIDTH, such as 512x4096, or one of {', '.join(SHAPE_SETS)}; got {text!r}"
    )


def combine(
    shapes: Iterable[Shape], dtypes: Sequence[str], norms: Sequence[str], ops: Sequence[str], passes: Sequence[str]
) -> list[Case]:
    combinations = itertools.product(dtypes, ops, norms, passes, shapes)
    cases = [Case(norm, op, pass_, dtype, *shape) for dtype, op, norm, pass_, shape in combinations]
    cases = [case for case in dict.fromkeys(cases) if not (case.op == "fp8" and case.has_backward)]
    if not cases:
        raise ValueError("fp8 is for inference, so --passes must include forward")
    return cases


class Operands(NamedTuple):
    input: Tensor
    residual: Tensor | None
    weight: Tensor
    bias: Tensor | None
    gradients: tuple[Tensor, ...]  # one for each result, if the case has a backward


def random_operands(case: Case, device: torch.device, sets: int) -> list[Operands]:
    """The sets share their parameters."""
    generator = torch.Generator(device).manual_seed(case.width)

    def random(*shape: int, dtype: torch.dtype = case.residual_dtype) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device=device)

    def activation(dtype: torch.dtype) -> Tensor:
        return random(case.rows, case.width, dtype=dtype)

    def input() -> Tensor:
        tensor = activation(case.input_dtype).add_(0.5)  # with a mean of zero, either norm would pass for the other
        if case.op == "dropout":  # a kept element must change the sum, or the check could not recover the mask
            tensor.masked_fill_(tensor.abs() < 0.25, 0.25)
        return tensor

    weight, bias = 1 + random(case.width) / 2, random(case.width) if case.norm == "layer" else None
    gradient_dtypes = (case.out_dtype, case.residual_dtype)[: case.has_backward * (1 + case.has_residual)]
    return [
        Operands(
            input(),
            activation(case.residual_dtype) if case.has_residual else None,
            weight,
            bias,
            tuple(map(activation, gradient_dtypes)),
        )
        for _ in range(sets)
    ]
