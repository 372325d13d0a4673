"""When the kernels cannot run."""

import contextlib
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from simulator import runtime, simulate

import fused_norm
from fused_norm._core import devices

WITHOUT_THE_MODULE = """
import os, warnings, torch, fused_norm
from fused_norm.cli import main
assert not torch.cuda.is_initialized()
x = torch.randn(2, 8)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        torch.testing.assert_close(fused_norm.layer_norm(x, 8), torch.nn.functional.layer_norm(x, (8,)))
print(len(caught), caught[0].message)
assert main(["info"]) == 0
os.environ["FUSED_NORM_BACKEND"] = "native"
assert main(["check"]) == 1
"""


@pytest.mark.exhaustive
def test_without_the_compiled_module(tmp_path):
    shutil.copytree(Path(fused_norm.__file__).parent, tmp_path / "fused_norm", ignore=shutil.ignore_patterns("*.so"))
    # -S keeps an editable install from supplying the module.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "FUSED_NORM_BACKEND": ""}
    command = [sys.executable, "-S", "-c", WITHOUT_THE_MODULE]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("1 fused_norm is using its slow reference on cpu: the compiled module")
    assert "pip install" in done.stdout and "reference, because the compiled module" in done.stdout
    assert "FUSED_NORM_BACKEND is 'native', but the kernels cannot run" in done.stderr


@pytest.mark.parametrize(("old_driver", "cause"), [(True, "driver is too old"), (False, "no code for this sm_86 GPU")])
def test_a_gpu_that_cannot_run_the_kernels(monkeypatch, old_driver, cause):
    kernels_for = devices.kernels_for
    with simulate("sm_86", max_ptx=None if old_driver else 70) as gpu, contextlib.ExitStack() as cleanup:
        runtime.set_driver_too_old(old_driver)
        cleanup.callback(runtime.set_driver_too_old, False)
        for name, value in (("extension", gpu.module), ("_chosen", {}), ("_warned", set())):
            monkeypatch.setattr(devices, name, value)
        monkeypatch.setattr(torch.cuda, "device", lambda device: gpu.device_guard(device.index))
        monkeypatch.delenv("FUSED_NORM_BACKEND", raising=False)
        tensor = SimpleNamespace(device=torch.device("cuda", gpu.index), is_cuda=True, get_device=lambda: gpu.index)

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert kernels_for(tensor) is None and kernels_for(tensor) is None
        assert len(caught) == 1 and cause in str(caught[0].message)
        monkeypatch.setenv("FUSED_NORM_BACKEND", "native")
        with pytest.raises(RuntimeError, match=cause):
            kernels_for(tensor)


def test_the_backend_variable(monkeypatch):
    x = torch.ones(2, 8)
    monkeypatch.setenv("FUSED_NORM_BACKEND", "reference")
    assert devices.kernels_for(x) is None
    monkeypatch.setenv("FUSED_NORM_BACKEND", "native")
    assert devices.kernels_for(x) is not None
    monkeypatch.setenv("FUSED_NORM_BACKEND", "cuda")
    with pytest.raises(ValueError, match="FUSED_NORM_BACKEND must be 'native', 'reference' or unset, got 'cuda'"):
        fused_norm.rms_norm(x, 8)


def test_rocm_takes_the_reference(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.2")
    assert devices._choose(torch.device("cuda", 0)) is None
