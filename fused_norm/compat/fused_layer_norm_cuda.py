"""apex's compiled module `fused_layer_norm_cuda`. What it calls `invvar` is rstd."""

from typing import Any

from torch import Tensor

from .._core.options import Shape, options_for
from . import _raw
from ._dtypes import dtype_of

__all__ = [
    "backward",
    "backward_affine",
    "forward",
    "forward_affine",
    "forward_affine_mixed_dtypes",
    "rms_backward",
    "rms_backward_affine",
    "rms_forward",
    "rms_forward_affine",
    "rms_forward_affine_mixed_dtypes",
]


def _forward(
    subtract_mean: bool, input: Tensor, shape: Shape, gamma: Any, beta: Any, eps: float, mixed: bool = False
) -> list[Tensor]:
    out_dtype = dtype_of("gamma", gamma) if mixed else dtype_of("input", input)
    options = options_for(input, shape, subtract_mean=subtract_mean, eps=eps)
    results = _raw.forward({"input": input, "weight": gamma, "bias": beta}, {"output": out_dtype}, options)
    output, statistics = results["output"], results["statistics"]
    # apex returns these from a torch.library.custom_op, which rejects results that share memory.
    return [output, statistics[1].clone(), statistics[0]] if subtract_mean else [output, statistics[0]]


def _backward(
    subtract_mean: bool,
    dout: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    saved: Tensor,
    shape: Shape,
    gamma: Tensor | None,
    beta: Tensor | None,
    eps: float,
    from_output: bool,
) -> list[Tensor]:
    dtype_of("dout", dout)
    wanted = {"grad_input": dtype_of("input", saved)}
    if gamma is not None:
        wanted["grad_weight"] = dtype_of("gamma", gamma)
    if beta is not None:
        wanted["grad_bias"] = dtype_of("beta", beta)
    tensors = {"grad_output": dout, "weight": gamma, "bias": beta}
    gradients = _raw.backward(
        tensors,
        saved,
        mean,
        invvar,
        wanted,
        options_for(saved, shape, subtract_mean=subtract_mean, eps=eps),
        from_output,
    )
    return [gradients[name] for name in wanted]


def forward(input: Tensor, shape: Shape, eps: float) -> list[Tensor]:
    """Returns [y, mean, invvar]."""
    return _forward(True, input, shape, None, None, eps)


def forward_affine(input: Tensor, shape: Shape, gamma: Tensor, beta: Tensor, eps: float) -> list[Tensor]:
    """Returns [y, mean, invvar]."""
    return _forward(True, input, shape, gamma, beta, eps)


def forward_affine_mixed_dtypes(input: Tensor, shape: Shape, gamma: Tensor, beta: Tensor, eps: float) -> list[Tensor]:
    """Returns [y, mean, invvar], with y in gamma's dtype."""
    return _forward(True, input, shape, gamma, beta, eps, mixed=True)


def rms_forward(input: Tensor, shape: Shape, eps: float) -> list[Tensor]:
    """Returns [y, invvar]."""
    return _forward(False, input, shape, None, None, eps)


def rms_forward_affine(input: Tensor, shape: Shape, gamma: Tensor, eps: float) -> list[Tensor]:
    """Returns [y, invvar]."""
    return _forward(False, input, shape, gamma, None, eps)


def rms_forward_affine_mixed_dtypes(input: Tensor, shape: Shape, gamma: Tensor, eps: float) -> list[Tensor]:
    """Returns [y, invvar], with y in gamma's dtype."""
    return _forward(False, input, shape, gamma, None, eps, mixed=True)


def backward(
    dout: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    input_or_output: Tensor,
    shape: Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    """Returns dx."""
    return _backward(True, dout, mean, invvar, input_or_output, shape, None, None, eps, memory_efficient)[0]


def backward_affine(
    dout: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    input_or_output: Tensor,
    shape: Shape,
    gamma: Tensor,
    beta: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    """Returns [dx, dgamma, dbeta]."""
    dtype_of("gamma", gamma)
    _raw.check_beta(beta, memory_efficient)
    return _backward(True, dout, mean, invvar, input_or_output, shape, gamma, beta, eps, memory_efficient)


def rms_backward(
    dout: Tensor, invvar: Tensor, input_or_output: Tensor, shape: Shape, eps: float, memory_efficient: bool = False
) -> Tensor:
    """Returns dx."""
    return _backward(False, dout, None, invvar, input_or_output, shape, None, None, eps, memory_efficient)[0]


def rms_backward_affine(
    dout: Tensor,
    invvar: Tensor,
    input_or_output: Tensor,
    shape: Shape,
    gamma: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    """Returns [dx, dgamma]."""
    dtype_of("gamma", gamma)
    return _backward(False, dout, None, invvar, input_or_output, shape, gamma, None, eps, memory_efficient)
