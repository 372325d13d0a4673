"""Finds which norm a module computes in fp32, and holds its output and gradients to that."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import _samples
from ._bridge import Truth, is_number, truths
from ._recipe import DEFAULT_EPS, Recipe
from ._specimen import NotANorm, NotConvertible, Specimen, WrongInput
from ._watch import Watch, make_a_norm

_SIZES = (1.0, 1e-3, 1e-2, 1e-4, 1e-6, 1e-9, 30.0, 1e4)
_LEADING_SHAPES = ((len(_SIZES),), (2, 3), (2, 3, 2), (2, 1, 3, 2))
_CHANNELS_FIRST_RANKS = (4, 3, 5, 2)  # the likeliest first
_MAX_WIDTH = 2**18  # at which a trial, with its float64 truths, takes about 300 MB
_MAX_SQUARE_WIDTH = 128
_ANY_WIDTH_SHAPES = ((96,), (37,), (1024,))
# In allowances of the accuracy rule. A chain of torch ops rounds more often than a kernel does.
_OUTPUT_TOLERANCE, _GRADIENT_TOLERANCE = 2, 16
_NO_MATCH = "it does not compute a LayerNorm or RMSNorm"


def _row_shape(specimen: Specimen) -> tuple[int, ...] | None:
    """None if the module does not say."""
    declared = specimen.settings.get("normalized_shape")
    if specimen.parameter_shape is not None or not declared:
        return specimen.parameter_shape
    sizes = tuple(declared) if isinstance(declared, (tuple, list)) else (declared,)
    return sizes if all(isinstance(size, int) and size > 0 for size in sizes) else None


def trial_shapes(row_shape: tuple[int, ...] | None) -> tuple[tuple[int, ...], ...]:
    return _ANY_WIDTH_SHAPES if row_shape is None else (row_shape,)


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
    def __init__(
        self, specimen: Specimen, channels_first: bool, leading: tuple[int, ...], shape: tuple[int, ...], **changes: Any
    ) -> None:
        self._width = math.prod(shape)
        self._input = _samples.rows(leading, shape, _SIZES).requires_grad_()
        self._tensors = _samples.parameters(specimen.tensor_names, shape)
        for tensor in self._tensors.values():
            tensor.requires_grad_()
        self._output = specimen.run(self._input, self._tensors, channels_first, **changes)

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


def _first_trial(specimen: Specimen, channels_first: bool, dims: int, shape: tuple[int, ...], **changes: Any) -> _Trial:
    """Has a row of every size, in `dims` leading dimensions."""
    leading = _samples.leading_shape(len(_SIZES), dims)
    return _Trial(specimen, channels_first, leading, shape, **{"training": True, **changes})


def _match(specimen: Specimen, channels_first: bool, dims: int, shape: tuple[int, ...]) -> Recipe:
    """The formula that gives the module's output for one input with `dims` leading dimensions."""
    # A run on tensors without memory dismisses most modules before anything of their size is allocated.
    watch, one = Watch(), torch.ones((), dtype=torch.float32)
    tensors = {name: one.expand(shape) for name in specimen.tensor_names}
    specimen.run(one.expand(*[2] * dims, *shape), tensors, channels_first, watch)
    if make_a_norm(watch.ops):
        trial = _first_trial(specimen, channels_first, dims, shape)
        for formula in filter(trial.has_output_of, _candidates(specimen, watch.constants)):
            return formula
    raise NotConvertible(_NO_MATCH + (f" over all of its parameters' shape, {shape}" if len(shape) > 1 else ""))


def _eps_attribute(specimen: Specimen, formula: Recipe, dims: int, shape: tuple[int, ...]) -> str | None:
    """The setting that forward reads eps from, so that a later change to it still takes effect."""
    other = {**formula, "eps": 4 * formula["eps"] + 1e-5}
    for name, value in specimen.settings.items():
        eps = DEFAULT_EPS if value is None else value
        # The formula has eps as an op saw it, which may be rounded to fp32.
        if is_number(eps) and math.isclose(eps, formula["eps"], rel_tol=2**-23):
            try:
                trial = _first_trial(specimen, "channels_first" in formula, dims, shape, **{name: other["eps"]})
            except NotConvertible:
                continue
            if trial.has_output_of(other):
                return name
    return None


