"""What `compare` tells its caller."""

from dataclasses import dataclass

from .._convert._report import Report


def _row(name: str, seconds: float, peak_bytes: int | None) -> str:
    peak = "" if peak_bytes is None else f"{peak_bytes / 1e6:>11,.1f} MB"
    return f"{name:<9}{seconds * 1e3:>11,.3f} ms{peak}"


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`."""

    original_seconds: float  # the median of a step
    converted_seconds: float
    speedup: float  # the first over the second
    original_peak_bytes: int | None  # of tensors on the GPUs, or None if the step allocates none there
    converted_peak_bytes: int | None
    difference: float  # the largest among the step's results, in the 2-norm and relative to the original's
    report: Report
    noise_seconds: float  # the wider of the two interquartile ranges

    def _verdict(self) -> str:
        if abs(self.original_seconds - self.converted_seconds) <= self.noise_seconds:
            return f"The two times are within their noise of {self.noise_seconds * 1e3:,.3f} ms"
        if self.speedup > 1:
            return f"The converted model is {self.speedup:.2f} times as fast"
        return f"The converted model takes {1 / self.speedup:.2f} times as long"

    def __str__(self) -> str:
        header = f"{'Step':>23}" + ("" if self.original_peak_bytes is None else f"{'Peak memory':>14}")
        original = _row("Original", self.original_seconds, self.original_peak_bytes)
        converted = _row("Converted", self.converted_seconds, self.converted_peak_bytes)
        results = "are the same" if self.difference == 0 else f"differ by a relative {self.difference:.1e}"
        return "\n".join([header, original, converted, f"{self._verdict()}, and the results {results}."])
