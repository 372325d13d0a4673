"""The two files that a run leaves: a summary, and an archive of the logs and figures."""

import re
import tarfile
from collections.abc import Iterable
from pathlib import Path

from .plan import Step
from .verdicts import FAILED, SKIPPED, TIMED_OUT, Verdict

SUMMARY, ARCHIVE = "summary.txt", "results.tar.gz"

_QUOTED_LINES, _QUOTED_COLUMNS = 6, 200
# A failed test, or the first line of one of compute-sanitizer's findings. Either may be far from the end of a log.
_FINDING = re.compile(r"\b(FAILED|ERROR)\b|={9} (Error|Warning|Invalid|Barrier)")


def _excerpt(log: str) -> list[str]:
    """The first findings, then the last lines."""
    lines = [line[:_QUOTED_COLUMNS] for line in log.splitlines()[1:] if line.strip()]
    findings = [line for line in lines[:-_QUOTED_LINES] if _FINDING.search(line)]
    return findings[:_QUOTED_LINES] + lines[-_QUOTED_LINES:]


class Results:
    """The steps write to `logs`. `folder` gets only the two files, each replaced whole so that a kill harms neither."""

    def __init__(self, folder: Path, logs: Path, steps: Iterable[Step]) -> None:
        self._folder, self._logs, self._steps = folder, logs, list(steps)
        self.verdicts = {step.name: Verdict(SKIPPED, "the run was stopped before this ended") for step in self._steps}
        self.save()  # or an earlier run's files could pass for this one's

    def log_path(self, step: Step) -> Path:
        return self._logs / f"{step.name}.log"

    def log(self, step: Step) -> str:
        return self.log_path(step).read_text(errors="replace") if self.log_path(step).exists() else ""

    def record(self, step: Step, verdict: Verdict) -> None:
        self.verdicts[step.name] = verdict
        self.save()

    def table(self) -> str:
        rows = (f"{name:<17}{status:<11}{reason}" for name, (status, reason) in self.verdicts.items())
        return "".join(f"{row.rstrip()}\n" for row in rows)

    def quotations(self) -> str:
        text = ""
        for step in self._steps:
            lines = []
            if step.is_headline:
                lines = self.log(step).splitlines()[1:]
            elif self.verdicts[step.name].status in (FAILED, TIMED_OUT):
                lines = _excerpt(self.log(step))
            if lines:
                text += f"\nFrom {step.name}.log:\n" + "".join(f"  {line}".rstrip() + "\n" for line in lines)
        return text

    def save(self) -> None:
        partial = self._folder / "unfinished"
        partial.write_text(self.table() + self.quotations())
        partial.replace(self._folder / SUMMARY)
        with tarfile.open(partial, "w:gz", compresslevel=6) as archive:
            archive.add(self._folder / SUMMARY, SUMMARY)
            for path in sorted(self._logs.iterdir()):
                archive.add(path, path.name)
        partial.replace(self._folder / ARCHIVE)
