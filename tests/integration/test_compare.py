"""`compare` times both models fairly, and leaves the model as it found it."""

import collections
import dataclasses
import itertools
import math
import random
import types

import pytest
import torch
from stack_cases import WIDTH, LlamaStyle, assert_same_bits, randomized
from torch import nn

import fused_norm
from fused_norm import _compare

pytestmark = pytest.mark.filterwarnings("error:A converted")

STEPS = 14  # of each model, with the warm-up


class GrowingCache(nn.Module):
    """In the way of a rotary embedding: it replaces a buffer, and notes how long that is."""

    def __init__(self):
        super().__init__()
        self.length = 1
        self.register_buffer("ramp", torch.zeros(1, 1))
        self.register_buffer("ones", torch.ones(1).expand(WIDTH))

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.ramp = len(x), torch.arange(len(x), device=x.device)[:, None] / 2
            self.register_buffer("last", self.ramp[-1])
        return x * self.ones + self.ramp + self.last


def new_model(device="cpu"):
    layers = (GrowingCache(), nn.BatchNorm1d(WIDTH), nn.Dropout(), LlamaStyle(WIDTH), nn.LayerNorm(WIDTH))
    return randomized(nn.Sequential(*layers)).to(device)


def is_converted(norm):
    return type(norm) not in (LlamaStyle, nn.LayerNorm)


