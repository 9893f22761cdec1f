"""Check this GPU's results, a checkpoint's files, or the kernels' builds for an AMD GPU.

With no options it runs every backend of every op against its reference, on fixed cases and on each
launch that `serve` would make here for MODEL, or else for Flash. It reads no weights.
"""

import argparse
import contextlib
import functools
import json
import os
import platform
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from vllm_dsv4_rocm import compat, cpu, settings
from vllm_dsv4_rocm.checkpoint import files, headers, locate, memory, spec
from vllm_dsv4_rocm.cli.support import ARCHITECTURES, use_best_device, versions
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.doctor import supervisor
from vllm_dsv4_rocm.toolkit.recipes import book
from vllm_dsv4_rocm.toolkit.recipes.plan import largest_tp_size

_SHOWN = 20
_FIELDS = ("name", "vgprs", "spills", "lds_bytes", "matrix_instructions")
# Only these are reported, since other variables may hold secrets.
_OTHER_VARIABLES = (
    "VLLM_ROCM_USE_AITER",
    "VLLM_USE_BREAKABLE_CUDAGRAPH",
    "HSA_OVERRIDE_GFX_VERSION",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="also check this checkpoint")
    parser.add_argument("--json", action="store_true", help="print only JSON")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--checkpoint-only", action="store_true", help="skip the ops")
    only.add_argument("--compile-for", choices=ARCHITECTURES, help="only compile; needs no GPU")


def _compile(architecture: str, as_json: bool) -> int:
    compat.require_supported_vllm()
    # vLLM builds the layers on its CPU platform, and Triton compiles their kernels for real.
    os.environ.update(cpu.ENVIRONMENT, VLLM_LOGGING_STREAM="ext://sys.stderr")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    del os.environ["TRITON_INTERPRET"]
    print(f"Compiling for {architecture}. This takes a few minutes.", file=sys.stderr, flush=True)
    from vllm_dsv4_rocm.toolkit.doctor import compile_gate

    kernels = compile_gate.build(architecture)
    if as_json:
        print(json.dumps({"kernels": [{f: getattr(k, f) for f in _FIELDS} for k in kernels]}))
    else:
        print(f"{'VGPRs':>6}{'spills':>8}{'LDS':>8}{'matrix':>8}  kernel")
        for k in kernels:
            print(f"{k.vgprs:6}{k.spills:8}{k.lds_bytes:8}{k.matrix_instructions:8}  {k.name}")
    problems = compile_gate.problems(architecture, kernels)
    print(
        *problems, f"{len(kernels)} kernels, {len(problems)} problems.", sep="\n", file=sys.stderr
    )
    return int(bool(problems))


def _checkpoint(model: str) -> dict[str, Any]:
    try:
        folder = locate.folder(model) or locate.downloaded(model)
        described = spec.parse(files.read_json(folder / "config.json"))
        problems = headers.problems(folder, described)
    except SetupError as error:
        return {"problems": [str(error)]}
    layouts = {f"TP{n}": (n, 1) for n in (1, 2, 4, 8) if described.o_groups % n == 0} | {
        "DP8": (1, 8)
    }
    return {
        "problems": problems,
        "format": described.expert_format,
        "layers": described.num_layers,
        "weights_gib_a_rank": {
            name: round(memory.weight_bytes(described, *ranks) / 2**30, 1)
            for name, ranks in layouts.items()
        },
        "cache_gib_a_million_tokens": round(memory.cache_bytes(described, 1 << 20) / 2**30, 1),
    }


def _served_model(model: str | None) -> tuple[dict[str, Any], spec.ModelSpec]:
    """The config whose shapes are checked. The checkpoint's own report names what is wrong."""
    if model is not None:
        with contextlib.suppress(SetupError):
            folder = locate.folder(model) or locate.downloaded(model)
            content = files.read_json(folder / "config.json")
            return content, spec.parse(content)
    from vllm_dsv4_rocm.checkpoint import released

    content = released.config("flash")
    return content, spec.parse(content)


