"""The parser of `vllm serve`, made to raise, and to tell which flags it was given.

Remove when vLLM reports the flags that a user set.
"""

import argparse
import functools
from collections.abc import Sequence
from typing import Any


@functools.cache
def _parsers() -> tuple[Any, Any]:
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    class Parser(FlexibleArgumentParser):
        given: dict[str, list[str]] | None = None

        def error(self, message: str) -> None:
            raise ValueError(message)

        def _get_values(self, action: argparse.Action, words: list[str]) -> Any:
            if self.given is not None and action.option_strings:
                self.given[action.dest] = list(words)
            return super()._get_values(action, words)

    top = Parser(prog="vllm")
    return top, make_arg_parser(top.add_subparsers(dest="subparser").add_parser("serve"))


def parse(words: Sequence[str]) -> argparse.Namespace:
    """What `vllm serve WORDS` would run with."""
    return _parsers()[0].parse_args(["serve", *words])


def given(words: Sequence[str]) -> dict[str, list[str]]:
    """The words of each setting that the flags or their `--config` file name."""
    parser, found = _parsers()[1], dict[str, list[str]]()
    parser.given = found
    try:
        parser.parse_args(list(words))
    finally:
        parser.given = None
    return found


def action_of(flag: str) -> argparse.Action | None:
    return _parsers()[1]._option_string_actions.get(flag)
