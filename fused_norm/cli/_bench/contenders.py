"""Our functions and torch's behind one signature, and the calls that make up each pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import functional
from . import tuning
from .cases import DROPOUT_P, EPS, MIXED, Case, Operands

OURS, OURS_COMPILED, TORCH, COMPILE, COPY = "ours", "ours+compile", "torch", "compile", "copy"
OURS_OVERLAPPED = "ours+pdl"  # with programmatic dependent launch left on
FP8_MAX = torch.finfo(torch.float8_e4m3fn).max

Results = tuple[Tensor, ...]
Call = Callable[[], Results]
# (input, residual, weight, bias) -> (output,), (output, residual_out) or, for FP8, (output, scale)
Function = Callable[[Any, Any, Any, Any], Results]
Setting = Callable[[], contextlib.AbstractContextManager]


@dataclass(frozen=True)
class Contender:
    function: Function
    setting: Setting = contextlib.nullcontext  # in force around every call
    fp32_parameters: bool = False
    in_place: bool = False

    def under(self, setting: Setting) -> "Contender":
        """A copy that has `setting` as well as its own."""

        @contextlib.contextmanager
        def both() -> Iterator[None]:
            with self.setting(), setting():
                yield

        return replace(self, setting=both)

    def tuned(self, name: str, value: int) -> "Contender":
        return self.under(functools.partial(tuning.tuned, name, value))

    def own(self, operands: Operands, case: Case) -> Operands:
        """New leaves each time: a leaf remembers the stream of its first use for as long as its graph lives."""

        def leaf(tensor: Tensor | None, is_parameter: bool) -> Any:
            if tensor is None:
                return None
            if is_parameter and self.fp32_parameters:
                tensor = tensor.float()
            elif not is_parameter and self.in_place:
                tensor = tensor.clone()
            return tensor.detach().requires_grad_(case.has_backward)

        input, residual, weight, bias, gradients = operands
        return Operands(leaf(input, False), leaf(residual, False), leaf(weight, True), leaf(bias, True), gradients)

    def call(self, operands: Operands, case: Case) -> Call:
        """One run of the case's pass. For backward alone the forward runs now, on the current stream."""
        operands = self.own(operands, case)
        forward = functools.partial(self.function, *operands[:4])
        if case.pass_ == "forward":
            return forward
        sources = leaves(operands)
        if case.pass_ == "both":
            return lambda: torch.autograd.grad(forward(), sources, operands.gradients)
        return functools.partial(torch.autograd.grad, forward(), sources, operands.gradients, retain_graph=True)


def leaves(operands: Operands) -> list[Tensor]:
    return [tensor for tensor in operands[:4] if tensor is not None]


def ours(case: Case, persistent: bool | None = None) -> Contender:
    width, p = case.width, DROPOUT_P if case.op == "dropout" else 0.0
    name = {"plain": "{}_norm", "fp8": "{}_norm_fp8"}.get(case.op, "add_{}_norm").format(case.norm)
    norm = getattr(functional, name)
    if case.op == "fp8":
        return Contender(lambda x, _, w, b: norm(x, width, w, bias=b, eps=EPS, persistent=persistent)[:2])
    options = {"eps": EPS, "persistent": persistent, "out_dtype": case.out_dtype if case.dtype == MIXED else None}
    if case.op == "plain":
        return Contender(lambda x, _, w, b: (norm(x, width, w, bias=b, **options),))
    return Contender(lambda x, r, w, b: norm(x, r, width, w, bias=b, dropout_p=p, **options))


def eager(case: Case) -> Contender:
    shape, is_layer, has_dropout = (case.width,), case.norm == "layer", case.op == "dropout"
    cast_to = case.out_dtype if case.dtype == MIXED and case.op != "fp8" else None

    def plain(input: Tensor, _: None, weight: Tensor, bias: Tensor | None) -> Results:
        output = F.layer_norm(input, shape, weight, bias, EPS) if is_layer else F.rms_norm(input, shape, weight, EPS)
        return (output if cast_to is None else output.to(cast_to),)

    def add(input: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None) -> Results:
        total = (F.dropout(input, DROPOUT_P) if has_dropout else input) + residual
        return *plain(total, None, weight, bias), total

    def fp8(input: Tensor, _: None, weight: Tensor, bias: Tensor | None) -> Results:
        (output,) = plain(input, None, weight, bias)
        scale = output.abs().amax(-1, keepdim=True).float() / FP8_MAX
        return (output / scale).to(torch.float8_e4m3fn), scale

    return Contender(add if case.has_residual else fp8 if case.op == "fp8" else plain)


def compiled(contender: Contender, case: Case) -> Contender:
    """Call `torch.compiler.reset` between cases, which share code and would soon pass the limit on recompiles."""
    from torch._functorch import config  # slow to import

    contender = replace(contender, function=torch.compile(contender.function, fullgraph=True, dynamic=False))
    # A backward that reuses its saved tensors' memory cannot run twice.
    if case.pass_ == "backward" and hasattr(config, "donated_buffer"):
        return contender.under(functools.partial(config.patch, donated_buffer=False))  # type: ignore[attr-defined]
    return contender
