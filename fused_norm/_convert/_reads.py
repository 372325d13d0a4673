"""What a forward read in the trials, besides tensors. A recipe holds only while all of that stays as it was.

The trials record the module's attributes and the code that ran. Anything else is reached from that code's globals,
closures and defaults or from the module's class, by names that the code mentions. Each such step gets a guard.
"""

import copy
import dis
import enum
import functools
import inspect
import logging
import numbers
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType, CodeType, GetSetDescriptorType
from typing import Any

import torch
from torch import Tensor, nn

from ._record import NotConvertible, Record
from ._trace import module_of, package_of

MISSING = ...
_SCALARS = (type(None), numbers.Real, str, enum.Enum, torch.dtype, torch.device)
_INERT = (*_SCALARS, type(MISSING), bytes, CodeType, GetSetDescriptorType, logging.Logger)
_WRAPPERS = (property, classmethod, staticmethod, functools.partial)
_WRAPPED = ("fget", "__func__", "__self__", "__wrapped__", "func", "args", "keywords")
_OPAQUE = re.compile(r"torch\b(?!\.nn)")  # of torch's own code, only the names in torch.nn are followed
_MAX_GUARDS = 300  # which take about as long as a small norm in torch ops


def is_plain(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return all(isinstance(item, _SCALARS) for item in value)
    return isinstance(value, _SCALARS)


def function_of(member: Any) -> Any:
    if isinstance(member, property):
        return member.fget
    return member.__func__ if inspect.ismethod(member) or isinstance(member, (classmethod, staticmethod)) else member


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


class _Walk:
    """Finds the guards: a name, a way to read a value, and the value. Adds the strings that it meets to `strings`."""

    def __init__(self, cls: type, record: Record, settings: dict[str, Any], strings: set[str]) -> None:
        self.guards: dict[tuple[int, Any], tuple[str, Callable[[], Any], Any]] = {}
        self._strings, self._code, self._seen = strings, record.code, set[int]()
        followed = [code for code, space in record.code.items() if not _OPAQUE.match(module_of(space))]
        self._names = record.attributes.union(*(code.co_names for code in followed))
        # Code that looks names up by their text may use any string that it can reach, or may expect them to be absent.
        self._probes = bool(self._names & {"getattr", "hasattr", "AttributeError"})
        self._visit((cls, *(tuple(value) if isinstance(value, list) else value for value in settings.values())), "self")
        for name in filter(functools.partial(hasattr, Tensor), self._names):
            self._guard(name, Tensor, vars(Tensor).get, name, MISSING)
        for code in followed:
            self._visit(code.co_consts, code.co_name)
            for instruction in dis.get_instructions(code):
                name = instruction.argval
                if instruction.opname.endswith("_GLOBAL"):
                    self._guard(name, record.code[code], record.code[code].get, name, MISSING)
                elif instruction.opname == "IMPORT_NAME":
                    self._visit(sys.modules.get(name.partition(".")[0]), name)
                elif instruction.opname == "IMPORT_FROM":
                    raise NotConvertible(f"its forward imports `{name}`, which `convert` does not follow")

    def _guard(self, name: str, owner: object, function: Callable[..., Any], *arguments: Any) -> None:
        read = functools.partial(function, *arguments)
        self.guards[id(owner), name] = name, read, read()
        if len(self.guards) > _MAX_GUARDS:
            raise NotConvertible("its forward can reach too many variables to check on each call")
        self._visit(read(), name)

    def _visit(self, value: Any, name: str) -> None:
        if isinstance(value, (str, torch.device)):
            self._strings.add(str(value))
        if isinstance(value, (tuple, frozenset)):
            for item in value:
                self._visit(item, name)
        elif not isinstance(value, _INERT) and id(value) not in self._seen:
            self._seen.add(id(value))
            self._visit_mutable(value, name)

    def _visit_mutable(self, value: Any, name: str) -> None:
        if inspect.ismodule(value) or inspect.isclass(value):
            self._look_into([value] if inspect.ismodule(value) else [*value.__mro__[:-1]])
        elif isinstance(value, (dict, list)):
            self._guard(name, value, len, value)
            keys, get = (value, dict.get) if isinstance(value, dict) else (range(len(value)), list.__getitem__)
            for key in keys:
                self._guard(f"{name}[{key!r}]", value, get, value, key)
            self._visit(None if type(value) in (dict, list) else type(value), name)
        elif inspect.isroutine(value) or isinstance(value, _WRAPPERS):
            parts = (getattr(value, attribute, None) for attribute in _WRAPPED)
            self._visit(tuple(part for part in parts if not inspect.ismodule(part)), name)
            if inspect.isfunction(value) and value.__code__ in self._code and package_of(value.__globals__) != "torch":
                self._look_into([value])
                for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
                    if getattr(value, attribute) is not None:
                        self._guard(f"{name}.{attribute}", value, getattr, value, attribute)
                for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                    self._guard(variable, cell, _contents, cell)
        elif isinstance(value, Tensor) or callable(value) or type(value).__module__.partition(".")[0] != "torch":
            raise NotConvertible(f"its forward can reach `{name}`, a {type(value).__name__} that may change unnoticed")

    def _may_be_read(self, owner: Any, name: str, member: Any) -> bool:
        if inspect.isfunction(function_of(member)):
            return function_of(member).__code__ in self._code
        return name in self._names or (self._probes and is_plain(member) and name[0] != "_" and owner is not torch)

    def _look_into(self, owners: list[Any]) -> None:
        """`owners` are in the order of lookup, so a name must also stay absent from those before its holders."""
        names = {item[0] for owner in owners for item in vars(owner).copy().items() if self._may_be_read(owner, *item)}
        if self._probes:
            names.update(filter(str.isidentifier, self._strings))
        if "AttributeError" in self._names:
            names |= self._names
        for name in names:
            last = max((place for place, owner in enumerate(owners) if name in vars(owner)), default=len(owners))
            for owner in owners[: last + 1]:
                self._guard(name, owner, vars(owner).get, name, MISSING)


@dataclass(frozen=True)
class Reads:
    settings: dict[str, Any]  # the module's plain attributes with their values, or MISSING
    methods: tuple[str, ...]  # and properties, which the instance could override
    changed_elsewhere: Callable[[type], str]  # takes the module's present class, and returns a name or ""

    def change(self, module: nn.Module) -> str | None:
        """What is no longer as in the trials."""
        for name, tried in self.settings.items():
            value = getattr(module, name, MISSING)
            if type(value) is not type(tried) or value != tried:
                return f"its `{name}` has changed since `convert`"
        patched = self.changed_elsewhere(type(module))
        for name in self.methods:
            patched = name if name in module.__dict__ else patched
        return f"`{patched}` has been patched or changed since `convert`" if patched else None


def collect(cls: type, held: dict[str, Any], record: Record, operands: set[str | None]) -> Reads:
    """`held` has the module's attributes. The `operands` among them get no guard, since each call reads them anew."""
    values = {name: held.get(name, MISSING) for name in sorted(record.attributes - operands)}
    settings = {name: copy.copy(value) for name, value in values.items() if value is MISSING or is_plain(value)}
    methods = {name: function_of(value) for name, value in values.items() if name not in settings}
    strings: set[str] = set()
    _Walk(cls, record, settings, strings)  # which finds the strings that the next may need
    guards = list(_Walk(cls, record, settings, strings).guards.values())
    if "device" in record.queries and any(re.fullmatch(r"(cpu|cuda)(:\d+)?", string) for string in strings):
        raise NotConvertible("what it computes may depend on the device")

    @torch.compiler.assume_constant_result
    def changed_elsewhere(subclass: type) -> str:
        for name, read, value in guards:
            if read() is not value and not (type(read()) is type(value) is float and read() == value):
                return name
        for name, function in methods.items():
            if function_of(getattr(subclass, name, None)) is not function:
                return name
        return ""

    return Reads(settings, tuple(methods), changed_elsewhere)
