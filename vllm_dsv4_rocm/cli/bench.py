"""Time every op and a slice of the engine on this GPU, beside vLLM and the hardware's floor."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from vllm_dsv4_rocm import compat
from vllm_dsv4_rocm.cli.support import positive, use_best_device, versions
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.bench import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "only", nargs="*", metavar="WORK", help="start of a row's name, such as sparse or engine"
    )
    parser.add_argument(
        "--output", type=Path, default=Path("dsv4-bench"), help="a folder (dsv4-bench)"
    )
    engine = parser.add_argument_group("the engine slice")
    engine.add_argument("--layers", type=positive, default=8, help="of Flash's 43 (8)")
    engine.add_argument("--context", type=positive, nargs="+", default=[8192], help="(8192)")
    engine.add_argument("--batch", type=positive, nargs="+", default=[1, 8, 64], help="(1 8 64)")
    engine.add_argument("--max-model-len", type=positive, help="(just over the longest context)")
    engine.add_argument("--drafted", type=positive, default=0, help="DSpark tokens a step (none)")
    engine.add_argument("--ours-only", action="store_true", help="skip vLLM's own model class")


def _claim(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in folder.iterdir()}
    except OSError as error:
        raise SetupError(f"Cannot write {folder}: {error.strerror}. Change --output.") from None
    if names and not (names <= set(report.FILES) and report.is_ours(folder)):
        raise SetupError(f"{folder} holds other files. Name a new or empty folder with --output.")


def run(args: argparse.Namespace) -> int:
    compat.require_supported_vllm()
    if use_best_device() == "cpu":
        raise SetupError("Benchmarks need a GPU, and PyTorch sees none. Run `dsv4-rocm doctor`.")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    import torch

    from vllm_dsv4_rocm.toolkit.bench import engine, ops, timing, workloads

    starts = tuple(text.lower() for text in args.only) or ("",)
    chosen = [work for work in workloads.SUITE if work.name.lower().startswith(starts)]
    with_engine = "engine".startswith(starts)
    if not chosen and not with_engine:
        groups = ", ".join(dict.fromkeys(work.group for work in workloads.SUITE))
        raise SetupError(f"No benchmark starts with {args.only}. Choose among {groups}, engine.")
    _claim(args.output)
    device, ceilings, results = torch.device("cuda", 0), timing.ceilings(), []
    machine = {
        "device": torch.cuda.get_device_name(device),
        "copy rate": f"{ceilings.bytes_per_us / 1e6:.2f} TB/s",
        "BF16 rate": f"{ceilings.flop_per_us / 1e6:.0f} TFLOP/s",
        **versions(),
    }
    steps = len(chosen) + with_engine
    for done, work in enumerate(chosen):
        print(f"[{done + 1}/{steps}] {work.name}", file=sys.stderr, flush=True)
        results.append(ops.benchmark(work, device, ceilings))
    if with_engine:
        print(f"[{steps}/{steps}] engine, which takes a few minutes", file=sys.stderr, flush=True)
        shape = engine.Slice(
            args.layers, args.context, args.batch, args.max_model_len, args.drafted
        )
        with tempfile.TemporaryDirectory() as scratch:
            results += engine.benchmark(shape, Path(scratch), ceilings, not args.ours_only)
    print(report.table(results))
    written = report.write(results, machine, args.output)
    print("Wrote", *written)
    if len(written) < len(report.FILES):
        print("Install matplotlib to get a chart too.")
    return int(any(r.ours_us is None and not r.note.startswith("skipped") for r in results))
