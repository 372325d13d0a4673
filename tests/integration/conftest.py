import copy
import functools

import pytest
import torch
from backends import running_on
from stack_cases import Block


@functools.cache
def _block():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Block()


@pytest.fixture
def block():
    return copy.deepcopy(_block())


@pytest.fixture
def on_the_cpu_kernels():
    with running_on("cpu"):
        yield
