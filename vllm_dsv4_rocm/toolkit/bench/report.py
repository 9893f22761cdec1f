"""A run as Markdown tables and the folder that holds them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from vllm_dsv4_rocm.toolkit import folders
from vllm_dsv4_rocm.toolkit.bench import compare, results, verdict
from vllm_dsv4_rocm.toolkit.bench.results import Engine, Rank, Result, Run
from vllm_dsv4_rocm.toolkit.tables import markdown

TEXT, PICTURE = "results.md", "results.png"
LOGS = "engines"
"""The folder of each engine's log and timeline."""


def _time(us: float | None, unit: str) -> str:
    if us is None:
        return ""
    value = us / 1000 if unit == "ms" else us
    decimals = 2 if unit == "ms" and value < 20 else 1
    return f"{value:,.{decimals if value < 100 else 0}f}"


def _cells(result: Result, unit: str) -> list[str]:
    """Ours, the peer's, the speed-up, the floor, and ours over it."""
    ours, floor, gain = result.ours_us, result.floor_us, ""
    if result.speed_up is not None:
        gain = f"{result.speed_up:.2f}x"
        gain = f"**{gain}, a loss**" if result.speed_up < 1 else gain
    # Under a microsecond, the cost of a launch is the real floor.
    over = f"{ours / floor:.1f}x" if ours and floor >= 1 else ""
    return [_time(ours, unit), _time(result.vllm_us, unit), gain, _time(floor, unit), over]


def _op_table(ops: Sequence[Result]) -> str:
    headings = ("Work", "Shape", "Ours, µs", "Peer, µs", "Speed-up", "Floor, µs", "Over floor")
    rows = [[op.group, op.shape, *_cells(op, "µs"), op.named_peer] for op in ops]
    return markdown([[*headings, "Peer"], *rows], (0, 1, len(headings)))


def _rank_table(rank: Rank, times: Sequence[Result]) -> str:
    ours, peer = rank.ours, rank.peer or Engine()
    drafted = f", {rank.drafted} drafted" if rank.drafted else ""
    title = f"`{rank.name}`, {rank.layers} layers{drafted}, ms"
    absent = "No peer" if rank.peer is None else "vLLM's class, not started"
    classes = (ours.model_class or "This plugin", peer.model_class or absent)
    rows = [[title, *classes, "Speed-up", "Floor", "Over floor"]]
    rows += [[time.shape.capitalize(), *_cells(time, "ms")] for time in times]

    def add(name: str, decimals: int, *values: float | None) -> None:
        if any(value is not None for value in values):
            cells = ("" if value is None else f"{value:.{decimals}f}" for value in values)
            rows.append([name, *cells, "", "", ""])

    launches = f"Launches a layer, batch {rank.first_batch}"
    add(launches, 1, ours.launches_a_layer, peer.launches_a_layer)
    drift = "Log-probabilities, decode against prefill"
    add(drift, 2, ours.decode_against_prefill, peer.decode_against_prefill)
    add("Log-probabilities, against the peer", 2, rank.against_peer, None)
    return markdown(rows, (0,))


def _change_table(changes: Sequence[compare.Change]) -> str:
    rows = [["Against the earlier run", "Before, µs", "Now, µs", "Change", ""]]
    for change in changes:
        before, now = change.before_us, change.now.ours_us
        flag = "**REGRESSION**" if change.is_regression else ""
        flag = flag if change.is_same_work else "another GPU or size"
        growth = "" if now is None else f"{now / before - 1:+.1%}"
        rows.append([str(change.now), _time(before, "µs"), _time(now, "µs"), growth, flag])
    return markdown(rows, (0, 4))


def tables(run: Run, earlier: Run | None = None) -> str:
    parts, names = [], {rank.name for rank in run.ranks}
    if ops := [result for result in run.results if result.group not in names]:
        parts.append(_op_table(ops))
    for rank in run.ranks:
        parts.append(_rank_table(rank, [r for r in run.results if r.group == rank.name]))
    if earlier is not None and (changes := compare.changes(run, earlier)):
        parts.append(_change_table(changes))
    if notes := [f"- {result}: {result.note}" for result in run.results if result.note]:
        parts.append("\n".join(notes))
    return "\n\n".join(parts) + "\n"


def output(folder: Path) -> AbstractContextManager[folders.Output]:
    return folders.output(folder, (TEXT, LOGS, PICTURE), results.load)


def write(run: Run, earlier: Run | None, folder: Path, is_finished: bool) -> None:
    """The JSON and the tables. Only a finished run gets a verdict, and a chart."""
    about = "".join(f"- {key}: {value}\n" for key, value in run.machine.items())
    ending = "\n\n".join(verdict.lines(run, earlier)) if is_finished else "The run is unfinished."
    folders.write(folder / folders.RESULTS, run.to_json())
    folders.write(folder / TEXT, f"{about}\n{tables(run, earlier)}\n{ending}\n")
    if is_finished:
        from vllm_dsv4_rocm.toolkit.bench import chart

        folders.write(folder / PICTURE, chart.draw(run))
