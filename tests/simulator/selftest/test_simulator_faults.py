"""Each planted fault is reported, and its corrected twin runs and gives the right answer."""

from dataclasses import dataclass, field

import pytest
import torch

from simulator import runtime

from .harness import Kernel, device, register, run


@dataclass
class Planted:
    body: str  # with a HOLE
    wrong: str
    right: str
    message: str
    result: list[int]  # the start of b, from the corrected twin
    config: dict = field(default_factory=dict)


def swapped(count, bit):
    return [i ^ bit for i in range(count)]


def read_neighbour(bit):
    """Copies the shared word of thread t ^ bit to b."""
    return f"xor.b32 %r1, %t, {bit}; mad.lo.u32 %r1, %r1, 4, %smem; ld.shared.u32 %r2, [%r1]; st.global.u32 [%b4], %r2;"


def exchange(bit):
    return "st.shared.u32 [%s4], %t; HOLE" + read_neighbour(bit)


SYNC, WARP_SYNC = "bar.sync 0;", "bar.warp.sync -1;"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
COPY = "cp.async.ca.shared.global [%s4], [%a4], 4; cp.async.commit_group;"
WAIT = "cp.async.wait_group 0;"
HALF_MASK = "and.b32 %r3, %t, 16; shl.b32 %r3, 0xffff, %r3;"
TWO_WARPS = {"block": 64}
PAIR = {"grid": (1, 2), "cluster": (1, 2), "block": 1}
SHARED_RACE, GLOBAL_RACE = "shared-memory race", "global-memory race"
IOTA = list(range(32))

# Each block of a pair reads the rank that the other wrote to its own shared memory.
PEER = "xor.b32 %r1, %cluster_ctarank, 1; mapa.shared::cluster.u32 %r2, %smem, %r1;"
OUTPUT = "mad.wide.u32 %d1, %ctaid.y, 4, %b; st.global.u32 [%d1], %r3;"
PULL = PEER + "st.shared.u32 [%smem], %cluster_ctarank; {before} ld.shared::cluster.u32 %r3, [%r2]; {after}" + OUTPUT

# Each sends its rank to the other. The send comes first, so block 1 gets its bytes before it expects them.
PUSH = (
    PEER
    + """{early} mbarrier.init.shared::cta.b64 [%smem+8], 1; fence.mbarrier_init.release.cluster; {start}
    st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%r2], %cluster_ctarank, [%r2+8];
    mbarrier.arrive.expect_tx.shared::cta.b64 _, [%smem+8], {expected}; {wait} {read} {end}"""
    + OUTPUT
)
MBARRIER_WAIT = "SPIN: mbarrier.try_wait.parity.shared::cta.b64 %p1, [%smem+8], 0; @!%p1 bra SPIN;"
READ = "ld.shared.u32 %r3, [%smem];"


def push(**changes):
    return PUSH.format(
        **{"early": "", "start": CLUSTER_SYNC, "expected": 4, "wait": MBARRIER_WAIT, "read": READ, "end": CLUSTER_SYNC}
        | changes
    )


