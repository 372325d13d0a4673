"""DDP, FSDP2 and DTensor on two gloo ranks. The cases are in rank_cases.py, and share one start of the ranks."""

import json
import os
import subprocess
import sys

import pytest
import torch
from backends import running_on
from stack_cases import LOOPBACK

if not torch.distributed.is_available():
    pytest.skip("this torch has no torch.distributed", allow_module_level=True)
pytest.importorskip("numpy")  # which torch's CommDebugMode imports

import rank_cases


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with running_on("cuda"):  # builds the simulator, which the ranks would otherwise race to do
        pass
    environment = {**os.environ, **LOOPBACK, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([sys.executable, rank_cases.__file__, rank, folder], env=environment) for rank in "01"]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", [case.__name__ for case in rank_cases.CASES])
def test_two_ranks_match_one_process(outcomes, case):
    for outcome in (of_rank[case] for of_rank in outcomes):
        if outcome.startswith("skipped"):
            pytest.skip(outcome)
        assert outcome == "passed", outcome
