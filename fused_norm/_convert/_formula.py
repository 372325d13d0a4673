"""Finds which norm a module computes in fp32.

Gradients need no trial of their own: a forward is refused if it cuts the graph or brings its own backward.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._accuracy import truths
from .._core.arguments import is_number
from .._core.options import FLOAT32_EPS
from . import _samples
from ._recipe import Formula
from ._record import NotANorm, NotConvertible, Record, WrongInput
from ._samples import Sample
from ._specimen import Specimen
from ._watch import hide, make_a_norm

_SIZES = (1.0, 1e-3, 1e-2, 1e-4, 1e-6, 1e-9, 30.0, 1e4)
LEADING_SHAPES = {2: (2, 4), 1: (8,), 3: (2, 3, 2), 4: (2, 1, 3, 2)}  # with a row of every size
_MAX_WIDTH = 2**18  # at which a trial, with its float64 truths, takes about 300 MB
_ANY_WIDTHS, _ANY_GROUP_COUNTS = (96, 37, 1024), (2, 3, 1)
_OPTIONS = ("subtract_mean", "zero_centered", "group_size", "activation", "gate_first")
_GATES = tuple(itertools.product(("silu", "sigmoid"), (False, True)))
_TOLERANCE = 2  # in allowances of the accuracy rule. A chain of torch ops rounds more often than a kernel does.


def _row_shape(specimen: Specimen) -> tuple[int, ...] | None:
    """None if the module does not say."""
    declared = specimen.settings.get("normalized_shape")
    if specimen.parameter_shape is not None or not declared:
        return specimen.parameter_shape
    sizes = tuple(declared) if isinstance(declared, (tuple, list)) else (declared,)
    return sizes if all(isinstance(size, int) and size > 0 for size in sizes) else None


def trial_shapes(formula: Formula) -> list[tuple[int, ...]]:
    """The module's own shape of a row or, if it has none, several made-up ones."""
    if formula.shape is not None:
        return [formula.shape]
    if formula.group_size is not None:
        return [(count * formula.group_size,) for count in _ANY_GROUP_COUNTS]
    return [(width,) for width in _ANY_WIDTHS]


def _group_size(shape: tuple[int, ...], record: Record) -> int | None:
    """The width that the module reduced over, if that is a group of a row's channels or one of its heads."""
    size, width = min(record.reduced_widths), math.prod(shape)
    is_group = len(shape) == 1 and 2 <= size < width and width % size == 0
    is_head = len(shape) > 1 and min(shape) > 1 and size == shape[-1]  # a size of 1 is meant to be broadcast
    return size if is_group or is_head else None


def _candidates(specimen: Specimen, known: Formula, record: Record) -> Iterator[Formula]:
    names = specimen.tensor_names
    roles = itertools.permutations([*names, None, None][:2]) if names else [(None, None)]
    epsilons = [*sorted(constant for constant in record.constants if constant > 0), FLOAT32_EPS, 0.0]
    if record.clamp_as_eps is not None:
        epsilons = [record.clamp_as_eps]
    gates = _GATES if known.second == "gate" else [(None, False)]
    for (weight, bias), eps, subtract_mean, gate in itertools.product(roles, epsilons, (False, True), gates):
        formula = replace(known, weight=weight, bias=bias, eps=eps, subtract_mean=subtract_mean)
        for zero_centered in (False, True) if weight else (False,):
            yield replace(formula, zero_centered=zero_centered, activation=gate[0], gate_first=gate[1])


class _Trial:
    """`formula` says only what input to give the module."""

    def __init__(
        self, specimen: Specimen, formula: Formula, rank: int, shape: tuple[int, ...], **settings: Any
    ) -> None:
        dtypes = (torch.float32, torch.float32, formula.second and torch.float32)
        leading = LEADING_SHAPES[rank - len(shape)]
        self._sample = _samples.make(formula, leading, shape, _SIZES, specimen.tensor_names, dtypes)
        for tensor in (self._sample.rows, self._sample.second, *self._sample.tensors.values()):
            if tensor is not None:
                tensor.requires_grad_()  # so that a cut in the graph shows
        self._output, self._width = specimen.run(self._sample, formula, **settings)[0], math.prod(shape)

    def _flat(self, tensor: Tensor | None) -> Any:
        return None if tensor is None else tensor.reshape(-1, self._width)

    def has_output_of(self, formula: Formula) -> bool:
        rows, gate, tensors = self._sample
        if gate is not None and formula.second == "residual":
            rows, gate = rows + gate, None
        weight, bias = (self._flat(tensors.get(name)) for name in (formula.weight, formula.bias))
        options = {name: getattr(formula, name) for name in _OPTIONS if getattr(formula, name) is not None}
        truth = truths(self._flat(rows), weight, bias, formula.eps, gate=self._flat(gate), **options)["output"]
        return truth.share_of_allowance(self._flat(self._output).float()) <= _TOLERANCE


