"""Reads the SASS of the simulator's module, which is linked from the same objects as the real one."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import simulator

_INSTRUCTION = re.compile(
    r"/\*([0-9a-f]{4,})\*/\s+(?:@(\S+) )?([A-Z][\w.]*) *(.*?) *;(?: */\* \w+ \*/\s+/\* (\w+) \*/)?"
)
_INSTRUCTION_BYTES = 16


class Instruction(NamedTuple):
    index: int  # in its kernel
    guard: str  # such as "!P0", or empty
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    control: int = 0  # the bits in which ptxas schedules it; see timing.py

    @property
    def target(self) -> int:
        """The index that a branch or a call goes to."""
        return int(self.operands[-1], 16) // _INSTRUCTION_BYTES

    def __str__(self) -> str:
        text = f"{'.'.join((self.opcode, *self.modifiers))} {', '.join(self.operands)}"
        return f"{self.index * _INSTRUCTION_BYTES:#x}: {f'@{self.guard} ' if self.guard else ''}{text}"


def cuobjdump(architecture: str, *options: str) -> str:
    folders = [*(str(Path(entry, "nvidia/cu13/bin")) for entry in sys.path), *os.get_exec_path()]
    path = os.pathsep.join(folders)
    program = shutil.which("cuobjdump", path=path)
    assert program, "needs cuobjdump and nvdisasm, which the `test` extra installs"
    command = [program, *options, "-arch", architecture, str(simulator.module_path())]
    return subprocess.run(command, env={**os.environ, "PATH": path}, capture_output=True, text=True, check=True).stdout


def parse(text: str) -> list[Instruction]:
    """One kernel's listing."""
    code = []
    for address, guard, name, operands, high_word in _INSTRUCTION.findall(text.replace(".reuse", "")):
        opcode, *modifiers = name.split(".")
        index = int(address, 16) // _INSTRUCTION_BYTES
        operands, control = tuple(re.findall(r"[^,\s]+", operands)), int(high_word or "0", 16) >> 41
        code.append(Instruction(index, guard, opcode, tuple(modifiers), operands, control))
    return code


@functools.cache
def disassemble(architecture: str, symbol: str | None = None) -> dict[str, list[Instruction]]:
    """Each kernel's instructions, by mangled name. Asking for one `symbol` is much quicker than for all."""
    listing = cuobjdump(architecture, "-sass", *(("-fun", symbol) if symbol else ()))
    return {text.split()[0]: parse(text) for text in listing.split("Function : ")[1:]}
