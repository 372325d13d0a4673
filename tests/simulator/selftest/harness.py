"""Runs kernels written in PTX through the stand-in's CUDA calls, with no nvcc."""

from __future__ import annotations

import ctypes
import functools

import torch

from simulator import runtime
from simulator.profiles import PROFILES

# Every kernel starts with: %a and %b, its two pointers; %t, its thread's linear index; %smem, its shared memory;
# and %a4, %b4, %s4, %a16, %b16, %s16, the address of its thread's element of that many bytes in each.
_TEMPLATE = """
.version 8.0
.target sm_90
.address_size 64
.extern .shared .align 16 .b8 dynamic[];
.visible .entry selftest(.param .u64 a, .param .u64 b) {directives}
{{
  .reg .pred %p<8>;
  .reg .b16 %h<8>;
  .reg .b32 %r<16>, %t, %smem, %s4, %s16;
  .reg .b64 %d<8>, %a, %b, %a4, %b4, %a16, %b16;
  ld.param.u64 %a, [a];
  ld.param.u64 %b, [b];
  mad.lo.u32 %t, %tid.y, %ntid.x, %tid.x;
  mov.u32 %smem, dynamic;
  mad.lo.u32 %s4, %t, 4, %smem;
  mad.lo.u32 %s16, %t, 16, %smem;
  mad.wide.u32 %a4, %t, 4, %a;
  mad.wide.u32 %b4, %t, 4, %b;
  mad.wide.u32 %a16, %t, 16, %a;
  mad.wide.u32 %b16, %t, 16, %b;
  {body}
  ret;
}}
"""
TEMPLATE_INSTRUCTIONS = 11

# From CUDA's driver_types.h.
INSUFFICIENT_DRIVER, INVALID_DEVICE, NO_KERNEL_IMAGE, INVALID_CLUSTER_SIZE = 35, 101, 209, 912
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
_MAX_DYNAMIC_SHARED = 8

_Dim3 = ctypes.c_uint32 * 3


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_uint32 * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", _Dim3),
        ("block", _Dim3),
        ("shared", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint32),
    )


class CudaError(Exception):
    """An error code that is not a fault."""


def cuda(name: str, *args) -> None:
    """Makes a CUDA call, and raises if it faults or fails."""
    code = getattr(runtime.library(), name)(*args)
    runtime.library().cudaGetLastError()
    runtime.raise_fault()
    if code:
        raise CudaError(code)


def query(name: str, *args) -> int:
    """Makes a CUDA call whose first argument receives an int."""
    result = ctypes.c_int()
    cuda(name, ctypes.byref(result), *args)
    return result.value


@functools.cache
def device(profile: str = "sm_90", **options) -> int:
    return runtime.add_device(PROFILES[profile], **options)


def register(tensor: torch.Tensor, writable: bool) -> None:
    runtime.register_buffer(tensor.data_ptr(), tensor.nbytes, runtime.current_device(), writable)


def _xyz(shape: int | tuple[int, ...]) -> tuple[int, ...]:
    return (shape, 1, 1) if isinstance(shape, int) else (*shape, 1, 1)[:3]


def _config(grid=1, block=32, cluster=None, shared=0, stream=0, dependent=False) -> _Config:
    attributes = [_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (dependent,))]
    if cluster is not None:
        attributes.append(_Attribute(_CLUSTER_DIMENSION, _xyz(cluster)))
    array = (_Attribute * len(attributes))(*attributes)
    return _Config(_xyz(grid), _xyz(block), shared, stream, array, len(array))


class Kernel:
    def __init__(self, body: str, architecture: int = 90, directives: str = ""):
        ptx = _TEMPLATE.format(body=body, directives=directives)
        self.handle = ctypes.c_void_p(runtime.library().simulator_register_ptx(ptx.encode(), architecture, b"selftest"))

    def launch(self, a: int = 0, b: int = 0, **config) -> runtime.Launch:
        """Launches on raw addresses, with whatever buffers are registered."""
        values = (ctypes.c_uint64(a), ctypes.c_uint64(b))
        args = (ctypes.c_void_p * 2)(*map(ctypes.addressof, values))
        cuda("cudaLaunchKernelExC", ctypes.byref(_config(**config)), self.handle, args)
        (record,) = runtime.take_launches()
        return record

    def __call__(self, a: torch.Tensor, b: torch.Tensor, **config) -> runtime.Launch:
        """Launches with `a` read-only, `b` writable, and no other buffer."""
        runtime.forget_buffers()
        register(a, writable=False)
        register(b, writable=True)
        return self.launch(a.data_ptr(), b.data_ptr(), **config)

    def allow_shared(self, nbytes: int) -> None:
        cuda("cudaFuncSetAttribute", self.handle, _MAX_DYNAMIC_SHARED, nbytes)

    def blocks_per_sm(self, threads: int, shared: int = 0) -> int:
        return query("cudaOccupancyMaxActiveBlocksPerMultiprocessor", self.handle, threads, ctypes.c_size_t(shared))

    def active_clusters(self, **config) -> int:
        return query("cudaOccupancyMaxActiveClusters", self.handle, ctypes.byref(_config(**config)))


def run(body: str, words: int = 1024, **config) -> tuple[torch.Tensor, runtime.Launch]:
    """Runs `body` with a = 0, 1, 2, ... and b = zeros, in int32, and returns b and the launch."""
    a, b = torch.arange(words, dtype=torch.int32), torch.zeros(words, dtype=torch.int32)
    return b, Kernel(body)(a, b, **{"shared": 4096, **config})
