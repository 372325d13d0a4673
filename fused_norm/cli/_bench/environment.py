"""The machine and the versions that a run's figures belong to."""

import contextlib
import datetime
import importlib.metadata
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from ... import __version__
from ..._core import devices
from .. import _machine
from .libraries import LIBRARIES
from .measure import Record


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.processor() or platform.machine()


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def describe(device: torch.device, peers: Sequence[str]) -> Record:
    threads = torch.get_num_threads()
    processor = f"{_processor()}, {threads} thread{'s' * (threads > 1)}"
    versions = {"fused_norm": __version__, "torch": str(torch.__version__), "Python": platform.python_version()}
    if device.type == "cuda":
        versions |= {"CUDA": str(torch.version.cuda or torch.version.hip), "triton": _version("triton")}
    versions |= {name: _version(LIBRARIES[name].distribution) for name in peers if name in LIBRARIES}
    return {
        "device": f"GPU: {_machine.describe_device(device)}" if device.type == "cuda" else f"CPU: {processor}",
        "processor": processor,
        "load_per_core": os.getloadavg()[0] / (os.cpu_count() or 1),
        "backend": _machine.describe_backend(device),
        "cuda_build": devices.extension and devices.extension.cuda_build(),
        "versions": versions,
        "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
    }


def summary(machine: Record) -> list[str]:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    lines = [f"{machine['device']}; ours runs on: {machine['backend']}", versions]
    if machine["load_per_core"] > 1:  # a thread that waits for a core can make a call a thousand times as long
        lines.append(f"The machine is busy (load {machine['load_per_core']:.1f} a core), so timings may be far off.")
    return lines
