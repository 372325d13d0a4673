"""Runs the trials that make a recipe, once for all modules that compute the same."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from torch import nn

from . import _forms, _formula, _reads
from ._recipe import Recipe
from ._record import NotConvertible
from ._specimen import Specimen
from ._watch import RANK_QUERIES

_Result = TypeVar("_Result")

known_recipes: dict[tuple, Recipe] = {}  # by `Specimen.key`


def isolated(trials: Callable[[Specimen], _Result], specimen: Specimen) -> _Result:
    """A new thread is outside the caller's autocast, inference mode, default device, fake-tensor mode and profiler."""
    with warnings.catch_warnings(), ThreadPoolExecutor(1) as thread:
        warnings.simplefilter("ignore")
        return thread.submit(trials, specimen).result()


def _new_recipe(specimen: Specimen) -> Recipe:
    formula = _formula.identify(specimen)
    operands = {formula.weight, formula.bias, formula.eps_attribute}
    before = _reads.collect(specimen.cls, specimen.held, specimen.record, operands)
    forms, layout = _forms.tabulate(specimen, formula)
    if name := before.changed_elsewhere(specimen.cls):
        raise NotConvertible(f"its forward changes `{name}`")
    tells_ranks_apart = formula.channels_first or specimen.record.queries & RANK_QUERIES
    if not tells_ranks_apart and len(formula.ranks) == len(_formula.LEADING_SHAPES):
        formula = replace(formula, ranks=())
    reads = _reads.collect(specimen.cls, specimen.held, specimen.record, operands)  # other dtypes may have read more
    return Recipe(formula, layout, forms, reads, specimen.arguments, specimen.defaults)


def recipe_of(module: nn.Module, specimen: Specimen) -> Recipe:
    """Raises NotConvertible if the module is no norm that the kernels can reproduce."""
    recipe = known_recipes.get(specimen.key)
    if recipe is None or recipe.reads.change(module) is not None:
        recipe = known_recipes[specimen.key] = isolated(_new_recipe, specimen)
    return recipe
