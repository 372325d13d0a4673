"""Runs the groups of a plan one after another, under one deadline."""

import contextlib
import signal
import time
from collections.abc import Sequence

from .plan import Group, Step
from .processes import Process
from .results import Results
from .verdicts import FAILED, PASSED, SKIPPED, TIMED_OUT, Verdict

GRACE_SECONDS = 3.0  # between the interrupt and the kill; it comes out of the group's time
SMALLEST_SHARE_SECONDS = 60.0
_POLL_SECONDS = 0.02


def _run_group(steps: Group, seconds: float, results: Results) -> None:
    start = time.monotonic()

    def record(step: Step, verdict: Verdict) -> None:
        reason = "; ".join(filter(None, [f"{time.monotonic() - start:.0f} s", verdict.reason]))
        results.record(step, Verdict(verdict.status, reason))

    with contextlib.ExitStack() as stack:
        running: dict[Process, Step] = {}
        for step in steps:
            print(f"Running {step.name}", flush=True)
            try:
                process = Process(step, results.log_path(step))
            except OSError as error:
                record(step, Verdict(FAILED, str(error)))
            else:
                stack.callback(process.kill)
                running[process] = step
        while running and time.monotonic() < start + seconds - GRACE_SECONDS:
            time.sleep(_POLL_SECONDS)
            for process, step in list(running.items()):
                if (code := process.exit_status()) is not None:
                    del running[process]
                    record(step, step.judge(code, results.log(step)))
        for process in running:
            process.send(signal.SIGINT)  # pytest then reports the failures that it has seen
        while any(process.exit_status() is None for process in running) and time.monotonic() < start + seconds:
            time.sleep(_POLL_SECONDS)
    for step in running.values():
        record(step, Verdict(TIMED_OUT, "what it had done is in its log"))


def share(seconds_left: float) -> float:
    """The most that a group may take, so that a hang leaves time for those after it."""
    return min(seconds_left, max(seconds_left / 2, SMALLEST_SHARE_SECONDS))


def run(groups: Sequence[Group], deadline: float, results: Results) -> None:
    """`deadline` is a value of time.monotonic."""
    reason = ""  # why nothing more can run
    for group in groups:
        seconds_left = deadline - time.monotonic()
        if not reason and seconds_left <= GRACE_SECONDS:
            reason = "no time was left"
        for step in group:
            if reason or step.unavailable_reason:
                results.record(step, Verdict(SKIPPED, reason or step.unavailable_reason))
        if reason:
            continue
        required = [step for step in group if step.stage == "build"]
        seconds = seconds_left if required or group is groups[-1] else share(seconds_left)
        _run_group([step for step in group if not step.unavailable_reason], seconds, results)
        for step in required:
            if results.verdicts[step.name].status != PASSED:
                reason = f"{step.name} did not pass"
