"""Results as a table, as JSON and as a chart."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

FILES = ("results.md", "results.json", "results.png")
_HEADINGS = ("Work", "Shape", "Ours, µs", "vLLM, µs", "Speed-up", "Floor, µs", "Over floor")


@dataclasses.dataclass
class Result:
    group: str
    shape: str
    floor_us: float
    ours_us: float | None = None
    """None if our result was wrong or could not be had."""
    vllm_us: float | None = None
    note: str = ""

    def cells(self) -> list[str]:
        ours, theirs = self.ours_us, self.vllm_us
        return [
            self.group,
            self.shape,
            _figure(ours),
            _figure(theirs),
            f"{theirs / ours:.2f}x" if ours and theirs else "",
            _figure(self.floor_us),
            # Under a microsecond, the cost of a launch is the real floor.
            f"{ours / self.floor_us:.1f}x" if ours and self.floor_us >= 1 else "",
        ]


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.{1 if value < 100 else 0}f}"


def table(results: Sequence[Result]) -> str:
    """Markdown, padded so that it also reads well in a terminal."""
    rows = [list(_HEADINGS), *(result.cells() for result in results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * (n - 1) + (":" if i > 1 else "-") for i, n in enumerate(widths)])
    lines = [
        " | ".join(cell.rjust(n) if i > 1 else cell.ljust(n) for i, (cell, n) in enumerate(cells))
        for cells in (zip(row, widths, strict=True) for row in rows)
    ]
    notes = "".join(f"\n- {r.group} {r.shape}: {r.note}" for r in results if r.note)
    return "".join(f"| {line} |\n" for line in lines) + (notes and notes + "\n")


def chart(results: Sequence[Result], title: str, path: Path) -> None:
    """One bar for each result that vLLM also has, with a mark where the floor lies."""
    from matplotlib.figure import Figure

    bars = [
        (f"{r.group}, {r.shape}", r.vllm_us / r.ours_us, r.vllm_us / r.floor_us)
        for r in reversed(results)
        if r.ours_us and r.vllm_us
    ]
    figure = Figure(figsize=(9, 1.5 + 0.24 * len(bars)), layout="constrained")
    axes = figure.subplots(subplot_kw={"xscale": "log", "xlim": (0.5, 100), "title": title})
    for row, (_, gain, limit) in enumerate(bars):
        axes.barh(row, gain - 1, left=1, color="#2a7ab0" if gain >= 1 else "#c0504d")
        axes.plot(limit, row, "|", color="black")
        axes.text(0.52, row, f"{gain:.1f}x", va="center", fontsize=8)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(bars)), [name for name, _, _ in bars], fontsize=8)
    axes.set_xticks((1, 2, 5, 10, 20, 50), [f"{n}x" for n in (1, 2, 5, 10, 20, 50)])
    axes.set_xlabel("Speed-up over vLLM's ROCm path. A black mark is the hardware's floor.")
    axes.margins(y=0.01)
    figure.savefig(path, dpi=110)


def is_ours(folder: Path) -> bool:
    """Whether an earlier run wrote the results in `folder`."""
    try:
        return "vllm-dsv4-rocm" in json.loads((folder / FILES[1]).read_bytes())["machine"]
    except (OSError, ValueError, LookupError, TypeError):
        return False


def write(results: Sequence[Result], machine: Mapping[str, object], folder: Path) -> list[Path]:
    """The chart is left out where matplotlib is not installed."""
    text, data, picture = (folder / name for name in FILES)
    about = "".join(f"- {key}: {value}\n" for key, value in machine.items())
    text.write_text(f"{about}\n{table(results)}", encoding="utf-8")
    rows = [dataclasses.asdict(result) for result in results]
    data.write_text(json.dumps({"machine": machine, "results": rows}, indent=1))
    try:
        chart(results, str(machine["device"]), picture)
    except ImportError:
        return [text, data]
    return [text, data, picture]
