"""Finds which norm a module computes in fp32, and holds its output and gradients to that."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._accuracy import Truth, truths
from .._core.arguments import is_number
from . import _samples
from ._converted import DEFAULT_EPS, Recipe
from ._specimen import Doubt, NotANorm, Specimen
from ._watch import Watch

_SIZES = (1.0, 1e-3, 1e-2, 1e-4, 1e-6, 1e-9, 30.0, 1e4)
_LEADING_SHAPES = ((len(_SIZES),), (2, 3), (2, 3, 2), (2, 1, 3, 2))
_MAX_WIDTH = 2**18  # at which a trial, with its float64 truths, takes about 300 MB
_MAX_SQUARE_WIDTH = 128
_ANY_WIDTH_SHAPES = ((96,), (37,), (1024,))
# In allowances of the accuracy rule. A chain of torch ops rounds more often than a kernel does.
_OUTPUT_TOLERANCE, _GRADIENT_TOLERANCE = 2, 16
_NO_MATCH = "it does not compute a LayerNorm or RMSNorm over its last dimensions"


def _fixed_shape(specimen: Specimen) -> tuple[int, ...] | None:
    declared = specimen.settings.get("normalized_shape")
    if specimen.shape is not None or not declared:
        return specimen.shape
    sizes = tuple(declared) if isinstance(declared, (tuple, list)) else (declared,)
    return sizes if all(isinstance(size, int) and size > 0 for size in sizes) else None


def trial_shapes(fixed_shape: tuple[int, ...] | None) -> tuple[tuple[int, ...], ...]:
    return _ANY_WIDTH_SHAPES if fixed_shape is None else (fixed_shape,)


def _screen(specimen: Specimen, shape: tuple[int, ...]) -> set[float]:
    """Dismisses most modules before anything of their size is allocated. Returns the constants that forward uses."""
    watch = Watch()
    tensors = {name: torch.ones((), dtype=torch.float32).expand(shape) for name in specimen.tensor_names}
    try:
        specimen.run(torch.ones((), dtype=torch.float32).expand(1, 2, *shape), tensors, watch)
    except Doubt as doubt:
        raise doubt if watch.saw_a_norm else NotANorm(str(doubt)) from None
    if not watch.saw_a_norm:
        raise NotANorm(_NO_MATCH)
    return watch.constants


def _candidates(specimen: Specimen, constants: set[float]) -> Iterator[Recipe]:
    names = specimen.tensor_names
    roles = itertools.permutations([*names, None, None][:2]) if names else [(None, None)]
    epsilons = [*sorted(constant for constant in constants if constant > 0), DEFAULT_EPS, 0.0]
    for (weight, bias), eps, subtract_mean in itertools.product(roles, epsilons, (False, True)):
        for zero_centered in (False, True) if weight else (False,):
            yield {
                "weight": weight,
                "bias": bias,
                "eps": eps,
                "subtract_mean": subtract_mean,
                "zero_centered": zero_centered,
            }


class _Trial:
    def __init__(self, specimen: Specimen, leading: tuple[int, ...], shape: tuple[int, ...], **changes: Any) -> None:
        self._width = math.prod(shape)
        self._input = _samples.rows(leading, shape, _SIZES).requires_grad_()
        self._tensors = _samples.parameters(specimen.tensor_names, shape)
        for tensor in self._tensors.values():
            tensor.requires_grad_()
        self._output = specimen.run(self._input, self._tensors, **changes)

    def _truths(self, formula: Recipe, grad_output: Tensor | None = None) -> dict[str, Truth]:
        weight, bias = (formula[role] and self._tensors[formula[role]].flatten() for role in ("weight", "bias"))
        return truths(
            self._input.reshape(-1, self._width),
            weight,
            bias,
            formula["eps"],
            subtract_mean=formula["subtract_mean"],
            zero_centered=formula["zero_centered"],
            grad_output=None if grad_output is None else grad_output.reshape(-1, self._width),
        )

    @staticmethod
    def _agree(truth: Truth, result: Tensor | None, tolerance: float) -> bool:
        return result is not None and truth.share_of_allowance(result.reshape(truth.value.shape).float()) <= tolerance

    def has_output_of(self, formula: Recipe) -> bool:
        return self._agree(self._truths(formula)["output"], self._output, _OUTPUT_TOLERANCE)

    def has_own_backward(self) -> bool:
        """A backward in Python may clip or communicate where no trial would show it."""
        nodes: list[Any] = [self._output.grad_fn]
        for node in nodes:
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                return True
            nodes += {source for source, _ in getattr(node, "next_functions", ()) if source not in nodes}
        return False

    def has_gradients_of(self, formula: Recipe) -> bool:
        leaves = {"grad_input": self._input}
        leaves.update({f"grad_{role}": self._tensors[formula[role]] for role in ("weight", "bias") if formula[role]})
        grad_output = _samples.noise(tuple(self._input.shape), 3)
        try:
            gradients = torch.autograd.grad(self._output, list(leaves.values()), grad_output, allow_unused=True)
        except Exception:
            return False
        expected = self._truths(formula, grad_output)
        pairs = zip(leaves, gradients, strict=True)
        return all(self._agree(expected[name], gradient, _GRADIENT_TOLERANCE) for name, gradient in pairs)


def _eps_attribute(specimen: Specimen, formula: Recipe, shape: tuple[int, ...]) -> str | None:
    """The setting that forward reads eps from, so that a later change to it still takes effect."""
    other = {**formula, "eps": 4 * formula["eps"] + 1e-5}
    for name, value in specimen.settings.items():
        eps = DEFAULT_EPS if value is None else value
        # The formula has eps as an op saw it, which may be rounded to fp32.
        if is_number(eps) and math.isclose(eps, formula["eps"], rel_tol=2**-23):
            try:
                if _Trial(specimen, _LEADING_SHAPES[0], shape, **{name: other["eps"]}).has_output_of(other):
                    return name
            except Doubt:
                continue
    return None


def identify(specimen: Specimen) -> Recipe:
    """Returns the part of a recipe that holds for every dtype, or raises a Doubt."""
    fixed_shape = _fixed_shape(specimen)
    shapes = trial_shapes(fixed_shape)
    width = math.prod(shapes[0])
    if not 2 <= width <= _MAX_WIDTH:
        raise NotANorm(f"only widths from 2 to {_MAX_WIDTH} are tried, and it has {width}")
    constants = _screen(specimen, shapes[0])
    first = _Trial(specimen, _LEADING_SHAPES[0], shapes[0], training=True)
    formula = next(filter(first.has_output_of, _candidates(specimen, constants)), None)
    if formula is None:
        raise Doubt(_NO_MATCH)

    # Some modules choose the dimension to normalize by the input's rank, or by which size equals their width.
    leading_shapes = [*_LEADING_SHAPES, *([(1, width), (1, width, 2)] if width <= _MAX_SQUARE_WIDTH else [])]
    cases = [(leading, shapes[0]) for leading in leading_shapes] + [((2, 4), shape) for shape in shapes[1:]]
    for (leading, shape), training in itertools.product(cases, (False, True)):
        trial = _Trial(specimen, leading, shape, training=training)
        if not trial.has_output_of(formula):
            raise Doubt("what it computes depends on the input's shape, or on training mode")
        if trial.has_own_backward():
            raise Doubt("its forward uses an autograd.Function, whose backward may do more than a norm's")
    if not first.has_gradients_of(formula):
        raise Doubt("its gradients are not those of a norm")
    return {
        **formula,
        "eps_attribute": _eps_attribute(specimen, formula, shapes[0]),
        "absent": specimen.absent,
        "shape": fixed_shape,
    }