def _describe(name: str) -> tuple[str, int]:
    """The device in words, and the number of GPUs. It also sets what `serve` would set."""
    import torch

    from dsv4_kernels.device import detect

    device = torch.device(name)
    if device.type == "cpu":
        return "no GPU, so kernels run in Triton's interpreter", 0
    card, count = torch.cuda.get_device_properties(device), torch.cuda.device_count()
    for variable, value in book.load()["tp"].variables(detect(device).name).items():
        os.environ.setdefault(variable, value)
    return (
        f"{count} x {card.name}, {detect(device).name}, "
        f"{card.total_memory / 2**30:.0f} GiB, {card.multi_processor_count} compute units"
    ), count


def _findings(name: str, gpus: int, model: str | None) -> Iterator[supervisor.Finding]:
    from vllm_dsv4_rocm.toolkit.doctor import op_checks

    content, described = _served_model(model)
    list_jobs = functools.partial(
        op_checks.on_this_machine, name, tp_size=largest_tp_size(described.o_groups, gpus)
    )
    try:
        compat.require_supported_vllm()
    except SetupError as error:
        yield supervisor.Finding("vLLM's version", "", "failed", str(error))
        yield from supervisor.run(functools.partial(list_jobs, content=None))
    else:
        yield from supervisor.run(functools.partial(list_jobs, content=content))


def _pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in values.items())


def _line(check: dict[str, str]) -> str:
    return "  {status}: {check} [{backend}]: {detail}".format(**check).removesuffix(": ")


def _machine(model: str | None, progress: TextIO) -> dict[str, Any]:
    """Each line is printed at once, so that a hang of the whole machine loses none."""
    say = functools.partial(print, file=progress, flush=True)
    flags = {settings.variable(flag): value for flag, value in settings.values().items()}
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    name = use_best_device()
    import torch

    about, gpus = _describe(name)
    flags |= {name: os.environ[name] for name in _OTHER_VARIABLES if name in os.environ}
    software = {"python": platform.python_version(), "rocm": str(torch.version.hip), **versions()}
    say(f"Device: {about}\nVersions: {_pairs(software)}\nFlags:")
    say(*(f"  {name}={value}" for name, value in flags.items()), sep="\n")
    say("Checking the ops. This takes a few minutes.")
    checks = []
    for finding in _findings(name, gpus, model):
        checks.append(finding._asdict())
        say(_line(checks[-1]))
    return {"device": about, "versions": software, "flags": flags, "checks": checks}


def _print(report: dict[str, Any]) -> None:
    if "checks" in report:
        print("Checks:", _pairs(Counter(check["status"] for check in report["checks"])))
        for check in report["checks"]:
            if check["status"] == "failed":
                print(_line(check))
    if checkpoint := report.get("checkpoint"):
        problems = checkpoint["problems"]
        print(
            "Checkpoint:",
            f"{len(problems)} problems" if problems else "every tensor fits the config",
        )
        for problem in problems[:_SHOWN]:
            print(f"  {problem}")
        if len(problems) > _SHOWN:
            print(f"  ... and {len(problems) - _SHOWN} more, which --json lists.")
        if "format" in checkpoint:
            print(f"  {checkpoint['layers']} layers, {checkpoint['format']} experts")
            print(f"  GiB of weights a rank: {_pairs(checkpoint['weights_gib_a_rank'])}")
            print(
                f"  GiB of cache for a million tokens: {checkpoint['cache_gib_a_million_tokens']}"
            )


def run(args: argparse.Namespace) -> int:
    if args.compile_for:
        if args.model is not None:
            raise SetupError("--compile-for builds for the released models. Drop MODEL.")
        return _compile(args.compile_for, args.json)
    if args.checkpoint_only and args.model is None:
        raise SetupError("--checkpoint-only needs a MODEL.")
    progress = sys.stderr if args.json else sys.stdout
    report = {} if args.checkpoint_only else _machine(args.model, progress)
    failed = any(check["status"] == "failed" for check in report.get("checks", ()))
    if args.model is not None:
        report["checkpoint"] = _checkpoint(args.model)
        failed |= bool(report["checkpoint"]["problems"])
    if args.json:
        print(json.dumps(report | {"ok": not failed}, indent=1))
    else:
        _print(report)
    return int(failed)
