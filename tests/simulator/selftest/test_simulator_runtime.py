"""Devices, launch limits, launch records and counters."""

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from simulator import runtime
from simulator.profiles import KIB, PROFILES, ClusterLimit

from . import harness
from .harness import CudaError, Kernel, cuda, device, query, run

SM_COUNT, MAJOR, MINOR, SHARED_PER_SM, SHARED_OPT_IN, CLUSTER_LAUNCH = 16, 75, 76, 81, 97, 120  # cudaDeviceAttr


@pytest.mark.parametrize("name", PROFILES)
def test_device_attributes(name):
    def attribute(which):
        return query("cudaDeviceGetAttribute", which, device(name))

    profile = PROFILES[name]
    assert f"sm_{attribute(MAJOR)}{attribute(MINOR)}" == name
    assert attribute(SM_COUNT) == profile.sm_count
    assert (attribute(SHARED_OPT_IN), attribute(SHARED_PER_SM)) == (profile.shared_per_block, profile.shared_per_sm)
    assert attribute(CLUSTER_LAUNCH) == (name in ("sm_90", "sm_100", "sm_120"))


@pytest.mark.parametrize("name", PROFILES)
def test_shared_memory_above_48_kib_needs_the_attribute(name):
    runtime.set_device(device(name))
    kernel, limit = Kernel("", architecture=75), PROFILES[name].shared_per_block
    assert kernel.launch(shared=48 * KIB).shared_bytes == 48 * KIB
    with pytest.raises(runtime.Fault, match="cudaFuncAttributeMaxDynamicSharedMemorySize"):
        kernel.launch(shared=48 * KIB + 1)
    with pytest.raises(runtime.Fault, match="too much shared memory"):
        kernel.allow_shared(limit + 1)
    kernel.allow_shared(limit)
    assert kernel.launch(shared=limit).blocks_per_sm == 1


def test_the_attribute_holds_for_one_device():
    kernel = Kernel("")
    kernel.allow_shared(64 * KIB)
    runtime.set_device(device(sm_count=2))
    with pytest.raises(runtime.Fault, match="cudaFuncAttributeMaxDynamicSharedMemorySize"):
        kernel.launch(shared=64 * KIB)


@pytest.mark.parametrize(
    ("name", "threads", "shared", "blocks"),
    [
        ("sm_75", 32, 0, 16),
        ("sm_75", 512, 0, 2),
        ("sm_75", 32, 32 * KIB, 2),
        ("sm_86", 512, 0, 3),
        ("sm_86", 32, 25 * KIB, 3),  # not 4: each block also takes the reserved KiB
        ("sm_90", 32, 0, 32),
        ("sm_90", 257, 0, 7),
        ("sm_90", 32, 49 * KIB, 0),
    ],
)
def test_occupancy(name, threads, shared, blocks):
    runtime.set_device(device(name))
    assert Kernel("", architecture=75).blocks_per_sm(threads, shared) == blocks


@pytest.mark.parametrize(("sm_count", "clusters"), [(132, 33), (2, 1)])
def test_cluster_occupancy(sm_count, clusters):
    runtime.set_device(device(sm_count=sm_count))
    assert Kernel("").active_clusters(grid=(1, 8), cluster=(1, 8), block=1024) == clusters


@pytest.mark.parametrize("is_error", [False, True])
@pytest.mark.parametrize("part", ["partition", "green context"])
def test_a_part_of_a_card_refuses_a_large_cluster(part, is_error):
    kernel, limit, stream = Kernel(""), ClusterLimit(4, is_error), 0
    if part == "partition":
        runtime.set_device(device(sm_count=16, cluster_limit=limit))
    else:
        stream = runtime.add_green_stream(16, limit)
        assert kernel.active_clusters(grid=5, cluster=5, block=1024) == 132 * 2 // 5  # with no stream, the whole card
    fits, too_large = ({"grid": size, "cluster": size, "block": 1024, "stream": stream} for size in (4, 5))
    assert kernel.active_clusters(**fits) == 16 * 2 // 4 and kernel.launch(**fits).cluster == (4, 1, 1)
    if is_error:
        with pytest.raises(CudaError, match=str(harness.INVALID_CLUSTER_SIZE)):
            kernel.active_clusters(**too_large)
    else:
        assert kernel.active_clusters(**too_large) == 0
    with pytest.raises(runtime.Fault, match="no room for a cluster of 5"):
        kernel.launch(**too_large)


@pytest.mark.parametrize(
    ("name", "architecture", "config", "message"),
    [
        ("sm_90", 90, {"grid": 0}, "empty grid"),
        ("sm_90", 90, {"grid": (1, 65536)}, "grid is too large"),
        ("sm_90", 90, {"block": (64, 17)}, "block is too large"),
        ("sm_90", 90, {"grid": (1, 9), "cluster": (1, 9)}, "cluster is too large"),
        ("sm_90", 90, {"grid": (1, 4), "cluster": (1, 3)}, "does not divide"),
        ("sm_86", 80, {"grid": 2, "cluster": 2}, "capability 90"),
        ("sm_90", 80, {"grid": 2, "cluster": 2}, "compute_90"),
    ],
)
def test_launch_beyond_the_limits(name, architecture, config, message):
    runtime.set_device(device(name))
    with pytest.raises(runtime.Fault, match=message):
        Kernel("", architecture).launch(**config)


def test_launch_bounds():
    kernel = Kernel("", directives=".maxntid 128, 1, 1")
    assert kernel.launch(block=(16, 8)).block == (16, 8, 1)
    with pytest.raises(runtime.Fault, match="block is too large"):
        kernel.launch(block=129)


