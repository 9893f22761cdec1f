"""The `dsv4-rocm` command. Each subcommand imports torch and vLLM only when it runs."""

import argparse
import errno
import sys
from collections.abc import Sequence

from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.cli import (
    bench,
    compare,
    demo,
    doctor,
    needle,
    plan,
    recipes,
    router,
    serve,
    split,
    support,
    tiny,
    tune,
)
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit import display

_COMMANDS = {
    "demo": demo,
    "tiny": tiny,
    "plan": plan,
    "serve": serve,
    "split": split,
    "router": router,
    "recipes": recipes,
    "doctor": doctor,
    "tune": tune,
    "compare": compare,
    "bench": bench,
    "needle": needle,
}
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Version(argparse.Action):
    """argparse's own action needs its text at once, and ours costs an import of torch."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        found = support.versions()
        print(f"dsv4-rocm {found.pop('vllm-dsv4-rocm')}")
        for name, version in (found | {"rocm": support.rocm_version() or "none"}).items():
            print(name, version)
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dsv4-rocm", description="Serve DeepSeek-V4 and V4.1 through vLLM on AMD GPUs."
    )
    parser.add_argument(
        "--version",
        action=_Version,
        nargs=0,
        help="print the versions of the plugin, vLLM, torch, Triton and ROCm",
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
            display.warn(warning)
        return _COMMANDS[args.command].run(args)
    except SetupError as error:
        print(f"dsv4-rocm: error: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        cause = f"Cannot write {error.filename or 'a file'}: {error.strerror}."
        print(f"dsv4-rocm: error: {cause} Make room, and run this again.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
