"""Which GPUs to compile for. An architecture is a compute capability, as 90 for 9.0."""

import os
import re
import sys

from . import driver
from .errors import BuildError
from .toolkit import Toolkit

DEFAULT_ARCHITECTURES = (75, 80, 90, 100, 120)

# The source differs only between these three; ptxas makes each later card's code from the nearest below it.
PTX_TARGETS = (75, 80, 90)
_FIRST_WITH_FP8, _FIRST_WITH_FP4 = 89, 100

_FAMILIES = {
    "maxwell": [50, 52],
    "pascal": [60, 61],
    "volta": [70],
    "turing": [75],
    "ampere": [80, 86],
    "ada": [89],
    "hopper": [90],
    "blackwell": [100, 120],
}


def _spell(architectures: list[int]) -> str:
    return ";".join(f"{number // 10}.{number % 10}" for number in architectures)


def parse_architectures(text: str, toolkit: Toolkit) -> list[int]:
    """Reads a TORCH_CUDA_ARCH_LIST. PTX is always included, so `+PTX` changes nothing."""
    usable = sorted(number for number in toolkit.architectures if number >= PTX_TARGETS[0])
    cure = f"Use a list such as '8.0;9.0', from {_spell(usable)} with this nvcc, or unset it."
    asked: set[int] = set()
    for word in re.findall(r"[^;,\s]+", text):
        name = word.lower().removesuffix("+ptx")
        if number := re.fullmatch(r"(\d+)\.(\d)[af]?", name):
            asked.add(10 * int(number[1]) + int(number[2]))
        elif name in _FAMILIES:
            asked.update(_FAMILIES[name])
        else:
            raise BuildError(f"TORCH_CUDA_ARCH_LIST has '{word}', which is not an architecture. {cure}")

    # Container images often list older cards as well, which is no reason to fail.
    chosen = sorted(number for number in asked if number >= PTX_TARGETS[0])
    if not chosen:
        raise BuildError(f"TORCH_CUDA_ARCH_LIST is '{text}', but the kernels need 7.5 or later. {cure}")
    if unknown := [number for number in chosen if number not in usable]:
        raise BuildError(f"TORCH_CUDA_ARCH_LIST has {_spell(unknown)}, which {toolkit.nvcc} does not know. {cure}")
    if too_old := sorted(asked.difference(chosen)):
        print(f"fused_norm: no kernels for {_spell(too_old)}; they need 7.5 or later", file=sys.stderr)
    return chosen


def _ptx_target(architecture: int, targets: tuple[int, ...] = PTX_TARGETS) -> int:
    return max(target for target in targets if target <= architecture)


def choose_architectures(toolkit: Toolkit) -> list[int]:
    """The user's list, else the visible GPUs, else the default set."""
    if listed := os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip():
        return parse_architectures(listed, toolkit)
    visible = {number for number in driver.visible_architectures() if number >= PTX_TARGETS[0]}
    if visible:  # the driver compiles the PTX for a card that is newer than nvcc
        return sorted({number if number in toolkit.architectures else _ptx_target(number) for number in visible})
    return [number for number in DEFAULT_ARCHITECTURES if number in toolkit.architectures]


def gencode_flags(architectures: list[int], *, fp8: bool = False, fp4: bool = False) -> list[str]:
    """With `fp8`, sm_89 gets code of its own, since the sm_80 code that it would run converts in software.

    With `fp4`, sm_100 and later get the code of their family, such as sm_100f, which alone has that conversion. It
    also runs on the family's later cards, such as sm_103, and the PTX of compute_90 still serves every other.
    """
    targets: tuple[int, ...] = PTX_TARGETS
    if fp8 and any(80 <= number <= _FIRST_WITH_FP8 for number in architectures):
        architectures, targets = sorted({*architectures, _FIRST_WITH_FP8}), (*targets, _FIRST_WITH_FP8)
    families = [number for number in architectures if fp4 and number >= _FIRST_WITH_FP4]
    flags = []
    # The PTX of each usual target is kept, so that every file serves the same cards.
    for target in sorted({_ptx_target(number, among) for number in architectures for among in (targets, PTX_TARGETS)}):
        codes = [f"sm_{n}" for n in architectures if _ptx_target(n, targets) == target and n not in families]
        flags.append(f"-gencode=arch=compute_{target},code=[{','.join([*codes, f'compute_{target}'])}]")
    return flags + [f"-gencode=arch=compute_{number}f,code=sm_{number}f" for number in families]
