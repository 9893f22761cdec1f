"""Say whether a model fits some GPUs, in which layout, and with what command.

It needs only the model's config, and no GPU. Flags that are not listed here are those of
`vllm serve`. With no parallel flags it compares the layouts. With --concurrency and
--request-length it recommends one that holds that many conversations.
"""

import argparse
import json

from vllm_dsv4_rocm.cli.support import positive
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.recipes import deploy, machine, session
from vllm_dsv4_rocm.toolkit.recipes.recipe import load_recipes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # vLLM's parser finds MODEL, since only it knows which words are the values of its flags.
    parser.usage = "%(prog)s MODEL [--gpu CARD] [--gpus N] [options] [vllm serve flags]"
    parser.add_argument(
        "--gpu",
        type=machine.card_name,
        metavar="CARD",
        help=f"{machine.CARD_HELP}; by default, this machine's",
    )
    parser.add_argument(
        "--gpus",
        type=positive,
        metavar="N",
        help="in all; each of the two dies of an MI250 or MI250X counts as one",
    )
    recipes = [name for name, recipe in load_recipes().items() if not recipe.on_cpu]
    parser.add_argument("--recipe", choices=recipes, help="tp, and the DeepEP recipes")
    parser.add_argument("--concurrency", type=positive, metavar="N", help="clients at once")
    parser.add_argument(
        "--request-length", type=positive, metavar="TOKENS", help="of each conversation"
    )
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.set_defaults(vllm_flags=[])


def _machine(card: str | None, count: int | None) -> machine.Machine:
    if card is not None:
        return machine.of_cards(card, count)
    if (here := machine.present()) is None:
        raise SetupError(f"PyTorch sees no GPU. Name one with --gpu: {machine.CARD_HELP}.")
    return machine.spread(here, count or here.gpus)


def run(args: argparse.Namespace) -> int:
    deploy.check_inputs(args.vllm_flags)
    gpus = _machine(args.gpu, args.gpus)
    with session.waiting("Asking vLLM"), session.with_vllm():
        from vllm_dsv4_rocm.toolkit.plan import layouts, report
        from vllm_dsv4_rocm.toolkit.plan.load import Load

        model, user = deploy.read(args.vllm_flags)
        load = Load(args.concurrency, args.request_length)
        found = layouts.compare(model, user, gpus, args.recipe, load)
    if args.json:
        print(json.dumps(report.as_dict(found), indent=1))
    else:
        report.show(found)
    return int(not found.is_enough)
