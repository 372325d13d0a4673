import inspect

import pytest
import torch
from compat_cases import BF16, EPS, FP16, FP32, WIDTH, assert_accurate, assert_near, assert_statistics, parameter, rows
from torch.utils._python_dispatch import TorchDispatchMode

from fused_norm.compat import dropout_layer_norm as library

each_norm = pytest.mark.parametrize("is_rms_norm", [False, True], ids=["layer", "rms"])
OPTIONAL = ("rowscale_", "colscale_", "x0_subset_", "z_subset_")


def forward(x0, residual, gamma, beta=None, **given):
    plain = dict.fromkeys((*OPTIONAL, "gen_")) | {"dropout_p": 0.0, "rowscale_const": 1.0, "z_numrows": 0}
    return library.dropout_add_ln_fwd(x0=x0, residual=residual, gamma=gamma, beta_=beta, epsilon=EPS, **plain | given)


def backward(dz, x, mu, rsigma, gamma, **given):
    plain = dict.fromkeys((*OPTIONAL, "dx_", "x0_", "dmask_")) | {"dropout_p": 0.0, "rowscale_const": 1.0}
    return library.dropout_add_ln_bwd(
        dz=dz, x=x, mu=mu, rsigma=rsigma, gamma=gamma, **plain | {"x0_numrows": 0} | given
    )


def norm(x, gamma, beta, is_rms_norm):
    x = x if is_rms_norm else x - x.mean(-1, keepdim=True)
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * gamma + beta


