"""What holds for every fused form: accuracy, one call each way, batch invariance and repeatable gradients."""

import itertools

import pytest
import torch
from cases import BF16, BY_ROW, DTYPES, F16, F32, NORMS, assert_same_results, short
from fusions import FORMS, MAIN_FORMS, fused_case

every_form = pytest.mark.parametrize("form", FORMS)
main_forms = pytest.mark.parametrize("form", MAIN_FORMS)


def exhaustive(*values):
    return [pytest.param(value, marks=pytest.mark.exhaustive) for value in values]


@every_form
@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_each_form_is_accurate_in_one_call_each_way(backend, form, dtype):
    for norm, persistent in zip(NORMS, (dtype == BF16, dtype != BF16), strict=True):
        fused_case(backend, norm, form, (2, 3, 2, 128), dtype, persistent=persistent).check()
    assert backend.calls == (0 if backend.name == "reference" else 4)


@main_forms
@pytest.mark.parametrize("width", [1, 20, 771, 3072, 5120, 8200, 16392, *exhaustive(2, 64, 1024, 8192, 16385, 40960)])
def test_widths_in_both_schedules(native, form, width):
    shape = (2, 1, 2, width) if width > 1024 else (2, 3, 2, width)
    case = fused_case(native, NORMS[(width + MAIN_FORMS.index(form) + 1) % 2], form, shape)
    assert_same_results(case.but(persistent=False).check(), case.but(persistent=True).check(), BY_ROW)


@main_forms
@pytest.mark.parametrize(
    ("dtype", "other", "parameters", "out_dtype"),
    [(BF16, BF16, F32, None), (BF16, F32, F32, None), (F16, BF16, F16, F32), (F32, F16, BF16, BF16)],
    ids=short,
)
def test_mixes_of_dtypes(backend, form, dtype, other, parameters, out_dtype):
    for norm, width in zip(NORMS, (96, 77), strict=True):
        options = {"other": other, "parameters": parameters, "out_dtype": out_dtype}
        fused_case(backend, norm, form, (2, 2, 3, width), dtype, **options).check()


@main_forms
@pytest.mark.parametrize("absent", [{"weight": False}, {"bias": False}, {"weight": False, "bias": False}], ids=str)
def test_absent_parameters(backend, form, absent):
    fused_case(backend, "layer", form, (2, 2, 3, 64), **absent).check()


@every_form
@pytest.mark.parametrize("shape", [(3, 47, 3, 64), *exhaustive((5, 33, 2, 2048))], ids=str)
def test_many_rows_give_the_same_bits_on_every_run(native, form, shape):
    """Enough rows that a block loops, and that a set's rows go to several blocks or slabs."""
    case = fused_case(native, NORMS[len(form) % 2], form, shape, parameters=F32, persistent=True)
    first = case.check()
    for _ in range(50 if native.device == "cuda" else 1):
        assert_same_results(case.run(), first)


@every_form
@pytest.mark.parametrize("width", [40, 512, *exhaustive(771, 5120, 16392)])
def test_a_row_has_the_same_bits_alone(native, form, width):
    """Alone, its parameters do not vary at all; in a part of the batch, they vary by row."""
    case = fused_case(native, NORMS[len(form) % 2], form, (2, 2, 3, width))
    whole = case.run()
    for index in ((1, 0, 2), (slice(None), 1)):
        part = case.rows(index)
        part = part.but(**{name: tensor.contiguous() for name, tensor in part.tensors().items()})
        assert_same_results(part.run(), {name: whole[name][index] for name in BY_ROW if name in whole})


def cut_from_wider(tensor, chunks):
    """The same values as one chunk of a projection. NaN fills the other chunks."""
    wider = torch.full((*tensor.shape[:-1], chunks * tensor.shape[-1]), torch.nan).to(tensor)
    return wider.chunk(chunks, -1)[1].copy_(tensor)


@every_form
def test_chunks_of_wider_tensors_give_the_same_bits(native, form):
    case = fused_case(native, NORMS[len(form) % 2], form, (2, 3, 2, 72))
    strided = {name: cut_from_wider(tensor, 2 + i) for i, (name, tensor) in enumerate(case.tensors().items())}
    assert_same_results(case.but(**strided).check(), case.run(), BY_ROW)


@pytest.mark.parametrize("form", ["gate_last_per_head", "silu_first", "dit_mixed", "drop_path", "addend"])
@pytest.mark.parametrize("every_subset", [False, *exhaustive(True)])
def test_any_gradients_can_be_left_out(native, form, every_subset):
    case = fused_case(native, "layer", form, (2, 2, 2, 32))
    names = list(case.tensors())
    everything = case.run()
    for size in range(1, len(names)) if every_subset else (1, len(names) - 1):
        for wanted in itertools.combinations(names, size):
            results = case.check(wanted)
            assert {name for name in results if name.startswith("grad_")} == {f"grad_{name}" for name in wanted}
            assert_same_results(everything, results, BY_ROW)


@main_forms
@pytest.mark.parametrize("shape", [(0, 3, 2, 16), (2, 0, 2, 16)], ids=str)
def test_no_rows_give_zero_gradients(backend, form, shape):
    case = fused_case(backend, "layer", form, shape)
    results = case.run()
    for name, tensor in case.tensors().items():
        assert torch.equal(results[f"grad_{name}"], torch.zeros_like(tensor)), name


@main_forms
def test_nan_stays_in_its_row(native, form):
    case = fused_case(native, "layer", form, (2, 2, 2, 40))
    clean = case.run()
    case.input[1, 0, 1, 39] = torch.nan
    results = case.run()
    assert results["output"][1, 0, 1].isnan().all()
    for name in set(BY_ROW) & set(results):
        results[name] = results[name].clone()
        results[name][1, 0, 1] = clean[name][1, 0, 1]
    assert_same_results(results, clean, BY_ROW)
