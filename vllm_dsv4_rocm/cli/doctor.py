"""Check a deployment on this machine: who serves it, each GPU, their links, and every kernel.

It takes the MODEL, recipe and vLLM flags that `serve` takes, and without MODEL checks Flash's
shapes. It reads no weights. With no GPU it fails, unless you give --recipe cpu.
"""

import argparse
import functools
import json
import os
import platform
import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_dsv4_rocm import cpu, settings
from vllm_dsv4_rocm.checkpoint import released
from vllm_dsv4_rocm.cli import serve
from vllm_dsv4_rocm.cli.support import ARCHITECTURES, positive, rocm_version, versions
from vllm_dsv4_rocm.deployment import deepep
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit import display, serving
from vllm_dsv4_rocm.toolkit.doctor import checkpoint, no_gpu, report, supervisor
from vllm_dsv4_rocm.toolkit.doctor.supervisor import Finding
from vllm_dsv4_rocm.toolkit.recipes import checks, deploy, machine, secrets
from vllm_dsv4_rocm.toolkit.recipes.flags import Flags
from vllm_dsv4_rocm.toolkit.recipes.machine import Machine
from vllm_dsv4_rocm.toolkit.recipes.recipe import load_recipes

_FIELDS = ("name", "vgprs", "spills", "lds_bytes", "matrix_instructions")
# Only these are reported, since other variables may hold secrets.
_OTHER_VARIABLES = (
    "VLLM_ROCM_USE_AITER",
    "VLLM_USE_BREAKABLE_CUDAGRAPH",
    "HSA_OVERRIDE_GFX_VERSION",
)
_CPU = Machine("a CPU")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [options] [vllm serve flags]"
    parser.add_argument("--recipe", choices=load_recipes(), help="as for serve (tp)")
    parser.add_argument("--concurrency", type=positive, metavar="N", help="as for serve")
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument(
        "--skip-tokenizer-init", action="store_true", help="MODEL need not hold a tokenizer"
    )
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--checkpoint-only", action="store_true", help="only read MODEL's files")
    only.add_argument("--compile-for", choices=ARCHITECTURES, help="only compile; needs no GPU")
    parser.set_defaults(vllm_flags=[])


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
        next_step = (
            report.PLEASE_REPORT if problems else f"Run `dsv4-rocm doctor` on a {architecture}."
        )
        display.verdict(not problems, summary, next_step)
    return int(bool(problems))


def _model(words: list[str]) -> str | None:
    """vLLM's parser takes seconds to import, so it is asked only if a flag comes first."""
    if not words:
        return None
    return Flags(words).model if words[0].startswith("-") else words[0]


def _describe(node: Machine | None) -> str:
    if node is None:
        return "none"
    if node is _CPU:
        return "a CPU, so kernels run in Triton's interpreter"
    return (
        f"{node.gpus} x {node.title}, {node.architecture}, "
        f"{(node.memory_bytes or 0) / machine.GIB:.0f} GiB, {node.compute_units} compute units"
    )


