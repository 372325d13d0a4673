"""What a converted module is: the same object, moved to a subclass whose forward follows a recipe.

A forward set on the instance would stay bound to it in DataParallel's replicas. Pickles name `blank` by its path and
hold the recipe as `_fused_norm_recipe`, so neither may move.
"""

import functools
import inspect
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from . import _recipe, _source
from ._bridge import refuse_script, torch_private
from ._recipe import Recipe
from ._source import Source
from ._specimen import FORWARD_ATTRIBUTES, NotConvertible, is_own_forward

_reasons_given: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


def _is_only_traced(output: Any) -> bool:
    """Whether the call only built a graph or worked out shapes, which is not worth a warning."""
    if isinstance(output, torch.fx.Proxy) or torch_private.is_fake_tensor(output) or getattr(output, "is_meta", False):
        return True
    return torch_private.is_jit_tracing() or torch.onnx.is_in_onnx_export()


def _warn_once(module: nn.Module, reason: str, output: Any) -> None:
    given = _reasons_given.setdefault(module, set())
    if reason not in given and not _is_only_traced(output):
        given.add(reason)
        message = f"A converted {type(module).__name__} is running its own forward, not fused_norm's kernels: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


@torch_private.constant_before_torch_2_9  # an older torch.compile cannot look up an inherited method
def _patched_function(cls: Any) -> str:
    """The name of one that is no longer what the trials ran, or ""."""
    original, source, _ = cls._fused_norm_origin
    for owner, name, function in source.bindings:
        holder = cls if owner is original and name != "forward" else owner  # a subclass may override it too
        if getattr(holder, name, None) is not function:
            return name
    return ""


def _why_outdated(module: Any, helper_names: tuple[str, ...], function_names: tuple[str, ...]) -> str | None:
    """What has changed since the trials, so that the recipe may no longer describe the module."""
    recipe = module._fused_norm_recipe
    if recipe is None:
        return "it was constructed after `convert`"
    patched = _patched_function(type(module))
    for name in helper_names:
        patched = name if name in module.__dict__ else patched
    if patched:
        return f"`{patched}` has been patched since `convert`"
    if recipe.get("functions", function_names) != function_names:
        return "its class's code is not the code that `convert` tried"
    setting = _recipe.changed_setting(recipe, module)
    return None if setting is None else f"its `{setting}` has changed since `convert`"


@functools.cache
def _subclass(original: Any, source: Source) -> Any:
    parameters = inspect.signature(original.forward).parameters
    input_name, gate_name = [*parameters, "", "", ""][1:3]  # a patch may name no input
    needs_gate = gate_name != "" and parameters[gate_name].default is not None
    helper_names, function_names = source.helper_names(), source.function_names()

    @functools.wraps(original.forward, updated=())
    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        recipe, input = self._fused_norm_recipe, args[0] if args else kwargs.get(input_name)
        is_compiled = torch.compiler.is_compiling() or torch_private.is_functional_tensor(input)
        if is_compiled and not (recipe is not None and recipe.get("kernels_under_compile")):
            return original.forward(self, *args, **kwargs)  # which the compiler can fuse with its neighbours
        result: Tensor | str | None = _why_outdated(self, helper_names, function_names)
        if result is None:
            has_gate = gate_name != "" and (len(args) > 1 or gate_name in kwargs)
            if len(args) + len(kwargs) == (2 if has_gate else 1) and (has_gate or not needs_gate):
                result = _recipe.follow(recipe, self, input, args[1] if len(args) > 1 else kwargs.get(gate_name))
            else:
                result = "it was given other arguments than `convert` tried"
        if not isinstance(result, str):
            return result
        output = original.forward(self, *args, **kwargs)
        if not is_compiled:
            _warn_once(self, result, output)
        return output

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        if type(self) is not subclass:
            return original.__reduce_ex__(self, protocol)
        return blank, (original,), self.__getstate__()

    forward.__name__ = "forward"  # a bound method is pickled by this name
    # torch.compile limits the graphs of each code object, so classes must not share one.
    forward.__code__ = forward.__code__.replace()  # type: ignore[attr-defined]
    # Libraries find norms by the class's name, and torch.fx finds its leaves by the class's module.
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__, "__doc__": original.__doc__}
    methods = {"forward": forward, "__reduce_ex__": __reduce_ex__, "__prepare_scriptable__": refuse_script}
    data = {"_fused_norm_recipe": None, "_fused_norm_origin": (original, source, forward)}
    subclass = type(original)(original.__name__, (original,), {**names, **methods, **data})
    return subclass


def blank(original: type) -> nn.Module:
    """An instance for pickle or deepcopy to fill."""
    return object.__new__(_subclass(original, _source.read(original)))


def is_converted(module: nn.Module) -> bool:
    forward = inspect.getattr_static(type(module), "forward")  # TorchScript's raises when read from the class
    is_ours = inspect.isfunction(forward) and str(forward.__module__).startswith("fused_norm.")
    return is_ours or hasattr(type(module), "_fused_norm_recipe")


def _change_class(module: nn.Module, cls: Any) -> None:
    bound = [name for name in FORWARD_ATTRIBUTES if is_own_forward(module, vars(module).get(name))]
    module.__class__ = cls
    vars(module).update({name: cls.forward.__get__(module) for name in bound})


def install(module: nn.Module, recipe: Recipe, source: Source) -> None:
    original: Any = type(module)
    try:
        _change_class(module, _subclass(original, source))
    except Exception as error:  # a metaclass or __init_subclass__ may raise anything
        raise NotConvertible(f"its class cannot be subclassed ({error})") from None
    vars(module)["_fused_norm_recipe"] = {**recipe, "functions": source.function_names()}
    _reasons_given.pop(module, None)


def undo_if_outdated(module: nn.Module) -> None:
    """Gives a converted module its old class back if its recipe no longer holds, so that it can be tried again."""
    cls: Any = type(module)
    if not hasattr(cls, "_fused_norm_origin"):
        return
    original, source, forward = cls._fused_norm_origin
    reason = _why_outdated(module, source.helper_names(), source.function_names())
    if cls.forward is not forward:
        raise NotConvertible("it was converted, and its forward has been replaced since")
    if reason is None:
        return
    if cls.__base__ is not original or source.names & vars(cls).keys() - {"forward"}:
        raise NotConvertible(f"{reason}, and converting it again would undo a later change to its class")
    _change_class(module, original)
    vars(module).pop("_fused_norm_recipe", None)


def set_kernels_under_compile(module: nn.Module, wanted: bool) -> bool:
    """Returns whether that changed anything."""
    recipe = vars(module).get("_fused_norm_recipe")
    if recipe is None or recipe.get("kernels_under_compile", False) == wanted:
        return False
    vars(module)["_fused_norm_recipe"] = {**recipe, "kernels_under_compile": wanted}
    return True
