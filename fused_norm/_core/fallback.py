"""After the binding refuses a call: a mistake is raised, an awkward layout is copied, or the reference serves."""

import torch
from torch import Tensor

from . import checks, devices, memory, reference
from .call import Options, Results, Settings, Tensors, allocate

_ALIGNMENT = 16


def _is_ready(tensor: Tensor) -> bool:
    """Autograd's all-zero gradients have no memory, and a negated view's holds the opposite values."""
    has_memory = tensor.data_ptr() != tensor.storage_offset() * tensor.element_size()
    return tensor.is_contiguous() and has_memory and not tensor.is_neg() and tensor.data_ptr() % _ALIGNMENT == 0


def _fill(results: Tensors, values: Tensors) -> None:
    for name, result in results.items():
        if values[name] is not result:
            result.copy_(values[name])


def _launch_on_copies(direction: str, rows: Tensor, tensors: Tensors, results: Tensors, options: Options) -> bool:
    """Returns False if no layout would suit the kernels. Copying keeps the bits from depending on an address."""
    kernels = devices.kernels_for(rows)
    if kernels is None or not kernels.can_take({**tensors, **results}, options.shape):
        return False
    copies = {
        name: tensor if tensor is None or _is_ready(tensor) else tensor.new_empty(tensor.shape).copy_(tensor)
        for name, tensor in tensors.items()
    }
    values = {name: result if _is_ready(result) else result.new_empty(result.shape) for name, result in results.items()}
    kernels.launch(direction, copies, values, options)
    _fill(results, values)
    return True


def _use_reference(direction: str, tensors: Tensors, results: Tensors, options: Options) -> None:
    dtypes = {name: result.dtype for name, result in results.items()}
    _fill(results, (reference.forward if direction == "forward" else reference.backward)(tensors, dtypes, options))


@torch.no_grad()
def run(direction: str, rows: Tensor, tensors: Tensors, results: Results, settings: Settings) -> None:
    if direction == "forward":
        options = checks.check_forward(tensors, results, settings)
    else:
        options = checks.check_backward(tensors, settings)
    memory.check_storage({**tensors, **results})
    memory.check_writable(tensors, results)
    allocate(rows, results, options)
    if not _launch_on_copies(direction, rows, tensors, results, options):
        _use_reference(direction, tensors, results, options)
