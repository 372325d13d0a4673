"""Records the Python code that a forward runs, and stops it before a call whose answer or effect no check could follow.

Such calls are a random number, the clock, an import, a compiled function, and torch's state other than autocast.
"""

import gc
import re
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.autograd import Function

from .._core import torch_private
from ._record import ALREADY_FUSED, Record

# The Python functions of torch that lead only to ops, and the questions that have one answer in an eager call.
_PLAIN_TORCH = re.compile(
    rf"(torch\.(nn|amp|cuda\.amp|functional|overrides)|{torch_private.TENSOR_MODULE})\.(?!__hash__)"
    r"|.*\.is_(\w*compiling|scripting|tracing|tensor)$"
)
_PLAIN_OWNERS = (type(None), Tensor, str, bytes, tuple, list, dict, set)  # torch's ops have none
_PLAIN_MODULES = ("builtins", "math", "_operator", "_abc", "torch")
_OTHER_BUILTINS = ("print", "open", "input", "globals", "vars", "eval", "exec", "setattr")
_OWN_GRADIENTS = "its forward uses an autograd.Function or a grad mode, which may change its gradients"


def module_of(globals: dict[str, Any]) -> str:
    return str(globals.get("__name__"))


def package_of(globals: dict[str, Any]) -> str:
    return module_of(globals).partition(".")[0]


def _is_plain_builtin(function: Any, caller: FrameType) -> bool:
    if package_of(caller.f_globals) in ("torch", "fused_norm"):
        return True
    owner = function.__self__
    if owner is torch_private.bindings:
        return "autocast" in function.__name__
    if isinstance(owner, ModuleType):
        return owner.__name__.partition(".")[0] in _PLAIN_MODULES and function.__name__ not in _OTHER_BUILTINS
    return isinstance(owner, _PLAIN_OWNERS)


class _Trace:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._skipped: FrameType | None = None  # under which all is torch's or ours

    def __call__(self, frame: Any, event: str, argument: Any) -> None:
        if self._skipped is not None:
            if frame is self._skipped and event == "return":
                self._skipped = None
        elif event == "call":
            self._enter(frame)
        elif event == "c_call" and not _is_plain_builtin(argument, frame):
            if isinstance(argument.__self__, type(Function)):  # whose `apply` is a builtin from torch 2.14 on
                self._record.refuse(_OWN_GRADIENTS)
            self._record.refuse(f"its forward calls `{argument.__qualname__}`, which `convert` does not follow")

    def _enter(self, frame: Any) -> None:
        module, package, name = module_of(frame.f_globals), package_of(frame.f_globals), frame.f_code.co_name
        is_ours = module.startswith(__package__)
        enters_torch = package == "torch" and package_of(frame.f_back.f_globals) != "torch"
        # torch.compile replaces Module.__init__, and has a lambda called when the new module is dropped.
        tracks_a_module = frame.f_code is nn.Module.__init__.__code__ or (enters_torch and name == "<lambda>")
        if module == "torch.overrides" or tracks_a_module or (is_ours and name.startswith("__torch_")):
            self._skipped = frame
        elif package == "fused_norm" and not is_ours:
            self._record.refuse(ALREADY_FUSED)
        elif module.startswith("torch.autograd"):
            self._record.refuse(_OWN_GRADIENTS)
        elif package == "importlib" or (enters_torch and not _PLAIN_TORCH.match(f"{module}.{name}")):
            self._record.refuse(f"its forward calls `{module}.{name}`, which `convert` does not follow")
        elif not is_ours and module != nn.Module.__module__:
            self._record.code[frame.f_code] = frame.f_globals


def traced(record: Record, function: Callable[..., Any], *arguments: Any) -> Any:
    """Takes over this thread's profile function. A garbage collection would run others' finalizers under it."""
    collects = gc.isenabled()
    gc.disable()
    sys.setprofile(_Trace(record))
    try:
        return function(*arguments)
    finally:
        sys.setprofile(None)
        if collects:
            gc.enable()
