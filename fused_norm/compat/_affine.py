"""What the stand-in modules share: a checked shape and eps, and their parameters."""

import torch

from .._core import arguments
from .._core.call import Shape
from .._module_hooks import TrackedParameters


class AffineNorm(TrackedParameters):
    """Not a torch.nn.LayerNorm, as the replaced classes are not: optimizer groups that go by class stay as saved."""

    def __init__(self, normalized_shape: Shape, eps: float | None, *parameters: str) -> None:
        """`parameters` are the names of those to allocate. Subclasses give them their values."""
        super().__init__()
        self.normalized_shape = torch.Size(arguments.as_shape(normalized_shape))
        if eps is not None:
            arguments.as_eps(eps)
        for name in parameters:
            self.register_parameter(name, torch.nn.Parameter(torch.empty(self.normalized_shape)))


def reset(weight: torch.Tensor | None, bias: torch.Tensor | None = None, zero_centered: bool = False) -> None:
    """Makes the affine step the identity."""
    if weight is not None:
        (torch.nn.init.zeros_ if zero_centered else torch.nn.init.ones_)(weight)
    if bias is not None:
        torch.nn.init.zeros_(bias)
