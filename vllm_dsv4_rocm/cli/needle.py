"""Check that a running server retrieves facts from long prompts.

GSM8K's prompts are too short to show a broken indexer. The API key is read from VLLM_API_KEY.
"""

import argparse
import itertools
import os
import sys

from vllm_dsv4_rocm.cli.support import positive
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.evaluation import needle

_LENGTHS = (8192, 32768, 131072)


def _percent(text: str) -> int:
    if not text.isdecimal() or int(text) > 100:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage from 0 to 100")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="such as http://127.0.0.1:8000")
    parser.add_argument("--model", help="(the server's first)")
    parser.add_argument(
        "--lengths", type=positive, nargs="+", help="in tokens (8192 32768 131072, cut to fit)"
    )
    parser.add_argument(
        "--depths", type=_percent, nargs="+", default=[10, 50, 90], help="in percent (10 50 90)"
    )
    parser.add_argument("--timeout", type=positive, default=600, help="seconds a request (600)")


def _lengths(given: list[int] | None, limit: int | None) -> list[int]:
    if given and limit and max(given) > limit:
        raise SetupError(f"The server allows {limit} tokens, not {max(given)}. Lower --lengths.")
    lengths = sorted(set(given or (min(length, limit or length) for length in _LENGTHS)))
    if max(lengths) <= needle.THRESHOLD:
        warning = f"prompts of up to {needle.THRESHOLD} tokens may not test the indexer"
        print(f"dsv4-rocm: warning: {warning}.", file=sys.stderr)
    return lengths


def run(args: argparse.Namespace) -> int:
    server = needle.Server(args.url, os.environ.get("VLLM_API_KEY") or "none", args.timeout)
    models = server.models()
    model = args.model or next(iter(models), "")
    if model not in models:
        raise SetupError(f"The server has no model {model!r}. It has {list(models)}.")
    lengths, depths = _lengths(args.lengths, models[model]), sorted(set(args.depths))
    cells, found = list(itertools.product(lengths, depths)), {}
    for done, (length, depth) in enumerate(cells, 1):
        trial = server.trial(model, length, depth)
        found[length, depth] = trial.found
        outcome = "found" if trial.found else f"missed, with the reply {trial.reply!a}"
        progress = f"[{done}/{len(cells)}] {trial.tokens} tokens, depth {depth}%"
        print(f"{progress}: {outcome}", file=sys.stderr, flush=True)
    print(f"{'tokens':>8}", *(f"{depth:>6}%" for depth in depths))
    for length in lengths:
        print(f"{length:>8}", *(f"{'ok' if found[length, d] else 'MISSED':>7}" for d in depths))
    print(f"Found {sum(found.values())} of {len(found)}.")
    return int(not all(found.values()))
