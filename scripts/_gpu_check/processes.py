"""Starts a step, and stops it with all that it started. One that lived on would disturb the benchmarks after it."""

import contextlib
import os
import shlex
import signal
import subprocess
from collections import defaultdict
from pathlib import Path

from .plan import ROOT, Step


def _descendant_groups(root: int) -> set[int]:
    """A launcher, such as compute-sanitizer, may give its target a process group of its own."""
    children = defaultdict(list)
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            _state, parent, group, *_ = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            children[int(parent)].append((int(folder.name), int(group)))
    found = list(children[root])
    for pid, _ in found:  # the list grows by each one's children
        found += children[pid]
    return {group for _, group in found}


def _let_children_be_interrupted() -> None:
    """A shell's background job ignores SIGINT. Its children would too, whereas a handler is not passed on to them."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)


class Process:
    def __init__(self, step: Step, log_path: Path) -> None:
        _let_children_be_interrupted()
        # `native` makes a fall back to the reference an error, so that nothing passes without the kernels.
        environment = {**os.environ, "PYTHONUNBUFFERED": "1", "FUSED_NORM_BACKEND": "native", **step.environment}
        with log_path.open("w") as log:
            print("$", shlex.join(step.command).replace("\n", r"\n"), file=log, flush=True)
            self._popen = subprocess.Popen(
                step.command,
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._groups = {self._popen.pid}

    def exit_status(self) -> int | None:
        return self._popen.poll()

    def send(self, number: int) -> None:
        if self.exit_status() is None:
            self._groups |= _descendant_groups(self._popen.pid)
        for group in self._groups:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(group, number)

    def kill(self) -> None:
        self.send(signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process can be stuck in the driver
            self._popen.wait(1)
