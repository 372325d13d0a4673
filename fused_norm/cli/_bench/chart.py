"""Draws a run as SVG: a group of bars for each case, as a percentage of the copy's speed."""

import math
from html import escape

from . import environment
from .contenders import COPY, OURS, OURS_COMPILED, OURS_OVERLAPPED
from .measure import Record

_WIDTH, _MARGIN, _NAMES_END, _BARS_START, _BARS_WIDTH, _ROW, _TOP = 900, 16, 335, 342, 420, 15, 96
_COLOURS = {OURS: "#0b6fb8", OURS_OVERLAPPED: "#4c97ce", OURS_COMPILED: "#8dbfe4"}
_PEER_COLOUR = "#a8a8a8"


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def _group(record: Record, top: int, scale: float) -> tuple[list[str], int]:
    """Returns the shapes and where they end."""
    shapes = [_text(_MARGIN, top + 11, record["case"] + "*" * record["in_cache"])]
    for name, cell in record["cells"].items():
        if name == COPY:
            continue
        length = scale * cell.get("percent_of_copy", 0)
        colour = _COLOURS.get(name, _PEER_COLOUR)
        value = f"{cell['percent_of_copy']:.0f}%, {cell['us']:,.1f} µs" if length else cell["status"]
        shapes += [
            _text(_NAMES_END, top + 11, name, 'text-anchor="end"'),
            f'<rect x="{_BARS_START}" y="{top + 1}" width="{length:.1f}" height="{_ROW - 2}" fill="{colour}"/>',
            _text(_BARS_START + length + 5, top + 11, value),
        ]
        top += _ROW
    return shapes, top


def draw(report: Record) -> str:
    records = report["cases"]
    longest = max([100, *(cell.get("percent_of_copy", 0) for record in records for cell in record["cells"].values())])
    step = 25 * math.ceil(longest / 200)
    scale = _BARS_WIDTH / longest
    bars, bottom = [], _TOP
    for record in records:
        shapes, bottom = _group(record, bottom + 9, scale)
        bars += shapes

    frame = [_text(_MARGIN, 26, "Speed as a percentage of a copy of the same bytes", 'font-size="16"')]
    frame += [_text(_MARGIN, 46 + 16 * i, line) for i, line in enumerate(environment.summary(report["machine"]))]
    for percent in range(0, int(longest) + 1, step):
        x = round(_BARS_START + scale * percent)
        frame.append(f'<path d="M{x} {_TOP}V{bottom + 4}" stroke="{"#777" if percent == 100 else "#e4e4e4"}"/>')
        frame.append(_text(x, _TOP - 5, f"{percent}%", 'text-anchor="middle"'))
    if any(record["in_cache"] for record in records):
        frame.append(_text(_MARGIN, bottom + 16, "* stays in L2"))
    size = f'width="{_WIDTH}" height="{bottom + 26}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11" fill="#222">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *frame, *bars, "</svg>\n"])
