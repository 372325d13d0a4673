"""The kernels between Inductor's own, with and without its CUDA graphs.

Without a GPU these are exhaustive tests of the simulator, where Inductor writes C++ and captures no graph.
"""

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from backends import HAS_GPU
from stack_cases import EPS, assert_near, operands, plain_layer_norm, plain_rms_norm, with_gradients

import fused_norm

pytestmark = pytest.mark.gpu if HAS_GPU else pytest.mark.exhaustive

ROWS, WIDTH = 16, 1024
STEPS = 5  # Inductor runs one eagerly and captures the next, so the last ones are replays


@pytest.fixture(autouse=True)
def _fresh_compiler():
    """torch's caches on disk would not notice a change to an op's backward or fake."""
    torch.compiler.reset()
    with torch._inductor.config.patch(force_disable_caches=True):
        yield
    torch.compiler.reset()


def block(x, residual, weight, bias, dropout_p):
    y, total = fused_norm.add_layer_norm(2 * x, residual, WIDTH, weight, bias, EPS, dropout_p=dropout_p)
    return fused_norm.rms_norm(F.silu(y), WIDTH, weight, EPS), total


def block_in_float64(x, residual, weight, bias, multipliers):
    total = 2 * x.double() * multipliers + residual
    return plain_rms_norm(F.silu(plain_layer_norm(total, weight, bias)), weight), total


@pytest.mark.parametrize("dropout_p", [0.0, 0.5], ids=["plain", "dropout"])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_training_steps(cuda, mode, dropout_p):
    compiled = torch.compile(block, fullgraph=True, mode=mode)
    masks = []
    for _ in range(STEPS):
        given = x, residual, _, _ = operands(cuda.device, (ROWS,), WIDTH)
        x.detach().abs_().add_(0.25)  # so that a kept element changes the sum, which shows the mask
        before = cuda.calls
        torch.compiler.cudagraph_mark_step_begin()
        results = [result.detach().clone() for result in with_gradients(compiled(*given, dropout_p), given)]
        kept = results[1] != residual
        assert abs(float(kept.float().mean()) - (1 - dropout_p)) < 0.03
        assert_near(results, with_gradients(block_in_float64(*given, kept / (1 - dropout_p)), given), 1e-4)
        masks.append(kept)
    assert len(torch.stack(masks).flatten(1).unique(dim=0)) == (STEPS if dropout_p else 1)
    is_replayed = HAS_GPU and mode == "reduce-overhead"
    assert before > 0 and cuda.calls - before == (0 if is_replayed else 4)


@torch.no_grad()
def test_decoding_with_the_in_place_add_under_reduce_overhead(cuda):
    def layer(x, residual, weight):
        x, residual = 2 * x, 2 * residual  # Inductor captures no graph that writes to its inputs
        fused_norm.add_rms_norm_(x, residual, WIDTH, weight, EPS)
        return 2 * x, residual

    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(STEPS):
        given = operands(cuda.device, (1,), WIDTH, requires_grad=False)[:3]
        expected, before = layer(*given), cuda.calls
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(compiled(*given), expected, rtol=0, atol=0)
    assert before > STEPS and cuda.calls - before == (0 if HAS_GPU else 1)
