"""The devices of this machine, and what runs on them."""

import argparse

import torch

from .._core import devices


def all_devices() -> list[torch.device]:
    """The best first."""
    return [*(torch.device("cuda", index) for index in range(torch.cuda.device_count())), torch.device("cpu")]


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cuda:1 or cpu (default: the first GPU, else the CPU)")


def chosen_device(name: str | None) -> torch.device:
    if name is None:
        return all_devices()[0]
    by_name = {str(device): device for device in all_devices()}
    if (device := by_name.get("cuda:0" if name == "cuda" else name)) is None:
        raise ValueError(f"there is no device {name}; this machine has {', '.join(by_name)}")
    return device


def describe_device(device: torch.device) -> str:
    if device.type != "cuda":
        return str(device)
    major, minor = torch.cuda.get_device_capability(device)
    return f"{device} ({torch.cuda.get_device_name(device)}, sm_{major}{minor})"


def describe_backend(device: torch.device) -> str:
    """What runs on `device`, and why if it is the reference."""
    if devices.backend_setting() == "reference":
        return "reference, because FUSED_NORM_BACKEND=reference"
    if not devices.has_kernels(device):
        return "reference, because the kernels are for CPUs and NVIDIA GPUs"
    if cause := devices.unavailable_reason(device):
        return f"{'nothing' if devices.backend_setting() == 'native' else 'reference'}, because {cause}"
    assert devices.extension is not None
    return "CUDA kernels" if device.type == "cuda" else f"CPU kernels ({devices.extension.cpu_instruction_set()})"
