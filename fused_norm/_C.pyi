"""The compiled module. It checks every tensor it is given, and writes nothing if it refuses one."""

from ._core.call import Results, Settings, Tensors

MAX_WIDTH: int

class Refusal(ValueError):
    """The call is wrong, or has a dtype, width or layout that the kernels do not take."""

def forward(tensors: Tensors, results: Results, settings: Settings, stream: int, /) -> None:
    """Reads `tensors` and writes `results`, named as in `_core/call.py`. A dtype there is replaced by a new tensor."""

def backward(tensors: Tensors, results: Results, settings: Settings, stream: int, /) -> None:
    """As `forward`. On a GPU, `tensors` may also hold "rebuild_failed", one pinned int32: see csrc/args.h."""

def can_rebuild(tensors: Tensors, settings: Settings, /) -> bool:
    """Whether backward can rebuild its source from "output", given the values of "weight" and "bias" on the CPU."""

def survey(tensors: Tensors, probes: tuple, plain_types: tuple[type, ...], /) -> int:
    """See csrc/binding/survey.h."""

def cpu_instruction_set() -> str: ...
def cpu_instruction_sets() -> list[str]:
    """Those that this machine can run, from the baseline to the best. The best is in use until another is set."""

def set_cpu_instruction_set(name: str, /) -> None: ...
def cuda_build() -> str: ...
def cuda_unavailable_reason(device: int, /) -> str: ...
def get_tuning() -> dict[str, int]: ...
def set_tuning(name: str, value: int, /) -> None: ...
