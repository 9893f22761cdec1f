"""The `dsv4-rocm` command. Each subcommand imports torch and vLLM only when it runs."""

import argparse
import sys
from collections.abc import Sequence

from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.cli import bench, demo, doctor, needle, recipes, serve, tiny
from vllm_dsv4_rocm.errors import SetupError

_COMMANDS = {
    "demo": demo,
    "tiny": tiny,
    "serve": serve,
    "recipes": recipes,
    "doctor": doctor,
    "bench": bench,
    "needle": needle,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dsv4-rocm", description="Serve DeepSeek-V4 through vLLM on AMD GPUs."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        about = module.__doc__ or ""
        # An abbreviation could swallow one of vLLM's flags.
        command = commands.add_parser(
            name, help=about.partition("\n")[0], description=about, allow_abbrev=False
        )
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    if rest and not hasattr(args, "vllm_flags"):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.vllm_flags = rest
    try:
        settings.load()
        for warning in settings.misspellings():
            print(f"dsv4-rocm: warning: {warning}", file=sys.stderr)
        return _COMMANDS[args.command].run(args)
    except SetupError as error:
        print(f"dsv4-rocm: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
