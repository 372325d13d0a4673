"""Gives known blocks of transformers and diffusers a forward that fuses their norms with the ops around them."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from . import _guards, _taken, _trial
from ._family import Family, family_of


def _known_blocks(model: nn.Module) -> Iterator[tuple[str, nn.Module, Any, str | None]]:
    """Each with what rules it out, short of a trial."""
    for name, module in model.named_modules():
        family = family_of(type(module))
        if isinstance(family, Family):
            yield name, module, family, _taken.obstacle(module, family) or _guards.unfit_parts(module, family)
        elif family is not None:
            yield name, module, None, family


def convert_blocks(model: nn.Module) -> tuple[list[str], dict[str, str]]:
    """Returns the names of the blocks taken, and why each other known block was not. The norms must be converted."""
    taken, skipped = [], {}
    _trial.forget_failures()
    for name, block, family, obstacle in _known_blocks(model):
        if (reason := obstacle or _trial.failure(family)) is None:
            _taken.take(block)
            taken.append(name)
        else:
            _taken.give_back(block)
            skipped[name] = reason
    return taken, skipped


def revert_blocks(model: nn.Module) -> None:
    for module in model.modules():
        _taken.give_back(module)


def count_blocks(model: nn.Module) -> int:
    """How many `convert_blocks` would take if their classes pass the trial."""
    return sum(obstacle is None for *_, obstacle in _known_blocks(model))
