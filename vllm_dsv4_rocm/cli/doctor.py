"""Check this GPU's results, a checkpoint's files, or the kernels' builds for an AMD GPU.

With no options it runs every backend of every op against its reference, on fixed cases and on each
deployment that `serve` would make here for MODEL, or else for Flash. It reads no weights.
"""

import argparse
import contextlib
import functools
import json
import os
import platform
import shlex
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from vllm_dsv4_rocm import cpu, settings
from vllm_dsv4_rocm.checkpoint import files, generations, spec
from vllm_dsv4_rocm.cli.support import ARCHITECTURES, rocm_version, use_best_device, versions
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit import display
from vllm_dsv4_rocm.toolkit.doctor import checkpoint, supervisor
from vllm_dsv4_rocm.toolkit.recipes.deploy import largest_tp_size
from vllm_dsv4_rocm.toolkit.recipes.recipe import load_recipes

_SHOWN = 20
_REPORT = "Please send this output in a hardware report."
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
    parser.add_argument(
        "--skip-tokenizer-init", action="store_true", help="MODEL need not hold a tokenizer"
    )
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--checkpoint-only", action="store_true", help="skip the ops")
    only.add_argument("--compile-for", choices=ARCHITECTURES, help="only compile; needs no GPU")


def _compile(architecture: str, as_json: bool) -> int:
    settings.require_supported_vllm()
    cpu.compile_only()
    with display.progress(f"Compiling for {architecture}. This takes a few minutes."):
        from vllm_dsv4_rocm.toolkit.doctor import compile_gate

        kernels = compile_gate.build(architecture)
    problems = compile_gate.problems(architecture, kernels)
    summary = f"{len(kernels)} kernels, {len(problems)} problems."
    if as_json:
        print(json.dumps({"kernels": [{f: getattr(k, f) for f in _FIELDS} for k in kernels]}))
        print(*problems, summary, sep="\n", file=sys.stderr)
    else:
        rows = [(k.vgprs, k.spills, k.lds_bytes, k.matrix_instructions, k.name) for k in kernels]
        display.table(("VGPRs", "spills", "LDS", "matrix", "kernel"), rows, range(4))
        for problem in problems:
            display.note(problem)
        next_step = _REPORT if problems else f"Run `dsv4-rocm doctor` on a {architecture}."
        display.verdict(not problems, summary, next_step)
    return int(bool(problems))


def _served_model(model: str | None) -> tuple[dict[str, Any], spec.ModelSpec]:
    """The config whose shapes are checked. The checkpoint's own report names what is wrong."""
    if model is not None:
        with contextlib.suppress(SetupError):
            content = files.read_json(checkpoint.folder_of(model) / "config.json")
            return content, generations.parse(content)
    from vllm_dsv4_rocm.checkpoint import released

    content = released.config("flash")
    return content, generations.parse(content)


def _describe(name: str) -> tuple[str, int]:
    """The device in words, and the number of GPUs. It also sets what `serve` would set."""
    import torch

    from dsv4_kernels.device import detect

    device = torch.device(name)
    if device.type == "cpu":
        return "no GPU, so kernels run in Triton's interpreter", 0
    card, count = torch.cuda.get_device_properties(device), torch.cuda.device_count()
    for variable, value in load_recipes()["tp"].variables(detect(device).name).items():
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
        settings.require_supported_vllm()
    except SetupError as error:
        yield supervisor.Finding("vLLM's version", "", "failed", str(error))
        yield from supervisor.run(functools.partial(list_jobs, content=None))
    else:
        yield from supervisor.run(functools.partial(list_jobs, content=content))


def _pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in values.items())


def _line(check: dict[str, str]) -> str:
    return "  {status}: {check} [{backend}]: {detail}".format(**check).removesuffix(": ")


