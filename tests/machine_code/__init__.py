"""The machine code that ptxas made of the kernels, which the simulator cannot see."""

from .listing import Instruction, cuobjdump, disassemble
from .walker import UnknownBranch, count_instructions, walk

__all__ = ["Instruction", "UnknownBranch", "count_instructions", "cuobjdump", "disassemble", "walk"]