def _match(specimen: Specimen, known: Formula, rank: int) -> Formula:
    """Extends `known` to the formula that gives the module's output for one input."""
    shape = trial_shapes(known)[0]
    # A run on tensors without memory dismisses most modules before anything of their size is allocated.
    ones = torch.ones((), dtype=torch.float32).expand(shape)
    rows = ones.expand(*[2] * (rank - len(shape)), *shape)
    second = rows if known.second else None
    _, record = specimen.run(Sample(rows, second, dict.fromkeys(specimen.tensor_names, ones)), known)
    if make_a_norm(record.ops):
        if not known.channels_first and known.group_size is None:
            known = replace(known, group_size=_group_size(shape, record))
        candidates = list(_candidates(specimen, known, record))
        for formula in filter(_Trial(specimen, candidates[0], rank, shape).has_output_of, candidates):
            return formula
    over = f" over its parameters' shape, {shape}, or their last dimension" if len(shape) > 1 else ""
    role = ", with its second argument as a gate or a residual" if known.second else ""
    raise NotConvertible(f"it does not compute a LayerNorm or RMSNorm{over}{role}")


def _confirm(specimen: Specimen, formula: Formula, ranks: Iterable[int], **settings: Any) -> None:
    for rank, shape in itertools.product(ranks, trial_shapes(formula)):
        if not _Trial(specimen, formula, rank, shape, **settings).has_output_of(formula):
            raise NotConvertible("what it computes depends on the input's shape")


def _eps_attribute(specimen: Specimen, formula: Formula) -> str | None:
    """The setting that forward passes on as eps without looking at it, so that it may change later."""
    other = replace(formula, eps=4 * formula.eps + 1e-5)
    for name in sorted(specimen.record.attributes & specimen.settings.keys()):
        eps = FLOAT32_EPS if specimen.settings[name] is None else specimen.settings[name]
        # The formula has eps as an op saw it, which may be rounded to fp32.
        if is_number(eps) and math.isclose(eps, formula.eps, rel_tol=2**-23):
            with contextlib.suppress(NotConvertible):
                _confirm(specimen, other, formula.ranks[:1], **{name: hide(other.eps)})
                return name
    return None


def _places(specimen: Specimen, known: Formula, errors: list[NotConvertible]) -> Iterator[Formula]:
    """Where the rows may lie, with the ranks of input to try."""
    shape, first_error = known.shape, len(errors)
    row_dims = 1 if shape is None else len(shape)
    last = replace(known, ranks=tuple(dims + row_dims for dims in LEADING_SHAPES))
    yield last
    if not known.second and (shape is None or max(shape) == math.prod(shape)):
        yield Formula(shape and (max(shape),), specimen.parameter_shape, ranks=(4, 3, 5, 2), channels_first=True)
    # A forward that only raised may take fewer ranks, or only widths that its groups divide.
    if row_dims == 1 and all(isinstance(error, WrongInput) for error in errors[first_error:]):
        yield replace(last, ranks=(3, 2))
        for size in sorted({value for value in specimen.settings.values() if type(value) is int}):
            if shape is None and 2 <= size <= _MAX_WIDTH // max(_ANY_GROUP_COUNTS):
                yield replace(last, group_size=size)


def _guesses(specimen: Specimen, shape: tuple[int, ...] | None, errors: list[NotConvertible]) -> Iterator[Formula]:
    """Each place for each role of the second argument. `errors` tells why the guesses so far have failed."""
    plain = Formula(shape, shape)
    if specimen.takes_second:
        yield from _places(specimen, replace(plain, second="gate"), errors)
        for returns_sum in (True, False):
            yield from _places(specimen, replace(plain, second="residual", returns_sum=returns_sum), errors)
    if all(name in specimen.defaults for name in specimen.arguments[1:]):
        yield from _places(specimen, plain, errors)


def _search(specimen: Specimen, shape: tuple[int, ...] | None) -> Formula:
    """A norm over the last dimensions must hold for all of its guess's ranks. Most channels-first ones take one."""
    errors: list[NotConvertible] = []
    for guess in _guesses(specimen, shape, errors):
        formula, ranks = guess, list[int]()
        for rank in guess.ranks:
            try:
                formula = formula if ranks else _match(specimen, guess, rank)
                _confirm(specimen, formula, [rank])
                ranks.append(rank)
            except NotConvertible as error:
                errors.append(error)
                if not guess.channels_first:
                    break
        else:
            if set(ranks) - {2}:  # with two dimensions, the channels are the last
                return replace(formula, ranks=tuple(ranks))
    raise next((error for error in errors if not isinstance(error, WrongInput)), errors[0])


def identify(specimen: Specimen) -> Formula:
    """Raises NotConvertible if the module computes no norm that the kernels have."""
    shape = _row_shape(specimen)
    if shape is not None and not 2 <= math.prod(shape) <= _MAX_WIDTH:
        raise NotANorm(f"only widths from 2 to {_MAX_WIDTH} are tried, and it has {math.prod(shape)}")
    try:
        formula = _search(specimen, shape)
    except NotConvertible as error:
        hint = " (it was tried at made-up widths, since sharding hides its own)"
        reason = str(error) + (hint if specimen.tensor_names and shape is None else "")
        raise (NotConvertible if make_a_norm(specimen.record.ops) else NotANorm)(reason) from None
    formula = replace(formula, eps_attribute=_eps_attribute(specimen, formula))
    if formula.second:
        plain = replace(formula, second=None, activation=None)
        with contextlib.suppress(NotConvertible):
            _confirm(specimen, plain, formula.ranks)
            return replace(formula, second_is_optional=_eps_attribute(specimen, plain) == formula.eps_attribute)
    return formula
