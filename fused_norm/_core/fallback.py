"""After the binding refuses a call: a mistake is raised, operands are expanded or copied, or the reference serves."""

import torch
from torch import Tensor

from . import blocks, broadcast, checks, devices, memory, reference
from .call import MAX_COUNTED_ROWS, Options, Results, Settings, Tensors, allocate, row_count

_ALIGNMENT = 16


def _is_ready(tensor: Tensor) -> bool:
    """Autograd's all-zero gradients have no memory, and a negated view's holds the opposite values."""
    has_memory = tensor.data_ptr() != tensor.storage_offset() * tensor.element_size()
    return tensor.is_contiguous() and has_memory and not tensor.is_neg() and tensor.data_ptr() % _ALIGNMENT == 0


def _fill(results: Tensors, values: Tensors) -> None:
    for name, result in results.items():
        if values[name] is not result:
            result.copy_(values[name])


def _launch_on_copies(
    kernels: devices.Kernels, direction: str, tensors: Tensors, results: Tensors, options: Options
) -> None:
    """Copying keeps the bits from depending on an address."""
    copies = {
        name: tensor if tensor is None or _is_ready(tensor) else tensor.new_empty(tensor.shape).copy_(tensor)
        for name, tensor in tensors.items()
    }
    values = {
        name: result if name == "scales" or _is_ready(result) else result.new_empty(result.shape)
        for name, result in results.items()
    }
    kernels.launch(direction, copies, values, options)
    _fill(results, values)


def _launch_expanded(
    kernels: devices.Kernels, direction: str, tensors: Tensors, expanded: Tensors, results: Tensors, options: Options
) -> None:
    """The gradient of an expanded parameter is written in fp32, and summed here."""
    gradients = {
        "grad_" + name: view.new_empty(view.shape, dtype=torch.float32)
        for name, view in expanded.items()
        if "grad_" + name in results
    }
    call = direction, {**tensors, **expanded}, {**results, **gradients}, options
    try:
        kernels.launch(*call)
    except kernels.refusal:
        _launch_on_copies(kernels, *call)
    for name, gradient in gradients.items():
        results[name].copy_(gradient.sum_to_size(results[name].shape))


def _use_reference(direction: str, tensors: Tensors, results: Tensors, options: Options) -> None:
    dtypes = {name: result.dtype for name, result in results.items()}
    _fill(results, (reference.forward if direction == "forward" else reference.backward)(tensors, dtypes, options))


def _compute(direction: str, rows: Tensor, tensors: Tensors, results: Results, options: Options) -> None:
    allocate(rows, tensors, results, options)
    kernels = devices.kernels_for(rows)
    if kernels is None or not kernels.can_take({**tensors, **results}, options.shape):
        _use_reference(direction, tensors, results, options)
    elif expanded := broadcast.expand_for_kernels(rows, tensors, options):
        _launch_expanded(kernels, direction, tensors, expanded, results, options)
    else:
        _launch_on_copies(kernels, direction, tensors, results, options)


def _quantize_in_blocks(input: Tensor, operands: Tensors, results: Results, options: Options) -> None:
    """Only the CUDA kernels can. Elsewhere the norm runs as usual and torch ops follow, which gives the same bytes."""
    results.update(blocks.allocate(input, options))
    kernels, tensors = devices.kernels_for(input), {**operands, **allocate(input, operands, results, options)}
    is_fused = isinstance(kernels, devices.CudaKernels) and kernels.can_take(tensors, options.shape)
    if is_fused and row_count(input, options) <= MAX_COUNTED_ROWS:
        _compute("forward", input, operands, results, options)
        return
    plain = reference.before_quantizing(results, options)
    _compute("forward", input, {**operands, "tensor_scale": None}, plain, options._replace(format=None))
    for name, found in blocks.quantize(plain["output"], operands.get("tensor_scale"), options).items():
        dtype = torch.uint8 if found.element_size() == 1 else found.dtype  # torch cannot copy FP4
        results[name].view(dtype).copy_(found.view(dtype))


@torch.no_grad()
def run(direction: str, rows: Tensor, tensors: Tensors, results: Results, settings: Settings) -> None:
    if direction == "forward":
        options = checks.check_forward(tensors, results, settings)
    else:
        options = checks.check_backward(tensors, settings)
    memory.check_storage({**tensors, **results})
    memory.check_writable(tensors, results)
    if "values" in results:
        _quantize_in_blocks(rows, tensors, results, options)
    else:
        _compute(direction, rows, tensors, results, options)
