"""Nested tensors: their rows are normalized as those of one dense tensor."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core import checks, torch_private
from .._core.call import OUTPUTS, ROW_OPERANDS, Options, Results, Settings, Tensors, resolve

Unnested = tuple[Tensors, Callable[[Tensor], Tensor]]  # the dense rows by name, and how to nest a result


def _unnest_jagged(nested: Tensors, options: Options) -> Unnested:
    input = nested["input"]
    ragged_dim = torch_private.ragged_dim(input)
    if ragged_dim >= input.dim() - len(options.shape):
        raise ValueError(
            f"normalized_shape {options.shape} must not cover the ragged dimension of {tuple(input.shape)}"
        )
    for name, tensor in nested.items():
        if tensor.shape != input.shape:
            raise ValueError(f"{name} must be jagged as the input is, {tuple(input.shape)}, got {tuple(tensor.shape)}")

    def nest(values: Tensor) -> Tensor:
        lengths = torch_private.known_lengths(input)
        return torch.nested.nested_tensor_from_jagged(values, input.offsets(), input.lengths(), ragged_dim, *lengths)

    return {name: tensor.values() for name, tensor in nested.items()}, nest


def _unnest_strided(nested: Tensors, options: Options) -> Unnested:
    """nn.TransformerEncoder makes these of a padded batch. They cost a copy each way."""
    parts = {name: tensor.unbind() for name, tensor in nested.items()}
    for part in parts["input"]:
        checks.check_forward({"input": part}, {}, options)
    shapes = [tuple(part.shape) for part in parts["input"]]
    for name, tensors in parts.items():
        if (others := [tuple(part.shape) for part in tensors]) != shapes:
            raise ValueError(f"{name} must have parts of the input's shapes, {shapes}, got {others}")

    def nest(values: Tensor) -> Tensor:
        pieces = values.flatten().split([part.numel() for part in parts["input"]])
        return torch.nested.as_nested_tensor([piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)])

    return {name: torch.cat([part.reshape(-1, *options.shape) for part in parts[name]]) for name in parts}, nest


def forward(
    route: Callable[..., Tensors], operands: Tensors, results: Results, settings: Settings, memory_efficient: bool
) -> Tensors:
    layout, options = operands["input"].layout, resolve(settings, operands["input"].dtype)
    nested = {name: tensor for name, tensor in operands.items() if tensor is not None and name in ROW_OPERANDS}
    for name, tensor in nested.items():
        if not (isinstance(tensor, Tensor) and tensor.is_nested and tensor.layout == layout):
            raise ValueError(f"{name} must be nested as the input is, with layout {layout}")
    rows, nest = (_unnest_jagged if layout == torch.jagged else _unnest_strided)(nested, options)
    results = route({**operands, **rows}, results, options, memory_efficient)
    return {name: nest(results[name]) for name in OUTPUTS if name in results}
