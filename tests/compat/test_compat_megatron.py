import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from compat_cases import (
    BF16,
    EPS,
    FP32,
    WIDTH,
    assert_accurate,
    assert_trains,
    parameter,
    randomized,
    rows,
    saves_output_for_input,
)

from fused_norm._core import eager
from fused_norm.compat import megatron

MIXED = [megatron.MixedFusedLayerNorm, megatron.MixedFusedRMSNorm]


def config(normalization="RMSNorm", **changes):
    flags = ("layernorm_zero_centered_gamma", "sequence_parallel", "memory_efficient_layer_norm")
    return SimpleNamespace(normalization=normalization, **dict.fromkeys(flags, False) | changes)


def affine(module):
    return [*module.parameters(), None][:2]


def test_attributes_and_keys():
    common = {"normalized_shape": (8,), "eps": 1e-5, "no_persist_layer_norm": True, "sequence_parallel": False}
    for module, keys, attributes in (
        (MIXED[0](8), ["weight", "bias"], common | {"apply_layernorm_1p": False, "mem_efficient_ln": True}),
        (MIXED[1](8), ["scale"], common | {"apply_rmsnorm_1p": False, "mem_efficient_rms": True}),
        (megatron.RMSNorm(8, config=None), ["weight"], {"eps": 1e-6}),
        (megatron.LightopRMSNorm(8), ["weight"], {"eps": 1e-6}),
        (megatron.FusedNorm(config=config("LayerNorm"), hidden_size=8), ["weight", "bias"], {"eps": 1e-5}),
        (megatron.FusedNorm(config=config(), hidden_size=8, eps=EPS), ["weight"], {"eps": EPS}),
    ):
        assert list(module.state_dict()) == keys
        assert {name: getattr(module, name) for name in attributes} == attributes
        weight, bias = affine(module)
        assert weight.eq(1).all() and weight.sequence_parallel is False and (bias is None or not bias.any())
    assert issubclass(MIXED[1](8).norm_fn, torch.autograd.Function)


@pytest.mark.parametrize("cls", MIXED)
@pytest.mark.parametrize("no_persist", [True, False])
@pytest.mark.parametrize("dtypes", [(BF16, FP32), (FP32, BF16)], ids=str)
def test_mixed_classes_train_on_the_chosen_schedule(backend, capsys, cls, no_persist, dtypes):
    module = randomized(cls((WIDTH,), EPS, no_persist, False, False, False), backend, dtypes[1])
    x = rows(backend, dtypes[0], (2, 3, WIDTH), grad=True)
    with mock.patch.object(eager, "run", wraps=eager.run) as forward:
        y = module(x)
    assert forward.call_args.args[4].persistent == (not no_persist)
    assert y.dtype == BF16 and y._base is None and not capsys.readouterr().out
    assert_trains(y, x, *affine(module), EPS, cls is MIXED[0])


@pytest.mark.parametrize("cls", MIXED)
def test_one_plus_weight_is_added_in_fp32(backend, cls):
    module, x = cls(WIDTH, EPS, True, False, True, False).to(backend.device, BF16), rows(backend, grad=True)
    weight, bias = affine(module)
    assert not weight.any()
    weight.data.fill_(2**-8)
    assert_trains(module(x), x, weight, bias, EPS, cls is MIXED[0], zero_centered=True)


