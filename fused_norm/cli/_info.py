"""`fused-norm info`."""

import argparse
import platform
from typing import Any

import torch

from .. import __version__
from .._core import devices
from . import _machine


def add_parser(commands: Any) -> argparse.ArgumentParser:
    return commands.add_parser("info", help="say what was built, what will run, and why")


def run(arguments: argparse.Namespace) -> int:
    module = devices.extension
    lines = {
        "fused_norm": __version__,
        "torch": f"{torch.__version__}, Python {platform.python_version()}",
        "compiled module": "missing" if module is None else str(module.__file__),
        "CUDA kernels": (module and module.cuda_build()) or "not built",
    }
    if not torch.cuda.is_available():
        lines["GPU"] = "none that torch can use" if torch.version.cuda else "none: this build of torch has no CUDA"
    for device in _machine.all_devices():
        lines[_machine.describe_device(device)] = _machine.describe_backend(device)
    width = max(map(len, lines))
    for name, value in lines.items():
        print(f"{name:<{width}}  {value}")
    return 0
