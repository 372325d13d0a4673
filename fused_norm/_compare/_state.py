"""What a step changes and `compare` puts back: gradients, buffers and the random generators."""

import random
import sys
from typing import Any

import torch
from torch import Tensor, nn

from .._convert._reads import is_plain
from .._core import torch_private


class RandomState:
    """Of torch, Python and numpy."""

    def __init__(self) -> None:
        self._cpu, self._python = torch.get_rng_state(), random.getstate()
        self._numpy = sys.modules["numpy"].random.get_state() if sys.modules.get("numpy") else None
        self._gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        random.setstate(self._python)
        if self._numpy is not None:
            sys.modules["numpy"].random.set_state(self._numpy)
        if torch.cuda.is_initialized():  # perhaps only by the first step, which is a warm-up
            self._gpus = self._gpus or torch.cuda.get_rng_state_all()
            torch.cuda.set_rng_state_all(self._gpus)


class _Values:
    """Keeps copies on the CPU, where they add to no peak."""

    def __init__(self, tensors: list[Tensor]) -> None:
        held = [t for t in tensors if not (nn.parameter.is_lazy(t) or t.is_meta or t.layout != torch.strided)]
        self._copies = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in held]

    def restore(self) -> None:
        for tensor, copy in self._copies:
            values = copy.to(tensor.device, tensor.dtype)
            if tensor.shape != values.shape:  # an observer of torch.ao resizes its buffers
                tensor.data = values.clone()
            elif not torch.equal(tensor, values):  # an expanded one cannot be written
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(values)


class _Buffers:
    """Which tensors a module's buffers are. One that grows a cache notes its length, so that is put back with it."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._buffers = module, dict(torch_private.buffers(module))
        self._names = {*vars(module), *self._buffers}
        self._settings = self._present_settings()

    def _present_settings(self) -> dict[str, Any]:
        held = vars(self._module).items()
        return {name: value for name, value in held if is_plain(value) and not name.startswith("_fused_norm_")}

    def restore(self) -> None:
        now = dict(torch_private.buffers(self._module))
        if now.keys() == self._buffers.keys() and all(now[name] is held for name, held in self._buffers.items()):
            return
        for name in {*now, *self._present_settings()} - self._names:
            delattr(self._module, name)
        for name, value in (self._buffers | self._settings).items():
            setattr(self._module, name, value)


class ModelState:
    def __init__(self, model: nn.Module) -> None:
        self._gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
        # DDP's gradients may be views of the memory that each backward writes.
        self._gradient_values = _Values([gradient for _, gradient in self._gradients if gradient is not None])
        self._buffers = [_Buffers(module) for module in model.modules()]
        self._buffer_values = _Values(list(model.buffers()))

    def reset(self) -> None:
        """To the buffers that were found, and no gradients."""
        for parameter, _ in self._gradients:
            parameter.grad = None
        for buffers in self._buffers:
            buffers.restore()
        self._buffer_values.restore()

    def restore(self) -> None:
        self.reset()
        self._gradient_values.restore()
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
