"""Watches the ops that a forward runs.

Random inputs cannot reveal a clamp that is rarely reached or a branch on a value, but the list of ops does. Refusing an
op before it runs also keeps a trial from drawing random numbers or starting a collective.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._bridge import torch_private

ALREADY_FUSED = "it already runs on fused_norm"
_WHOLE_NORMS = {"native_layer_norm", "fused_rms_norm"}
_REDUCTIONS = {"mean", "sum", "var", "var_mean", "std", "std_mean", "linalg_vector_norm", "norm"}
_ROOTS = {"rsqrt", "sqrt", "pow", "std", "std_mean", "linalg_vector_norm", "norm"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "neg", "reciprocal", "addcmul", "silu", "sigmoid"}
_COPIES = {"to_copy", "clone", "copy", "detach", "alias", "lift_fresh", "ones", "ones_like", "zeros", "zeros_like"}
_VIEWS = {"view", "unsafe_view", "reshape_alias", "expand", "permute", "transpose", "squeeze", "unsqueeze", "slice"}
_ALLOWED = _WHOLE_NORMS | _REDUCTIONS | _ROOTS | _ARITHMETIC | _COPIES | _VIEWS | {"promote_types", "result_type"}


class ForeignOp(Exception):
    """An op that no norm needs."""


def make_a_norm(ops: set[str]) -> bool:
    return bool(ops & _WHOLE_NORMS or (ops & _REDUCTIONS and ops & _ROOTS))


def copy_the_rows(ops: set[str]) -> bool:
    """Whether these, run on strided fp32 rows, included a copy. torch's LayerNorm makes one inside."""
    return bool(ops & {*_WHOLE_NORMS, "clone"})


def _is_widened_by_cuda_autocast(op: Any) -> bool:
    """Of the ops that a norm uses, all that CUDA's autocast covers run in fp32, apart from addcmul."""
    is_covered = op.has_kernel_for_dispatch_key(torch.DispatchKey.AutocastCUDA)
    return is_covered and op.overloadpacket is not torch.ops.aten.addcmul


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


class _Calls(TorchFunctionMode):
    """Sees what a dispatch mode cannot: hooks, and autocast, which reads as off by the time an op gets there."""

    autocasts_both = False

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function in (Tensor.register_hook, Tensor.register_post_accumulate_grad_hook):
            raise ForeignOp("its forward puts a hook on a gradient")
        self.autocasts_both = torch.is_autocast_enabled("cuda") and torch.is_autocast_enabled("cpu")
        return function(*args, **(kwargs or {}))


class Watch(torch_private.DispatchMode):
    """While autocast is on for both CUDA and the CPU, it also treats CPU tensors as CUDA's autocast treats its own."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: set[str] = set()
        self.constants: set[float] = set()
        self.reduced_widths: set[int] = set()  # how many elements went into each result of a reduction
        self._protected: set[int] = set()
        self._calls = _Calls()

    @contextlib.contextmanager
    def protecting(self, *tensors: Tensor | None) -> Iterator[None]:
        """Watches, and refuses writes to `tensors`."""
        self._protected = {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor is not None}
        with self, self._calls:
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if self._calls.autocasts_both and _is_widened_by_cuda_autocast(op):
            args = tuple(map(_widened, args))
        name = op.overloadpacket.__name__.strip("_")
        if op.namespace == "fused_norm":
            raise ForeignOp(ALREADY_FUSED)
        if op.namespace != "aten" or name not in _ALLOWED:
            if op.namespace == "aten":
                with self:  # in inference mode an op that is made of others arrives whole
                    result = op.decompose(*args, **kwargs)
                if result is not NotImplemented:
                    return result
            raise ForeignOp(f"its forward uses `{name}`, which is no part of a LayerNorm or RMSNorm")
        written = args[0] if op.overloadpacket.__name__.endswith("_") else kwargs.get("out")
        if written is not None and written.untyped_storage().data_ptr() in self._protected:
            raise ForeignOp("its forward overwrites its input or parameters")
        self.ops.add(name)
        self.constants.update(value for value in (*args, *kwargs.values()) if isinstance(value, float))
        result = op(*args, **kwargs)
        if name in _REDUCTIONS or name in _WHOLE_NORMS:
            statistic = result[-1] if isinstance(result, tuple) else result
            self.reduced_widths.add(args[0].numel() // max(statistic.numel(), 1))
        return result
