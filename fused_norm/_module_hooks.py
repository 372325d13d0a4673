"""Keeps a module's options in force when torch copies, converts, reloads or bypasses the module."""

import copy
import functools
import gc
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from torch import nn
from torch.nn.utils import parametrize

from ._core import memory_efficient


class TrackedParameters(nn.Module):
    """Copies `sequence_parallel` onto the parameters, where Megatron looks for the gradients that it must reduce.

    torch drops a parameter's attributes on deepcopy, `to_empty` and `load_state_dict(assign=True)`.
    """

    sequence_parallel = False

    def _own_parameters(self) -> Iterator[Any]:
        yield from self.parameters(recurse=False)
        for originals in getattr(self, "parametrizations", {}).values():
            yield from originals.parameters(recurse=False)

    def _mark_parameters(self, *_: Any) -> None:
        for parameter in self._own_parameters():
            if self.sequence_parallel or not hasattr(parameter, "sequence_parallel"):
                parameter.sequence_parallel = self.sequence_parallel

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "sequence_parallel":
            for parameter in self._own_parameters():
                parameter.sequence_parallel = value
        elif name == "parametrizations":  # which load after this module has
            value.register_load_state_dict_post_hook(self._mark_parameters)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._mark_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_parameters()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Without this, torch gives a parametrized module a deepcopy that skips `__setstate__`."""
        twin = memo[id(self)] = object.__new__(type(self))
        state = vars(self) if parametrize.is_parametrized(self) else self.__getstate__()
        twin.__setstate__(copy.deepcopy(state, memo))
        return twin

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        for parameter in self._own_parameters():
            memory_efficient.release(parameter)
        super()._apply(*args, **kwargs)
        self._mark_parameters()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        for parameter in self._own_parameters():
            memory_efficient.forget(parameter)
            memory_efficient.release(parameter)
        super()._load_from_state_dict(*args, **kwargs)
        self._mark_parameters()


# At inference, nn.TransformerEncoderLayer does not call its norms: it hands their weights to a kernel of its own, which
# knows nothing of these options. A hook on the norm would stop that too, but would slow every call and be refused by
# `torch.cuda.make_graphed_callables`.
OPTIONS_THAT_NEED_A_CALL = ("zero_centered", "round_before_weight", "out_dtype", "group_size")


def _needs_a_call(norm: nn.Module | None) -> bool:
    return isinstance(norm, TrackedParameters) and any(getattr(norm, name, None) for name in OPTIONS_THAT_NEED_A_CALL)


def _on_adoption(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, nn.TransformerEncoderLayer) and _needs_a_call(child):
        parent.activation_relu_or_gelu = 0  # which decides nothing but whether that kernel may run


@functools.cache
def _watch_adoptions() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_adoption)


def keep_calling(norm: nn.Module, may_have_a_parent: bool = False) -> None:
    """If `norm` has such an option, has every layer call it that holds it now or is given it later."""
    if not _needs_a_call(norm):
        return
    _watch_adoptions()
    # A module does not know its parents, and a layer that was copied or unpickled has adopted nothing.
    candidates: Iterable[Any] = gc.get_objects() if may_have_a_parent else ()
    for layer in candidates:
        if issubclass(type(layer), nn.TransformerEncoderLayer) and any(child is norm for child in layer.children()):
            _on_adoption(layer, "", norm)


def refuse_script(module: object) -> NoReturn:
    raise RuntimeError(
        f"torch.jit.script cannot compile {type(module).__name__}, which runs on fused_norm. "
        "Use torch.export, torch.compile or torch.jit.trace."
    )
