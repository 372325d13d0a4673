"""Reads from a forward's code which attributes and Python functions it may use.

A recipe holds only while those stay as they were in the trials, so a converted norm checks them on each call.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from torch import nn

# A class or a Python module, a name in it, and the function or property that the name had.
Binding = tuple[Any, str, Any]


def _function_of(value: Any) -> Any:
    function = value.fget if isinstance(value, property) else value
    return function if inspect.isfunction(function) else None


class Source(NamedTuple):
    names: frozenset[str]
    bindings: tuple[Binding, ...]

    def helper_names(self) -> tuple[str, ...]:
        """The methods and properties that forward uses, which an instance could override."""
        return tuple({name: None for owner, name, _ in self.bindings if inspect.isclass(owner) and name != "forward"})

    def function_names(self) -> tuple[str, ...]:
        """Stands for the functions in a pickle. The code's own name gives away a wrapper that took another's name."""
        functions = [_function_of(value) for _, _, value in self.bindings]
        return tuple(sorted({f"{function.__qualname__} {function.__code__.co_name}" for function in functions}))


def _is_torch(function: Callable) -> bool:
    return str(function.__module__).split(".")[0] == "torch"


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # as given to getattr
            yield constant


def _methods(cls: type, names: list[str]) -> Iterator[Binding]:
    """The class's own, and those that it may reach through `super()`."""
    for name in names:
        for owner in cls.__mro__:
            if owner not in nn.Module.__mro__ and name in vars(owner):
                yield from ((holder, name, getattr(holder, name, None)) for holder in (cls, owner))


def _globals(function: Callable, names: list[str]) -> Iterator[Binding]:
    """Follows chains of modules, such as `torch.nn.functional.layer_norm`."""
    home = sys.modules.get(function.__globals__.get("__name__", ""))
    modules = [] if home is None else [home]
    for module in modules:
        for name in names:
            value: Any = vars(module).get(name)
            if isinstance(value, ModuleType) and value not in modules:
                modules.append(value)
            yield module, name, value


def read(cls: Any) -> Source:
    """Follows forward through the class's methods, and into the functions that those name, apart from torch's."""
    all_names: set[str] = set()
    bindings: list[Binding] = [(cls, "forward", cls.forward)] if inspect.isfunction(cls.forward) else []
    unread = list(bindings)
    while unread:
        owner, _, value = unread.pop()
        function = inspect.unwrap(_function_of(value))
        if not inspect.isfunction(function):
            continue
        names = list(_names_in(function.__code__))
        all_names.update(names)
        for binding in (*_methods(cls, names), *_globals(function, names)):
            if _function_of(binding[2]) and binding not in bindings:
                bindings.append(binding)
                if inspect.isclass(binding[0]) or (inspect.isclass(owner) and not _is_torch(binding[2])):
                    unread.append(binding)
    return Source(frozenset(all_names), tuple(bindings))
