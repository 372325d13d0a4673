"""The cards that the simulator can pretend to be."""

from dataclasses import dataclass
from typing import NamedTuple

KIB = 1024


@dataclass(frozen=True)
class Profile:
    """One card. All but `sm_count` follows from its compute capability."""

    capability: int
    sm_count: int
    shared_per_block: int  # with the opt-in of cudaFuncSetAttribute
    shared_per_sm: int
    threads_per_sm: int
    blocks_per_sm: int
    shared_reserved: int = KIB  # what the driver takes from the SM for each block
    shared_granularity: int = 128


class ClusterLimit(NamedTuple):
    """The largest cluster that a part of a card holds, such as a MIG partition or a green context."""

    blocks: int
    is_error: bool = False  # whether the count of larger ones is cudaErrorInvalidClusterSize, and not 0


WHOLE_CARD = ClusterLimit(8)

PROFILES: dict[str, Profile] = {
    "sm_75": Profile(75, 40, 64 * KIB, 64 * KIB, 1024, 16, shared_reserved=0, shared_granularity=256),  # T4
    "sm_80": Profile(80, 108, 163 * KIB, 164 * KIB, 2048, 32),  # A100
    "sm_86": Profile(86, 82, 99 * KIB, 100 * KIB, 1536, 16),  # RTX 3090
    "sm_89": Profile(89, 128, 99 * KIB, 100 * KIB, 1536, 24),  # RTX 4090
    "sm_90": Profile(90, 132, 227 * KIB, 228 * KIB, 2048, 32),  # H100
    "sm_100": Profile(100, 148, 227 * KIB, 228 * KIB, 2048, 32),  # B200
    "sm_120": Profile(120, 170, 99 * KIB, 100 * KIB, 1536, 24),  # RTX 5090
}
