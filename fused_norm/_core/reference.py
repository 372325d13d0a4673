"""The norms in differentiable torch ops: their definition, the fallback, and the source of second derivatives."""

import math

import torch
from torch import Tensor

from . import dropout
from .call import FLOAT8, Options, Results, Tensors, saved_rows, statistics_dtype

FP8_MAX = 448.0


def _arithmetic_dtype(*tensors: Tensor | None) -> torch.dtype:
    return torch.float64 if any(t is not None and t.dtype == torch.float64 for t in tensors) else torch.float32


def _row_dims(options: Options) -> tuple[int, ...]:
    return tuple(range(-len(options.shape), 0))


def _per_row(statistic: Tensor, like: Tensor, options: Options) -> Tensor:
    dims = len(options.shape)
    return statistic.reshape(like.shape[:-dims] + (1,) * dims).to(like.dtype)


def _full_weight(tensors: Tensors, dtype: torch.dtype, options: Options) -> Tensor | None:
    """The weight with the 1 of `zero_centered`."""
    weight = tensors.get("weight")
    if weight is None:
        return None
    return weight.to(dtype) + 1 if options.zero_centered else weight.to(dtype)


def _drop(rows: Tensor, tensors: Tensors, options: Options) -> Tensor:
    seed = tensors.get("seed")
    return rows if seed is None else rows * dropout.multipliers(seed, rows, len(options.shape), options.dropout_p)


def _standardize(x: Tensor, options: Options) -> tuple[Tensor, list[Tensor]]:
    """Returns xhat and [rstd] or [rstd, mean], which keep the row's dimensions."""
    dims, means = _row_dims(options), []
    if options.subtract_mean:
        pivot = x.mean(dims, keepdim=True)
        means = [pivot + (x - pivot).mean(dims, keepdim=True)]
        x = x - means[0]
    variance = (x * x).mean(dims, keepdim=True)
    rstd = torch.where(variance == math.inf, math.nan, torch.rsqrt(variance + options.eps))  # never zeros
    return x * rstd, [rstd, *means]


def quantize(y: Tensor, scale: Tensor | None, options: Options) -> tuple[Tensor, Tensor]:
    """Returns the FP8 output and its scale."""
    if scale is None:
        largest = y.abs().amax(_row_dims(options), keepdim=True)
        scale = torch.where(largest == 0, 1.0, (largest / FP8_MAX).clamp(min=torch.finfo(torch.float32).tiny))
        scaled = y / scale
    else:
        scaled = y / scale.reshape(())
    return scaled.clamp(-FP8_MAX, FP8_MAX).to(FLOAT8), scale


def forward(operands: Tensors, wanted: Results, options: Options) -> Tensors:
    input, residual, bias = operands["input"], operands.get("residual"), operands.get("bias")
    results, x = {}, input
    if "residual_out" in wanted:
        total = _drop(input.to(_arithmetic_dtype(input, residual)), operands, options)
        total = total if residual is None else total + residual
        x = results["residual_out"] = total.to(wanted["residual_out"]).contiguous()

    dtype = _arithmetic_dtype(input, x, operands.get("weight"), bias)
    y, statistics = _standardize(x.contiguous().to(dtype), options)
    if "statistics" in wanted:
        results["statistics"] = torch.stack(statistics).flatten(1).to(statistics_dtype(input))
    if options.round_before_weight:
        y = y.to(input.dtype).to(dtype)
    if (weight := _full_weight(operands, dtype, options)) is not None:
        y = y * weight
    if bias is not None:
        y = (y.to(wanted["output"]).to(dtype) if options.round_before_weight else y) + bias

    if wanted["output"] != FLOAT8:
        return {"output": y.to(wanted["output"]), **results}
    output, scale = quantize(y.float(), operands.get("scale"), options)
    if "row_scales" in wanted:
        results["row_scales"] = scale
    return {"output": output, **results}


def can_rebuild(tensors: Tensors, options: Options) -> bool:
    """The rule of csrc/args.h, for every column of the parameters in `tensors`."""
    bias = tensors.get("bias")
    dtype = _arithmetic_dtype(tensors["output"], tensors.get("weight"), bias)
    weight = _full_weight(tensors, dtype, options)
    least = torch.finfo(tensors["output"].dtype).smallest_normal + (0 if bias is None else bias.to(dtype).abs())
    return bool(torch.as_tensor(least <= 8 * (1 if weight is None else weight.abs()), device="cpu").all())


def _rebuild(y: Tensor, weight: Tensor | None, bias: Tensor | None, options: Options) -> Tensor:
    """xhat from the output. No true xhat exceeds sqrt(width), so a larger one means that the weight has vanished."""
    scaled = y if bias is None else y - bias
    if weight is None:
        return scaled
    limit = 2 * math.sqrt(math.prod(y.shape[-len(options.shape) :]))
    return torch.where(scaled.abs() < limit * weight.abs(), scaled / weight, scaled * 0)


def _norm_gradients(tensors: Tensors, wanted: Results, options: Options) -> tuple[Tensor, Tensors]:
    """What flows back from the output: the gradient of the source, and those of the parameters that are wanted."""
    dims, saved, statistics = _row_dims(options), saved_rows(tensors), tensors.get("statistics")
    dtype = _arithmetic_dtype(tensors["grad_output"], saved, tensors.get("weight"), tensors.get("bias"))
    dy, x = tensors["grad_output"].contiguous().to(dtype), saved.contiguous().to(dtype)
    weight = _full_weight(tensors, dtype, options)
    if statistics is None:
        xhat, (rstd, *_) = _standardize(x, options)
    else:
        rstd = _per_row(statistics[0], x, options)
        if "output" in tensors:
            xhat = _rebuild(x, weight, tensors.get("bias"), options)
        else:
            xhat = (x - _per_row(statistics[1], x, options) if options.subtract_mean else x) * rstd

    q = dy if weight is None else dy * weight
    dx = q - xhat * (q * xhat).mean(dims, keepdim=True)
    dx = rstd * (dx - q.mean(dims, keepdim=True) if options.subtract_mean else dx)
    gradients = {}
    leading = tuple(range(x.dim() - len(dims) + 1))  # with a dimension added, since a sum over none is over all
    if "grad_weight" in wanted:
        gradients["grad_weight"] = (dy * xhat).unsqueeze(0).sum(leading)
    if "grad_bias" in wanted:
        gradients["grad_bias"] = dy.unsqueeze(0).sum(leading)
    return dx, gradients


def backward(tensors: Tensors, wanted: Results, options: Options) -> Tensors:
    """Without statistics it computes them again, which makes the result differentiable in the source."""
    extra = tensors.get("grad_residual_out")
    if tensors.get("grad_output") is None:  # zeros in its place would turn a row that is not finite into NaN
        dx = tensors["grad_residual_out"].contiguous().to(_arithmetic_dtype(extra))
        zeros = saved_rows(tensors).new_zeros
        gradients = {name: zeros(dx.shape[-len(options.shape) :]) for name in ("grad_weight", "grad_bias")}
    else:
        dx, gradients = _norm_gradients(tensors, wanted, options)
        dx = dx if extra is None else dx + extra.contiguous()
    gradients["grad_residual"] = dx
    if "grad_input" in wanted:
        gradients["grad_input"] = _drop(dx, tensors, options)
    return {name: gradients[name].to(dtype) for name, dtype in wanted.items()}