def _machine(model: str | None, as_json: bool) -> dict[str, Any]:
    """Each line is printed at once, so that a hang of the whole machine loses none."""

    def say(*lines: str) -> None:
        # Looked up each time, since a progress bar puts its own streams in their place.
        print(*lines, sep="\n", file=sys.stderr if as_json else sys.stdout, flush=True)

    flags = {settings.variable(flag): value for flag, value in settings.values().items()}
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    name = use_best_device()
    about, gpus = _describe(name)
    flags |= {name: os.environ[name] for name in _OTHER_VARIABLES if name in os.environ}
    software = {"python": platform.python_version(), "rocm": str(rocm_version()), **versions()}
    say(f"Device: {about}\nVersions: {_pairs(software)}\nFlags:")
    say(*(f"  {name}={value}" for name, value in flags.items()))
    checks = []
    with display.progress("Checking the ops. This takes a few minutes."):
        for finding in _findings(name, gpus, model):
            checks.append(finding._asdict())
            say(_line(checks[-1]))
    return {"device": about, "versions": software, "flags": flags, "checks": checks}


def _print_checkpoint(found: dict[str, Any]) -> None:
    problems = found["problems"]
    display.say(f"Checkpoint: {len(problems) or 'no'} problem{'s' * (len(problems) != 1)}")
    for problem in problems[:_SHOWN]:
        display.say(f"  {problem}", "red")
    if len(problems) > _SHOWN:
        display.say(f"  ... and {len(problems) - _SHOWN} more, which --json lists.")
    for note in found["notes"]:
        display.say(f"  Note: {note}")
    if "format" in found:
        display.say(f"  {found['layers']} layers, {found['format']} experts")
    if "weights_gib_a_rank" in found:
        weights = found["weights_gib_a_rank"]
        display.table(
            ("GiB a rank", *weights), [("Weights", *weights.values())], range(1, len(weights) + 1)
        )
        display.say(
            f"GiB of cache for a million tokens: {found['cache_gib_a_million_tokens']}, "
            f"at {found['max_num_batched_tokens']} batched tokens"
        )


def _failures(report: dict[str, Any]) -> list[dict[str, str]]:
    return [check for check in report.get("checks", ()) if check["status"] == "failed"]


def _verdict(report: dict[str, Any], model: str | None) -> tuple[bool, str, str]:
    if report.get("checkpoint", {}).get("problems"):
        return False, "FAILED. The checkpoint is not fit to serve.", "Mend it, and run this again."
    if failures := _failures(report):
        return (
            False,
            f"FAILED. {len(failures)} of {len(report['checks'])} checks failed.",
            f"Serve with the flag that each failure names. {_REPORT}",
        )
    passed = ["every check that ran has passed"] if "checks" in report else []
    passed += ["no problem was found in the checkpoint"] if model is not None else []
    next_step = f"dsv4-rocm plan {shlex.quote(model or 'MODEL')}"
    return True, f"{', and '.join(passed)}.", next_step


def _print(report: dict[str, Any]) -> None:
    if "checks" in report:
        display.say(f"Checks: {_pairs(Counter(check['status'] for check in report['checks']))}")
        for check in _failures(report):
            display.say(_line(check), "red")
    if "checkpoint" in report:
        _print_checkpoint(report["checkpoint"])


def run(args: argparse.Namespace) -> int:
    if args.compile_for:
        if args.model is not None:
            raise SetupError("--compile-for builds for the released models. Drop MODEL.")
        return _compile(args.compile_for, args.json)
    if args.checkpoint_only and args.model is None:
        raise SetupError("--checkpoint-only needs a MODEL.")
    report = {} if args.checkpoint_only else _machine(args.model, args.json)
    if args.model is not None:
        with display.progress("Checking the checkpoint.", announce=False):
            report["checkpoint"] = checkpoint.report(args.model, not args.skip_tokenizer_init)
    is_good, finding, next_step = _verdict(report, args.model)
    if args.json:
        print(json.dumps(report | {"ok": is_good}, indent=1))
    else:
        _print(report)
        display.verdict(is_good, finding, next_step)
    return int(not is_good)
