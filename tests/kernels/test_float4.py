"""Both conversions to FP4. The module holds no PTX for Blackwell's families, so this compiles some."""

import ctypes
import subprocess
from pathlib import Path

import pytest
import torch
from simulator import runtime
from simulator.selftest.harness import device, register

import builder
from builder.module import SOURCES, host_compiler


def nearest_codes(values):
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    distances = (values.double().abs().clamp(max=6)[:, None] - grid).abs()
    nearest = distances == distances.amin(1, keepdim=True)
    return (nearest * (2 - torch.arange(8) % 2)).argmax(1) + 8 * values.signbit()  # of two, the even one


@pytest.mark.parametrize(("target", "profile"), [("90", "sm_90"), ("100f", "sm_100")])
def test_every_tie_and_its_neighbours(tmp_path, target, profile):
    toolkit, stand_in = builder.find_toolkit(), runtime.library_path()
    if target == "100f" and toolkit.version < (12, 9):
        pytest.skip("needs nvcc 12.9")
    flags = ["-std=c++17", "--no-compress", "-Xcompiler=-fPIC", f"-I{SOURCES}"]
    flags.append(f"-gencode=arch=compute_{target},code=[sm_{target},compute_{target}]")
    source = Path(__file__).with_name("to_float4.cu")
    subprocess.run([*toolkit.command(), *flags, "-c", source, "-o", "it.o"], cwd=tmp_path, check=True)
    subprocess.run([*host_compiler(), "-shared", "it.o", stand_in, "-o", "it.so"], cwd=tmp_path, check=True)
    assert (b"e2m1x2" in (tmp_path / "it.o").read_bytes()) == (target == "100f")

    upper = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    values = torch.cat([upper, upper + 1, upper + 0xFFFF]).view(torch.float32).nan_to_num(0, torch.inf, -torch.inf)
    values = values[torch.randperm(len(values))]
    eights, fours = (torch.zeros(len(values) // 8, dtype=torch.int32) for _ in range(2))
    runtime.set_device(device(profile))
    library = ctypes.CDLL(str(tmp_path / "it.so"))
    for tensor in (values, eights, fours):
        register(tensor, writable=True)
    library.convert_all(*(ctypes.c_void_p(tensor.data_ptr()) for tensor in (values, eights, fours)), len(fours) // 128)
    runtime.forget_buffers()
    runtime.raise_fault()
    assert len(runtime.take_launches()) == 1

    expected, shifts = nearest_codes(values).view(-1, 8), 4 * torch.arange(8)
    assert torch.equal(eights[:, None] >> shifts & 15, expected)
    assert torch.equal(fours[:, None] >> shifts[:4] & 15, expected[:, :4])
