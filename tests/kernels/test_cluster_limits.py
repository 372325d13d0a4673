"""Wide rows on a part of a card that has no room for their cluster: a MIG partition, or a green context."""

import pytest
from backends import Backend
from cases import assert_same_results, make_case
from simulator import ClusterLimit, runtime, simulate

SIMULATED = Backend("cuda", "cpu")
WIDE = 32768

each_refusal = pytest.mark.parametrize("is_error", [False, True], ids=["a count of 0", "an error"])


def run(gpu, case):
    """The results, and for each launch of forward and backward whether it had clusters."""
    gpu.launches.clear()
    results = case.check()
    return results, [launch.cluster[1] > 1 for launch in gpu.launches if "finalize" not in launch.kernel]


@each_refusal
@pytest.mark.parametrize("persistent", [False, True])
def test_a_small_partition_takes_two_launches_and_gives_the_same_bits(is_error, persistent):
    case = make_case(SIMULATED, "layer", (2, WIDE), persistent=persistent)
    with simulate("sm_90", sm_count=16) as gpu:
        expected, clusters = run(gpu, case)
        assert clusters == [True] * 2
    sizes = [launch.cluster[1] for launch in gpu.launches[:2]]
    with simulate("sm_90", sm_count=16, cluster_limit=ClusterLimit(max(sizes), is_error)) as gpu:
        assert run(gpu, case)[1] == [True] * 2
    runtime.library().cudaGetLastError()
    with simulate("sm_90", sm_count=16, cluster_limit=ClusterLimit(min(sizes) - 1, is_error)) as gpu:
        results, clusters = run(gpu, case)
        assert clusters == [False] * 4
        assert runtime.library().cudaGetLastError() == 0
    assert_same_results(results, expected, ("output", "grad_input"))


@each_refusal
def test_each_stream_gets_the_answer_of_its_own_context(is_error):
    case, green = make_case(SIMULATED, "rms", (1, WIDE)), runtime.add_green_stream(8, ClusterLimit(1, is_error))
    with simulate("sm_90") as gpu:
        expected, _ = run(gpu, case)
        for gpu.stream, wanted in [(green, [False] * 4), (0, [True] * 2)]:  # neither answer is kept for the other
            results, clusters = run(gpu, case)
            assert clusters == wanted
            assert_same_results(results, expected, ("output", "grad_input"))


def test_a_loop_of_clusters_is_sized_to_its_green_context():
    case = make_case(SIMULATED, "rms", (8, WIDE), persistent=True)

    def grids(sm_count, stream):
        with simulate("sm_90", sm_count) as gpu:
            gpu.stream = stream
            assert run(gpu, case)[1] == [True] * 2
        return [launch.grid for launch in gpu.launches]

    assert grids(132, runtime.add_green_stream(2)) == grids(2, 0) != grids(132, 0)
