"""apex's compiled module `fast_layer_norm`."""

from torch import Tensor

from .._core.call import statistics_dtype
from .._core.options import options_for
from . import _raw
from ._dtypes import dtype_of

__all__ = ["ln_bwd", "ln_fwd"]


def ln_fwd(x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> list[Tensor]:
    """Returns [z, mu, rsigma], with z in gamma's dtype."""
    wanted = {"output": dtype_of("gamma", gamma)}
    results = _raw.forward(
        {"input": x, "weight": gamma, "bias": beta},
        wanted,
        options_for(x, gamma.shape, subtract_mean=True, eps=epsilon),
    )
    return [results["output"], results["statistics"][1], results["statistics"][0]]


def ln_bwd(
    dz: Tensor,
    x_or_z: Tensor,
    mu: Tensor | None,
    rsigma: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    memory_efficient: bool = False,
) -> list[Tensor]:
    """Returns [dx, dgamma, dbeta, dgamma_part, dbeta_part]."""
    dtype, wide = dtype_of("gamma", gamma), statistics_dtype(gamma)
    _raw.check_beta(beta, memory_efficient)
    options = options_for(x_or_z, gamma.shape, subtract_mean=True, eps=0.0)
    tensors = {"grad_output": dz, "weight": gamma, "bias": beta}
    wanted = {"grad_input": dtype_of("input", x_or_z), "grad_weight": wide, "grad_bias": wide}
    gradients = _raw.backward(tensors, x_or_z, mu, rsigma, wanted, options, memory_efficient)
    dgamma, dgamma_part = _raw.finish(gradients["grad_weight"], dtype)
    dbeta, dbeta_part = _raw.finish(gradients["grad_bias"], dtype)
    return [gradients["grad_input"], dgamma, dbeta, dgamma_part, dbeta_part]
