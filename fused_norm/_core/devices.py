"""Which kernels serve a device, and how to launch them there."""

import importlib
import math
import os
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import blocks, torch_private
from .arguments import as_shape
from .call import Results, Settings, Tensors

_VARIABLE = "FUSED_NORM_BACKEND"
# os.environ.get would add a fifth to the cost of a small call; this is the dict behind it.
_environment: Any = getattr(os.environ, "_data", os.environ)
_VARIABLE_KEY = getattr(os.environ, "encodekey", str)(_VARIABLE)

extension: ModuleType | None
try:
    extension, _import_failure = importlib.import_module(".._C", __package__), ""
except ImportError as error:
    extension, _import_failure = None, str(error)


class Kernels:
    """The compiled module, as the CPU uses it."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.refusal: type[Exception] = module.Refusal
        self._entries = {"forward": module.forward, "backward": module.backward}

    def can_take(self, tensors: Tensors, shape: Any) -> bool:
        """Whether the kernels take a valid call on these tensors, in some layout."""
        has_float64 = any(tensor is not None and tensor.dtype is torch.float64 for tensor in tensors.values())
        return not has_float64 and math.prod(as_shape(shape)) <= self.module.MAX_WIDTH

    def launch(self, direction: str, tensors: Tensors, results: Results, settings: Settings, stream: int = 0) -> None:
        self._entries[direction](tensors, results, settings, stream)


class CudaRuntime(NamedTuple):
    """What the CUDA kernels need from torch."""

    current_device: Callable[[], int] = torch_private.current_device
    current_stream: Callable[[int], int] = torch_private.current_stream
    device_guard: Callable[[int], Any] = torch.cuda.device
    pin: Callable[[Tensor], Tensor] = Tensor.pin_memory


class CudaKernels(Kernels):
    def __init__(self, module: Any, index: int, runtime: CudaRuntime) -> None:
        super().__init__(module)
        self._index, self._runtime = index, runtime
        self.rebuild_failed: Tensor | None = None

    def watch_rebuilds(self) -> None:
        """From now on, a backward that rebuilds its source with unsafe parameters sets `rebuild_failed`."""
        if self.rebuild_failed is None:
            with self._runtime.device_guard(self._index), torch.inference_mode(False):
                self.rebuild_failed = self._runtime.pin(torch.zeros(1, dtype=torch.int32, device="cpu"))

    def launch(self, direction: str, tensors: Tensors, results: Results, settings: Settings, stream: int = 0) -> None:
        if "output" in tensors:
            tensors = {**tensors, "rebuild_failed": self.rebuild_failed}
        elif "values" in results and not isinstance(results["values"], Tensor):
            results.update(blocks.allocate(tensors["input"], settings))
        stream = self._runtime.current_stream(self._index)
        if self._runtime.current_device() == self._index:
            Kernels.launch(self, direction, tensors, results, settings, stream)
        else:  # the binding makes the device current, and only torch knows whether to restore the old one
            with self._runtime.device_guard(self._index):
                Kernels.launch(self, direction, tensors, results, settings, stream)


def backend_setting() -> str:
    setting = os.environ.get(_VARIABLE) or "auto"
    if setting not in ("auto", "native", "reference"):
        raise ValueError(f"{_VARIABLE} must be 'native', 'reference' or unset, got {setting!r}")
    return setting


def has_kernels(device: torch.device) -> bool:
    """Whether the kernels are meant for this kind of device. ROCm devices call themselves cuda too."""
    return device.type == "cpu" or (device.type == "cuda" and torch.version.hip is None)


def unavailable_reason(device: torch.device) -> str:
    """Why the kernels that are meant for `device` cannot run, with the cure, or "" if they can."""
    if extension is None:
        return (
            f"the compiled module fused_norm._C cannot be loaded ({_import_failure}); "
            "install fused_norm again, with `pip install .` in its source folder or from a wheel"
        )
    if device.type == "cpu":
        return ""
    with torch.cuda.device(device):
        return extension.cuda_unavailable_reason(device.index)


_warned: set[str] = set()


def _choose(device: torch.device) -> Kernels | None:
    setting = backend_setting()
    if setting == "reference" or not has_kernels(device):
        return None
    cause = unavailable_reason(device)
    if not cause:
        return Kernels(extension) if device.type == "cpu" else CudaKernels(extension, device.index, CudaRuntime())
    if setting == "native":
        raise RuntimeError(f"{_VARIABLE} is 'native', but the kernels cannot run on {device}: {cause}")
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(f"fused_norm is using its slow reference on {device}: {cause}", RuntimeWarning, stacklevel=2)
    return None


_chosen: dict[object, dict[object, Kernels | None]] = {}  # by the variable's value, then by device


def kernels_for(tensor: Tensor) -> Kernels | None:
    """None means the reference."""
    setting = _environment.get(_VARIABLE_KEY)
    where = tensor.get_device() if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device  # .device is slower
    try:
        return _chosen[setting][where]
    except KeyError:
        pass
    kernels = _chosen.setdefault(setting, {})[where] = _choose(tensor.device)
    return kernels