PLANTED = {
    "store past the end": Planted("st.global.u32 [%b4+HOLE], %t;", "3972", "0", "out-of-bounds global write", IOTA),
    "load before the start": Planted(
        "ld.global.u32 %r1, [%a4+HOLE]; st.global.u32 [%b4], %r1;", "-4", "0", "out-of-bounds global read", IOTA
    ),
    "prefetch past the end": Planted(
        "prefetch.global.L2 [%a+HOLE]; st.global.u32 [%b4], %t;", "4096", "4095", "out-of-bounds global", IOTA
    ),
    "write to an input": Planted("st.global.u32 [HOLE], %t;", "%a4", "%b4", "read-only", IOTA),
    "misaligned vector": Planted(
        "ld.global.v2.u32 {%r1, %r2}, [%a+HOLE]; st.global.u32 [%b4], %r2;", "4", "8", "misaligned", [3] * 32
    ),
    "shared past the end": Planted(
        "st.shared.u32 [%s4+HOLE], %t; st.global.u32 [%b4], %t;", "3972", "3968", "out-of-bounds shared", IOTA
    ),
    "unwritten shared": Planted("HOLE" + read_neighbour(0), "", "st.shared.u32 [%s4], %t;", "unwritten", IOTA),
    "half-written shared word": Planted(
        "st.shared.HOLE [%s4], %t;" + read_neighbour(0), "u16", "u32", "unwritten", IOTA
    ),
    "no barrier between warps": Planted(
        "st.shared.u32 [%s4], %t;" + SYNC + exchange(32), WARP_SYNC, SYNC, SHARED_RACE, swapped(64, 32), TWO_WARPS
    ),
    "no barrier between lanes": Planted(exchange(1), "", WARP_SYNC, SHARED_RACE, swapped(32, 1)),
    "a shuffle for a barrier": Planted(
        exchange(1), "shfl.sync.bfly.b32 %r4, %t, 1, 31, -1;", SYNC, SHARED_RACE, swapped(32, 1)
    ),
    "the wrong lanes sync": Planted(
        exchange(8),
        "and.b32 %r3, %t, 24; shl.b32 %r3, 0xff, %r3; bar.warp.sync %r3;",
        HALF_MASK + "bar.warp.sync %r3;",
        SHARED_RACE,
        swapped(32, 8),
    ),
    "lanes write one word": Planted(
        "st.shared.u32 [HOLE], %t; st.global.u32 [%b4], %t;", "%smem", "%s4", SHARED_RACE, IOTA
    ),
    # Warp 2 writes last and has synced with the latest reader, warp 1, so only an older read shows the race.
    "scratch reused under an older reader": Planted(
        """setp.eq.u32 %p1, %t, 64; setp.ge.u32 %p2, %t, 32; @%p1 st.shared.u32 [%smem], 7; bar.sync 0; bar.sync 0;
        ld.shared.u32 %r1, [%smem]; HOLE @%p1 st.shared.u32 [%smem], 8; st.global.u32 [%b4], %r1;""",
        "@%p2 bar.sync 1, 64;",
        SYNC,
        SHARED_RACE,
        [7] * 96,
        {"block": 96},
    ),
    "no wait for a copy": Planted(COPY + "HOLE" + read_neighbour(0), "", WAIT, "in flight", IOTA),
    "a wait for the wrong group": Planted(
        COPY + "cp.async.commit_group; cp.async.wait_group HOLE;" + read_neighbour(0), "2", "1", "in flight", IOTA
    ),
    "a copy never committed": Planted(
        "cp.async.ca.shared.global [%s4], [%a4], 4; HOLE" + read_neighbour(0),
        WAIT,
        "cp.async.wait_all;",
        "in flight",
        IOTA,
    ),
    "another lane's copy": Planted(
        COPY + "HOLE" + read_neighbour(1), SYNC + WAIT, WAIT + SYNC, SHARED_RACE, swapped(32, 1)
    ),
    # The twin also refills a slot right after reading it.
    "reuse under a copy": Planted(
        COPY + WAIT + read_neighbour(0) + COPY + "HOLE" + WAIT, "st.shared.u32 [%s4], 0;", "", "in flight", IOTA
    ),
    "exit under a copy": Planted(COPY + WAIT + read_neighbour(0) + COPY + "HOLE", "", WAIT, "exits with a cp", IOTA),
    "two blocks write one word": Planted(
        "mad.wide.u32 %d1, %ctaid.x, HOLE, %b4; st.global.u32 [%d1], %t;",
        "124",
        "128",
        GLOBAL_RACE,
        IOTA * 2,
        {"grid": 2},
    ),
    "a block overwrites what another read": Planted(
        """setp.eq.u32 %p1, %ctaid.x, 1; @!%p1 ld.global.u32 %r1, [%b4+HOLE];
        @%p1 ld.global.u32 %r1, [%b4]; @%p1 st.global.u32 [%b4], %t;""",
        "0",
        "128",
        GLOBAL_RACE,
        IOTA,
        {"grid": 2},
    ),
    "in place over another lane's input": Planted(
        "ld.global.u32 %r1, [%b4+HOLE]; add.u32 %r1, %r1, %t; st.global.u32 [%b4], %r1;", "4", "0", GLOBAL_RACE, IOTA
    ),
    "global exchange with no barrier": Planted(
        "st.global.u32 [%b4+1024], %t; HOLE ld.global.u32 %r1, [%b+1044]; st.global.u32 [%b4], %r1;",
        "",
        SYNC,
        GLOBAL_RACE,
        [5] * 64,
        TWO_WARPS,
    ),
    "a barrier that one warp misses": Planted(
        "shr.u32 %r1, %t, HOLE; bar.sync %r1; st.global.u32 [%b4], %t;", "5", "6", "deadlock", IOTA, TWO_WARPS
    ),
    "peer not started": Planted(
        PULL.format(before="HOLE", after=CLUSTER_SYNC), "", CLUSTER_SYNC, "may not have started", [1, 0], PAIR
    ),
    "peer exits early": Planted(
        PULL.format(before=CLUSTER_SYNC, after="HOLE"), "", CLUSTER_SYNC, "may exit|has exited", [1, 0], PAIR
    ),
    "send before the peer's init": Planted(
        push(early=CLUSTER_SYNC, start="HOLE"), "", CLUSTER_SYNC, "no mbarrier|race", [1, 0], PAIR
    ),
    "wrong byte count": Planted(push(expected="HOLE"), "8", "4", "deadlock", [1, 0], PAIR),
    "no mbarrier wait": Planted(push(wait="HOLE"), CLUSTER_SYNC, MBARRIER_WAIT, "in flight", [1, 0], PAIR),
    "sender exits early": Planted(push(end="HOLE"), "", CLUSTER_SYNC, "sender exits", [1, 0], PAIR),
    "exit under an st.async": Planted(
        push(wait="HOLE", read="mov.u32 %r3, 9;"), CLUSTER_SYNC, MBARRIER_WAIT, "exits with an st.async", [9, 9], PAIR
    ),
    "dependent launch with no wait": Planted(
        "HOLE st.global.u32 [%b4], %t;", "", "griddepcontrol.wait;", "no griddepcontrol.wait", IOTA, {"dependent": True}
    ),
    "load before the dependency wait": Planted(
        "HOLE griddepcontrol.wait; griddepcontrol.launch_dependents; st.global.u32 [%b4], %t;",
        "ld.global.u32 %r1, [%a4];",
        "prefetch.global.L2 [%a4];",
        "before griddepcontrol.wait",
        IOTA,
        {"dependent": True},
    ),
    "unknown instruction": Planted(
        "HOLE st.global.u32 [%b4], %t;", "sin.approx.f32 %r1, %t;", "", "unknown instr", IOTA
    ),
    "unknown modifier": Planted("add.HOLE.f32 %r1, %t, %t; st.global.u32 [%b4], %t;", "rz", "rn", "modifier .rz", IOTA),
}


