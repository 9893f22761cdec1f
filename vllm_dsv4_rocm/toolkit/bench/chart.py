"""A run as a picture: each row's speed-up, and the time of a step against its context."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_dsv4_rocm.toolkit.bench.report import PICTURE
from vllm_dsv4_rocm.toolkit.bench.results import Result, Run

_DECODE = re.compile(r"layers, (batch \d+), context (\d+)")
_CURVES_INCHES = 4.0
_Curves = dict[str, dict[int, Result]]


def curves(run: Run) -> _Curves:
    """By context, the rows of each deployment and batch that was timed at several."""
    found: _Curves = defaultdict(dict)
    for result in run.results:
        if result.ours_us and (match := _DECODE.fullmatch(result.shape)):
            found[f"{result.group}, {match[1]}"][int(match[2])] = result
    return {name: dict(sorted(rows.items())) for name, rows in found.items() if len(rows) > 1}


def _draw_curves(axes: Any, lines: _Curves) -> None:
    for name, rows in lines.items():
        ours = {context: row.ours_us / 1e3 for context, row in rows.items() if row.ours_us}
        theirs = {context: row.vllm_us / 1e3 for context, row in rows.items() if row.vllm_us}
        (line,) = axes.plot([*ours], [*ours.values()], "o-", label=name)
        axes.plot([*theirs], [*theirs.values()], "x--", color=line.get_color())
    contexts = sorted({context for rows in lines.values() for context in rows})
    axes.set(xscale="log", ylim=0, ylabel="A decode step's layers, ms")
    axes.set_xlabel("Tokens of context. A dashed line is the peer.")
    axes.set_xticks(contexts, [f"{context:,}" for context in contexts])
    axes.minorticks_off()
    axes.legend()


def _draw_bars(axes: Any, bars: Sequence[tuple[Result, float]]) -> None:
    ticks = [0.5, 1, 2, 5]
    ticks += [10, 20, 50] if any(gain > ticks[-1] for _, gain in bars) else []
    axes.set_xscale("log")
    for row, (result, gain) in enumerate(bars):
        color = "#2a7ab0" if gain >= 1 else "#c0504d"
        axes.barh(row, gain - 1, left=1, color=color, alpha=0.35 if result.stands_in_for else 1)
        axes.plot((result.vllm_us or 0) / result.floor_us, row, "|", color="black")
        axes.text(0.41, row, f"{gain:.2f}x", va="center", fontsize=8)
    axes.axvline(1, color="grey", linewidth=0.8)
    labels = [f"{result.group}, {result.shape}: over {result.named_peer}" for result, _ in bars]
    axes.set_yticks(range(len(bars)), labels, fontsize=8)
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlim(0.4, 2 * ticks[-1])
    axes.set_xlabel("Speed-up over the named peer. A black mark is the floor.")
    axes.margins(y=0.01)


def draw(run: Run, folder: Path) -> Path | None:
    """None where matplotlib is not installed."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return None
    bars = [(result, result.speed_up) for result in reversed(run.results) if result.speed_up]
    lines, panels = curves(run), []
    if lines:
        panels.append((_CURVES_INCHES, lambda axes: _draw_curves(axes, lines)))
    if bars or not lines:
        panels.append((1.5 + 0.24 * len(bars), lambda axes: _draw_bars(axes, bars)))
    heights = [height for height, _ in panels]
    figure = Figure(figsize=(11, sum(heights)), layout="constrained")
    figure.suptitle(str(run.machine["device"]))
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for (axes,), (_, fill) in zip(grid, panels, strict=True):
        fill(axes)
    figure.savefig(folder / PICTURE, dpi=110)
    return folder / PICTURE
