"""The machine code that ptxas made of the kernels, which the simulator cannot see."""

from .listing import Instruction, cuobjdump, disassemble
from .timing import COPY_RATE, cycles, latency
from .walker import UnknownBranch, count_instructions, walk

__all__ = [
    "COPY_RATE",
    "Instruction",
    "UnknownBranch",
    "count_instructions",
    "cuobjdump",
    "cycles",
    "disassemble",
    "latency",
    "walk",
]