@pytest.mark.parametrize("case", PLANTED.values(), ids=PLANTED)
def test_planted_fault_is_reported(case):
    with pytest.raises(runtime.Fault, match=case.message):
        run(case.body.replace("HOLE", case.wrong), **case.config)


@pytest.mark.parametrize("race_checks", [True, False])
@pytest.mark.parametrize("case", PLANTED.values(), ids=PLANTED)
def test_corrected_twin_passes(case, race_checks):
    runtime.set_race_checks(race_checks)
    b, _ = run(case.body.replace("HOLE", case.right), **case.config)
    assert b[: len(case.result)].tolist() == case.result


def test_race_checks_can_be_turned_off():
    runtime.set_race_checks(False)
    b, _ = run(exchange(1).replace("HOLE", ""))
    assert b[:32].tolist() == swapped(32, 1)


def test_a_fault_names_its_place_and_is_raised_once():
    with pytest.raises(runtime.Fault, match=r"block \(2,0,0\) warp 0, PTX line \d+ 'trap'\] in selftest"):
        run("setp.eq.u32 %p1, %ctaid.x, 2; @%p1 trap;", grid=3)
    runtime.raise_fault()
    assert runtime.take_launches() == []


def test_buffer_of_another_device():
    b = torch.zeros(32, dtype=torch.int32)
    runtime.register_buffer(b.data_ptr(), b.nbytes, device("sm_80"), True)
    with pytest.raises(runtime.Fault, match=f"device {device()} accesses a buffer on device {device('sm_80')}"):
        Kernel("st.global.u32 [%b4], %t;").launch(b=b.data_ptr())


def test_overlapping_buffers_are_writable_where_any_of_them_is():
    both = torch.arange(64, dtype=torch.int32)
    register(both[16:48], writable=True)
    register(both, writable=False)
    double = Kernel("ld.global.u32 %r1, [%b4]; add.u32 %r1, %r1, %r1; st.global.u32 [%b4], %r1;")
    double.launch(b=both[16:].data_ptr())
    assert both.tolist() == [2 * i if 16 <= i < 48 else i for i in range(64)]
    with pytest.raises(runtime.Fault, match="read-only"):
        double.launch(b=both[17:].data_ptr())


def test_a_warp_may_span_two_buffers_but_not_the_gap_between_them():
    b = torch.zeros(32, dtype=torch.int32)
    register(b[:16], writable=True)
    register(b[17:], writable=True)
    Kernel("setp.ne.u32 %p1, %t, 16; @%p1 st.global.u32 [%b4], 1;").launch(b=b.data_ptr())
    assert b.tolist() == [int(i != 16) for i in range(32)]
    with pytest.raises(runtime.Fault, match="out-of-bounds"):
        Kernel("st.global.u32 [%b4], 1;").launch(b=b.data_ptr())
