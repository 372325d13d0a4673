"""A recipe says how the kernels reproduce a module, and for which calls. A pickle holds only its options."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ._reads import Reads

DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}

# The last is T5's, given an input wider than its weight: the normalized value is rounded to the output's dtype.
Rounding = Literal["once", "before_weight", "to_output_before_weight"]
_IN_ONE_KERNEL = ("once", "before_weight")
# The dtypes of the input, the parameters and the gate, and then autocast's device type and dtype, if it is on.
Mix = tuple[torch.dtype, torch.dtype, torch.dtype | None, str | None, torch.dtype | None]


@dataclass(frozen=True)
class Options:
    """As given to `convert`. Pickles hold them by name, so each keeps its name, and a new one needs a default."""

    kernels_under_compile: bool = False
    autocast_output: bool = False


@dataclass(frozen=True)
class Formula:
    """What a module computes, whatever the dtypes and strides."""

    shape: tuple[int, ...] | None  # of a row; None if it has one dimension, of any width
    parameter_shape: tuple[int, ...] | None  # as the module holds them, such as (C, 1, 1); None if that is unknown
    ranks: tuple[int, ...] = ()  # of the inputs for which it holds; none if forward cannot tell them apart
    channels_first: bool = False  # whether it normalizes dimension 1
    subtract_mean: bool = False
    zero_centered: bool = False
    weight: str | None = None  # the attribute that holds it
    bias: str | None = None
    eps: float = 0.0
    eps_attribute: str | None = None  # from which each call reads it
    group_size: int | None = None  # with a `shape` of several dimensions, the last of them: a weight for each head
    activation: str | None = None  # if forward's second argument is a gate
    gate_first: bool = False
    gate_is_optional: bool = False  # whether a gate of None gives the plain norm


@dataclass(frozen=True)
class Layout:
    """How the output's strides follow from the input's."""

    keeps_layout: bool  # whether a permuted input gives an output that is permuted alike
    gate_sets_layout: bool  # whether that speaks of the gate, not of the input
    contiguous_output: bool  # whether a channels-first norm ends by making its output contiguous
    needs_channels_last: bool = False  # whether it reads other layouts without a copy, as the kernels cannot


class Form(NamedTuple):
    out_dtype: torch.dtype
    rounding: Rounding


@dataclass(frozen=True)
class Recipe:
    formula: Formula
    layout: Layout
    forms: dict[Mix, Form | str]  # or the reason to leave such calls to the module's own forward
    reads: Reads
    arguments: tuple[str, ...]  # forward's names for the input and any gate
    gate_defaults_to_none: bool
    options: Options = Options()

    def form(self, mix: Mix) -> Form | str:
        form = self.forms.get(mix, "the kernels do not take such dtypes")
        if not isinstance(form, str):
            narrows = self.options.autocast_output and form.rounding in _IN_ONE_KERNEL
            return Form(mix[4], form.rounding) if narrows and mix[4] is not None else form
        for dtype in (mix[1], mix[0], mix[2]):
            if dtype is not None and dtype not in DTYPE_NAMES:
                return f"the kernels do not take {dtype}"
        gate = "" if mix[2] is None else f", {DTYPE_NAMES[mix[2]]} gate"
        parameters = f" and {DTYPE_NAMES[mix[1]]} parameters" if self.formula.weight or self.formula.bias else ""
        autocast = "" if mix[3] is None else f" under autocast to {mix[4]}"
        return f"with {DTYPE_NAMES[mix[0]]} input{gate}{parameters}{autocast}, {form}"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Recipe":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """The rest is true only of this process's code and globals, so loading runs the trials again."""
        return dict, (dataclasses.asdict(self.options),)


def compute(
    norm: Callable[..., Tensor],
    formula: Formula,
    form: Form,
    shape: tuple[int, ...],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rows: Tensor,
    gate: Tensor | None = None,
) -> Tensor:
    """`norm` is one of the public functions, or in a trial its equal in torch ops."""
    out_dtype, rounding = form
    if gate is not None:
        norm = functools.partial(norm, gate=gate, activation=formula.activation, gate_first=formula.gate_first)
    if formula.group_size is not None and len(shape) == 1:
        norm = functools.partial(norm, group_size=formula.group_size)
    elif formula.group_size is not None:  # parameters that vary by head must have the input's rank
        index, shape = (None,) * (rows.dim() - len(shape)), shape[-1:]
        weight = None if weight is None else weight[index]
        bias = None if bias is None else bias[index]
    if rounding in _IN_ONE_KERNEL:
        return norm(
            rows,
            normalized_shape=shape,
            weight=weight,
            bias=bias,
            eps=eps,
            zero_centered=formula.zero_centered,
            round_before_weight=rounding == "before_weight",
            out_dtype=out_dtype,
        )
    output = norm(rows, normalized_shape=shape, weight=None, bias=None, eps=eps, out_dtype=out_dtype)
    if weight is not None:
        output = output * (weight + 1 if formula.zero_centered else weight)
    return output if bias is None else output + bias
