"""Finds the output dtype and the rounding that reproduce a module for each mix of dtypes, and its output's layout."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from . import _layout, _recipe, _samples
from ._bridge import reference_norm
from ._formula import trial_shapes
from ._recipe import DTYPE_NAMES, Dtypes, Form, Recipe
from ._specimen import NotConvertible, Specimen, WrongInput
from ._watch import Watch, copy_the_rows

_SIZES = (1.0, 1e-3, 1e-2, 30.0)
_MIN_ELEMENTS = 2048
# The same rounding differs in up to 0.2% of elements, by the order of the sums. Another differs in a quarter or more.
_MAX_DIFFERING = 0.01
_AUTOCASTS = tuple(itertools.product(("cpu", "cuda"), (torch.float16, torch.bfloat16)))


@contextlib.contextmanager
def _autocast(device_type: str, dtype: torch.dtype) -> Iterator[None]:
    """For CUDA it turns on both, which has `Watch` play CUDA's part on CPU tensors. torch.autocast needs a GPU."""
    kinds = {"cpu", device_type}
    for kind in kinds:
        torch.set_autocast_enabled(kind, True)
        torch.set_autocast_dtype(kind, dtype)
    try:
        yield
    finally:
        for kind in kinds:
            torch.set_autocast_enabled(kind, False)


class _Run(NamedTuple):
    rows: Tensor
    gate: Tensor | None
    output: Tensor
    ops: set[str]


class _Trial:
    def __init__(self, specimen: Specimen, formula: Recipe, dtypes: Dtypes) -> None:
        self._specimen, self._formula, self._shape = specimen, formula, trial_shapes(formula)[0]
        self._channels_first = "channels_first" in formula
        dims = formula["channels_first"][0] - 1 if self._channels_first else 2
        step = max(len(_SIZES), 2**dims)  # so that no leading size is 1
        count = step * math.ceil(_MIN_ELEMENTS / step / math.prod(self._shape))
        self._input = _samples.rows(_samples.leading_shape(count, dims), self._shape, _SIZES).to(dtypes[0])
        self._gate = None if dtypes[2] is None else _samples.gate(self._input).to(dtypes[2])
        tensors = _samples.parameters(specimen.tensor_names, self._shape)
        self._tensors = {name: tensor.to(dtypes[1]) for name, tensor in tensors.items()}
        self._result_of = functools.cache(self._compute)

    def _compute(self, form: Form) -> Tensor:
        weight, bias = (self._tensors.get(self._formula[role]) for role in ("weight", "bias"))
        norm = functools.partial(reference_norm, self._formula["subtract_mean"])
        eps = self._formula["eps"]
        return _recipe.compute(norm, self._formula, form, self._shape, weight, bias, eps, self._input, self._gate)

    def _reproduces(self, output: Tensor, form: Form) -> bool:
        ours = self._result_of(form)
        same = torch.isclose(ours.float(), output.float(), rtol=1e-5, atol=1e-5)
        return ours.dtype == output.dtype and float(same.float().mean()) >= 1 - _MAX_DIFFERING

    def form(self, autocast: contextlib.AbstractContextManager) -> Form | str:
        """Returns the form, or the reason to leave such calls to the module's own forward."""
        run = functools.partial(self._specimen.run, self._input, self._gate, self._tensors, self._channels_first)
        try:
            with autocast:
                output, in_training = run(training=False), run(training=True)
        except NotConvertible as error:
            return str(error)
        if output.dtype not in DTYPE_NAMES:
            return f"it returns {output.dtype}, which the kernels do not"
        if output.dtype != in_training.dtype or not torch.equal(output, in_training):
            return "what it computes depends on training mode"
        forms = [(DTYPE_NAMES[output.dtype], rounding) for rounding in _recipe.ROUNDINGS]
        return next((form for form in forms if self._reproduces(output, form)), _recipe.OTHER_ROUNDING)

    def in_each_layout(self) -> list[_Run]:
        """Runs on each pair of layouts of the input and the gate. A forward may refuse some."""
        runs = []
        gates = [None] if self._gate is None else _samples.layouts(self._gate)
        for rows, gate in itertools.product(_samples.layouts(self._input), gates):
            watch = Watch()
            with contextlib.suppress(WrongInput):
                output = self._specimen.run(rows, gate, self._tensors, self._channels_first, watch)
                runs.append(_Run(rows, gate, output, watch.ops))
        if not all(torch.allclose(run.output, runs[0].output, rtol=1e-3, atol=1e-3) for run in runs):
            raise NotConvertible("what it computes depends on its input's strides")
        return runs


def _has_strides_of(formula: Recipe, layout: Recipe, run: _Run) -> bool:
    row_dims = len(trial_shapes(formula)[0])
    ours = _layout.normalize(lambda rows, _: rows.contiguous(), run.rows, run.gate, row_dims, formula | layout)
    if isinstance(ours, str):  # such a call runs the module's own forward
        return True
    if "channels_first" in formula:
        ours = _layout.restore_channels(ours, layout).movedim(1, -1)
    return all(a == b for a, b, size in zip(ours.stride(), run.output.stride(), ours.shape, strict=True) if size > 1)


def _find_layout(formula: Recipe, runs: list[_Run]) -> Recipe:
    layouts: list[Recipe] = [{"keeps_layout": False}, {"keeps_layout": True}]
    for key, refinement in (("channels_first", "contiguous_output"), ("activation", "gate_sets_layout")):
        if key in formula:
            layouts = [{**layout, refinement: flag} for flag in (False, True) for layout in layouts]
    for layout in layouts:
        if all(_has_strides_of(formula, layout, run) for run in runs):
            break
    else:
        raise NotConvertible("the kernels cannot reproduce the strides of its output")
    if "channels_first" in formula:
        copies = any(copy_the_rows(run.ops) for run in runs if run.rows.stride(-1) != 1)
        layout["needs_channels_last"] = layout["keeps_layout"] or not copies
    return layout


@torch.inference_mode()
def tabulate(specimen: Specimen, formula: Recipe) -> Recipe:
    """Returns the rest of the recipe that `formula` begins."""
    found: dict[str, Form | str] = {}
    parameter_dtypes = [*DTYPE_NAMES] if specimen.tensor_names else [torch.float32]
    gate_dtypes: list[torch.dtype | None] = [*DTYPE_NAMES] if specimen.takes_gate else []
    if formula.get("gate_is_optional", True):
        gate_dtypes.append(None)
    runs = []
    for dtypes in itertools.product(DTYPE_NAMES, parameter_dtypes, gate_dtypes):
        trial, key = _Trial(specimen, formula, dtypes), _recipe.dtypes_key(dtypes)
        if set(dtypes) <= {torch.float32, None}:
            runs += trial.in_each_layout()
        found[key] = trial.form(contextlib.nullcontext())
        for autocast in _AUTOCASTS:
            if (form := trial.form(_autocast(*autocast))) != found[key]:
                found[_recipe.autocast_key(key, *autocast)] = form
    reasons = {key: reason for key, reason in found.items() if isinstance(reason, str)}
    return {"forms": {**found, **dict.fromkeys(reasons)}, "reasons": reasons, **_find_layout(formula, runs)}
