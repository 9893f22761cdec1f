"""Estimate the time of each launch in decode steps on an AMD GPU.

It needs no GPU. The counts come from the GPU's own assembly in the emulator, and the times from
a model, which docs/emulator.md describes. No figure is a measurement.
"""

import argparse
import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from dsv4_kernels.gpus import AMD_GPUS
from vllm_dsv4_rocm import cpu

cpu.compile_only()
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "emulator"))

from amdcost import Call, survey
from amdcost.cards import CARDS
from amdcost.workloads import STEPS, workloads

_FIGURES = ("Times", "Workgroups", "Memory", "Vector", "Matrix", "LDS", "Loads", "Latency")


def _table(title: str, calls: Sequence[Call]) -> Table:
    launches = sum(call.times * len(call.launches) for call in calls)
    low = sum(call.times * call.overlapped for call in calls) / 1e3
    high = sum(call.times * call.summed for call in calls) / 1e3
    table = Table(
        "Call",
        "Kernel",
        *(Column(name, justify="right") for name in (*_FIGURES, "Overlapped", "Summed")),
        title=f"{title}: modelled microseconds",
        caption=f"In all, {launches} launches and {low:.2f} to {high:.2f} ms.\n",
        box=None,
    )
    for call in calls:
        for index, launch in enumerate(call.launches):
            times = (*launch.limits.values(), launch.overlapped, launch.summed)
            table.add_row(
                "" if index else call.name,
                launch.kernel + (f", spills {launch.spills}" if launch.spills else ""),
                str(call.times),
                str(launch.workgroups),
                *(f"{time:.1f}" for time in times),
            )
    return table


def _as_json(call: Call) -> dict[str, object]:
    launches = [launch._asdict() for launch in call.launches]
    totals = {"overlapped": call.overlapped, "summed": call.summed}
    return call._asdict() | totals | {"launches": launches}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", metavar="ARCH", choices=AMD_GPUS, help="%(choices)s")
    parser.add_argument("--json", action="store_true", help="print JSON, and no table")
    parser.add_argument("--steps", metavar="TEXT", default="", help="such as 'drafted, at 128K'")
    parser.add_argument("--only", metavar="TEXT", default="", help="such as 'batch 7: linear'")
    args = parser.parse_args()
    gpu = AMD_GPUS[args.architecture]
    listed = workloads(gpu, tuple(each for each in STEPS if args.steps in each.name))
    chosen = [each for each in listed if args.only in f"{each.step}: {each.name}"]
    if not chosen:
        parser.error(f"no call of steps that hold {args.steps!r} holds {args.only!r}")
    errors = Console(stderr=True)
    steps = track(
        chosen, "Compiling", console=errors, transient=True, disable=not errors.is_terminal
    )
    calls = list(survey(gpu, steps))
    if args.json:
        print(json.dumps([_as_json(call) for call in calls], indent=1))
        return
    console = Console(width=None if sys.stdout.isatty() else 200)
    for step, of_step in itertools.groupby(calls, lambda call: call.step):
        console.print(_table(f"{step}, on {CARDS[args.architecture].name}", list(of_step)))


if __name__ == "__main__":
    main()
