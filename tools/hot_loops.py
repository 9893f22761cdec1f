"""Estimate how near each hot loop of a decode step can come to an AMD GPU's bandwidth.

It needs no GPU. The counts come from the GPU's own assembly in the emulator, and the cycles from
a model, which docs/emulator.md describes. No figure is a measurement of time.
"""

import argparse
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

from amdcost import Loop, survey
from amdcost.model import CARDS
from amdcost.workloads import workloads

_FIGURES = ("Memory", "Vector", "Matrix", "LDS", "Workgroups / CUs", "Ceiling", "Whole program")


def _table(architecture: str, loops: Sequence[Loop]) -> Table:
    table = Table(
        "Loop",
        *(Column(name, justify="right") for name in _FIGURES),
        "Notes",
        title=f"{architecture} ({CARDS[architecture].name}): modelled cycles in a pass",
        box=None,
    )
    for loop in loops:
        notes = {
            "unrolled": not loop.is_loop,
            f"{loop.load_bytes}-byte loads": loop.load_bytes < 16,
            f"waits for {len(loop.exposed_waits)} loads": loop.exposed_waits,
            f"spills {loop.spills}": loop.spills,
        }
        table.add_row(
            loop.name,
            *map(str, (loop.memory, loop.vector, loop.matrix, loop.lds)),
            f"{loop.workgroups} / {loop.compute_units}",
            f"{loop.ceiling:.2f}",
            f"{loop.whole_ceiling:.2f}",
            ", ".join(note for note, holds in notes.items() if holds),
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", metavar="ARCH", choices=AMD_GPUS, help="%(choices)s")
    parser.add_argument("--json", action="store_true", help="print JSON, and no table")
    parser.add_argument("--only", metavar="TEXT", default="", help="loops whose names hold this")
    args = parser.parse_args()
    gpu = AMD_GPUS[args.architecture]
    chosen = [workload for workload in workloads(gpu) if args.only in workload.name]
    if not chosen:
        parser.error(f"no loop's name holds {args.only!r}")
    errors = Console(stderr=True)
    steps = track(
        chosen, "Compiling", console=errors, transient=True, disable=not errors.is_terminal
    )
    loops = list(survey(gpu, steps))
    if args.json:
        report = {"architecture": args.architecture, "loops": [loop._asdict() for loop in loops]}
        print(json.dumps(report, indent=1))
    else:
        Console(width=None if sys.stdout.isatty() else 200).print(_table(args.architecture, loops))


if __name__ == "__main__":
    main()
