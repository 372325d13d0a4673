"""Finds, for each mix of dtypes and autocast, the output dtype and the rounding that reproduce a module."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .._core import reference
from . import _converted, _samples
from ._converted import DTYPE_NAMES, Form, Recipe
from ._formula import trial_shapes
from ._specimen import Doubt, Specimen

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
        count = len(_SIZES) * math.ceil(_MIN_ELEMENTS / len(_SIZES) / math.prod(self._shape))
        self._input = _samples.rows((2, count // 2), self._shape, _SIZES).to(dtypes[0])
        tensors = _samples.parameters(specimen.tensor_names, self._shape)
        self._tensors = {name: tensor.to(dtypes[1]) for name, tensor in tensors.items()}
        self._result_of = functools.cache(self._compute)

    def _compute(self, form: Form) -> Tensor:
        weight, bias = (self._tensors.get(self._formula[role]) for role in ("weight", "bias"))
        operands = (self._input, weight, bias, self._shape, self._formula["eps"])
        return _converted.compute(reference.forward, *operands, self._formula, form)

    def _reproduces(self, output: Tensor, form: Form) -> bool:
        ours = self._result_of(form)
        same = torch.isclose(ours.float(), output.float(), rtol=1e-5, atol=1e-5)
        return ours.dtype == output.dtype and float(same.float().mean()) >= 1 - _MAX_DIFFERING

    def form(self, autocast: contextlib.AbstractContextManager) -> Form | None:
        """None leaves such calls to the module's own forward, whether that raises or rounds in a way of its own."""
        try:
            with autocast:
                outputs = [self._specimen.run(self._input, self._tensors, training=flag) for flag in (False, True)]
        except Doubt:
            return None
        if outputs[0].dtype not in DTYPE_NAMES or outputs[0].dtype != outputs[1].dtype or not torch.equal(*outputs):
            return None
        forms = [(DTYPE_NAMES[outputs[0].dtype], rounding) for rounding in _converted.ROUNDINGS]
        return next((form for form in forms if self._reproduces(outputs[0], form)), None)

    def keeps_layout(self) -> bool:
        return not self._specimen.run(self._input.transpose(0, 1), self._tensors).is_contiguous()


@torch.inference_mode()
def tabulate(specimen: Specimen, formula: Recipe) -> Recipe:
    """Returns the rest of the recipe that `formula` begins."""
    forms: dict[str, Form | None] = {}
    for dtypes in itertools.product(DTYPE_NAMES, DTYPE_NAMES if specimen.tensor_names else [torch.float32]):
        trial, key = _Trial(specimen, formula, dtypes), _converted.dtypes_key(*dtypes)
        forms[key] = trial.form(contextlib.nullcontext())
        for autocast in _AUTOCASTS:
            if (form := trial.form(_autocast(*autocast))) != forms[key]:
                forms[_converted.autocast_key(key, *autocast)] = form
    return {"forms": forms, "keeps_layout": _Trial(specimen, formula, (torch.float32, torch.float32)).keeps_layout()}
