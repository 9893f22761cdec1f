"""What a run has found: as tables for the terminal, and as the `about` of its file."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from vllm_dsv4_rocm.runtime.tuning import Winner
from vllm_dsv4_rocm.toolkit import display
from vllm_dsv4_rocm.toolkit.tune.search import Search
from vllm_dsv4_rocm.toolkit.tune.work import Work

_MAX_SAVED_REJECTIONS = 1000


class Result(NamedTuple):
    """Of one family's comparison."""

    faster: Winner
    detail: str

    @property
    def cells(self) -> tuple[str, str]:
        return self.faster if isinstance(self.faster, str) else "by tokens", self.detail


def _milliseconds(times: Mapping[Work, float], works: Iterable[Work]) -> float:
    return sum(work.count * times[work] for work in works) / 1e3


def _change(search: Search, works: list[Work]) -> str:
    before, after = (_milliseconds(times, works) for times in (search.before, search.after))
    if not math.isfinite(after):
        return "failed"
    if not math.isfinite(before):
        return "mended"
    return f"{after / before - 1:+.1%}" if works else ""


def gain(search: Search) -> float:
    """The part of a step's time that is saved, on average over the sizes of step."""
    works = [
        work for work, time in search.before.items() if math.isfinite(time + search.after[work])
    ]
    steps = [[w for w in works if w.batch == batch] for batch in {work.batch for work in works}]
    left = [_milliseconds(search.after, x) / _milliseconds(search.before, x) for x in steps]
    return 1 - sum(left) / len(left) if left else 0


def show(search: Search, comparisons: Mapping[str, Result]) -> None:
    families = sorted({work.family for work in search.before})
    rows = []
    for batch in sorted({work.batch for work in search.before}):
        works = [work for work in search.before if work.batch == batch]
        times = (_milliseconds(times, works) for times in (search.before, search.after))
        cells = [f"{time:.3f}" if math.isfinite(time) else "failed" for time in times]
        parts = (_change(search, [w for w in works if w.family == name]) for name in families)
        rows.append((batch, *cells, _change(search, works), *parts))
    headers = ("tokens", "ms before", "ms after", "change", *families)
    display.say("One rank's time in the ops that have tiles, for a step of all layers:")
    display.table(headers, rows, right=range(len(headers)))
    if comparisons:
        display.say("\nAITER against Triton, whose result `auto` follows:")
        display.table(
            ("op", "faster", "why"), [(name, *each.cells) for name, each in comparisons.items()]
        )


def about(search: Search, comparisons: Mapping[str, Result]) -> dict[str, Any]:
    def rounded(time: float) -> float | None:
        return round(time, 2) if math.isfinite(time) else None

    return {
        "candidates": search.num_trials,
        "microseconds": {
            work.name: {
                "calls": work.count,
                "before": rounded(time),
                "after": rounded(search.after[work]),
            }
            for work, time in search.before.items()
        },
        "comparisons": {family: result.detail for family, result in comparisons.items()},
        "rejected": [each._asdict() for each in search.rejections[:_MAX_SAVED_REJECTIONS]],
    }
