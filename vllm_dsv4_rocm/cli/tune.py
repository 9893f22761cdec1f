"""Time candidate tiles for what a deployment launches on this GPU, and keep the fastest.

The result is one file, which a server on this GPU finds as it starts. No weights are read. Ctrl-C
keeps the best so far, and a later run goes on from there.
"""

import argparse
import contextlib
import functools
import math
import os
import signal
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dsv4_kernels import gpus
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint import generations, locate, released, spec
from vllm_dsv4_rocm.cli.support import ARCHITECTURES, positive, use_best_device, versions
from vllm_dsv4_rocm.errors import SetupError, one_line
from vllm_dsv4_rocm.toolkit import display

if TYPE_CHECKING:
    import torch

    from vllm_dsv4_rocm.models.launches.unstarted import UnstartedEngine
    from vllm_dsv4_rocm.runtime.tuning import Tuning
    from vllm_dsv4_rocm.toolkit.tune.session import Session

_MAX_DECODE, _PREFILL, _MAX_BATCH = 512, 8192, 1 << 16
_MAX_CACHED_TOKENS = 1 << 26
"""In all requests of a timed step. One layer's caches then take 12 GB."""
_CHECK_SECONDS, _CHECK_SHARE = 30, 0.2
"""The search leaves the lesser of these to the self-check."""
_THRESHOLD_SHARE = 0.25


def _minutes(text: str) -> float:
    """An argument type."""
    with contextlib.suppress(ValueError):
        if 0 < (value := float(text)) < math.inf:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    names = ", ".join(released.NAMES)
    add("model", nargs="?", metavar="MODEL", help=f"a folder, a hub id, {names} (flash)")
    add("--tensor-parallel-size", "-tp", type=positive, metavar="N", help="(as `serve` chooses)")
    add("--minutes", type=_minutes, default=10, metavar="M", help="timing AITER comes on top (10)")
    add("--max-model-len", type=positive, metavar="N", help="the server's (the model's own)")
    add("--context", type=positive, default=8192, metavar="N", help="a request's tokens (8192)")
    add("--drafted", type=positive, default=0, metavar="N", help="draft tokens a request (none)")
    add(
        "--batch",
        type=positive,
        nargs="+",
        metavar="N",
        help="the tokens in a step; over 512 it is a prefill (1 2 4 ... requests, and 8192)",
    )
    add("--jobs", type=positive, metavar="N", help="compilers at once (all cores but two, to 24)")
    add(
        "--start-from",
        choices=(*ARCHITECTURES, gpus.HOPPER.name),
        help="the shipped tiles of this GPU, in place of those in use",
    )


def _content(model: str | None, drafted: int) -> dict[str, Any]:
    if model is None or (model in released.NAMES and not Path(model).is_dir()):
        return released.config(model or "flash", draft="dspark" if drafted else None)
    return locate.config(model)


def hardware() -> tuple["torch.device", gpus.Gpu]:
    """Where tensors live, and the GPU that kernels are built for."""
    if (name := use_best_device()) == "cpu":
        raise SetupError("Tuning needs a GPU, and PyTorch sees none. Run `dsv4-rocm doctor`.")
    import torch

    from dsv4_kernels.device import detect

    return torch.device(name), detect(torch.device(name))


