"""A run as a picture: the time of a step against its context, and each row's speed-up."""

import re
from collections import defaultdict

from vllm_dsv4_rocm.toolkit import charts
from vllm_dsv4_rocm.toolkit.bench.results import Result, Run

_DECODE = re.compile(r"layers, (batch \d+), context (\d+)")


def curves(run: Run) -> list[charts.Curve]:
    """Ours and the peer's, for each deployment and batch that was timed at several contexts."""
    groups: dict[str, dict[int, Result]] = defaultdict(dict)
    for result in run.results:
        if match := _DECODE.fullmatch(result.shape):
            groups[f"{result.group}, {match[1]}"][int(match[2])] = result
    found = []
    for colour, (name, rows) in enumerate(groups.items()):
        ours = sorted((context, row.ours_us / 1e3) for context, row in rows.items() if row.ours_us)
        peer = sorted((context, row.vllm_us / 1e3) for context, row in rows.items() if row.vllm_us)
        found.append(charts.Curve(name, ours, colour))
        found.append(charts.Curve("its peer", peer, colour, is_peer=True))
    return [curve for curve in found if len(curve.points) > 1]


def draw(run: Run) -> bytes:
    title, panels = str(run.machine["device"]), []
    if lines := curves(run):
        axes = "Tokens of context", "A decode step's layers, ms"
        panels.append(charts.lines(title, "Lower is better.", *axes, lines))
    bars = [
        charts.Bar(
            f"{result.group}, {result.shape}: over {result.peer}",
            result.speed_up,
            mark=(result.vllm_us or 0) / result.floor_us,
            is_faint=bool(result.stands_in_for),
        )
        for result in run.results
        if result.speed_up
    ]
    if bars or not lines:
        note = (
            "Speed-up over the named peer, grey if that only stands in. A black mark is the floor."
        )
        panels.append(charts.ratios(title, note, bars))
    return charts.png(*panels)
