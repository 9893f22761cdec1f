"""Check a deployment, set its environment, and become `vllm serve`.

MODEL is a folder or a hub id. Flags that are not listed here go to vLLM.
They and your variables win over the recipe's. With neither VLLM_API_KEY nor --host, the server
listens on this machine only.
"""

import argparse
import dataclasses
import math
import os
import shutil
import sys
import sysconfig
from pathlib import Path

from vllm_dsv4_rocm.checkpoint import generations
from vllm_dsv4_rocm.cli.support import ARCHITECTURES, positive
from vllm_dsv4_rocm.deployment import deepep
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit import display, serving
from vllm_dsv4_rocm.toolkit.recipes import access, checks, deploy, docker, machine, session
from vllm_dsv4_rocm.toolkit.recipes.machine import Machine
from vllm_dsv4_rocm.toolkit.recipes.recipe import load_recipes

_USE_FORCE = "Add --force to try anyway."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # vLLM's parser finds MODEL, since only it knows which words are the values of its flags.
    parser.usage = "%(prog)s MODEL [options] [vllm serve flags]"
    parser.add_argument("--recipe", choices=load_recipes(), help="tp, or cpu if there is no GPU")
    parser.add_argument("--concurrency", type=positive, metavar="N", help="clients at once")
    named = parser.add_mutually_exclusive_group()
    named.add_argument("--arch", choices=ARCHITECTURES, help="plan for a node of eight of these")
    named.add_argument("--gpu", type=machine.card_name, metavar="CARD", help=machine.CARD_HELP)
    parser.add_argument("--gpus", type=positive, metavar="N", help="how many a node has")
    parser.add_argument("--dry-run", action="store_true", help="print the command and stop")
    parser.add_argument("--json", action="store_true", help="a dry run that prints JSON")
    parser.add_argument("--docker", action="store_true", help="use the container image")
    parser.add_argument(
        "--force", action="store_true", help="try even if it should not fit, or vLLM should refuse"
    )
    parser.set_defaults(vllm_flags=[])


def _machine(args: argparse.Namespace, dry: bool) -> Machine:
    """Its memory is unknown unless the card is named or present."""
    if args.gpu:
        found = machine.of_cards(args.gpu)
    elif (args.arch and dry) or (here := machine.present()) is None:
        found = Machine(args.arch)
    else:
        found = dataclasses.replace(here, architecture=args.arch or here.architecture)
    return dataclasses.replace(found, gpus=args.gpus or found.gpus)


def _judge(
    deployment: deploy.Deployment, gpus: Machine
) -> tuple[serving.Verdict, str | None, bool]:
    """Who serves, why the deployment should fail, and whether that is sure enough to stop it."""
    from vllm_dsv4_rocm.toolkit.plan import engine, report
    from vllm_dsv4_rocm.toolkit.plan.budget import Budget

    try:
        # With no GPU named or present, any card will do for vLLM's validation.
        card = machine.assumed(gpus) if gpus.architecture else machine.of_cards("mi355x")
        config = engine.configured(deployment, card)
    except (engine.Rejected, engine.Unchecked) as error:
        verdict = serving.who_serves(deployment, gpus.architecture)
        return verdict, str(error), isinstance(error, engine.Rejected)
    verdict = serving.who_serves(deployment, gpus.architecture, config)
    budget = Budget(config, deployment, card)
    if gpus.architecture is None or budget.fits(budget.shape):
        return verdict, None, False
    if gpus.memory_bytes is None and len(cards := machine.cards_of(gpus.architecture)) > 1:
        problem = f"{report.shortfall(budget)} Name yours with --gpu {' or '.join(cards)}."
        return verdict, problem, False
    return verdict, report.shortfall(budget), True


def _check_host_memory(deployment: deploy.Deployment, force: bool) -> None:
    """In a container that was given no GPU, the default recipe would fetch a whole model."""
    if deployment.content is None:
        return
    stored = generations.schema(generations.parse(deployment.content), "target").values()
    weights = sum(math.prod(entry.shape) * entry.item_bytes for entry in stored)
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if weights > host:
        problem = (
            f"PyTorch sees no GPU, and {weights / machine.GIB:.0f} GiB of weights do not fit in "
            f"this machine's {host / machine.GIB:.0f}. For another machine, give --gpu."
        )
        if not force:
            raise SetupError(f"{problem} {_USE_FORCE}")
        display.warn(problem)


def check(
    deployment: deploy.Deployment, gpus: Machine, force: bool, way_out: str = _USE_FORCE
) -> serving.Verdict:
    """Warn of, or refuse, what would fail on these GPUs. A refusal ends with `way_out`."""
    checks.hardware(deployment.flags, gpus)
    if deployment.unchecked:
        display.warn(f"{deployment.unchecked} It is taken for DeepSeek-V4, and nothing is checked.")
    if deployment.content is None:
        return serving.who_serves(deployment, gpus.architecture)
    with session.waiting("Checking that it fits"), session.with_vllm():
        verdict, problem, is_certain = _judge(deployment, gpus)
    if is_certain and not force:
        raise SetupError(f"{problem} {way_out}".rstrip())
    if problem:
        display.warn(problem)
    return verdict


def _become(command: deploy.Command) -> int:
    name = command.argv[0]
    # The vLLM beside this plugin, even when its environment is not activated.
    program = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if program is None:
        raise SetupError(f"There is no `{name}` on PATH. Install it, or use --dry-run.")
    print(command.as_log(), file=sys.stderr, flush=True)
    os.execve(program, command.argv, os.environ | command.env)


def run(args: argparse.Namespace) -> int:
    deploy.check_inputs(args.vllm_flags)
    dry, recipes = args.dry_run or args.json, load_recipes()
    on_cpu = args.recipe and recipes[args.recipe].on_cpu
    gpus = Machine("a CPU") if on_cpu else _machine(args, dry)
    recipe = recipes[args.recipe or ("tp" if gpus.architecture else "cpu")]
    with session.waiting("Reading the flags"):
        model, user = deploy.read(args.vllm_flags)
        deployment = deploy.prepare(recipe, model, user, os.environ, gpus, args.concurrency)
    if not recipe.on_cpu:
        verdict = check(deployment, gpus, args.force)
    else:
        verdict = serving.who_serves(deployment, None)
        if args.recipe is None:
            _check_host_memory(deployment, args.force or dry)
    for notice in verdict.notices:
        display.note(notice)
    command = deployment.command
    if args.docker:
        has_rdma = dry or Path(docker.RDMA_DEVICES).exists()
        command, left_out = docker.in_container(deployment, recipe, os.environ, has_rdma)
        for what in left_out:
            display.warn(f"The container does not get {what}.")
    if dry:
        print(command.as_json() if args.json else command.as_shell())
        return 0
    if not args.docker:
        if not recipe.on_cpu and machine.present() is None:
            raise SetupError("PyTorch sees no GPU. Use --recipe cpu, or --dry-run.")
        deepep.check_library(deployment.flags.args.all2all_backend)
    if access.stays_local(deployment.flags):
        display.note(access.NOTICE)
    return _become(command)
