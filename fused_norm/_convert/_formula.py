"""Finds which norm a module computes in fp32, and holds its output and gradients to that."""

import contextlib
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
_ANY_WIDTHS, _ANY_GROUP_COUNTS = (96, 37, 1024), (2, 3, 1)
_OPTIONS = ("subtract_mean", "zero_centered", "group_size", "activation", "gate_first")
_GATES = [{"activation": name, "gate_first": first} for name in ("silu", "sigmoid") for first in (False, True)]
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


def trial_shapes(formula: Recipe) -> list[tuple[int, ...]]:
    """The module's own shape of a row or, if it has none, several made-up ones."""
    if formula["shape"] is not None:
        return [formula["shape"]]
    if "group_size" in formula:
        return [(count * formula["group_size"],) for count in _ANY_GROUP_COUNTS]
    return [(width,) for width in _ANY_WIDTHS]


def _grouping(shape: tuple[int, ...], watch: Watch) -> Recipe:
    """The width that the module reduced over, if that is a group of a row's channels or one of its heads."""
    size, width = min(watch.reduced_widths), math.prod(shape)
    is_group = len(shape) == 1 and 2 <= size < width and width % size == 0
    is_head = len(shape) > 1 and min(shape) > 1 and size == shape[-1]  # a size of 1 is meant to be broadcast
    return {"group_size": size} if is_group or is_head else {}


def _candidates(specimen: Specimen, constants: set[float], grouping: Recipe) -> Iterator[Recipe]:
    names = specimen.tensor_names
    roles = itertools.permutations([*names, None, None][:2]) if names else [(None, None)]
    epsilons = [*sorted(constant for constant in constants if constant > 0), DEFAULT_EPS, 0.0]
    gates = _GATES if specimen.takes_gate else [{}]
    for (weight, bias), eps, subtract_mean, gate in itertools.product(roles, epsilons, (False, True), gates):
        for zero_centered in (False, True) if weight else (False,):
            yield {
                "weight": weight,
                "bias": bias,
                "eps": eps,
                "subtract_mean": subtract_mean,
                "zero_centered": zero_centered,
                **gate,
                **grouping,
            }