def _claim(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SetupError(
            f"Cannot write to {folder}: {error.strerror}. "
            f"Name another folder with {settings.variable('tuning')}."
        ) from None


def _start(folder: Path, gpu: gpus.Gpu, other: str | None) -> "Tuning":
    from vllm_dsv4_rocm.runtime import tuning

    if other is not None:
        display.note(f"Starting from the tiles of {other}.")
        return tuning.Tuning(gpus.find(other).tiles)
    path = tuning.path_for(folder, gpu)
    if path.exists():
        try:
            found = tuning.read(path, gpu)
            display.note(f"Going on from {path}.")
            if losses := found.losses(path):
                display.warn(losses)
            return found
        except tuning.Unusable as why:
            display.warn(f"{path} {why}. It will be replaced.")
    return tuning.Tuning(gpu.tiles)


def _batches(given: list[int] | None, query_len: int, context: int) -> list[int]:
    most = min(_MAX_DECODE // query_len, _MAX_CACHED_TOKENS // context) * query_len
    if not most:
        raise SetupError("No decode step holds one such request. Lower --drafted or --context.")
    if not given:
        return [
            *(query_len << shift for shift in range((most // query_len).bit_length())),
            _PREFILL,
        ]
    if max(given) > _MAX_BATCH:
        raise SetupError(f"--batch goes up to {_MAX_BATCH}.")
    if any(most < size <= _MAX_DECODE for size in given) and most + query_len <= _MAX_DECODE:
        raise SetupError(f"At a context of {context}, a decode step's --batch goes up to {most}.")
    return sorted(set(given))


def _engine(args: argparse.Namespace, content: dict[str, Any], tp_size: int) -> "UnstartedEngine":
    import torch

    from vllm_dsv4_rocm.models.launches.unstarted import UnstartedEngine

    options: dict[str, Any] = {"tensor_parallel_size": tp_size}
    options["max_num_batched_tokens"] = max(_MAX_DECODE, *args.batch)
    options |= {"max_model_len": args.max_model_len} if args.max_model_len else {}
    if args.drafted:
        method = "dspark" if generations.parse(content).dspark_layers else "mtp"
        options["speculative_config"] = {"method": method, "num_speculative_tokens": args.drafted}
    engine = UnstartedEngine(content, options, torch.cuda.get_device_properties(0).total_memory)
    try:
        _ = engine.config
    except ValueError as error:
        raise SetupError(f"vLLM refuses this deployment: {one_line(error)}") from None
    return engine


def _check_ours_reads(content: dict[str, Any]) -> None:
    if foreign := generations.foreign_format(content):
        raise SetupError(
            f"vLLM's own model class serves a checkpoint with {foreign}, and reads no tuning file."
        )


def _warn_of_handover(engine: "UnstartedEngine") -> None:
    """Of one that this environment causes. The server's may be another."""
    from vllm_dsv4_rocm.deployment import features

    switch = None if settings.load().enable else f"{settings.variable('enable')}=0"
    if reason := switch or features.handover_reason(engine.config):
        display.warn(f"With {reason}, vLLM's own model class serves, and reads no tuning file.")


def _conclude(session: "Session", path: Path, was_stopped: bool) -> int:
    from vllm_dsv4_rocm.toolkit.tune import report

    search = session.search
    report.show(search, session.comparisons)
    counts = f"{search.num_trials} candidates were tried, and {len(search.rejections)} rejected."
    display.say(f"\n{counts}\nWrote {path}")
    if broken := session.broken():
        finding = f"no tile works for {'; '.join(broken)}."
        display.verdict(False, finding, "run `dsv4-rocm doctor`, and report both outputs.")
        return 1
    finding = f"{len(search.winners)} new tiles save {report.gain(search):.1%} of an average step."
    if was_stopped:
        display.verdict(True, f"stopped early; {finding}", "run this again to go on from here.")
        return 130
    display.verdict(True, finding, "start the server. Its log should show `tiles  tuned`.")
    return 0


def _tp_size(args: argparse.Namespace, described: spec.ModelSpec) -> int:
    import torch

    from vllm_dsv4_rocm.toolkit.recipes.placeholders import largest_tp_size

    size = args.tensor_parallel_size or largest_tp_size(
        described.o_groups, torch.cuda.device_count()
    )
    described.check_tensor_parallel(size)
    return size


def run(args: argparse.Namespace) -> int:
    seconds = 60 * args.minutes
    deadline = time.monotonic() + seconds - min(_CHECK_SECONDS, _CHECK_SHARE * seconds)
    args.batch = _batches(args.batch, 1 + args.drafted, args.context)
    settings.require_supported_vllm()
    content, folder = _content(args.model, args.drafted), settings.load().tuning_folder
    _check_ours_reads(content)
    tp_size = _tp_size(args, generations.parse(content))
    device, gpu = hardware()
    _claim(folder)
    import torch

    from vllm_dsv4_rocm.runtime import tuning
    from vllm_dsv4_rocm.toolkit.bench.processes import served_environment
    from vllm_dsv4_rocm.toolkit.tune import pool

    # vLLM and AITER read these as they are imported, here and in the pool's processes.
    os.environ.update({"VLLM_LOGGING_LEVEL": "ERROR"} | served_environment(gpu))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    path, start = tuning.path_for(folder, gpu), _start(folder, gpu, args.start_from)
    card = torch.cuda.get_device_properties(0).name
    display.note(f"Tuning {card} for {args.model or 'flash'} at TP{tp_size}.")
    with contextlib.closing(pool.Processes(device, args.jobs or pool.default_jobs())) as processes:
        from vllm_dsv4_rocm.toolkit.tune import deployment, thresholds
        from vllm_dsv4_rocm.toolkit.tune.session import Session

        engine = _engine(args, content, tp_size)
        _warn_of_handover(engine)
        list_works = functools.partial(
            deployment.works, engine, batches=args.batch, context=args.context
        )
        until = time.monotonic() + _THRESHOLD_SHARE * seconds
        with display.progress("Timing the thresholds between methods."):
            moved = thresholds.choose(
                replace(gpu, tiles=start.tiles),
                list_works,
                processes,
                lambda: time.monotonic() > until,
            )
        start, works = replace(start, tiles=moved.tiles), list_works(moved)
        about = {"card": card, "versions": versions(), "hidden_size": engine.spec.hidden_size}
        about |= engine.options | {"context": args.context, "started_from": args.start_from}
        session, was_stopped = Session(gpu, start, works, processes, path, about), False
        try:
            session.improve(deadline)
            session.verify(functools.partial(deployment.launches, engine))
            session.compare_backends(processes, engine)
        except KeyboardInterrupt:
            was_stopped = True
            session.save()
    return _conclude(session, path, was_stopped)