def test_each_step_starts_from_the_same_state_and_only_one_model_runs_the_kernels(native):
    numpy = pytest.importorskip("numpy")
    model, starts, turns = new_model(native.device), set(), []

    def step():
        x = torch.randn(4, WIDTH, device=native.device)
        has_gradients = any(parameter.grad is not None for parameter in model.parameters())
        starts.add((float(x.sum()), random.random(), numpy.random.rand(), int(model[1].num_batches_tracked)))
        turns.append(is_converted(model[3]))
        assert not has_gradients
        output = model(x)
        output.sin().sum().backward()
        return {"output": output, "more": [None, (model[3].weight.grad, "text")]}

    result = fused_norm.compare(model, step)
    assert len(starts) == 1 and turns == [False, True, True, False] * (STEPS // 2)
    assert native.calls == 4 * STEPS and result.report.converted == ["3", "4"]
    assert 0 < result.difference < 1e-5 and result.speedup == result.original_seconds / result.converted_seconds
    for peak in (result.original_peak_bytes, result.converted_peak_bytes):
        assert peak is None if native.device == "cpu" else peak > 0


@pytest.mark.parametrize("fails_at", [None, 0, 1, 7])
def test_the_model_is_left_as_it_was_found(fails_at):
    model, x, count = new_model(), torch.randn(4, WIDTH), itertools.count()
    fused_norm.convert(model[3], autocast_output=True)
    gradient = model[3].weight.grad = torch.full((WIDTH,), 3.0)
    classes, recipe, buffers = list(map(type, model)), model[3]._fused_norm_recipe, list(model.buffers())
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    random_states = torch.get_rng_state(), random.getstate()

    def step():
        loss = model(x).sin().sum() * random.random()
        loss.backward()
        gradient.zero_()  # as DDP would, whose gradients may be views of its buckets
        if next(count) == fails_at:
            raise KeyboardInterrupt
        return loss

    if fails_at is None:
        fused_norm.compare(model, step, kernels_under_compile=True)
    else:
        with pytest.raises(KeyboardInterrupt):
            fused_norm.compare(model, step, kernels_under_compile=True)
    assert list(map(type, model)) == classes and model[3]._fused_norm_recipe is recipe
    assert not hasattr(model[4], "_fused_norm_recipe") and model[0].length == 1
    assert list(map(id, model.buffers())) == list(map(id, buffers))
    assert_same_bits(model.state_dict(), state)
    assert [p.grad is (gradient if p is model[3].weight else None) for p in model.parameters()] == [True] * 5
    assert gradient.eq(3).all()
    assert torch.equal(torch.get_rng_state(), random_states[0]) and random.getstate() == random_states[1]


def test_buffers_that_were_made_in_inference_mode_or_resized_are_put_back():
    model = nn.LayerNorm(WIDTH)
    with torch.inference_mode():
        model.register_buffer("cache", torch.zeros(2))
    model.register_buffer("observed", torch.zeros(0))
    model.register_buffer("offloaded", torch.zeros(2, device="meta"))

    @torch.inference_mode()
    def step():
        return model.cache.add_(1), model.observed.resize_(3).fill_(1)

    assert fused_norm.compare(model, step).difference == 0
    assert model.cache.tolist() == [0, 0] and model.observed.shape == (0,)


def compared(original, converted):
    norm = nn.LayerNorm(WIDTH)
    return fused_norm.compare(norm, lambda: converted if is_converted(norm) else original)


@dataclasses.dataclass
class Output:
    tensor: torch.Tensor


T, INF, NAN = torch.tensor, math.inf, math.nan


@pytest.mark.parametrize(
    ("original", "converted", "expected"),
    [
        ([T([3.0, 4.0]), T(100.0)], [T([3.0, 3.0]), T(101.0)], 0.2),
        (Output(T([3, 4])), Output(T([3, 5])), 0.2),
        (T([3j, 4]), T([4j, 4]), 0.2),
        (T([3, 4, -INF, NAN]), T([3, 5, -INF, NAN]), 0.2),
        (T([3.0, 4.0]).to_sparse(), T([3.0, 5.0]).to_sparse(), 0.2),
        ([T(0.0), T([]), T(True)], [T(0.0), T([]), T(True)], 0),
        ([T(1.0), T(1.0)], [T(1.0), T(NAN)], INF),
        (T(0.0), T(1.0), INF),
        (T([1, 2]), T([1, 2, 3]), INF),
        ([T(1)], [T(1), T(1)], INF),
    ],
)
def test_the_difference(original, converted, expected):
    assert compared(original, converted).difference == pytest.approx(expected)


def test_the_options_go_to_convert():
    norm, x = LlamaStyle(WIDTH), torch.randn(64, WIDTH)
    step = torch.autocast("cpu", torch.bfloat16)(lambda: norm(x))
    assert fused_norm.compare(norm, step).difference < 1e-6
    assert 1e-3 < fused_norm.compare(norm, step, autocast_output=True).difference < 2**-8


def test_bad_arguments_are_named_and_change_nothing():
    norm = nn.LayerNorm(WIDTH)
    for arguments, options, message in [
        (({}, lambda: T(1)), {}, "model must be"),
        ((norm, T(1)), {}, "step must be a function"),
        ((norm, lambda: 1.0), {}, "step must return a tensor or a tree of them, got a float"),
        ((norm, pytest.fail), {"block": True}, "unexpected keyword argument 'block'"),
        ((norm, pytest.fail), {"blocks": 1}, "blocks must be True or False"),
    ]:
        with pytest.raises(TypeError, match=message):
            fused_norm.compare(*arguments, **options)
        assert type(norm) is nn.LayerNorm


def test_a_device_that_cannot_be_timed_is_refused():
    class Elsewhere(nn.Parameter):
        device = torch.device("mps")

    norm = nn.LayerNorm(WIDTH)
    norm.bias = Elsewhere(norm.bias.data)
    with pytest.raises(ValueError, match="compare times the CPU and CUDA, but `bias` is on mps"):
        fused_norm.compare(norm, pytest.fail)


def timed(monkeypatch, original, converted):
    """With steps that take these milliseconds in turn, by a clock of the test's own, after a slow warm-up."""
    norm, clock = nn.LayerNorm(WIDTH), types.SimpleNamespace(now=0.0)
    times = [itertools.chain([900, 900], itertools.cycle(each)) for each in (original, converted)]
    monkeypatch.setattr(_compare, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    def step():
        clock.now += next(times[is_converted(norm)]) / 1000
        return T(1.0)

    return fused_norm.compare(norm, step)


@pytest.mark.parametrize(
    ("original", "converted", "verdict"),
    [
        ([29, 31, 30, 30, 30, 500], [20], "The converted model is 1.50 times as fast"),
        ([20], [29, 31], "The converted model takes 1.50 times as long"),
        ([28, 32], [27], "The two times are within their noise of 4.000 ms"),
    ],
)
def test_the_sentence(monkeypatch, original, converted, verdict):
    assert str(timed(monkeypatch, original, converted)).endswith(f"\n{verdict}, and the results are the same.")


def test_the_table(monkeypatch):
    result = timed(monkeypatch, [1500], [1200])
    assert str(result).splitlines()[:3] == [
        "                   Step",
        "Original   1,500.000 ms",
        "Converted  1,200.000 ms",
    ]
    result = dataclasses.replace(result, original_peak_bytes=3 * 10**9, converted_peak_bytes=10**8, difference=0.002)
    assert str(result).splitlines() == [
        "                   Step   Peak memory",
        "Original   1,500.000 ms    3,000.0 MB",
        "Converted  1,200.000 ms      100.0 MB",
        "The converted model is 1.25 times as fast, and the results differ by a relative 2.0e-03.",
    ]


def test_only_the_gpus_in_use_are_waited_for_and_their_peaks_are_added(monkeypatch):
    """Against a mock of three GPUs, whose work takes time only when it is waited for."""
    norm, clock, peaks, queued = nn.LayerNorm(WIDTH), types.SimpleNamespace(now=0.0), {}, collections.Counter()

    def synchronize(gpu):
        assert gpu != 1, "that would create a context on an idle GPU"
        clock.now += queued.pop(gpu, 0)

    def step():
        for gpu in (0, 2):
            queued[gpu] += 1 if is_converted(norm) else 3
            peaks[gpu] = max(peaks.get(gpu, 0), 200 if is_converted(norm) else 500)
        return T(1.0)

    cuda = types.SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 3,
        max_memory_reserved=lambda gpu: 0 if gpu == 1 else 1000,
        memory_allocated=lambda gpu: 100,
        max_memory_allocated=peaks.get,
        reset_peak_memory_stats=lambda gpu: peaks.update({gpu: 100}),
        synchronize=synchronize,
    )
    monkeypatch.setattr(_compare, "torch", types.SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(_compare, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    result = fused_norm.compare(norm, step)
    assert (result.original_seconds, result.converted_seconds) == (6, 2)
    assert (result.original_peak_bytes, result.converted_peak_bytes) == (1000, 400)
