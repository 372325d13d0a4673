"""Tensors that a call writes may interleave with others, and may share no byte with them."""

import random

import pytest
import torch
from cases import assert_same_bits
from torch.profiler import ProfilerActivity, profile

import fused_norm

WIDTH = 4


def random_view(generator, memory, shape):
    strides = [generator.choice([0, 2, 4, 5, 8, 12, 16, 24, 32, 48]) for _ in shape[:-1]]
    return memory.as_strided(shape, [*strides, generator.choice([1, 1, 1, 2])], generator.choice([0, 1, 4, 8, 12, 16]))


def test_overlap_is_decided_exactly(native):
    generator, refused = random.Random(0), 0
    for _ in range(400):
        memory = torch.arange(256.0, device=native.device)  # each value is its own address
        shape = (generator.randint(1, 3), generator.randint(1, 3), WIDTH)
        x, residual = (random_view(generator, memory, shape) for _ in range(2))
        addresses = torch.stack([x, residual]).long()
        expected = memory.clone()
        if addresses.unique().numel() < addresses.numel():
            with pytest.raises(ValueError, match="overlap"):
                fused_norm.add_rms_norm_(x, residual, WIDTH)
            refused += 1
        else:
            expected[addresses] = torch.stack(fused_norm.add_rms_norm(x, residual, WIDTH))
            fused_norm.add_rms_norm_(x, residual, WIDTH)
        assert_same_bits(memory, expected)
    assert 40 < refused < 360


def torch_ops_of(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        call()
    return [event for event in recorded.events() if event.name.startswith("aten::")]


@pytest.mark.parametrize(
    ("shape", "dim"), [((16, 2, 64), 1), ((5, 3, 4, 64), 1), ((5, 4, 3, 64), 2), ((2, 5, 3, 64), 2)], ids=str
)
def test_interleaved_rows_are_not_copied(native, shape, dim):
    x, residual = torch.randn(shape, device=native.device).unbind(dim)[:2]
    assert torch_ops_of(lambda: fused_norm.add_rms_norm_(x, residual, 64)) == []
    assert native.calls == 1


def test_interleaved_elements_cost_only_their_copies():
    x, residual = torch.randn(64, 1024, 2).unbind(-1)
    events = torch_ops_of(lambda: fused_norm.add_rms_norm_(x, residual, 1024))
    assert sum(max(event.self_cpu_memory_usage, 0) for event in events) <= 4 * x.nbytes