@pytest.mark.parametrize("cls", MIXED)
@pytest.mark.parametrize("no_persist", [True, False])
def test_memory_efficient_is_the_default_and_is_guarded(backend, cls, no_persist):
    module, x = cls(WIDTH, EPS, no_persist).to(backend.device), rows(backend, FP32, grad=True)
    assert saves_output_for_input(module(x), x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        module(x).mul_(2).sum().backward()

    module.load_state_dict({key: torch.zeros(WIDTH) for key in module.state_dict()})
    with pytest.warns(RuntimeWarning, match="keeps the input"):
        assert_trains(module(x), x, *affine(module), EPS, cls is MIXED[0])


@pytest.mark.parametrize("key", ["scale", "weight"])
def test_rms_norm_loads_either_key(key):
    model, state = torch.nn.Sequential(MIXED[1](8)), {f"0.{key}": torch.rand(8)}
    model.load_state_dict(state, strict=True)
    assert torch.equal(model.state_dict()["0.scale"], state[f"0.{key}"])
    with pytest.raises(RuntimeError, match=r"Unexpected key.*weight"):
        model[0].load_state_dict({"scale": torch.rand(8), "weight": torch.rand(8)})


@pytest.mark.parametrize("cls", [*MIXED, megatron.RMSNorm, megatron.LightopRMSNorm, megatron.FusedNorm])
def test_sequence_parallel_survives_new_parameters(cls):
    module = cls(config(sequence_parallel=True), 8) if cls is megatron.FusedNorm else cls(8, sequence_parallel=True)
    assigned = copy.deepcopy(module)
    assigned.load_state_dict(module.state_dict(), assign=True)
    on_meta = copy.deepcopy(module).to("meta")
    assert on_meta(torch.ones(2, 8, device="meta")).is_meta
    for changed in (module, assigned, on_meta, copy.deepcopy(module), copy.deepcopy(on_meta).to_empty(device="cpu")):
        assert {tensor.sequence_parallel for tensor in changed.parameters()} == {True}


@pytest.mark.parametrize("weight_dtype", [BF16, FP32])
def test_rms_norm_rounds_before_the_weight_and_promotes(backend, weight_dtype):
    module, x = randomized(megatron.RMSNorm(WIDTH, EPS), backend, weight_dtype), rows(backend, grad=True)
    normalized = x.double() / (x.double().square().mean(-1, keepdim=True) + EPS).sqrt()
    y = module(x)
    assert y.dtype == weight_dtype and (y != normalized.to(BF16) * module.weight).float().mean() < 0.01
    dy = torch.randn_like(y)
    assert_accurate(x, module.weight, None, EPS, False, dy=dy, grad_input=torch.autograd.grad(y, x, dy)[0])


def test_lightop_class_takes_strided_half_input(backend):
    module = randomized(megatron.LightopRMSNorm(WIDTH, EPS), backend)
    x = rows(backend, shape=(WIDTH, 5)).t().requires_grad_()
    y = module(x, is_first_microbatch=True)
    assert y.dtype == BF16 and y._base is None
    with torch.no_grad():
        assert torch.equal(module(x), y)
    assert_trains(y, x, module.weight, None, EPS, False)


def test_lightop_function_allocates_its_output_and_runs_without_ctx(backend):
    x, weight = rows(backend, grad=True), parameter(backend, FP32, grad=True)
    y = megatron._LightopRMSNorm.apply(x, weight, torch.empty_like(x), EPS, True)
    assert y._base is None
    with torch.no_grad():
        assert torch.equal(megatron._LightopRMSNorm.forward(None, x, weight, torch.empty_like(x), EPS, False), y)
    assert_trains(y, x, weight, None, EPS, False)


@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("zero_centered", [False, True])
def test_fused_norm_follows_the_config(backend, normalization, zero_centered):
    settings = config(normalization, layernorm_zero_centered_gamma=zero_centered)
    module, x = megatron.FusedNorm(config=settings, hidden_size=WIDTH, eps=EPS), rows(backend, grad=True)
    assert module.weight.eq(1 - zero_centered).all()
    y = randomized(module, backend)(x)
    assert_trains(y, x, *affine(module), EPS, normalization == "LayerNorm", zero_centered=zero_centered)

    settings.memory_efficient_layer_norm = True
    assert saves_output_for_input(megatron.FusedNorm(settings, WIDTH).to(backend.device)(x), x)


def test_fused_norm_prefers_the_config_to_its_other_arguments():
    unused = {"persist_layer_norm": False, "zero_centered_gamma": True, "normalization": "LayerNorm"}
    module, x = megatron.FusedNorm(config("RMSNorm"), 8, EPS, **unused), torch.randn(3, 8) + 2
    assert module.weight.eq(1).all()
    assert_accurate(x, None, None, EPS, False, output=module(x))


def test_bad_settings_fail_at_construction():
    with pytest.raises(ValueError, match="'LayerNorm' or 'RMSNorm', got 'L2Norm'"):
        megatron.FusedNorm(config("L2Norm"), 8)
    with pytest.raises(ValueError, match="eps must be at least 0"):
        megatron.RMSNorm(8, -1.0)
    with pytest.raises(ValueError, match="normalized_shape"):
        megatron.MixedFusedLayerNorm(0)
