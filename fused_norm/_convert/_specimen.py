"""Runs a module's forward on made-up parameters, without touching the module."""

import copy
import enum
import inspect
import numbers
import random
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from . import _source
from ._bridge import torch_private
from ._watch import ForeignOp, Watch

_BOOKKEEPING = frozenset(vars(nn.Module()))
_ZERO3_SERIAL_NUMBER = "ds_id"  # it differs in every module, so none would share a trial
_SCALARS = (type(None), numbers.Real, str, enum.Enum, torch.dtype, torch.device)
# accelerate puts a wrapper in the first, and what it wraps in the second.
FORWARD_ATTRIBUTES = ("forward", "_old_forward")


class NotConvertible(Exception):
    """Why a module is left alone."""


class NotANorm(NotConvertible):
    """The same, for a module that has shown no sign of being a norm."""


class WrongInput(NotConvertible):
    """The forward raised or returned something else, perhaps only because it expects an input of another shape."""


class _Sealed:
    """Stands for an attribute that a trial must neither change nor depend on."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        name = object.__getattribute__(self, "name")
        raise NotConvertible(f"its forward uses `{name}`, which is not a plain setting")

    __getattribute__ = __call__ = __bool__ = __len__ = __getitem__ = __setitem__ = _refuse  # type: ignore[assignment]
    __eq__ = __hash__ = _refuse  # type: ignore[assignment]


def _is_plain(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return all(isinstance(item, _SCALARS) for item in value)
    return isinstance(value, _SCALARS)


def is_own_forward(module: nn.Module, method: object) -> bool:
    return inspect.ismethod(method) and method.__self__ is module and method.__func__ is type(module).forward


def _arguments(cls: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(cls.forward).parameters.values())[1:]


def _check_class(module: nn.Module) -> None:
    cls = type(module)
    if isinstance(module, torch.jit.ScriptModule):
        raise NotANorm("it is compiled with TorchScript")
    if parametrize.is_parametrized(module):
        raise NotANorm("it has a parametrization")
    if any(module.children()):
        raise NotANorm("it has child modules")
    if "forward" in vars(module) and not any(is_own_forward(module, vars(module).get(n)) for n in FORWARD_ATTRIBUTES):
        raise NotANorm("its forward has been replaced")
    if not inspect.isfunction(cls.forward):
        raise NotANorm("its forward is not a Python method")
    kinds = [argument.kind for argument in _arguments(cls)]
    if not kinds:
        raise NotANorm("its forward takes no input")
    if len(kinds) > 2 or {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD} & set(kinds):
        raise NotANorm("its forward takes more than an input and a gate")
    if inspect.Parameter.KEYWORD_ONLY in kinds:
        raise NotANorm("its forward takes an argument only by keyword")
    if cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__:
        raise NotANorm("it has its own way of being pickled")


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


class Specimen:
    """All that decides what a module computes, short of its parameters' values."""

    def __init__(self, module: nn.Module) -> None:
        _check_class(module)
        self.cls = type(module)
        self.takes_gate = len(_arguments(self.cls)) == 2  # the trials tell whether it really is one
        self.source = _source.read(self.cls)
        slots = {**module._parameters, **module._buffers}
        held = {**slots, **vars(module)}  # FSDP1 and pruning make a weight a plain attribute
        tensors = {name: held[name] for name in held if name in self.source.names and isinstance(held[name], Tensor)}
        _check_tensors(list(tensors.values()))
        self.tensor_names = list(tensors)
        self.absent = tuple(name for name, tensor in slots.items() if tensor is None)
        self.parameter_shape = next((_whole_shape(tensor) for tensor in tensors.values()), None)
        self.dtype = next((tensor.dtype for tensor in tensors.values()), torch.float32)
        ignored = {*_BOOKKEEPING, *FORWARD_ATTRIBUTES, _ZERO3_SERIAL_NUMBER, *tensors, *self.absent}
        attributes = {name: value for name, value in held.items() if name not in ignored}
        self.settings = {name: value for name, value in attributes.items() if _is_plain(value)}
        self._sealed = {name: _Sealed(name) for name in attributes if name not in self.settings}
        self._sealed_slots = {name: self._sealed[name] for name in slots if name in self._sealed}
        self.ops_seen: set[str] = set()  # in all runs so far
        # Modules with equal keys compute the same.
        self.key = (self.cls, *tensors, self.absent, self.parameter_shape, repr(self.settings), *self._sealed)

    def named_settings(self) -> dict[str, Any]:
        """The settings that forward names, its class's among them."""
        named = sorted(self.source.names - {*dir(nn.Module), *self.tensor_names, *self.absent, *self._sealed})
        values = {name: inspect.getattr_static(self.cls, name, NotImplemented) for name in named} | self.settings
        return {name: copy.copy(values[name]) for name in named if _is_plain(values[name])}

    def run(
        self,
        rows: Tensor,
        gate: Tensor | None,
        tensors: dict[str, Tensor],
        channels_first: bool,
        watch: Watch | None = None,
        **changes: Any,
    ) -> Tensor:
        """Calls forward, without hooks, on a new instance that has `tensors` and the settings after `changes`.

        With `channels_first`, forward sees the last dimension of `rows` as dimension 1. The output is moved back.
        """
        if not channels_first:
            return self._call(rows, gate, tensors, watch or Watch(), changes)
        shaped = {name: tensor.reshape(self.parameter_shape or -1) for name, tensor in tensors.items()}
        return self._call(rows.movedim(-1, 1), None, shaped, watch or Watch(), changes).movedim(1, -1)

    def _call(
        self, input: Tensor, gate: Tensor | None, tensors: dict[str, Tensor], watch: Watch, changes: dict[str, Any]
    ) -> Tensor:
        arguments = (input, gate) if self.takes_gate else (input,)
        instance = object.__new__(self.cls)
        nn.Module.__init__(instance)
        state = vars(instance)
        state["_parameters"].update(dict.fromkeys(self.absent), **self._sealed_slots, **tensors)
        state["_buffers"].update(self._sealed_slots)  # for a forward that loops over them
        state.update({name: copy.copy(value) for name, value in self.settings.items()}, **self._sealed, **changes)
        before, random_state = dict(state), random.getstate()
        try:
            with watch.protecting(*arguments, *tensors.values()):
                output = self.cls.forward(instance, *arguments)
        except NotConvertible:
            raise
        except ForeignOp as error:
            raise NotConvertible(str(error)) from None
        except Exception as error:
            summary = f"{type(error).__name__}: {error}".splitlines()[0]
            raise WrongInput(f"in a trial on the CPU with {input.dim()} dimensions, it raised {summary}") from None
        finally:
            self.ops_seen |= watch.ops
            drew = random.getstate() != random_state
            random.setstate(random_state)
        if drew:
            raise NotConvertible("its forward draws random numbers")
        rebound = state.keys() != before.keys() or any(state[name] is not value for name, value in before.items())
        grown = any(isinstance(value, list) and len(state[name]) != len(value) for name, value in self.settings.items())
        if rebound or grown or any(state["_parameters"].get(name) is not value for name, value in tensors.items()):
            raise NotConvertible("its forward changes the module")
        if type(output) is not Tensor or output.shape != input.shape:
            raise WrongInput("its forward does not return one tensor of the input's shape")
        return output
