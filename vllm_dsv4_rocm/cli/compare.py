"""Serve MODEL with this plugin and then with stock vLLM, and compare them on long conversations.

It needs no download: the weights are random and the same for both, and the draft's acceptance
length is set. MODEL is a folder or a hub id. Flags that are not listed here go to both servers.
"""

import argparse
import dataclasses
import math
import os
import secrets
import shlex
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint import generations, released
from vllm_dsv4_rocm.cli import serve
from vllm_dsv4_rocm.cli.support import positive, rocm_version, versions
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit import display, keys
from vllm_dsv4_rocm.toolkit.compare import conversations, report, results, verdict
from vllm_dsv4_rocm.toolkit.recipes import configs, deploy, machine, session

if TYPE_CHECKING:
    from vllm_dsv4_rocm.toolkit.compare.model import Model
    from vllm_dsv4_rocm.toolkit.compare.privacy import Scrubber
    from vllm_dsv4_rocm.toolkit.compare.sides import Pair
    from vllm_dsv4_rocm.toolkit.recipes.flags import Flags

_LEAST_CONTEXT = 768
"""Three blocks, of which a turn must find one."""
_INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [options] [vllm serve flags]"
    parser.add_argument(
        "--output", type=Path, default="dsv4-compare", help="a folder (%(default)s)"
    )
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--layers", type=positive, metavar="N", help="only the first N")
    weights.add_argument("--real-weights", action="store_true", help="load MODEL's own")
    parser.add_argument("--cpu", action="store_true", help="rehearse with no GPU: ours, twice")
    parser.add_argument(
        "--stock-flags", default="", metavar="TEXT", help="NAME=VALUE and flags, for stock vLLM"
    )
    parser.add_argument(
        "--timeout", type=positive, default=7800, help="seconds for a start or a reply (7800)"
    )
    parser.add_argument("--force", action="store_true", help="as for serve")
    load, usual = parser.add_argument_group("traffic"), conversations.AGENTIC
    levels = " ".join(map(str, usual.concurrency))
    load.add_argument("--concurrency", type=positive, nargs="+", metavar="N", help=f"({levels})")
    for name, about in (
        ("context", "a user's cached tokens"),
        ("turns", "timed for each user"),
        ("turn_tokens", "that a turn adds"),
        ("reply_tokens", "in each reply"),
    ):
        flag = f"--{name.replace('_', '-')}"
        load.add_argument(
            flag, type=positive, metavar="N", help=f"{about} ({getattr(usual, name)})"
        )
    load.add_argument(
        "--acceptance-length", type=float, metavar="X", help="tokens a step (3.75 for six drafts)"
    )
    parser.set_defaults(vllm_flags=[])


def _load(args: argparse.Namespace) -> conversations.Load:
    usual = conversations.FOR_A_CPU if args.cpu else conversations.AGENTIC
    given = {name: value for name in vars(usual) if (value := getattr(args, name))}
    load = dataclasses.replace(usual, **given)
    if load.context < _LEAST_CONTEXT or load.reply_tokens < 2:
        raise SetupError(f"--context needs at least {_LEAST_CONTEXT}, and --reply-tokens 2.")
    return dataclasses.replace(load, concurrency=tuple(sorted(set(load.concurrency))))


def _machine(on_cpu: bool) -> machine.Machine:
    if not settings.load().enable:
        raise SetupError(f"{settings.variable('enable')} turns the plugin off. Unset it.")
    if on_cpu:
        return machine.Machine(title="a CPU")
    if (found := machine.present()) is None:
        raise SetupError("PyTorch sees no GPU. Run `dsv4-rocm doctor`, or rehearse with --cpu.")
    return found


