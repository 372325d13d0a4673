"""Which GPUs a build is for."""

import pytest

import builder
from builder.architectures import gencode_flags

CUDA_12_4 = {"release": "12.4", "architectures": (50, 70, 75, 80, 86, 89, 90)}


def chosen():
    return builder.choose_architectures(builder.find_toolkit())


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("9.0", [90]),
        ("9.0;8.0;9.0", [80, 90]),
        (" 8.6 8.9+PTX ", [86, 89]),
        ("9.0a,12.0f", [90, 120]),
        ("Ampere;Hopper+PTX", [80, 86, 90]),
    ],
)
def test_a_list_outranks_the_visible_gpus(add_toolkit, add_driver, monkeypatch, listed, expected):
    add_toolkit()
    add_driver(gpus=[75])
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert chosen() == expected


@pytest.mark.parametrize("listed", ["7.0 8.0", "Volta;8.0"])
def test_older_cards_in_a_list_are_left_out_with_a_note(add_toolkit, monkeypatch, capsys, listed):
    add_toolkit()
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert chosen() == [80]
    assert "no kernels for 7.0; they need 7.5 or later" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        ("8.0;sm_90", "has 'sm_90', which is not an architecture"),
        ("90", "has '90', which is not an architecture"),
        ("6.1;7.0", "is '6.1;7.0', but the kernels need 7.5 or later"),
        ("9.0;12.0", "has 12.0, which .*nvcc does not know"),
    ],
)
def test_a_bad_list(add_toolkit, monkeypatch, listed, cause):
    add_toolkit(**CUDA_12_4)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    cure = "from 7.5;8.0;8.6;8.9;9.0 with this nvcc, or unset it"
    with pytest.raises(builder.BuildError, match=f"TORCH_CUDA_ARCH_LIST {cause}.*{cure}"):
        chosen()


@pytest.mark.parametrize(
    ("toolkit", "gpus", "expected"),
    [
        ({}, [], [75, 80, 90, 100, 120]),
        ({}, [70], [75, 80, 90, 100, 120]),
        ({}, [89, 70, 86, 89], [86, 89]),
        (CUDA_12_4, [], [75, 80, 90]),
        (CUDA_12_4, [120], [90]),
    ],
    ids=["no_gpu", "old_gpu", "visible_gpus", "old_nvcc", "gpu_newer_than_nvcc"],
)
def test_without_a_list(add_toolkit, add_driver, toolkit, gpus, expected):
    add_toolkit(**toolkit)
    add_driver(gpus=gpus)
    assert chosen() == expected


def test_each_card_is_compiled_from_the_nearest_ptx_which_ships_too():
    assert gencode_flags([75, 86, 90, 120]) == [
        "-gencode=arch=compute_75,code=[sm_75,compute_75]",
        "-gencode=arch=compute_80,code=[sm_86,compute_80]",
        "-gencode=arch=compute_90,code=[sm_90,sm_120,compute_90]",
    ]


def test_fp8_kernels_get_code_for_sm_89_wherever_it_would_run_that_of_sm_80():
    ada = "-gencode=arch=compute_89,code=[sm_89,compute_89]"
    assert gencode_flags([80], fp8=True) == [*gencode_flags([80]), ada]
    assert gencode_flags([89], fp8=True) == ["-gencode=arch=compute_80,code=[compute_80]", ada]
    assert gencode_flags([75, 90], fp8=True) == gencode_flags([75, 90])


def test_fp4_takes_each_blackwell_family_and_keeps_the_ptx_for_other_cards():
    assert gencode_flags([90, 100, 120], fp4=True) == [
        *gencode_flags([90]),
        "-gencode=arch=compute_100f,code=sm_100f",
        "-gencode=arch=compute_120f,code=sm_120f",
    ]
    assert gencode_flags([103], fp4=True)[0] == "-gencode=arch=compute_90,code=[compute_90]"
    assert gencode_flags([75, 90], fp4=True) == gencode_flags([75, 90])