@pytest.mark.parametrize(("name", "options"), [("sm_86", {}), ("sm_90", {"max_ptx": 80})])
def test_no_usable_image_is_an_error_and_not_a_fault(name, options):
    runtime.set_device(device(name, **options))
    with pytest.raises(CudaError, match=str(harness.NO_KERNEL_IMAGE)):
        Kernel("", architecture=90).launch()


def test_old_driver():
    runtime.set_driver_too_old(True)
    assert query("cudaDriverGetVersion") < query("cudaRuntimeGetVersion")
    with pytest.raises(CudaError, match=str(harness.INSUFFICIENT_DRIVER)):
        cuda("cudaSetDevice", device())
    runtime.set_driver_too_old(False)
    assert query("cudaDriverGetVersion") == query("cudaRuntimeGetVersion")
    assert query("cudaGetDevice") == device()


def test_last_error_is_returned_once():
    lib = runtime.library()
    assert lib.cudaSetDevice(-1) == harness.INVALID_DEVICE
    assert [lib.cudaGetLastError(), lib.cudaGetLastError()] == [harness.INVALID_DEVICE, 0]


def test_each_thread_has_its_own_device():
    mine, theirs = device(sm_count=2), device(sm_count=3)
    runtime.set_device(mine)

    def elsewhere():
        first = runtime.current_device()
        cuda("cudaSetDevice", theirs)
        return first, Kernel("").launch().device

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(elsewhere).result() == (0, theirs)
    assert runtime.current_device() == query("cudaGetDevice") == mine


def test_launch_record():
    launch = Kernel("griddepcontrol.wait;").launch(
        grid=(3, 4), block=(8, 5), cluster=(1, 2), shared=100, stream=2**40, dependent=True
    )
    assert (launch.grid, launch.block, launch.cluster) == ((3, 4, 1), (8, 5, 1), (1, 2, 1))
    assert (launch.shared_bytes, launch.device, launch.stream, launch.dependent) == (100, device(), 2**40, True)
    assert launch.thread_instructions == 12 * 40 * (harness.TEMPLATE_INSTRUCTIONS + 1)
    assert launch.symbol in runtime.kernel_symbols()


@pytest.mark.parametrize(("stride", "sectors", "conflicts"), [(1, 4, 0), (2, 8, 1), (3, 12, 0), (32, 32, 31)])
def test_traffic(stride, sectors, conflicts):
    _, launch = run(
        f"""mad.wide.u32 %d1, %t, {4 * stride}, %a; mad.lo.u32 %r1, %t, {4 * stride}, %smem; prefetch.global.L2 [%d1];
        ld.global.u32 %r2, [%d1]; st.shared.u32 [%r1], %r2; st.global.u32 [%b4], %r2;"""
    )
    assert (launch.bytes_read, launch.sectors_read, launch.bank_conflicts) == (128, sectors, conflicts)
    assert (launch.bytes_written, launch.sectors_written) == (128, 4)


def test_lanes_that_repeat_a_sector_count_it_once():
    _, launch = run("and.b32 %r1, %t, 1; mad.wide.u32 %d1, %r1, 64, %a; ld.global.u32 %r2, [%d1];")
    assert (launch.bytes_read, launch.sectors_read) == (128, 2)


def test_barriers_count_once_per_block_or_cluster():
    body = "bar.sync 0; bar.warp.sync -1; bar.sync 0; barrier.cluster.arrive; barrier.cluster.wait;"
    launch = Kernel(body).launch(grid=4, cluster=2, block=96)
    assert launch.barriers == 4 * 2 + 2
    assert launch.thread_instructions == 4 * 96 * (harness.TEMPLATE_INSTRUCTIONS + 5)


@pytest.mark.parametrize(("between", "copies"), [("", 2), ("cp.async.wait_all;", 1)])
def test_widest_in_flight(between, copies):
    copy = "cp.async.cg.shared.global [%s16+{}], [%a16], 16; bar.sync 0;"
    body = copy.format(0) + between + "bar.sync 0;" + copy.format(1024) + "cp.async.wait_all;"
    _, launch = run(body, grid=2, block=64)
    assert launch.widest_in_flight == copies * 64 * 16


def test_last_blocks_of_a_huge_buffer():
    blocks, row_bytes = 2**21 + 1, 4096
    with mmap.mmap(-1, blocks * row_bytes, flags=mmap.MAP_PRIVATE | 0x4000) as memory:  # MAP_NORESERVE
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        runtime.register_buffer(address, len(memory), device(), True)
        runtime.run_only_last_blocks(2)
        kernel = Kernel(f"mad.wide.u32 %d1, %ctaid.x, {row_bytes}, %b4; st.global.u32 [%d1], %ctaid.x;")
        assert kernel.launch(b=address, grid=blocks).bytes_written == 2 * 128
        rows = torch.frombuffer(bytearray(memory[-3 * row_bytes :]), dtype=torch.int32).view(3, -1)
    assert rows[:, 0].tolist() == [0, blocks - 2, blocks - 1]


@pytest.mark.parametrize(("between", "widest"), [("", 1024), ("ld.global.v4.u32 {%r1, %r2, %r3, %r4}, [%a16];", 512)])
def test_widest_prefetched(between, widest):
    prefetch = "prefetch.global.L2 [%a16+{}];"
    _, launch = run(prefetch.format(0) + between + prefetch.format(512), grid=2, block=32)
    assert launch.widest_prefetched == widest
