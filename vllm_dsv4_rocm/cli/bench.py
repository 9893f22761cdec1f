"""Time the ops, or one rank of a real deployment, beside vLLM's own code and the hardware's floor.

With no WORK it times every op, and then one rank of flash-ep8.
"""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING
from unittest import mock

from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.cli.support import positive, use_best_device, versions
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit import display, folders
from vllm_dsv4_rocm.toolkit.bench import deployments, plans, report, results, verdict

if TYPE_CHECKING:
    from vllm_dsv4_rocm.toolkit.bench.workloads import Workload


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "only",
        nargs="*",
        metavar="WORK",
        help=f"a deployment ({', '.join(deployments.DEPLOYMENTS)}), "
        "or the start of a row's name, such as sparse",
    )
    parser.add_argument(
        "--output", type=Path, default=Path("dsv4-bench"), help="a folder (dsv4-bench)"
    )
    parser.add_argument(
        "--compare", type=Path, metavar="FOLDER", help="an earlier --output; regressions fail"
    )
    engine = parser.add_argument_group("deployments")
    engine.add_argument("--layers", type=positive, help="(8 to 12, by the deployment)")
    engine.add_argument(
        "--context", type=positive, nargs="+", help="(8192, 4096 at batch 256; agentic: to 524288)"
    )
    engine.add_argument("--batch", type=positive, nargs="+", help="(1 8 64 256; agentic: 1 4 16)")
    engine.add_argument(
        "--max-model-len", type=positive, help="(16384 or what is needed; agentic: the model's)"
    )
    engine.add_argument(
        "--drafted", type=positive, default=0, help="DSpark tokens a step (none; agentic: 6)"
    )
    engine.add_argument("--ours-only", action="store_true", help="skip vLLM's own model class")
    engine.add_argument(
        "--timeline", action="store_true", help="save each kernel's time in each kind of step"
    )


def _choose(args: argparse.Namespace) -> tuple[list["Workload"], list[plans.Plan]]:
    from vllm_dsv4_rocm.toolkit.bench.workloads import SUITE

    words = tuple(dict.fromkeys(word.lower() for word in args.only)) or ("",)
    names = [word for word in words if word in deployments.DEPLOYMENTS]
    names += [] if args.only else [deployments.DEFAULT]
    chosen = [work for work in SUITE if work.name.lower().startswith(words)]
    known = [work.name.lower() for work in chosen]
    unknown = [w for w in words if w not in names and not any(n.startswith(w) for n in known)]
    if unknown:
        choices = dict.fromkeys([*deployments.DEPLOYMENTS, *(work.group for work in SUITE)])
        message = f"No benchmark starts with {unknown}. Choose among {', '.join(choices)}."
        if not chosen and not names:
            raise SetupError(message)
        display.warn(message)
    sizes = (args.layers, args.context, args.batch, args.max_model_len, args.drafted)
    return chosen, [plans.make(name, *sizes) for name in names]


def _measure(args: argparse.Namespace, earlier: results.Run | None, folder: Path) -> results.Run:
    """The folder is brought up to date after every figure, so a stopped run loses little."""
    import torch

    from dsv4_kernels.device import detect
    from vllm_dsv4_rocm.toolkit.bench import engine, processes, timing

    chosen, planned = _choose(args)
    device = torch.device("cuda", 0)
    gpu, ceilings = detect(device), timing.ceilings()
    rates = {
        "copy rate": f"{ceilings.bytes_per_us / 1e6:.2f} TB/s",
        "BF16 rate": f"{ceilings.flop_per_us / 1e6:.0f} TFLOP/s",
    }
    run = results.Run({"device": torch.cuda.get_device_name(device), **rates, **versions()}, [])
    report.write(run, earlier, folder, is_finished=False)
    if chosen:
        # vLLM reads these as it is imported.
        level = {"VLLM_LOGGING_LEVEL": "ERROR"} if "VLLM_LOGGING_LEVEL" not in os.environ else {}
        with mock.patch.dict(os.environ, processes.served_environment(gpu) | level):
            from vllm_dsv4_rocm.toolkit.bench import ops

            # A bar that drew itself from a thread would hold up the launches being timed.
            with display.progress("Timing the ops.", len(chosen), animate=False) as advance:
                for done, work in enumerate(chosen):
                    display.note(f"[{done + 1}/{len(chosen)}] {work.name}")
                    run.results.append(ops.benchmark(work, device, ceilings))
                    report.write(run, earlier, folder, is_finished=False)
                    advance()
    if planned:
        timing.release_memory()
        logs, op_results = folder / report.LOGS, run.results
        options = engine.Options(logs, not args.ours_only, args.timeline)
        with display.progress(f"Engines take a few minutes. Their logs are in {logs}."):
            for summaries in engine.benchmark(planned, gpu, ceilings, options, display.note):
                run.ranks = [rank for rank, _ in summaries]
                run.results = op_results + [row for _, rows in summaries for row in rows]
                report.write(run, earlier, folder, is_finished=False)
    return run


def run(args: argparse.Namespace) -> int:
    settings.require_supported_vllm()
    earlier = None if args.compare is None else results.load(args.compare)
    if use_best_device() == "cpu":
        raise SetupError("Benchmarks need a GPU, and PyTorch sees none. Run `dsv4-rocm doctor`.")
    folder = args.output
    if earlier is not None and folder.exists() and folder.samefile(args.compare):
        folder /= folders.COMPARED
    with report.output(folder) as output:
        measured = _measure(args, earlier, output.path)
        report.write(measured, earlier, output.path, is_finished=True)
        output.is_whole = measured.has_times
    display.markdown(report.tables(measured, earlier))
    print("Wrote", *(output.path / name for name in (report.TEXT, folders.RESULTS, report.PICTURE)))
    is_good = not verdict.problems(measured, earlier)
    print(*verdict.summary(measured, earlier), sep="\n")
    next_step = verdict.next_step(measured, earlier, output.path)
    display.verdict(is_good, verdict.finding(measured, earlier), next_step)
    return int(not is_good)