def _confirm(specimen: Specimen, formula: Recipe, leading_dims: list[int]) -> Recipe:
    """Holds the module to `formula` for other inputs, in eval mode and in backward. Returns the formula completed."""
    channels_first, shapes = "channels_first" in formula, trial_shapes(formula["shape"])
    width = math.prod(shapes[0])
    # Some modules choose the dimension to normalize by the input's rank, or by which size equals their width.
    squares = [(1, width), (1, width, 2), (1, 2, width), (1, 2, 1, width)] if width <= _MAX_SQUARE_WIDTH else []
    leading_shapes = [leading for leading in (*_LEADING_SHAPES, *squares) if len(leading) in leading_dims]
    cases = [(leading, shapes[0]) for leading in leading_shapes]
    cases += [(_samples.leading_shape(len(_SIZES), leading_dims[0]), shape) for shape in shapes[1:]]
    for training, (leading, shape) in itertools.product((True, False), cases):
        trial = _Trial(specimen, channels_first, leading, shape, training=training)
        if not trial.has_output_of(formula):
            cause = "the input's shape" if training else "training mode"
            raise NotConvertible(f"what it computes depends on {cause}")
        if trial.has_own_backward():
            raise NotConvertible("its forward uses an autograd.Function, whose backward may do more than a norm's")
    if not _first_trial(specimen, channels_first, leading_dims[0], shapes[0]).has_gradients_of(formula):
        raise NotConvertible("its gradients are not those of a norm")
    eps_attribute = _eps_attribute(specimen, formula, leading_dims[0], shapes[0])
    settings = {name: value for name, value in specimen.named_settings().items() if name != eps_attribute}
    return {**formula, "eps_attribute": eps_attribute, "absent": specimen.absent, "settings": settings}


def _over_last_dimensions(specimen: Specimen, row_shape: tuple[int, ...] | None) -> Recipe:
    formula = _match(specimen, False, 1, trial_shapes(row_shape)[0])
    return _confirm(specimen, {**formula, "shape": row_shape}, [len(leading) for leading in _LEADING_SHAPES])


def _over_channels(specimen: Specimen, row_shape: tuple[int, ...] | None, earlier: NotConvertible) -> Recipe:
    """Most such norms take one rank of input. `earlier` is why it is not a norm over the last dimensions."""
    if row_shape is not None:
        if max(row_shape) != math.prod(row_shape):
            raise earlier
        row_shape = (max(row_shape),)
    formulas, errors = {}, [earlier]
    for rank in _CHANNELS_FIRST_RANKS:
        try:
            formulas[rank] = _match(specimen, True, rank - 1, trial_shapes(row_shape)[0])
        except NotConvertible as error:
            errors.append(error)
    if not formulas.keys() - {2}:  # with two dimensions, the channels are the last
        raise next((error for error in errors if not isinstance(error, WrongInput)), earlier)
    formula = next(iter(formulas.values()))
    ranks = tuple(rank for rank in formulas if formulas[rank] == formula)
    placement = {"shape": row_shape, "channels_first": ranks, "parameter_shape": specimen.parameter_shape}
    return _confirm(specimen, {**formula, **placement}, [rank - 1 for rank in ranks])


def identify(specimen: Specimen) -> Recipe:
    """Returns the part of a recipe that holds for every dtype and layout, or raises NotConvertible."""
    row_shape = _row_shape(specimen)
    width = math.prod(trial_shapes(row_shape)[0])
    if not 2 <= width <= _MAX_WIDTH:
        raise NotANorm(f"only widths from 2 to {_MAX_WIDTH} are tried, and it has {width}")
    try:
        try:
            return _over_last_dimensions(specimen, row_shape)
        except NotConvertible as error:
            return _over_channels(specimen, row_shape, error)
    except NotConvertible as error:
        reason = str(error)
    if specimen.tensor_names and row_shape is None:
        reason += " (it was tried at made-up widths, since sharding hides its own)"
    raise NotConvertible(reason) if make_a_norm(specimen.ops_seen) else NotANorm(reason)
