"""Write a tiny checkpoint in the released format, with a tokenizer and random weights."""

import argparse
from pathlib import Path

from vllm_dsv4_rocm.cli.support import add_model_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--format", choices=("fp4", "fp8", "bf16"), default="fp4", help="of the experts (fp4)"
    )
    parser.add_argument("--draft", choices=("mtp", "dspark"), help="add a speculative draft")
    add_model_option(parser)
    parser.add_argument("--seed", type=int, default=0)


def run(args: argparse.Namespace) -> int:
    from vllm_dsv4_rocm.checkpoint import tiny

    tiny.write(args.folder, tiny.config(args.format, args.draft, args.model), args.seed % 2**32)
    print(f"Wrote {args.folder}. Its weights are random, so its text is nonsense.")
    return 0
