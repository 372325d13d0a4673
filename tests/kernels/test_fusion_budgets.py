"""What the fusions cost at the shapes of today's models. None is a measured time. The budgets are for nvcc 13.0."""

import pytest
from counts import PASSES
from model_calls import FORMATS, MODELS, SERVING_SHAPES, count, count_format, latency_over_the_plain_add, launches
from simulator import architectures

each_model = pytest.mark.parametrize("model", MODELS)
each_format = pytest.mark.parametrize("format", FORMATS)


def require_card_of(format):
    if int(FORMATS[format][0].removeprefix("sm_")) not in architectures():
        pytest.skip("SIMULATOR_ARCH_LIST leaves it out")


@each_model
@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("profile", ["sm_80", "sm_90"])
def test_launches(model, profile, persistent):
    found = launches(model, 8, profile, 4, persistent)
    most = 3 if profile == "sm_80" and MODELS[model].width > 4096 else 2
    assert len(found["forward"]) == 1 and 1 <= len(found["backward"]) <= most


@each_model
def test_each_byte_moves_once(model):
    for direction in PASSES:
        counts = count(model, direction)
        assert 1 <= counts.sectors <= 1.05
        assert counts.bank_conflicts == 0


@pytest.mark.exhaustive
@each_model
def test_load_on_an_h200(model):
    for direction in PASSES:
        assert 0.3 < count(model, direction).load <= 0.85, direction


@pytest.mark.exhaustive
@each_format
@pytest.mark.parametrize("width", [width for _, width in SERVING_SHAPES])
def test_load_of_block_scaled_output(format, width):
    require_card_of(format)
    assert 0.3 < count_format(format, width).load <= (0.75 if format == "fp8_1x128" else 0.9)


@each_format
@pytest.mark.parametrize("shape", SERVING_SHAPES, ids=str)
def test_latency_of_block_scaled_output(format, shape):
    require_card_of(format)
    assert 1 < latency_over_the_plain_add(format, *shape) <= 1.4
