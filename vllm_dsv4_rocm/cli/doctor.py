"""Check this GPU's results, a checkpoint's files, or the kernels' builds for an AMD GPU.

With no options it runs every backend of every op against its reference. It reads no weights.
"""

import argparse
import json
import os
import platform
import sys
from collections import Counter
from typing import Any

from vllm_dsv4_rocm import compat, settings
from vllm_dsv4_rocm.checkpoint import headers, locate, memory, spec
from vllm_dsv4_rocm.cli.support import ARCHITECTURES, use_best_device, versions
from vllm_dsv4_rocm.errors import SetupError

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
    os.environ.pop("TRITON_INTERPRET", None)
    print(f"Compiling for {architecture}. This takes a few minutes.", file=sys.stderr, flush=True)
    from vllm_dsv4_rocm.doctor import compile_gate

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
        described = spec.parse(spec.read_json(folder / "config.json"))
        problems = headers.problems(folder, described)
    except SetupError as error:
        return {"problems": [str(error)]}
    layouts = {f"TP{n}": (n, 1) for n in (1, 2, 4, 8) if described.groups % n == 0} | {
        "DP8": (1, 8)
    }
    return {
        "problems": problems,
        "format": described.format,
        "layers": described.layers,
        "weights_gib_a_rank": {
            name: round(memory.weight_bytes(described, *ranks) / 2**30, 1)
            for name, ranks in layouts.items()
        },
        "cache_gib_a_million_tokens": round(memory.cache_bytes(described, 1 << 20) / 2**30, 1),
    }


def _machine() -> dict[str, Any]:
    flags = {settings.variable(flag): value for flag, value in settings.values().items()}
    flags |= {name: os.environ[name] for name in _OTHER_VARIABLES if name in os.environ}
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    name = use_best_device()
    import torch

    from dsv4_kernels.device import detect
    from vllm_dsv4_rocm.doctor import op_checks

    device, checks = torch.device(name), []
    about = "no GPU, so kernels run in Triton's interpreter"
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        about = (
            f"{torch.cuda.device_count()} x {gpu.name}, {detect(device).name}, "
            f"{gpu.total_memory / 2**30:.0f} GiB, {gpu.multi_processor_count} compute units"
        )
    print("Checking the ops. This takes about a minute.", file=sys.stderr, flush=True)
    try:
        compat.require_supported_vllm()
    except SetupError as error:
        checks.append(op_checks.Finding("vLLM's version", "", "failed", str(error)))
    checks += op_checks.run(device)
    software = {"python": platform.python_version(), "rocm": str(torch.version.hip), **versions()}
    return {
        "device": about,
        "versions": software,
        "flags": flags,
        "checks": [check._asdict() for check in checks],
    }


def _print(report: dict[str, Any]) -> None:
    def pairs(values: dict[str, Any]) -> str:
        return ", ".join(f"{key} {value}" for key, value in values.items())

    if "checks" in report:
        print(f"Device: {report['device']}\nVersions: {pairs(report['versions'])}\nFlags:")
        print(*(f"  {name}={value}" for name, value in report["flags"].items()), sep="\n")
        print("Checks:", pairs(Counter(check["status"] for check in report["checks"])))
        for check in report["checks"]:
            if check["status"] != "passed":
                print("  {status}: {check} [{backend}]: {detail}".format(**check))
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
            print(f"  GiB of weights a rank: {pairs(checkpoint['weights_gib_a_rank'])}")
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
    report = {} if args.checkpoint_only else _machine()
    failed = any(check["status"] == "failed" for check in report.get("checks", ()))
    if args.model is not None:
        report["checkpoint"] = _checkpoint(args.model)
        failed |= bool(report["checkpoint"]["problems"])
    if args.json:
        print(json.dumps(report | {"ok": not failed}, indent=1))
    else:
        _print(report)
    return int(failed)
