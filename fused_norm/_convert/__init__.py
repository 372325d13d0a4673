"""Puts the norms of an existing model on the kernels."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from torch import nn

from . import _converted
from ._recipe import Options
from ._record import NotANorm, NotConvertible

_NAMES_SHOWN = 3


@dataclass
class Report:
    """What `convert` did, by the names of `model.named_modules()`."""

    converted: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # why each other norm was left alone

    def __str__(self) -> str:
        by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            by_reason[reason].append(name or "the model itself")
        count = len(self.converted)
        lines = [f"fused_norm converted {count} norm{'' if count == 1 else 's'} and skipped {len(self.skipped)}"]
        for reason, names in by_reason.items():
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            lines.append(f"  {', '.join(names[:_NAMES_SHOWN])}{more}: {reason}")
        return "\n".join(lines)


def _is_named_like_a_norm(module: nn.Module) -> bool:
    """Decides only whether a module that is left alone is worth a mention."""
    pattern = r"Norm(\dd)?$" if any(module.children()) else r"(?i)norm"
    return any(re.search(pattern, cls.__name__) for cls in type(module).__mro__)


def convert(model: nn.Module, *, kernels_under_compile: bool = False) -> Report:
    """Puts every LayerNorm and RMSNorm in `model`, gated or not, on the kernels, in place, and reports what it did.

    A norm is recognised by what a copy of it computes, whatever its class. It stays the same object, with the same
    parameters, hooks, eps, rounding and output dtype. Anything doubtful is left alone.

    torch.compile and torch.export trace a converted norm's original forward, which they can fuse with the ops around
    it. With `kernels_under_compile` they call the kernels.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(kernels_under_compile, bool):
        raise TypeError(f"kernels_under_compile must be True or False, got {kernels_under_compile!r}")
    report, options = Report(), Options(kernels_under_compile=kernels_under_compile)
    refusals: dict[tuple, NotConvertible] = {}
    for name, module in model.named_modules():
        try:
            _converted.convert_module(module, options, refusals)
            report.converted.append(name)
        except NotConvertible as error:
            if not isinstance(error, NotANorm) or _is_named_like_a_norm(module):
                report.skipped[name] = str(error)
    return report
