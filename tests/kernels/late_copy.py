"""A Triton kernel that lets the next kernel start at once, and only later writes what that kernel reads."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, globaltimer


@triton.jit
def _late_copy(target, source, SIZE: tl.constexpr):
    gdc_launch_dependents()
    start = globaltimer()
    now = start
    while now - start < 200_000:  # nanoseconds: far longer than a small norm takes
        now = globaltimer()
    offsets = tl.arange(0, SIZE)
    tl.store(target + offsets, tl.load(source + offsets))


def late_copy(target, source):
    """The size must be a power of two."""
    _late_copy[(1,)](target, source, source.numel())
