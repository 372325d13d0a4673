"""Decides from a step's exit status and log whether it passed."""

import re
from typing import NamedTuple

PASSED, FAILED, TIMED_OUT, SKIPPED = "passed", "failed", "timed out", "skipped"


class Verdict(NamedTuple):
    status: str
    reason: str = ""


def judge_exit(code: int, log: str) -> Verdict:
    return Verdict(PASSED) if code == 0 else Verdict(FAILED, f"exit status {code}")


def judge_probe(code: int, log: str) -> Verdict:
    if code == 0 and "GPU found" not in log.splitlines():
        return Verdict(FAILED, "torch sees no NVIDIA GPU")
    return judge_exit(code, log)


def judge_pytest(code: int, log: str) -> Verdict:
    totals = re.findall(r"^=+ (.+) in [\d.]+s.* =+$", log, re.MULTILINE)
    if code != 0 or not totals:
        return Verdict(FAILED, f"exit status {code}; {totals[-1] if totals else 'pytest did not finish'}")
    if not re.search(r"\d+ passed", totals[-1]):
        return Verdict(SKIPPED, f"no test ran: {totals[-1]}")
    return Verdict(PASSED, totals[-1])


def judge_sanitizer(code: int, log: str) -> Verdict:
    if "Device not supported" in log:
        return Verdict(SKIPPED, "compute-sanitizer does not support this device")
    summaries = re.findall(r"^=+ (?:ERROR|RACECHECK) SUMMARY: (.+)$", log, re.MULTILINE)
    if not summaries:
        return Verdict(FAILED, f"exit status {code}; compute-sanitizer printed no summary")
    if findings := [summary for summary in summaries if not summary.startswith("0 ")]:
        return Verdict(FAILED, findings[0])
    return judge_pytest(code, log)
