"""The fused calls of today's models, at their widths and in bf16, for counting what the CUDA kernels do.

Run it to print the tables of fusions in docs/performance.md.
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).parent.parent))

import torch
from counts import PASSES, Counts
from machine_code import latency
from simulator import PROFILES, simulate
from simulator.runtime import Launch

import fused_norm

SAMPLES = 2


def rand(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def chunks(modulation, count):
    """Leaves that lie where the chunks of one projection would."""
    return [chunk.detach().requires_grad_() for chunk in modulation.chunk(6, -1)[:count]]


def gated(rows, width, weight_shape=None, is_slice=False, **options):
    x, gate, weight = rand(rows, width), rand(rows, width), rand(*weight_shape or [width])
    if is_slice:
        gate = rand(rows, 2 * width + 384)[:, :width].detach().requires_grad_()
    call = functools.partial(fused_norm.gated_rms_norm, x, gate, width, weight, round_before_weight=True, **options)
    return call, [x, gate, weight]


def per_head(rows, heads, width):
    x, weight = rand(rows // heads, heads, width), rand(1, heads, width)
    return functools.partial(fused_norm.layer_norm, x, width, weight), [x, weight]


def with_addend(rows, width):
    x, addend, weight = rand(rows, width), rand(rows, width), rand(width)
    call = functools.partial(fused_norm.rms_norm, x, width, weight, addend=addend.detach())
    return call, [x, addend, weight]


def adaln(rows, width, per_token=False, dtype=torch.bfloat16, has_multiplier=False):
    x, residual = rand(SAMPLES, rows // SAMPLES, width), rand(SAMPLES, rows // SAMPLES, width)
    modulation = rand(SAMPLES, rows // SAMPLES if per_token else 1, 6 * width, dtype=dtype)
    shift, scale, multiplier = chunks(modulation, 3)
    if not has_multiplier:
        return functools.partial(fused_norm.layer_norm, x, width, scale, shift, zero_centered=True), [x, scale, shift]
    call = functools.partial(
        fused_norm.add_layer_norm, x, residual, width, scale, shift, multiplier=multiplier, zero_centered=True
    )
    return call, [x, residual, scale, shift, multiplier]


class Model(NamedTuple):
    make: Callable  # takes the rows, and returns the call and its operands
    width: int
    forward_bytes: int  # that must move for each element
    backward_bytes: int


def model(make, width, *bytes, **options):
    return Model(functools.partial(make, width=width, **options), width, *bytes)


WAN = {"per_token": True, "dtype": torch.float32}
MODELS = {
    "Qwen3-Next": model(gated, 128, 6, 10),
    "Mamba2": model(gated, 5120, 6, 10, gate_first=True, is_slice=True),
    "Mamba2, 8 groups": model(gated, 8192, 6, 10, gate_first=True, is_slice=True, group_size=1024),
    "Cohere": model(per_head, 128, 4, 6, heads=2),
    "OLMo2": model(with_addend, 4096, 6, 6),
    "Flux": model(adaln, 3072, 4, 6),
    "Flux, multiplier": model(adaln, 3072, 8, 12, has_multiplier=True),
    "Wan": model(adaln, 5120, 12, 18, **WAN),
    "Wan, multiplier": model(adaln, 5120, 20, 32, has_multiplier=True, **WAN),
}


@functools.cache
def launches(name, rows, profile="sm_90", sm_count=1, persistent=True) -> dict[str, list[Launch]]:
    call, operands = MODELS[name].make(rows)
    with simulate(profile, sm_count=sm_count) as gpu:
        outputs = call(persistent=persistent)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        forward = list(gpu.launches)
        torch.autograd.grad(outputs, operands, [torch.randn_like(output) for output in outputs], allow_unused=True)
    return {"forward": forward, "backward": gpu.launches[len(forward) :]}


def _row_counts(width):
    """Enough to fill a card of one SM, and twice as many."""
    rows = 48 * max(1, 4096 // width)
    return rows, 2 * rows


def count(name, direction):
    model = MODELS[name]
    rows = _row_counts(model.width)
    moved = model.forward_bytes if direction == "forward" else model.backward_bytes
    return Counts(*(launches(name, each)[direction] for each in rows), rows[0] * model.width, moved)


# The card whose GEMMs take each format, and the bytes of an element with its share of a scale.
FORMATS = {"fp8_1x128": ("sm_90", 1 + 4 / 128), "mxfp8": ("sm_100", 1 + 1 / 32), "nvfp4": ("sm_100", 1 / 2 + 1 / 16)}
SERVING_SHAPES = [(32, 4096), (64, 7168)]


def serving_launches(format, rows, width, profile, add=True, sm_count=1, persistent=True):
    """Without a format, those of the plain fused add."""
    x, residual, weight = (rand(*shape).detach() for shape in ([rows, width], [rows, width], [width]))
    with simulate(profile, sm_count=sm_count) as gpu:
        if format is None:
            fused_norm.add_rms_norm(x, residual, width, weight, persistent=persistent)
        else:
            residual = residual if add else None
            fused_norm.quantized_rms_norm(x, width, weight, format=format, residual=residual, persistent=persistent)
    return gpu.launches


def count_format(format, width, add=True):
    (profile, stored), rows = FORMATS[format], _row_counts(width)
    calls = (serving_launches(format, each, width, profile, add) for each in rows)
    return Counts(*calls, rows[0] * width, stored + (6 if add else 2), profile)


def latency_over_the_plain_add(format, rows, width):
    profile, _ = FORMATS[format]
    calls = [serving_launches(f, rows, width, profile, True, PROFILES[profile].sm_count, None) for f in (format, None)]
    quantized, plain = (latency(launch, profile) for (launch,) in calls)
    return quantized / plain


def print_tables():
    print("| Model | Width | Instructions | Sectors | H200 load |\n|---|---|---|---|---|")
    for name, model in MODELS.items():
        both = [count(name, direction) for direction in PASSES]
        columns = {"instructions": ".1f", "sectors": ".3f", "load": ".0%"}
        cells = [" / ".join(format(getattr(each, key), spec) for each in both) for key, spec in columns.items()]
        print(f"| {name} | {model.width} | {' | '.join(cells)} |")
    print("\n| Format | Load with the add | Load without | Latency over the plain add's |\n|---|---|---|---|")
    for name in FORMATS:
        loads = [[f"{count_format(name, width, add).load:.0%}" for _, width in SERVING_SHAPES] for add in (True, False)]
        ratios = [f"{latency_over_the_plain_add(name, *shape):.2f}" for shape in SERVING_SHAPES]
        print(f"| {name} | {' | '.join(' / '.join(pair) for pair in (*loads, ratios))} |")


if __name__ == "__main__":
    print_tables()
