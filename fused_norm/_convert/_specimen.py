"""Runs a module's forward on made-up parameters, without touching the module."""

import copy
import inspect
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._core import torch_private
from ._reads import function_of, is_plain
from ._recipe import Formula
from ._record import NotANorm, NotConvertible, Record, WrongInput
from ._samples import Sample
from ._trace import traced
from ._watch import Calls, Ops

_ZERO3_SERIAL_NUMBER = "ds_id"  # it differs in every module, so none would share a trial
_METHODS = (FunctionType, property, classmethod, staticmethod)
_CHANGES_THE_MODULE = "its forward changes the module"


def _check_module(module: nn.Module, cls: Any) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise NotANorm("it is compiled with TorchScript")
    if parametrize.is_parametrized(module):
        raise NotANorm("it has a parametrization")
    if any(module.children()):
        raise NotANorm("it has child modules, so only the plain norms among them are converted, and nothing is fused")
    if not inspect.isfunction(cls.forward):
        raise NotANorm("its forward is not a Python method")
    if cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__:
        raise NotANorm("it has its own way of being pickled")


def _positional_arguments(forward: Any) -> list[inspect.Parameter]:
    """The trials pass an input and perhaps a second operand, and leave the rest at their defaults."""
    arguments = list(inspect.signature(forward).parameters.values())[1:]
    required = [argument.kind for argument in arguments if argument.default is argument.empty]
    positional = [argument for argument in arguments if argument.kind <= argument.POSITIONAL_OR_KEYWORD]
    if not positional:
        raise NotANorm("its forward takes no input by name")
    if inspect.Parameter.KEYWORD_ONLY in required:
        raise NotANorm("its forward takes an argument only by keyword")
    if any(argument.default is argument.empty for argument in positional[2:]):
        raise NotANorm("its forward needs more than an input and a gate or a residual")
    return positional


def _without_the_sum(output: Any, total: Tensor) -> Any:
    given = output[1] if type(output) is tuple and len(output) == 2 else None
    is_alike = type(given) is Tensor and (given.dtype, given.stride()) == (total.dtype, total.stride())
    if not (is_alike and torch.equal(output[1], total)):
        raise WrongInput("its forward does not return its output and the sum of its arguments")
    return output[0]


def _whole_shape(tensor: Tensor) -> tuple[int, ...] | None:
    """None if it cannot be told. Between calls, ZeRO-3 leaves a parameter empty and FSDP1 leaves a flat piece of it."""
    if tensor.dim() == 1 and (len(tensor) == 0 or torch_private.is_fsdp1_shard(tensor)):
        return tuple(tensor.ds_shape) if hasattr(tensor, "ds_shape") else None
    return tuple(tensor.shape)


def _check_tensors(tensors: list[Tensor]) -> None:
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors):
        raise NotANorm("its parameters are not initialized yet")
    if len(tensors) > 2 or len({_whole_shape(tensor) for tensor in tensors}) > 1:
        raise NotANorm("it holds other tensors than a weight and a bias of one shape")
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise NotANorm("its parameters differ in dtype")


def _attributes(module: nn.Module, cls: type) -> dict[str, Any]:
    """All of them, without `getattr`, which would run properties and have ZeRO-3 gather a parameter."""
    held: dict[str, Any] = dict.fromkeys(dir(module))  # only this lists a parameter that is None
    for named in (module.named_parameters, module.named_buffers):
        held.update(named(remove_duplicate=False))
    for owner in (*reversed(cls.__mro__), module):
        held.update(vars(owner))
    return held


def _mentioned(cls: type) -> list[str]:
    """The names in forward and the functions that it names. A guess at its tensors: a trial refuses any other."""
    names = ["forward"]
    spaces: dict[int, Any] = {id(owner): vars(owner) for owner in cls.__mro__ if owner is not nn.Module}
    for name in names:
        for member in [function_of(space.get(name)) for space in spaces.values()]:
            if inspect.isfunction(member) and inspect.isfunction(function := inspect.unwrap(member)):
                spaces[id(function.__globals__)] = function.__globals__
                names += {*function.__code__.co_names, *map(str, function.__code__.co_consts)} - {*names}
    return names


