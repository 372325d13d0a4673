"""Runs the product's CUDA backend on CPU tensors, by interpreting the PTX that nvcc made of it.

    with simulate("sm_90", sm_count=4) as gpu:
        y = fused_norm.rms_norm(x, 4096, w)
    gpu.launches[0].kernel

The module is linked from the same objects as `fused_norm._C`, with a stand-in for the CUDA runtime.
"""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch

import builder
from fused_norm._core import devices, eager

from . import runtime
from .gpu import Gpu
from .profiles import PROFILES, WHOLE_CARD, ClusterLimit
from .runtime import Fault

__all__ = [
    "PROFILES",
    "ClusterLimit",
    "Fault",
    "Gpu",
    "architectures",
    "forbid_reference",
    "import_copy",
    "load_module",
    "module_path",
    "simulate",
]


@functools.cache
def _toolkit() -> builder.Toolkit:
    try:
        return builder.find_toolkit()
    except builder.BuildError as error:
        raise RuntimeError('The simulator needs nvcc. Run: pip install -e ".[test,nvcc]"') from error


def architectures() -> list[int]:
    """SIMULATOR_ARCH_LIST, such as 9.0, shortens the build while one works on a kernel."""
    listed = os.environ.get("SIMULATOR_ARCH_LIST")
    return builder.parse_architectures(listed, _toolkit()) if listed else list(builder.DEFAULT_ARCHITECTURES)


@functools.cache
def module_path() -> Path:
    """Builds on first use."""
    known = [number for number in architectures() if number in _toolkit().architectures]
    return builder.build_module(builder.CudaBuild(_toolkit(), known, runtime.library_path()))


def import_copy(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def load_module() -> ModuleType:
    return import_copy("simulator._C", module_path())


@functools.cache
def _ordinal(profile: str, sm_count: int | None, max_ptx: int | None, cluster_limit: ClusterLimit) -> int:
    """The module caches what it learns of a device, so each kind of card is a device of its own."""
    if profile not in PROFILES:
        raise ValueError(f"profile must be one of {', '.join(PROFILES)}, got {profile!r}")
    return runtime.add_device(PROFILES[profile], sm_count, max_ptx, cluster_limit)


@contextlib.contextmanager
def forbid_reference() -> Iterator[None]:
    """Makes it an error for a call to fall back to the reference."""

    use_reference = eager._use_reference

    def guarded(direction, tensors, *rest):
        if not any(tensor is not None and tensor.is_meta for tensor in tensors.values()):
            raise Fault("a call fell back to the reference")
        use_reference(direction, tensors, *rest)

    with mock.patch.object(eager, "_use_reference", guarded):
        yield


@contextlib.contextmanager
def simulate(
    profile: str = "sm_90",
    sm_count: int | None = None,
    *,
    max_ptx: int | None = None,
    cluster_limit: ClusterLimit = WHOLE_CARD,
) -> Iterator[Gpu]:
    """Sends CPU tensors through the CUDA kernels. `max_ptx=80` models a binary built for an older card."""
    gpu = Gpu(load_module(), _ordinal(profile, sm_count, max_ptx, cluster_limit))

    def kernels_for(tensor: torch.Tensor) -> devices.Kernels | None:
        return gpu.kernels if tensor.is_cpu else None

    with gpu.device_guard(gpu.index), mock.patch.object(devices, "kernels_for", kernels_for), forbid_reference():
        yield gpu
