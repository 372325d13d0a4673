import pytest
import torch
from cases import BF16, DTYPES, EPS, F16, F32, NORMS, assert_same_bits, assert_same_results, function, make_case, short
from fusions import PATTERNS, fused_case

SHAPE = (3, 2, 2, 72)


@pytest.mark.parametrize("pattern", [True, *PATTERNS])
@pytest.mark.parametrize("scalar", [False, True], ids=["columns", "scalar"])
def test_each_shape_of_multiplier(backend, pattern, scalar):
    form = {"residual": True, "multiplier": pattern, "scalar": scalar}
    fused_case(backend, "layer", form, SHAPE, persistent=True).check()
    fused_case(backend, "rms", form, (3, 2, 2, 35), F32, persistent=False).check()


@pytest.mark.parametrize("pattern", [True, "sample", "token"])
@pytest.mark.parametrize("width", [1024, 16392])
def test_a_scalars_gradient_sums_the_whole_row(native, pattern, width):
    form = {"residual": True, "multiplier": pattern, "scalar": True}
    fused_case(native, "rms", form, (2, 2, 1, width), parameters=F32).check()


@pytest.mark.parametrize("form", ["layer_scale", "dit_per_sample", "dit_per_token", "drop_path"])
@pytest.mark.parametrize("changes", [{"dropout_p": 0.3}, {"residual": None}, {"residual_dtype": F32}], ids=str)
def test_a_multiplier_with_other_options(backend, form, changes):
    fused_case(backend, NORMS[len(form) % 2], form, SHAPE, **changes).check()


@pytest.mark.parametrize("group_size", [8, 36])
def test_groups_leave_the_dropout_mask_consistent(backend, group_size):
    """Backward drops the elements that forward dropped."""
    case = fused_case(backend, "rms", "layer_scale", SHAPE, F32, residual=None, group_size=group_size, dropout_p=0.5)
    results = case.run()
    assert 0.4 < (results["residual_out"] == 0).float().mean() < 0.6
    assert torch.equal(results["residual_out"] == 0, results["grad_input"] == 0)


def test_a_multiplier_of_zero_has_a_gradient(backend):
    """A diffusion block's gates start at zero."""
    case = fused_case(backend, "layer", "dit_per_sample", SHAPE)
    results = case.but(multiplier=torch.zeros_like(case.multiplier)).check()
    assert results["grad_multiplier"].any()
    assert not results["grad_input"].any()


@pytest.mark.parametrize("form", ["layer_scale", "dit_per_sample", "dit_per_token", "drop_path"])
@pytest.mark.parametrize("width", [128, 771, 5120])
def test_the_output_is_the_norm_of_the_sum_also_in_place(native, form, width):
    case = fused_case(native, NORMS[width % 2], form, (2, 2, 1, width))
    fused = case.forward()
    unfused = case.but(input=fused["residual_out"], residual=None, multiplier=None).forward()
    assert_same_bits(fused["output"], unfused["output"])

    parameters = case.tensors(("weight", "bias", "multiplier"))
    function(case.norm, "add_{}_norm_")(case.input, case.residual, width, eps=EPS, **parameters)
    assert_same_results({"output": case.input, "residual_out": case.residual}, fused)


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
@pytest.mark.parametrize("width", [128, 771, 2560])
@pytest.mark.parametrize("options", [{"zero_centered": True}, {"round_before_weight": True}], ids=str)
def test_an_addend_gives_the_bits_of_the_norm_plus_it(native, dtype, width, options):
    case = make_case(native, NORMS[width % 2], (3, width), dtype, addend=dtype, **options)
    expected = case.but(addend=None).run()
    expected.update(output=expected["output"] + case.addend, grad_addend=case.grad_output)
    assert_same_results(case.run(), expected)


@pytest.mark.parametrize(("dtype", "addend"), [(BF16, F32), (F32, BF16), (F16, BF16)], ids=short)
def test_an_addend_of_another_dtype_promotes_the_result_and_rounds_once(native, dtype, addend):
    case = make_case(native, "rms", (3, 128), dtype, addend=addend)
    assert_same_bits(case.check()["output"], case.but(addend=None, out_dtype=F32).forward()["output"] + case.addend)
