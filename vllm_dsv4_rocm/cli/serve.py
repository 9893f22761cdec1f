"""Check a deployment, set its environment, and become `vllm serve`.

Flags that are not listed here go to vLLM, after MODEL.
They and your variables win over the recipe's.
"""

import argparse
import os
import shutil
import sys
import sysconfig

from vllm_dsv4_rocm import compat, settings
from vllm_dsv4_rocm.cli.support import ARCHITECTURES, positive
from vllm_dsv4_rocm.deployment import deepep
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.recipes import book, plan
from vllm_dsv4_rocm.toolkit.recipes.flags import Flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a hub id")
    parser.add_argument("--recipe", choices=book.load(), help="tp, or cpu if there is no GPU")
    parser.add_argument("--concurrency", type=positive, metavar="N", help="clients at once")
    parser.add_argument("--arch", choices=ARCHITECTURES, help="plan for a node of eight of these")
    parser.add_argument("--dry-run", action="store_true", help="print the command and stop")
    parser.add_argument("--json", action="store_true", help="a dry run that prints JSON")
    parser.add_argument("--docker", action="store_true", help="use the container image")
    parser.set_defaults(vllm_flags=[])


def _machine(architecture: str | None, dry: bool) -> plan.Machine:
    if architecture and dry:
        return plan.Machine(architecture)
    import torch

    if settings.load().cpu or not torch.cuda.is_available():
        return plan.Machine(architecture)
    from dsv4_kernels.device import detect

    gpu, memory = detect(torch.device("cuda", 0)), torch.cuda.get_device_properties(0).total_memory
    return plan.Machine(
        architecture or gpu.name, torch.cuda.device_count(), gpu.compute_units, memory
    )


def _become(command: plan.Command) -> int:
    name = command.argv[0]
    # The vLLM beside this plugin, even when its environment is not activated.
    program = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if program is None:
        raise SetupError(f"There is no `{name}` on PATH. Install it, or use --dry-run.")
    print(command.as_log(), file=sys.stderr, flush=True)
    os.execve(program, command.argv, os.environ | command.env)


def run(args: argparse.Namespace) -> int:
    dry, recipes = args.dry_run or args.json, book.load()
    on_cpu = args.recipe and recipes[args.recipe].on_cpu
    machine = plan.Machine("a CPU") if on_cpu else _machine(args.arch, dry)
    recipe = recipes[args.recipe or ("tp" if machine.architecture else "cpu")]
    flags = Flags(args.vllm_flags)
    command = plan.plan(recipe, args.model, flags, os.environ, machine, args.concurrency)
    if args.docker:
        command = plan.in_container(command, recipe, os.environ)
    if dry:
        print(command.as_json() if args.json else command.as_shell())
        return 0
    if not args.docker:
        if machine.compute_units is None and not recipe.on_cpu:
            raise SetupError("PyTorch sees no GPU. Use --recipe cpu, or --dry-run.")
        compat.require_supported_vllm()
        deepep.check_library(Flags(command.argv[3:]).text("all2all-backend"))
    return _become(command)