class _Trial:
    def __init__(
        self, specimen: Specimen, formula: Recipe, leading: tuple[int, ...], shape: tuple[int, ...], **changes: Any
    ) -> None:
        """`formula` says only whether to give the module a gate, and whether its channels come first."""
        self._width = math.prod(shape)
        self._input = _samples.rows(leading, shape, _SIZES).requires_grad_()
        self._gate = _samples.gate(self._input).requires_grad_() if "activation" in formula else None
        self._tensors = _samples.parameters(specimen.tensor_names, shape)
        for tensor in self._tensors.values():
            tensor.requires_grad_()
        self._output = specimen.run(self._input, self._gate, self._tensors, "channels_first" in formula, **changes)

    def _truths(self, formula: Recipe, grad_output: Tensor | None = None) -> dict[str, Truth]:
        def flat(tensor: Tensor | None) -> Any:
            return None if tensor is None else tensor.reshape(-1, self._width)

        return truths(
            flat(self._input),
            flat(self._tensors.get(formula["weight"])),
            flat(self._tensors.get(formula["bias"])),
            formula["eps"],
            gate=flat(self._gate),
            grad_output=flat(grad_output),
            **{option: formula[option] for option in _OPTIONS if option in formula},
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
        leaves = {"grad_input": self._input} | ({} if self._gate is None else {"grad_gate": self._gate})
        leaves.update({f"grad_{role}": self._tensors[formula[role]] for role in ("weight", "bias") if formula[role]})
        grad_output = _samples.noise(tuple(self._input.shape), 3)
        try:
            gradients = torch.autograd.grad(self._output, list(leaves.values()), grad_output, allow_unused=True)
        except Exception:
            return False
        expected = self._truths(formula, grad_output)
        pairs = zip(leaves, gradients, strict=True)
        return all(self._agree(expected[name], gradient, _GRADIENT_TOLERANCE) for name, gradient in pairs)


def _first_trial(specimen: Specimen, formula: Recipe, dims: int, **changes: Any) -> _Trial:
    """Has a row of every size, in `dims` leading dimensions."""
    leading = _samples.leading_shape(len(_SIZES), dims)
    return _Trial(specimen, formula, leading, trial_shapes(formula)[0], **{"training": True, **changes})


def _match(specimen: Specimen, known: Recipe, dims: int) -> Recipe:
    """Extends `known` to the formula that gives the module's output for one input with `dims` leading dimensions."""
    shape, channels_first = trial_shapes(known)[0], "channels_first" in known
    # A run on tensors without memory dismisses most modules before anything of their size is allocated.
    watch, one = Watch(), torch.ones((), dtype=torch.float32)
    rows, tensors = one.expand(*[2] * dims, *shape), {name: one.expand(shape) for name in specimen.tensor_names}
    specimen.run(rows, rows if specimen.takes_gate else None, tensors, channels_first, watch)
    if make_a_norm(watch.ops):
        trial = _first_trial(specimen, known | (_GATES[0] if specimen.takes_gate else {}), dims)
        candidates = _candidates(specimen, watch.constants, {} if channels_first else _grouping(shape, watch))
        for formula in filter(trial.has_output_of, candidates):
            return {**formula, **known}
    over = f" over its parameters' shape, {shape}, or their last dimension" if len(shape) > 1 else ""
    raise NotConvertible(_NO_MATCH + over + (" that its second argument gates" if specimen.takes_gate else ""))


def _eps_attribute(specimen: Specimen, formula: Recipe, dims: int) -> str | None:
    """The setting that forward reads eps from, so that a later change to it still takes effect."""
    other = {**formula, "eps": 4 * formula["eps"] + 1e-5}
    for name, value in specimen.settings.items():
        eps = DEFAULT_EPS if value is None else value
        # The formula has eps as an op saw it, which may be rounded to fp32.
        if is_number(eps) and math.isclose(eps, formula["eps"], rel_tol=2**-23):
            try:
                trial = _first_trial(specimen, formula, dims, **{name: other["eps"]})
            except NotConvertible:
                continue
            if trial.has_output_of(other):
                return name
    return None


def _confirm(specimen: Specimen, formula: Recipe, leading_dims: list[int]) -> Recipe:
    """Holds the module to `formula` for other inputs, in eval mode and in backward. Returns the formula completed."""
    shapes = trial_shapes(formula)
    width = math.prod(shapes[0])
    # Some modules choose the dimension to normalize by the input's rank, or by which size equals their width.
    squares = [(1, width), (1, width, 2), (1, 2, width), (1, 2, 1, width)] if width <= _MAX_SQUARE_WIDTH else []
    leading_shapes = [leading for leading in (*_LEADING_SHAPES, *squares) if len(leading) in leading_dims]
    cases = [(leading, shapes[0]) for leading in leading_shapes]
    cases += [(_samples.leading_shape(len(_SIZES), leading_dims[0]), shape) for shape in shapes[1:]]
    for training, (leading, shape) in itertools.product((True, False), cases):
        trial = _Trial(specimen, formula, leading, shape, training=training)
        if not trial.has_output_of(formula):
            cause = "the input's shape" if training else "training mode"
            raise NotConvertible(f"what it computes depends on {cause}")
        if trial.has_own_backward():
            raise NotConvertible("its forward uses an autograd.Function, whose backward may do more than a norm's")
    if not _first_trial(specimen, formula, leading_dims[0]).has_gradients_of(formula):
        raise NotConvertible("its gradients are not those of a norm")
    eps_attribute = _eps_attribute(specimen, formula, leading_dims[0])
    settings = {name: value for name, value in specimen.named_settings().items() if name != eps_attribute}
    return {**formula, "eps_attribute": eps_attribute, "absent": specimen.absent, "settings": settings}


def _holds_without_gate(specimen: Specimen, formula: Recipe, leading_dims: list[int]) -> bool:
    plain = {key: value for key, value in formula.items() if key not in _GATES[0]}
    try:
        return _confirm(specimen, plain, leading_dims) == plain
    except NotConvertible:
        return False


def _over_last_dimensions(specimen: Specimen, known: Recipe) -> Recipe:
    leading_dims = [rank - 1 for rank in known["ranks"]] if "ranks" in known else [*map(len, _LEADING_SHAPES)]
    formula = _confirm(specimen, _match(specimen, known, 1), leading_dims)
    if specimen.takes_gate:
        formula["gate_is_optional"] = _holds_without_gate(specimen, formula, leading_dims)
    return formula


def _over_channels(specimen: Specimen, row_shape: tuple[int, ...] | None, earlier: NotConvertible) -> Recipe:
    """Most such norms take one rank of input. `earlier` is why it is not a norm over the last dimensions."""
    if specimen.takes_gate or (row_shape is not None and max(row_shape) != math.prod(row_shape)):
        raise earlier
    known = {
        "shape": row_shape and (max(row_shape),),
        "channels_first": (),
        "parameter_shape": specimen.parameter_shape,
    }
    formulas, errors = {}, [earlier]
    for rank in _CHANNELS_FIRST_RANKS:
        try:
            formulas[rank] = _match(specimen, known, rank - 1)
        except NotConvertible as error:
            errors.append(error)
    if not formulas.keys() - {2}:  # with two dimensions, the channels are the last
        raise next((error for error in errors if not isinstance(error, WrongInput)), earlier)
    formula = next(iter(formulas.values()))
    ranks = tuple(rank for rank in formulas if formulas[rank] == formula)
    return _confirm(specimen, {**formula, "channels_first": ranks}, [rank - 1 for rank in ranks])


def _restrictions(specimen: Specimen, row_shape: tuple[int, ...] | None) -> Iterator[Recipe]:
    """Narrower sets of inputs, for a forward that raised: only some ranks, or only widths that its groups divide."""
    if row_shape is None or len(row_shape) == 1:
        yield {"ranks": (2, 3)}
    if row_shape is None:
        sizes = {value for value in specimen.named_settings().values() if type(value) is int}
        yield from ({"group_size": size} for size in sorted(sizes) if 2 <= size <= _MAX_WIDTH // max(_ANY_GROUP_COUNTS))


def _search(specimen: Specimen, row_shape: tuple[int, ...] | None) -> Recipe:
    try:
        return _over_last_dimensions(specimen, {"shape": row_shape})
    except NotConvertible as error:
        earlier = error
    try:
        return _over_channels(specimen, row_shape, earlier)
    except WrongInput:
        for restriction in _restrictions(specimen, row_shape):
            with contextlib.suppress(WrongInput):
                return _over_last_dimensions(specimen, {"shape": row_shape, **restriction})
        raise


def identify(specimen: Specimen) -> Recipe:
    """Returns the part of a recipe that holds for every dtype and layout, or raises NotConvertible."""
    row_shape = _row_shape(specimen)
    if row_shape is not None and not 2 <= math.prod(row_shape) <= _MAX_WIDTH:
        raise NotANorm(f"only widths from 2 to {_MAX_WIDTH} are tried, and it has {math.prod(row_shape)}")
    try:
        return _search(specimen, row_shape)
    except NotConvertible as error:
        reason = str(error)
    if specimen.tensor_names and row_shape is None:
        reason += " (it was tried at made-up widths, since sharding hides its own)"
    raise NotConvertible(reason) if make_a_norm(specimen.ops_seen) else NotANorm(reason)