class _Examination:
    """One run over this machine, with the variables that `serve` would set."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._recipe_name = args.recipe or ("cpu" if settings.load().cpu else "tp")
        self._recipe = load_recipes()[self._recipe_name]
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        if self._recipe.on_cpu:
            os.environ.update(cpu.ENVIRONMENT)
        self._node = _CPU if self._recipe.on_cpu else machine.present()
        if self._node is not None:
            # vLLM and AITER read these as they are imported.
            architecture = None if self._node is _CPU else self._node.architecture
            os.environ.update(self._recipe.variables(architecture) | os.environ)
        self.model = _model(args.vllm_flags)
        self.deployment: deploy.Deployment | None = None
        self._verdict: serving.Verdict | None = None

    def _prepare(self, node: Machine, words: list[str]) -> deploy.Deployment:
        words = words + ["--skip-tokenizer-init"] * self._args.skip_tokenizer_init
        deploy.check_inputs(words)
        given = (*deploy.read(words), os.environ, node, self._args.concurrency)
        return deploy.prepare(self._recipe, *given)

    def _deploy(self, node: Machine) -> tuple[deploy.Deployment, serving.Verdict]:
        """Raises what `serve` would."""
        if self.model is None:
            with tempfile.TemporaryDirectory() as flash:
                Path(flash, "config.json").write_text(json.dumps(released.config("flash")))
                deployment = self._prepare(node, [flash, *self._args.vllm_flags])
        else:
            deployment = self.deployment = self._prepare(node, self._args.vllm_flags)
        if deployment.unchecked:
            raise SetupError(deployment.unchecked)
        if node is _CPU:
            return deployment, serving.who_serves(deployment, None)
        deepep.check_library(deployment.flags.args.all2all_backend)
        if self.model is not None:
            return deployment, serve.check(deployment, node, force=False, way_out="")
        # Flash only lends its shapes, so it need not fit.
        checks.hardware(deployment.flags, node)
        return deployment, serving.who_serves(deployment, node.architecture)

    def _devices(self, node: Machine, deployment: deploy.Deployment | None) -> list[str]:
        count = node.gpus if deployment is None else checks.ranks_here(deployment.flags.args)
        if node is _CPU:
            return ["cpu"] * (1 if deployment is None else max(count, 1))
        named = (deployment and deployment.flags.args.device_ids) or ()
        indices = [index for index in named if isinstance(index, int)] or range(node.gpus)
        return [f"cuda:{index}" for index in indices[: max(count, 1)]]

    def _on_hardware(
        self, node: Machine, deployment: deploy.Deployment | None
    ) -> Iterator[Finding]:
        from vllm_dsv4_rocm.toolkit.doctor import op_checks, ranks

        devices = self._devices(node, deployment)
        for index in range(0 if node is _CPU else node.gpus):
            if f"cuda:{index}" not in devices:
                yield Finding(f"GPU {index}", "", "skipped", "the deployment does not use it")
        yield from ranks.run(devices)
        if self._verdict is not None and not self._verdict.is_ours:
            yield Finding("this plugin's kernels", "", "skipped", "vLLM's class uses none of them")
            return
        # The interpreter has no binaries to list, so its process is spared vLLM's import.
        listed = None if node is _CPU else deployment
        yield from supervisor.run(functools.partial(op_checks.on_this_machine, devices[0], listed))

    def _findings(self) -> Iterator[Finding]:
        if self._node is None:
            yield Finding(report.GPU, "", "failed", f"PyTorch sees none. {no_gpu.cause()}")
            return
        try:
            settings.require_supported_vllm()
        except SetupError as error:
            yield Finding("vLLM's version", "", "failed", str(error))
            yield from self._on_hardware(self._node, None)
            return
        try:
            deployment, self._verdict = self._deploy(self._node)
        except SetupError as error:
            yield Finding(report.DEPLOYMENT, "", "failed", str(error))
            return
        os.environ.update(deployment.env)
        ours = ["This plugin's model class serves."] * self._verdict.is_ours
        about = " ".join([f"Recipe {self._recipe_name}.", *ours, *self._verdict.notices])
        yield Finding(report.DEPLOYMENT, "", "passed", about)
        yield from self._on_hardware(self._node, deployment)

    def _say(self, *lines: str) -> None:
        # Looked up each time, since a progress bar puts its own streams in their place.
        print(*lines, sep="\n", file=sys.stderr if self._args.json else sys.stdout, flush=True)

    def run(self) -> dict[str, Any]:
        """Each line is printed at once, so that a hang of the whole machine loses none."""
        flags = {settings.variable(flag): value for flag, value in settings.values().items()}
        flags |= {name: os.environ[name] for name in _OTHER_VARIABLES if name in os.environ}
        software = {"python": platform.python_version(), "rocm": str(rocm_version()), **versions()}
        device, rows = _describe(self._node), []
        self._say(f"Device: {device}\nVersions: {report.pairs(software)}\nFlags:")
        self._say(*(f"  {name}={value}" for name, value in flags.items()))
        with display.progress("Checking. This takes a few minutes."):
            for finding in self._findings():
                rows.append(finding._asdict())
                self._say(report.line(rows[-1]))
        found = {"device": device, "versions": software, "flags": flags, "checks": rows}
        if self._verdict is not None:
            found["deployment"] = {"recipe": self._recipe_name, **self._verdict._asdict()}
        return found


def _next_step(args: argparse.Namespace, model: str | None) -> str:
    if model is None or args.checkpoint_only:
        return f"dsv4-rocm plan {shlex.quote(model or 'MODEL')}"
    words = secrets.redacted(args.vllm_flags) + ["--recipe", args.recipe] * bool(args.recipe)
    words += ["--concurrency", str(args.concurrency)] * bool(args.concurrency)
    words += ["--skip-tokenizer-init"] * args.skip_tokenizer_init
    return shlex.join(["dsv4-rocm", "serve", *words])


def run(args: argparse.Namespace) -> int:
    words = args.vllm_flags
    if args.compile_for:
        if words or args.recipe:
            raise SetupError(
                "--compile-for builds for the released models. Drop MODEL and its flags."
            )
        return _compile(args.compile_for, args.json)
    if args.checkpoint_only and (len(words) != 1 or words[0].startswith("-") or args.recipe):
        raise SetupError("--checkpoint-only needs a MODEL, and takes no recipe or flag of vLLM's.")
    examination = None if args.checkpoint_only else _Examination(args)
    found, model = (examination.run(), examination.model) if examination else ({}, words[0])
    if model is not None:
        needs_tokenizer = not args.skip_tokenizer_init
        with display.progress("Checking the checkpoint.", announce=False):
            found["checkpoint"] = (
                checkpoint.report_as_served(model, needs_tokenizer, examination.deployment)
                if examination
                else checkpoint.report(model, needs_tokenizer)
            )
    is_good, finding, next_step = report.verdict(found, _next_step(args, model))
    if args.json:
        print(json.dumps(found | {"ok": is_good}, indent=1))
    else:
        report.show(found)
        display.verdict(is_good, finding, next_step)
    return int(not is_good)
