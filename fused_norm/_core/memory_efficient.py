"""Decides whether backward may rebuild xhat = (y - bias) / weight, which a small weight makes inaccurate."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from . import broadcast, devices, reference
from .call import Options, Tensors, resolve

_CALLS_PER_CHECK = 100  # on a GPU, where a check makes the host wait for the device


@dataclass
class _Verdict:
    safe: bool
    calls: int = 0


# By weight, then by whatever else the verdict depends on.
_verdicts = WeakIdKeyDictionary()
_warned = WeakIdKeyDictionary()
_originals = WeakIdKeyDictionary()  # by stand-in


def forget(parameter: Tensor) -> None:
    """Has the next call check again."""
    if type(parameter) is torch.nn.Parameter:
        _verdicts.pop(parameter, None)
    else:  # a shard, for which FSDP gives the calls a whole tensor that we cannot find from here
        _verdicts.clear()


def release(parameter: Tensor) -> None:
    """Drops our weak references if torch is about to swap the parameter, which it refuses to do while there are any."""
    if type(parameter) is not torch.nn.Parameter or torch.__future__.get_swap_module_params_on_conversion():
        _verdicts.pop(parameter, None)
        _warned.pop(parameter, None)


def stand_in(tensor: Tensor, original: Tensor) -> None:
    """Has `tensor`, which is made anew for one call, share the verdicts of the parameter whose values it holds."""
    _originals[tensor] = original


def _original(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or type(tensor) is torch.nn.Parameter else _originals.get(tensor, tensor)


def _is_safe(kernels: devices.Kernels | None, tensors: Tensors, options: Options) -> bool:
    if type(kernels) is not devices.Kernels:
        return reference.can_rebuild(tensors, options)
    try:
        return kernels.module.can_rebuild(tensors, options)
    except kernels.refusal:
        return reference.can_rebuild(tensors, options)


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _has_saved_tensor_hooks() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("only asking"):
            return False
    except RuntimeError:
        return True


def _cached_is_safe(
    kernels: devices.CudaKernels, owner: Tensor, source: Tensor, tensors: Tensors, options: Options
) -> bool:
    """An edit may leave a parameter and its version as they were, so the backward kernel tests the rule too."""
    if kernels.rebuild_failed is not None and kernels.rebuild_failed.item():  # host memory: this does not wait
        kernels.rebuild_failed.zero_()
        _verdicts.clear()
        warnings.warn(
            "fused_norm: a backward with memory_efficient gave inaccurate gradients, because a weight had become too "
            "small for the input to be rebuilt from the output. Every weight is now checked again.",
            RuntimeWarning,
            stacklevel=2,
        )
    verdicts = _verdicts.setdefault(owner, {})
    key = (id(_original(tensors["bias"])), source.dtype, tensors["output"].dtype, bool(options.zero_centered))
    verdict = verdicts.get(key)
    if _is_capturing(owner):
        return verdict is not None and verdict.safe
    if verdict is None or verdict.calls >= _CALLS_PER_CHECK:
        if len(verdicts) > 8:  # the bias keeps changing
            verdicts.clear()
        kernels.watch_rebuilds()
        verdict = verdicts[key] = _Verdict(_check(kernels, owner, tensors, options))
        if not kernels.can_take({**tensors, "source": source}, options.shape):  # the reference sets no flag
            del verdicts[key]
    verdict.calls += 1
    return verdict.safe


def _check(kernels: devices.Kernels | None, owner: Tensor, tensors: Tensors, options: Options) -> bool:
    safe = _is_safe(kernels, tensors, options)
    if not safe and owner not in _warned:
        _warned[owner] = True
        warnings.warn(
            "fused_norm: memory_efficient keeps the input of this norm, because a channel's weight is too small "
            "beside its bias (or zero) for the input to be rebuilt from the output.",
            RuntimeWarning,
            stacklevel=2,
        )
    return safe


def may_drop(source: Tensor, output: Tensor, operands: Tensors, options: Options) -> bool:
    """Whether to save the output in place of `source`, the rows that were normalized."""
    if "gate" in operands or "multiplier" in operands or "addend" in operands:
        return False
    # Checkpointing rejects a recomputed tensor of another dtype, as it would get if the verdict changed in between.
    if source.dtype != output.dtype and _has_saved_tensor_hooks():
        return False
    tensors = {"output": output, "weight": operands.get("weight"), "bias": operands.get("bias")}
    weight, bias = _original(tensors["weight"]), _original(tensors["bias"])
    owner = bias if weight is None else weight
    if owner is None:
        return True
    if owner.is_meta or not owner.is_leaf or not (bias is None or bias.is_leaf):
        return False  # a tensor that is computed is new on every call, and on a GPU would need a check each time
    may_vary = options.group_size is not None or owner.dim() > 1 or (bias is not None and bias.dim() > 1)
    if may_vary and not broadcast.vary_alike(source, tensors, resolve(options, source.dtype)):
        return False
    kernels = devices.kernels_for(source)
    if isinstance(kernels, devices.CudaKernels):
        return _cached_is_safe(kernels, owner, source, tensors, options)
    return not _is_capturing(owner) and _check(kernels, owner, tensors, options)
