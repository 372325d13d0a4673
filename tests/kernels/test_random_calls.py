"""Options, dtypes and sizes in combinations that nobody chose."""

import pytest
import torch
from backends import running_on
from cases import BY_ROW, DTYPES, NORMS, assert_same_results, make_case
from fusions import PATTERNS, fused_case

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
dtypes, optional_dtypes = st.sampled_from(DTYPES), st.sampled_from([None, None, *DTYPES])


@pytest.mark.parametrize("name", ["cuda", "cpu"], ids="on_{}".format)
@hypothesis.settings(max_examples=100, derandomize=True, deadline=None, database=None)
@hypothesis.given(
    norm=st.sampled_from(NORMS),
    rows=st.integers(1, 12),
    width=st.integers(1, 1200) | st.integers(1, 2500).map(lambda packs: 8 * packs),
    dtype=dtypes,
    has_weight=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "parameters": optional_dtypes,
            "residual": optional_dtypes,
            "out_dtype": optional_dtypes,
            "bias": st.booleans(),
            "mean": st.sampled_from([0, 3, -100]),
            "zero_centered": st.booleans(),
            "persistent": st.sampled_from([None, True, False]),
        }
    ),
)
def test_any_call_is_accurate_and_batch_invariant(name, norm, rows, width, dtype, has_weight, options):
    torch.manual_seed(width)
    with running_on(name) as backend:
        case = make_case(backend, norm, (rows, width), dtype, **options)
        case = case if has_weight else case.but(weight=None)
        results = case.check()
        assert_same_results(case.rows(-1).run(), {key: result[-1] for key, result in results.items()}, BY_ROW)


patterns = st.sampled_from([False, True, *PATTERNS])
gates = {"gate": st.just(True), "gate_first": st.booleans(), "activation": st.sampled_from(["silu", "sigmoid"])}
multipliers = {"residual": st.just(True), "multiplier": patterns.filter(bool), "scalar": st.booleans()}


@pytest.mark.parametrize("name", ["cuda", "cpu"], ids="on_{}".format)
@hypothesis.settings(max_examples=60, derandomize=True, deadline=None, database=None)
@hypothesis.given(
    norm=st.sampled_from(NORMS),
    leading=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3)),
    groups=st.sampled_from([1, 1, 1, 3]),
    group_size=st.integers(1, 300) | st.integers(1, 64).map(lambda packs: 32 * packs),
    dtype=dtypes,
    form=st.one_of(*map(st.fixed_dictionaries, (gates, multipliers, {"addend": st.just(True)}, {}))),
    options=st.fixed_dictionaries(
        {
            "weight": patterns,
            "bias": patterns,
            "parameters": optional_dtypes,
            "other": optional_dtypes,
            "out_dtype": optional_dtypes,
            "mean": st.sampled_from([0, 3, -100]),
            "zero_centered": st.booleans(),
            "persistent": st.sampled_from([None, True, False]),
        }
    ),
)
def test_any_fusion_is_accurate_and_batch_invariant(name, norm, leading, groups, group_size, dtype, form, options):
    torch.manual_seed(group_size)
    with running_on(name) as backend:
        shape, grouping = (*leading, groups * group_size), {"group_size": group_size} if groups > 1 else {}
        case = fused_case(backend, norm, form, shape, dtype, **options, **grouping)
        results, last = case.check(), (-1, -1, -1)
        assert_same_results(case.rows(last).run(), {key: results[key][last] for key in results.keys() & BY_ROW})
