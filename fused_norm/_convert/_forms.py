"""Finds the output dtype and the rounding that reproduce a module for each mix of dtypes, and its output's layout."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from . import _layout, _recipe, _samples
from ._bridge import reference_norm
from ._formula import trial_shapes
from ._recipe import DTYPE_NAMES, Form, Recipe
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


class _Trial:
    def __init__(self, specimen: Specimen, formula: Recipe, dtypes: tuple[torch.dtype, torch.dtype]) -> None:
        self._specimen, self._formula, self._shape = specimen, formula, trial_shapes(formula["shape"])[0]
        self._channels_first = "channels_first" in formula
        dims = formula["channels_first"][0] - 1 if self._channels_first else 2
        step = max(len(_SIZES), 2**dims)  # so that no leading size is 1
        count = step * math.ceil(_MIN_ELEMENTS / step / math.prod(self._shape))
        self._input = _samples.rows(_samples.leading_shape(count, dims), self._shape, _SIZES).to(dtypes[0])
        tensors = _samples.parameters(specimen.tensor_names, self._shape)
        self._tensors = {name: tensor.to(dtypes[1]) for name, tensor in tensors.items()}
        self._result_of = functools.cache(self._compute)

    def _compute(self, form: Form) -> Tensor:
        weight, bias = (self._tensors.get(self._formula[role]) for role in ("weight", "bias"))
        norm = functools.partial(reference_norm, self._formula["subtract_mean"])
        return _recipe.compute(norm, self._formula, form, self._shape, weight, bias, self._formula["eps"], self._input)

    def _reproduces(self, output: Tensor, form: Form) -> bool:
        ours = self._result_of(form)
        same = torch.isclose(ours.float(), output.float(), rtol=1e-5, atol=1e-5)
        return ours.dtype == output.dtype and float(same.float().mean()) >= 1 - _MAX_DIFFERING

    def form(self, autocast: contextlib.AbstractContextManager) -> Form | str:
        """Returns the form, or the reason to leave such calls to the module's own forward."""
        run = functools.partial(self._specimen.run, self._input, self._tensors, self._channels_first)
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

    def _in_each_layout(self) -> Iterator[tuple[Tensor, Tensor, Watch]]:
        """Rows that are contiguous, out of order and strided, each with its output. A forward may refuse some."""
        out_of_order = self._input.transpose(0, 1).contiguous().transpose(0, 1)
        strided = self._input.movedim(-1, 1).contiguous().movedim(1, -1)
        for rows in (self._input, out_of_order, strided):
            watch = Watch()
            with contextlib.suppress(WrongInput):
                yield rows, self._specimen.run(rows, self._tensors, self._channels_first, watch), watch

    def _has_strides_of(self, layout: Recipe, rows: Tensor, output: Tensor) -> bool:
        ours = _layout.normalize(Tensor.contiguous, rows, len(self._shape), layout)
        assert isinstance(ours, Tensor)
        if self._channels_first:
            ours = _layout.restore_channels(ours, layout).movedim(1, -1)
        return all(a == b for a, b, size in zip(ours.stride(), output.stride(), rows.shape, strict=True) if size > 1)

    def layout(self) -> Recipe:
        runs = list(self._in_each_layout())
        if not all(torch.allclose(output, runs[0][1], rtol=1e-3, atol=1e-3) for _, output, _ in runs):
            raise NotConvertible("what it computes depends on its input's strides")
        layouts: list[Recipe] = [{"keeps_layout": False}, {"keeps_layout": True}]
        if self._channels_first:
            layouts = [{**layout, "contiguous_output": flag} for flag in (False, True) for layout in layouts]
        for layout in layouts:
            if all(self._has_strides_of(layout, rows, output) for rows, output, _ in runs):
                break
        else:
            raise NotConvertible("the kernels cannot reproduce the strides of its output")
        if self._channels_first:
            copies = any(copy_the_rows(watch.ops) for rows, _, watch in runs if rows.stride(-1) != 1)
            layout["needs_channels_last"] = layout["keeps_layout"] or not copies
        return layout


@torch.inference_mode()
def tabulate(specimen: Specimen, formula: Recipe) -> Recipe:
    """Returns the rest of the recipe that `formula` begins."""
    found: dict[str, Form | str] = {}
    for dtypes in itertools.product(DTYPE_NAMES, DTYPE_NAMES if specimen.tensor_names else [torch.float32]):
        trial, key = _Trial(specimen, formula, dtypes), _recipe.dtypes_key(*dtypes)
        found[key] = trial.form(contextlib.nullcontext())
        for autocast in _AUTOCASTS:
            if (form := trial.form(_autocast(*autocast))) != found[key]:
                found[_recipe.autocast_key(key, *autocast)] = form
    reasons = {key: reason for key, reason in found.items() if isinstance(reason, str)}
    layout = _Trial(specimen, formula, (torch.float32, torch.float32)).layout()
    return {"forms": {**found, **dict.fromkeys(reasons)}, "reasons": reasons, **layout}
