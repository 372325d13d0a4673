"""Keeps a module's options in force when torch copies, converts, reloads or bypasses the module."""

import copy
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.utils import parametrize


def do_nothing(module: nn.Module, arguments: tuple) -> None:
    """A hook whose presence stops nn.TransformerEncoderLayer's fast path. Pickles name it by its path."""


class NormModule(nn.Module):
    """Copies `sequence_parallel` onto the parameters, where Megatron looks for the gradients that it must reduce.

    torch drops a parameter's attributes on deepcopy, `to_empty` and `load_state_dict(assign=True)`.
    """

    sequence_parallel = False

    def _needs_its_forward(self) -> bool:
        """Whether nn.TransformerEncoderLayer would be wrong to run a plain LayerNorm on `weight`, `bias` and `eps`.

        At inference it does so in place of calling the module, unless that has a hook.
        """
        return getattr(self, "bias", None) is not None

    def _refresh(self, *_: Any) -> None:
        self._mark_parameters()
        state = vars(self)
        if not self._needs_its_forward():
            if "_fast_path_hook" in state:
                state.pop("_fast_path_hook").remove()
        elif torch.__version__ < "2.5":  # whose layer does not look for hooks
            torch.backends.mha.set_fastpath_enabled(False)
        elif "_fast_path_hook" not in state:
            state["_fast_path_hook"] = self.register_forward_pre_hook(do_nothing)

    def _mark_parameters(self, overwrite: bool = False) -> None:
        for _, module in super().named_modules():
            for parameter in module.parameters(recurse=False):
                mark = getattr(parameter, "sequence_parallel", None)
                if mark != self.sequence_parallel and (overwrite or not mark):
                    parameter.sequence_parallel = self.sequence_parallel  # type: ignore[attr-defined]

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """Every listing of the parameters comes through here. A parametrization adds its own without a word."""
        if self.sequence_parallel:
            self._mark_parameters()
        return super().named_modules(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "sequence_parallel":
            self._mark_parameters(overwrite=True)
        elif name == "parametrizations":  # which load after this module has
            value.register_load_state_dict_post_hook(self._refresh)
        elif name != "training":
            self._refresh()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._refresh()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._refresh()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Without this, torch gives a parametrized module a deepcopy that skips `__setstate__`."""
        twin = memo[id(self)] = object.__new__(type(self))
        state = vars(self) if parametrize.is_parametrized(self) else self.__getstate__()
        twin.__setstate__(copy.deepcopy(state, memo))
        return twin

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._mark_parameters()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._mark_parameters()


def refuse_script(module: object) -> NoReturn:
    raise RuntimeError(
        f"torch.jit.script cannot compile {type(module).__name__}, which runs on fused_norm. "
        "Use torch.export, torch.compile or torch.jit.trace."
    )