def _stand_in(cls: type, values: dict[str, Any], methods: dict[str, Any], others: set[str], record: Record) -> Any:
    """Takes the place of `self`, and records each attribute that is looked for. Like a mock, it passes for a `cls`."""

    class LikeTheClass(type):  # for `type(self).offset`
        def __getattr__(self, name: str) -> Any:
            return getattr(cls, name)

    class StandIn(metaclass=LikeTheClass):
        def __getattribute__(self, name: str) -> Any:
            if name == "__class__":
                return cls
            record.attributes.add(name)
            if name == "training":
                record.refuse("what it computes may depend on training mode")
            if name in values:
                return values[name]
            if name in methods:
                return methods[name].__get__(self, cls)
            if name in others:
                record.refuse(f"its forward uses `{name}`, which is not a plain setting")
            raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")

        def __setattr__(self, name: str, value: Any) -> None:
            record.refuse(_CHANGES_THE_MODULE)

    StandIn.__name__ = cls.__name__
    return StandIn()


class Specimen:
    """All that decides what a module computes as an instance of `cls`, short of its parameters' values."""

    def __init__(self, module: nn.Module, cls: Any) -> None:
        _check_module(module, cls)
        self.cls, self.held = cls, _attributes(module, cls)
        arguments = _positional_arguments(cls.forward)
        self.arguments = tuple(argument.name for argument in arguments)
        self.defaults = {each.name: each.default for each in arguments if each.default is not each.empty}
        self.takes_second = len(arguments) > 1 and self.defaults.get(self.arguments[1]) is None  # which may be a tensor
        names = _mentioned(cls)
        tensors = {name: value for name, value in self.held.items() if name in names and isinstance(value, Tensor)}
        _check_tensors(list(tensors.values()))
        self.tensor_names = list(tensors)
        self.parameter_shape = next((_whole_shape(tensor) for tensor in tensors.values()), None)
        self.dtype = next((tensor.dtype for tensor in tensors.values()), torch.float32)
        self.settings = {name: value for name, value in self.held.items() if is_plain(value)}
        self._methods = {
            name: value for name, value in self.held.items() if isinstance(value, _METHODS) and name not in vars(module)
        }
        self.record = Record()  # the ops of all runs so far, and the reads of those that gave an output
        # Modules with equal keys compute the same.
        settings = repr({**self.settings, _ZERO3_SERIAL_NUMBER: None})
        self.key = (cls, tuple(tensors), self.parameter_shape, settings, *self.held)

    def run(self, sample: Sample, formula: Formula, **settings: Any) -> tuple[Tensor, Record]:
        """Calls forward without hooks. A channels-first one sees the last dimension as dimension 1, and back again."""
        rows, values, record = sample.rows, sample.tensors | settings, Record()
        if formula.channels_first:
            rows = rows.movedim(-1, 1)
            values |= {name: tensor.reshape(self.parameter_shape or -1) for name, tensor in sample.tensors.items()}
        arguments = (rows, sample.second) if self.takes_second else (rows,)
        lists = {name: copy.copy(value) for name, value in self.settings.items() if isinstance(value, list)}
        instance = _stand_in(self.cls, self.settings | lists | values, self._methods, {*self.held}, record)
        calls = Calls(record, {*(formula.shape or ())} - {1})
        try:
            with Ops(record, calls, [tensor for tensor in (*arguments, *values.values()) if tensor is not None]), calls:
                output = traced(record, self.cls.forward, instance, *arguments)
        except Exception as error:  # from the module's own code, which may raise anything
            if record.refusal is None:
                summary = f"{type(error).__name__}: {error}".splitlines()[0]
                raise WrongInput(f"in a trial on the CPU with {rows.dim()} dimensions, it raised {summary}") from None
        finally:
            self.record.ops |= record.ops
        if record.refusal or any(value != self.settings[name] for name, value in lists.items()):
            raise NotConvertible(record.refusal or _CHANGES_THE_MODULE)
        if formula.returns_sum and sample.second is not None:
            output = _without_the_sum(output, rows + sample.second)
        if type(output) is not Tensor or output.shape != rows.shape:
            raise WrongInput("its forward does not return one tensor of the input's shape")
        self.record.queries |= record.queries
        self.record.attributes |= record.attributes
        self.record.code |= record.code
        return output.movedim(1, -1) if formula.channels_first else output, record
