"""Finds the output dtype and the rounding that reproduce a module for each mix of dtypes, and its output's layout."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from .._core import reference
from .._core.options import Options
from . import _layout, _samples
from ._formula import trial_shapes
from ._recipe import DTYPE_NAMES, IN_ONE_KERNEL, Form, Formula, Layout, Mix, Rounding, compute
from ._record import NotConvertible, WrongInput
from ._samples import Sample
from ._specimen import Specimen
from ._watch import copy_the_rows

_SIZES = (1.0, 1e-3, 1e-2, 30.0)
_MIN_ELEMENTS = 2048
# The same rounding differs in up to 0.2% of elements, by the order of the sums. Another differs in a quarter or more.
_MAX_DIFFERING = 0.01
_AUTOCASTS = ((None, None), *itertools.product(("cpu", "cuda"), (torch.float16, torch.bfloat16)))


@contextlib.contextmanager
def _autocast(device_type: str | None, dtype: Any) -> Iterator[None]:
    """For CUDA it turns on both, which has `Ops` play CUDA's part on CPU tensors. torch.autocast needs a GPU."""
    kinds = set() if device_type is None else {"cpu", device_type}
    for kind in kinds:
        torch.set_autocast_enabled(kind, True)
        torch.set_autocast_dtype(kind, dtype)
    try:
        yield
    finally:
        for kind in kinds:
            torch.set_autocast_enabled(kind, False)


def _sample(specimen: Specimen, formula: Formula, dtypes: tuple) -> Sample:
    shape = trial_shapes(formula)[0]
    dims = formula.ranks[0] - len(shape)
    count = max(math.ceil(max(_MIN_ELEMENTS / math.prod(shape), len(_SIZES)) / 2 ** (dims - 1)), 2)
    return _samples.make(formula, (*[2] * (dims - 1), count), shape, _SIZES, specimen.tensor_names, dtypes)


def _reference(input: Tensor, normalized_shape: tuple[int, ...], out_dtype: torch.dtype, **named: Any) -> Tensor:
    """The output of a public function in torch ops, so that a trial depends on no backend."""
    operands = {name: named.pop(name, None) for name in ("weight", "bias", "gate", "residual")}
    wanted = {"output": out_dtype}
    if operands["residual"] is not None:
        wanted["residual_out"] = torch.promote_types(input.dtype, operands["residual"].dtype)
    return reference.forward({"input": input, **operands}, wanted, Options(normalized_shape, **named))["output"]


def _forms(specimen: Specimen, formula: Formula, sample: Sample) -> Iterator[Form | str]:
    """For each of `_AUTOCASTS`, the form or the reason to leave such calls to the module's own forward."""
    roundings = IN_ONE_KERNEL if sample.second is not None and formula.second == "residual" else get_args(Rounding)

    @functools.cache
    def result_of(form: Form) -> Tensor:
        norm, shape = functools.partial(_reference, subtract_mean=formula.subtract_mean), trial_shapes(formula)[0]
        weight, bias = sample.tensors.get(formula.weight), sample.tensors.get(formula.bias)
        return compute(
            norm,
            replace(formula, returns_sum=False),
            form,
            shape,
            weight,
            bias,
            formula.eps,
            sample.rows,
            sample.second,
        )

    def form_of(output: Tensor) -> Form | str:
        if output.dtype not in DTYPE_NAMES:
            return f"it returns {output.dtype}, which the kernels do not"
        for form in (Form(output.dtype, rounding) for rounding in roundings):
            same = torch.isclose(result_of(form).float(), output.float(), rtol=1e-5, atol=1e-5)
            if result_of(form).dtype == output.dtype and float(same.float().mean()) >= 1 - _MAX_DIFFERING:
                return form
        return "the kernels cannot reproduce its rounding"

    for autocast in _AUTOCASTS:
        try:
            with _autocast(*autocast):
                output, _ = specimen.run(sample, formula)
            yield form_of(output)
        except NotConvertible as error:
            yield str(error)


class _Run(NamedTuple):
    rows: Tensor
    second: Tensor | None
    output: Tensor
    ops: set[str]


def _in_each_layout(specimen: Specimen, formula: Formula, sample: Sample) -> Iterator[_Run]:
    """Runs on each pair of layouts of the two operands. A forward may refuse some."""
    seconds = [None] if sample.second is None else _samples.layouts(sample.second)
    for rows, second in itertools.product(_samples.layouts(sample.rows), seconds):
        with contextlib.suppress(WrongInput):
            output, record = specimen.run(Sample(rows, second, sample.tensors), formula)
            yield _Run(rows, second, output, record.ops)


def _has_strides_of(formula: Formula, layout: Layout, run: _Run) -> bool:
    row_dims = len(trial_shapes(formula)[0])
    ours = _layout.normalize(lambda rows, _: rows.contiguous(), run.rows, run.second, row_dims, formula, layout)
    if isinstance(ours, str):  # such a call runs the module's own forward
        return True
    if formula.channels_first:
        ours = ours.movedim(1, -1)
    return all(a == b for a, b, size in zip(ours.stride(), run.output.stride(), ours.shape, strict=True) if size > 1)


def _find_layout(formula: Formula, runs: list[_Run]) -> Layout:
    for contiguous, by_second, keeps in itertools.product((False, True), repeat=3):
        layout = Layout(keeps_layout=keeps, second_sets_layout=by_second, contiguous_output=contiguous)
        if all(_has_strides_of(formula, layout, run) for run in runs):
            copies = any(copy_the_rows(run.ops) for run in runs if run.rows.stride(-1) != 1)
            return replace(layout, needs_channels_last=formula.channels_first and (keeps or not copies))
    raise NotConvertible("the kernels cannot reproduce the strides of its output")


@torch.inference_mode()
def tabulate(specimen: Specimen, formula: Formula) -> tuple[dict[Mix, Form | str], Layout]:
    forms: dict[Mix, Form | str] = {}
    parameter_dtypes = [*DTYPE_NAMES] if specimen.tensor_names else [torch.float32]
    second_dtypes: list[torch.dtype | None] = [*DTYPE_NAMES] if formula.second else []
    if formula.second_is_optional or not formula.second:
        second_dtypes.append(None)
    runs: list[_Run] = []
    for dtypes in itertools.product(DTYPE_NAMES, parameter_dtypes, second_dtypes):
        sample = _sample(specimen, formula, dtypes)
        if set(dtypes) <= {torch.float32, None}:
            runs += _in_each_layout(specimen, formula, sample)
        forms.update(
            zip([(*dtypes, *autocast) for autocast in _AUTOCASTS], _forms(specimen, formula, sample), strict=True)
        )
    return forms, _find_layout(formula, runs)
