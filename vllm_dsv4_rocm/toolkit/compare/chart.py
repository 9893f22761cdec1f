"""Tokens/s a GPU against tokens/s a user. The ROCm image has Pillow, and no matplotlib."""

import io
import math

from vllm_dsv4_rocm.toolkit.compare.results import Run

_SIZE = (1600, 1040)
_LEFT, _RIGHT, _TOP, _BOTTOM = 170, 1540, 190, 910
_COLOURS = ("#1f6fb2", "#d9730d")
_TEXT, _GRID, _DOT = 28, "#e2e2e2", 10


def _ticks(largest: float) -> list[float]:
    """At most eight round steps from zero, with room above `largest` for its label."""
    top = 1.08 * largest
    power = 10 ** math.floor(math.log10(top / 8))
    step = next(power * factor for factor in (1, 2, 5, 10) if 8 * power * factor >= top)
    return [step * index for index in range(math.ceil(top / step) + 1)]


def draw(run: Run, title: str) -> bytes:
    """A PNG. The run has at least one point."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", _SIZE, "white")
    pen = ImageDraw.Draw(image)
    points = [point for server in run.servers for point in server.points]
    across = _ticks(max(point.user_rate for point in points))
    up = _ticks(max(point.gpu_rate for point in points))

    def place(user_rate: float, gpu_rate: float) -> tuple[float, float]:
        x = _LEFT + (_RIGHT - _LEFT) * user_rate / across[-1]
        return x, _BOTTOM - (_BOTTOM - _TOP) * gpu_rate / up[-1]

    def write(x: float, y: float, text: str, anchor: str, colour: str = "black") -> None:
        pen.text((x, y), text, colour, anchor=anchor, font_size=_TEXT)

    for tick in across:
        pen.line([place(tick, 0), place(tick, up[-1])], _GRID, 2)
        write(place(tick, 0)[0], _BOTTOM + 15, f"{tick:,g}", "mt")
    for tick in up:
        pen.line([place(0, tick), place(across[-1], tick)], _GRID, 2)
        write(_LEFT - 15, place(0, tick)[1], f"{tick:,g}", "rm")
    write(40, 50, title, "lm")
    write(
        40, 95, "Up and to the right is better. A point's label is its concurrency.", "lm", "grey"
    )
    write(40, _TOP - 40, "Tokens/s a GPU", "lm")
    write((_LEFT + _RIGHT) / 2, _BOTTOM + 80, "Tokens/s a user", "mm")
    for index, (server, colour) in enumerate(zip(run.servers, _COLOURS, strict=True)):
        write(_RIGHT - 520 + 240 * index, _TOP - 40, server.title, "lm", colour)
        places = [place(point.user_rate, point.gpu_rate) for point in server.points]
        pen.line(places, colour, 5)
        # The labels lie on opposite sides, since the lines may be close.
        shift, anchor = (-_DOT, "rt") if index else (_DOT, "lb")
        for point, (x, y) in zip(server.points, places, strict=True):
            pen.ellipse([x - _DOT, y - _DOT, x + _DOT, y + _DOT], colour)
            write(x + shift, y - shift, str(point.concurrency), anchor, colour)
    image.save(png := io.BytesIO(), "PNG")
    return png.getvalue()