def leaves(*tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def test_positional_order():
    expected = {
        "fwd": "x0 residual gamma beta_ rowscale_ colscale_ x0_subset_ z_subset_ dropout_p epsilon rowscale_const "
        "z_numrows gen_ residual_in_fp32 is_rms_norm",
        "bwd": "dz dx_ x x0_ dmask_ mu rsigma gamma rowscale_ colscale_ x0_subset_ z_subset_ dropout_p rowscale_const "
        "x0_numrows has_residual is_rms_norm",
        "parallel_residual_fwd": "x0 x1_ residual gamma0 beta0_ gamma1_ beta1_ dropout_p epsilon gen_ "
        "residual_in_fp32 is_rms_norm",
        "parallel_residual_bwd": "dz0 dz1_ dx_ x dmask0_ dmask1_ mu rsigma gamma0 gamma1_ dropout_p has_x1 "
        "has_residual is_rms_norm",
    }
    for name, arguments in expected.items():
        assert list(inspect.signature(getattr(library, f"dropout_add_ln_{name}")).parameters) == arguments.split()


@each_norm
@pytest.mark.parametrize("dtypes", [(BF16, BF16, BF16), (FP16, FP32, FP32), (FP32, FP32, FP16)], ids=str)
def test_plain_residual(backend, is_rms_norm, dtypes):
    x0, residual = rows(backend, dtypes[0], grad=True), rows(backend, dtypes[1])
    gamma, beta = parameter(backend, dtypes[2], grad=True), parameter(backend, dtypes[2])
    before = x0.clone(), residual.clone()
    z, x, dmask, mu, rsigma = forward(x0, residual, gamma, beta, is_rms_norm=is_rms_norm)
    assert torch.equal(x0, before[0]) and torch.equal(residual, before[1]) and not z.requires_grad
    assert (z.dtype, x.dtype, dmask) == (x0.dtype, residual.dtype, None) and torch.equal(x, x0 + residual)
    assert_statistics(x, EPS, mu, rsigma, not is_rms_norm)

    dz, dx = torch.randn_like(z), torch.randn_like(x)
    results = backward(dz, x, mu, rsigma, gamma, dx_=dx, has_residual=True, is_rms_norm=is_rms_norm)
    assert [result.dtype for result in results] == [z.dtype, x.dtype, gamma.dtype, gamma.dtype, FP32, FP32]
    case = (x, gamma, beta, EPS, not is_rms_norm)
    assert_accurate(*case, dy=dz, dsum=dx, output=z, grad_input=results[0], grad_bias=results[3])
    assert_accurate(*case, dy=dz, dsum=dx, grad_input=results[1], grad_weight=results[2])
    assert backend.calls == (0 if backend.name == "reference" else 2)


@each_norm
def test_serving_is_one_launch_and_no_torch_arithmetic(native, is_rms_norm):
    class Recorded(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view:
                names.append(op.name())
            return op(*args, **kwargs or {})

    names, operands = [], (rows(native), rows(native), parameter(native))
    with torch.inference_mode(), Recorded():
        mu = forward(*operands, is_rms_norm=is_rms_norm)[3]
    assert names == ["fused_norm::norm"] and native.calls == 1 and (mu is None) == is_rms_norm


def test_the_sum_is_none_only_if_it_would_be_the_input(backend):
    x0, gamma = rows(backend), parameter(backend)
    z, x, _, mu, rsigma = forward(x0, None, gamma)
    assert x is None and backward(z, x0, mu, rsigma, gamma, has_residual=False)[1] is None
    assert forward(x0.float(), None, gamma, residual_in_fp32=True)[1] is None
    widened = forward(x0, None, gamma, residual_in_fp32=True)[1]
    assert widened.dtype == FP32 and torch.equal(widened, x0.float())
    assert forward(x0, x0, gamma, residual_in_fp32=True)[1].dtype == BF16
    scaled = forward(x0, None, gamma, colscale_=gamma)[1]
    assert scaled.dtype == BF16 and torch.equal(scaled, x0 * gamma)


def test_masks_follow_the_generator(backend):
    x0, gamma = rows(backend, shape=(16, WIDTH)), parameter(backend)

    def mask(generator):
        return forward(x0, None, gamma, dropout_p=0.25, gen_=generator)[2]

    generator = torch.Generator(backend.device).manual_seed(1)
    first, second = mask(generator), mask(generator)
    assert first.dtype == torch.uint8 and first.shape == x0.shape and 0.7 < first.float().mean() < 0.8
    assert not torch.equal(first, second) and torch.equal(first, mask(generator.manual_seed(1)))
    assert not torch.equal(mask(None), mask(None))


@each_norm
@pytest.mark.parametrize("subsets", [False, True], ids=["rowscale", "subsets"])
def test_dropout_scales_and_subsets(backend, is_rms_norm, subsets):
    x0, residual = rows(backend, FP32, (3 if subsets else 5, WIDTH)), rows(backend, FP32)
    gamma, beta, colscale = (parameter(backend, FP32) for _ in range(3))
    shared = {"colscale_": colscale, "dropout_p": 0.25, "rowscale_const": 1.5, "is_rms_norm": is_rms_norm}
    if subsets:
        x0_subset, z_subset = torch.tensor([[2, 0, 1, 0, 3], [0, 2, 0, 0, 1]], dtype=torch.int32, device=x0.device)
        shared |= {"x0_subset_": x0_subset, "z_subset_": z_subset}
    else:
        shared["rowscale_"] = parameter(backend, FP32, (5,))
    z, x, dmask, mu, rsigma = forward(x0, residual, gamma, beta, z_numrows=2, **shared)
    dz, dx = torch.randn_like(z), torch.randn_like(x)
    results = backward(
        dz, x, mu, rsigma, gamma, dx_=dx, x0_=x0, dmask_=dmask, x0_numrows=3, has_residual=True, **shared
    )

    exact = leaves(x0, residual, gamma, beta, colscale)
    branch = exact[0] * (1.5 if subsets else shared["rowscale_"][:, None]) * dmask / 0.75 * exact[4]
    if subsets:
        branch = torch.stack([branch[1], 0 * branch[0], branch[0], 0 * branch[0], branch[2]])
    exact_x = branch + exact[1]
    exact_z = norm(exact_x, *exact[2:4], is_rms_norm)[[4, 1] if subsets else slice(None)]
    gradients = torch.autograd.grad([exact_z, exact_x], exact, [dz.double(), dx.double()])
    assert len(results) == 8 and torch.equal(results[7].sum(0), results[6])
    for result, expected in zip([z, x, *results[:4], results[6]], [exact_z, exact_x, *gradients], strict=True):
        assert_near(result, expected, 2e-6)


def test_a_scaled_sum_is_rounded_once(backend):
    x0, residual, gamma = rows(backend), rows(backend), parameter(backend)
    z, x, _, mu, rsigma = forward(x0, residual, gamma, colscale_=gamma)
    assert torch.equal(x, (x0.float() * gamma + residual).to(BF16))
    assert_accurate(x, gamma, None, EPS, True, output=z)
    results = backward(z, x, mu, rsigma, gamma, x0_=x0, colscale_=gamma, has_residual=True)
    assert [result.dtype for result in results] == [BF16] * 4 + [FP32, FP32, BF16, FP32]


@each_norm
@pytest.mark.parametrize("p", [0.0, 0.25])
def test_parallel_residual(backend, is_rms_norm, p):
    operands = [rows(backend, FP32) for _ in range(3)] + [parameter(backend, FP32) for _ in range(4)]
    z0, z1, x, *masks, mu, rsigma = library.dropout_add_ln_parallel_residual_fwd(
        *operands, p, EPS, None, False, is_rms_norm
    )
    assert not torch.equal(*masks) if p else masks == [None, None]
    assert_statistics(x, EPS, mu, rsigma, not is_rms_norm)
    incoming = [torch.randn_like(x) for _ in range(3)]
    results = library.dropout_add_ln_parallel_residual_bwd(
        *incoming, x, *masks, mu, rsigma, operands[3], operands[5], p, True, True, is_rms_norm
    )

    exact, kept = leaves(*operands), masks if p else (1, 1)
    exact_x = (exact[0] * kept[0] + exact[1] * kept[1]) / (1 - p) + exact[2]
    outputs = [norm(exact_x, *exact[3:5], is_rms_norm), norm(exact_x, *exact[5:], is_rms_norm), exact_x]
    gradients = torch.autograd.grad(outputs, exact, [gradient.double() for gradient in incoming])
    parts = [gradient[None] for gradient in gradients[3:]]
    for result, expected in zip([z0, z1, x, *results], [*outputs, *gradients, *parts], strict=True):
        assert_near(result, expected, 2e-6)


def test_parallel_residual_leaves_out_what_is_absent(backend):
    def absent(results):
        return [position for position, result in enumerate(results) if result is None]

    x0, gamma = rows(backend), parameter(backend)
    alone = (x0, None, None, gamma, None, None, None)
    assert absent(library.dropout_add_ln_parallel_residual_fwd(*alone, 0.5, EPS, None)) == [1, 4]
    z0, *_, mu, rsigma = results = library.dropout_add_ln_parallel_residual_fwd(*alone, 0.0, EPS, None)
    assert absent(results) == [1, 2, 3, 4]
    results = library.dropout_add_ln_parallel_residual_bwd(
        z0, None, None, x0, None, None, mu, rsigma, gamma, None, 0.0, False, False
    )
    assert len(results) == 11 and absent(results) == [1, 2, 5, 6, 9, 10] and results[0].dtype == BF16
    assert_accurate(x0, gamma, None, EPS, True, dy=z0, output=z0, grad_input=results[0])


def test_mistakes_are_named():
    x, gamma, subset = torch.randn(3, 8), torch.ones(8), torch.ones(3, dtype=torch.int32)
    for given, message in (
        ({"dropout_p": 1.0}, "dropout_p must be in"),
        ({"x0_subset_": subset}, "given together"),
        ({"x0_subset_": subset, "z_subset_": subset[:2]}, "must both be"),
        ({"rowscale_": torch.ones(1)}, "rowscale must have shape"),
        ({"colscale_": torch.ones(1)}, "colscale must have shape"),
    ):
        with pytest.raises(ValueError, match=message):
            forward(x, None, gamma, **given)
    z, _, _, mu, rsigma = forward(x, None, gamma)
    with pytest.raises(ValueError, match="dmask must have shape"):
        backward(z, x, mu, rsigma, gamma, dropout_p=0.5, has_residual=False)
    with pytest.raises(TypeError, match="x0 must be a Tensor"):
        backward(z, x, mu, rsigma, gamma, colscale_=gamma, has_residual=False)
