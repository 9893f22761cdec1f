"""Charts for reports. The ROCm image has Pillow, and no matplotlib."""

import io
import math
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw

_WIDTH, _TEXT, _ROW, _DOT = 1900, 26, 38, 9
_COLOURS = ("#1f6fb2", "#d9730d", "#2e8b57", "#8e5bb5", "#8c564b", "#17a2b8")
_GRID, _LOSS, _FAINT = "#e2e2e2", "#c0504d", "#c4c4c4"


class Curve(NamedTuple):
    name: str
    points: Sequence[tuple[float, float]]
    colour: int
    labels: Sequence[str] = ()
    """Of the points."""
    is_peer: bool = False
    """Its points are hollow, and their labels lie on the other side."""


class Bar(NamedTuple):
    name: str
    ratio: float
    mark: float
    """Another ratio, to show on its row."""
    is_faint: bool


class _Panel:
    def __init__(self, height: int, title: str, note: str) -> None:
        self.image = Image.new("RGB", (_WIDTH, height), "white")
        self.pen = ImageDraw.Draw(self.image)
        self.write(40, 50, title)
        self.write(40, 90, note, colour="grey")

    def write(
        self, x: float, y: float, text: str, anchor: str = "lm", colour: str = "black"
    ) -> None:
        self.pen.text((x, y), text, colour, anchor=anchor, font_size=_TEXT)

    def dot(self, x: float, y: float, colour: str, is_hollow: bool) -> None:
        self.pen.ellipse(
            [x - _DOT, y - _DOT, x + _DOT, y + _DOT], "white" if is_hollow else colour, colour, 4
        )


def _ticks(largest: float) -> list[float]:
    """At most eight round steps from zero, with room above `largest` for its label."""
    top = 1.08 * largest
    power = 10 ** math.floor(math.log10(top / 8))
    step = next(power * factor for factor in (1, 2, 5, 10) if 8 * power * factor >= top)
    return [step * index for index in range(math.ceil(top / step) + 1)]


def lines(title: str, note: str, x_name: str, y_name: str, curves: Sequence[Curve]) -> Image.Image:
    """Both axes start at zero. Some curve has a point."""
    left, right, top, bottom = 170, 1400, 190, 910
    panel = _Panel(bottom + 130, title, note)
    across, up = (_ticks(max(point[i] for c in curves for point in c.points)) for i in (0, 1))

    def place(x: float, y: float) -> tuple[float, float]:
        return left + (right - left) * x / across[-1], bottom - (bottom - top) * y / up[-1]

    for tick in across:
        panel.pen.line([place(tick, 0), place(tick, up[-1])], _GRID, 2)
        panel.write(place(tick, 0)[0], bottom + 15, f"{tick:,.9g}", "mt")
    for tick in up:
        panel.pen.line([place(0, tick), place(across[-1], tick)], _GRID, 2)
        panel.write(left - 15, place(0, tick)[1], f"{tick:,.9g}", "rm")
    panel.write(40, top - 40, y_name)
    panel.write((left + right) / 2, bottom + 80, x_name, "mm")
    for row, curve in enumerate(curves):
        colour, places = _COLOURS[curve.colour % len(_COLOURS)], [place(*p) for p in curve.points]
        panel.dot(right + 45, top + _ROW * row, colour, curve.is_peer)
        panel.write(right + 70, top + _ROW * row, curve.name, colour=colour)
        panel.pen.line(places, colour, 2 if curve.is_peer else 5)
        for x, y in places:
            panel.dot(x, y, colour, curve.is_peer)
        shift, anchor = (-_DOT, "rt") if curve.is_peer else (_DOT, "lb")
        for label, (x, y) in zip(curve.labels, places, strict=False):
            panel.write(x + shift, y - shift, label, anchor, colour)
    return panel.image


def ratios(title: str, note: str, bars: Sequence[Bar]) -> Image.Image:
    """Bars from 1, on a logarithmic axis."""
    left, right, top = 1220, _WIDTH - 50, 150
    ticks = [0.5, 1, 2, 5] + [10, 20, 50] * any(bar.ratio > 5 for bar in bars)
    bottom, low, high = top + _ROW * len(bars), 0.4, 2 * ticks[-1]
    panel = _Panel(bottom + 60, title, note)

    def place(ratio: float) -> float:
        return left + (right - left) * math.log(min(max(ratio, low), high) / low, high / low)

    for tick in ticks:
        panel.pen.line([place(tick), top - _ROW / 2, place(tick), bottom], _GRID, 2)
        panel.write(place(tick), bottom + 10, f"{tick}x", "mt")
    for row, bar in enumerate(bars):
        y, (start, end) = top + _ROW * row, sorted((place(1), place(bar.ratio)))
        colour = _FAINT if bar.is_faint else _COLOURS[0] if bar.ratio >= 1 else _LOSS
        panel.write(left - 15, y, f"{bar.name}   {bar.ratio:.2f}x", "rm")
        panel.pen.rectangle([start, y - 13, end, y + 13], colour)
        panel.pen.line([place(bar.mark), y - 13, place(bar.mark), y + 13], "black", 3)
    return panel.image


def png(*panels: Image.Image) -> bytes:
    """One above another."""
    image, top = Image.new("RGB", (_WIDTH, sum(panel.height for panel in panels))), 0
    for panel in panels:
        image.paste(panel, (0, top))
        top += panel.height
    image.save(content := io.BytesIO(), "PNG")
    return content.getvalue()