def _model(args: argparse.Namespace, name: str, user: "Flags", scratch: Path) -> "Model":
    from vllm_dsv4_rocm.toolkit.compare import model

    content = configs.find(name, user.args.revision, user.args.hf_token)
    if args.real_weights:
        chosen = model.Model(name, content)
    else:
        chosen = model.seeded(content, args.layers, scratch)
    if args.cpu:
        stored = generations.schema(chosen.spec, "target").values()
        needed = sum(math.prod(entry.shape) * entry.item_bytes for entry in stored)
        if needed > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2:
            raise SetupError("This is too large for a CPU. Name a folder from `dsv4-rocm tiny`.")
    return chosen


def _new_run(
    args: argparse.Namespace, name: str, model: "Model", pair: "Pair", gpus: machine.Machine
) -> results.Run:
    """With no figures, and with commands that are not yet scrubbed."""
    ours, stock = (
        results.Server(title=s.title, source=s.source, command=s.command.as_log(), gpus=s.gpus)
        for s in (pair.ours, pair.stock)
    )
    device = gpus.title if args.cpu else f"{ours.gpus} x {gpus.title}"
    # The name of a folder, or of a private checkpoint, is its owner's business.
    kind = f"A {generations.GENERATIONS[model.spec.model_type].title} checkpoint"
    return results.Run(
        machine={"device": device, **versions(), "rocm": rocm_version() or "none"},
        model=name if name in released.HUB_IDS else kind,
        layers=model.spec.num_layers,
        is_slice=args.layers is not None,
        has_real_weights=args.real_weights,
        is_on_cpu=args.cpu,
        load=_load(args),
        drafted=pair.drafted,
        acceptance_length=pair.acceptance_length,
        ours=ours,
        stock=stock,
    )


def _scrubber(model: "Model", pair: "Pair", key: str) -> "Scrubber":
    from vllm_dsv4_rocm.toolkit.compare.privacy import Scrubber

    environment = {**os.environ, **pair.stock.command.env, f"OUR_{keys.VARIABLE}": key}
    names = {} if model.name in released.HUB_IDS else {model.name: "MODEL"}
    return Scrubber(environment, [*pair.ours.command.argv, *pair.stock.command.argv], names)


def _compare(args: argparse.Namespace, scratch: Path) -> tuple[results.Run, Path]:
    """The results, and the folder in which they are."""
    load, gpus = _load(args), _machine(args.cpu)
    with session.waiting("Reading the flags"):
        name, user = deploy.read(args.vllm_flags)
        with session.with_vllm():
            from vllm_dsv4_rocm.toolkit.compare import sides
            from vllm_dsv4_rocm.toolkit.compare.session import Options, Session
        model = _model(args, name, user, scratch)
        pair = sides.pair(
            model, user, args.stock_flags, os.environ, gpus, load, args.acceptance_length
        )
    if not args.cpu:
        way_out = "Compare a slice with --layers, or add --force to try anyway."
        serve.check(pair.deployment, gpus, args.force, way_out)
    found, key = _new_run(args, name, model, pair, gpus), secrets.token_urlsafe()
    options = Options(key, args.timeout, _scrubber(model, pair, key))
    for server in found.servers:
        server.command = options.scrub(server.command)
    traffic = conversations.Conversations(load, model.spec.vocab_size)
    with report.output(args.output) as output:
        Session(found, traffic, output.path, options).run(pair)
        output.is_whole = found.is_finished
    return found, output.path


def run(args: argparse.Namespace) -> int:
    deploy.check_inputs(args.vllm_flags)
    with tempfile.TemporaryDirectory() as scratch:
        found, folder = _compare(args, Path(scratch))
    display.markdown(report.summary(found))
    archive = f"python3 -m zipfile -c dsv4-compare.zip {shlex.quote(str(folder))}"
    display.say(f"Wrote {folder / report.TEXT}. For a hardware report, attach: {archive}")
    display.verdict(verdict.is_good(found), verdict.finding(found), verdict.next_step(found))
    if verdict.problems(found):
        return 1
    return 0 if found.is_finished else _INTERRUPTED
