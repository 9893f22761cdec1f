"""The lines of a `--config` file that vLLM would not read as they were meant.

YAML gives each value a type, and vLLM then turns that back into a word of its command line.
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from vllm_dsv4_rocm.compat import vllm_parser
from vllm_dsv4_rocm.errors import SetupError

_QUOTE = "Put it in quotes"


def _converted(action: argparse.Action, word: str) -> object:
    convert = action.type if callable(action.type) else str
    try:
        return convert(word)
    except (ValueError, TypeError, argparse.ArgumentTypeError) as refusal:
        return refusal


def _is_false(node: yaml.Node) -> bool:
    return node.tag.endswith(":bool") and not yaml.safe_load(node.value)


def _survives(node: yaml.Node, kind: str) -> bool:
    return kind not in ("bool", "map") and str(yaml.safe_load(node.value)) == node.value


def _misreadings(node: yaml.Node, action: argparse.Action) -> Iterator[str]:
    takes_text = action.nargs != 0 and _converted(action, "0.10") == "0.10"
    kind = node.tag.rpartition(":")[2]
    if isinstance(node, yaml.SequenceNode):
        if not node.value and action.dest == "api_key":
            yield "is an empty list. Give a key, or drop the line"
        yield from (each for item in node.value for each in _misreadings(item, action))
    elif kind == "null":
        # `null` may well mean a default, which many flags take as the word None.
        if not node.value or action.dest == "api_key" or _converted(action, "None") is not None:
            yield f"has no value. {_QUOTE} if it starts with #, or else drop the line"
    elif kind in ("int", "float") and re.match(r"[-+]?0\d|.*:", node.value):
        yield f"may be read in base 8 or 60. {_QUOTE}, or write a plain number"
    elif takes_text and kind != "str" and not _survives(node, kind):
        yield f"is read as a YAML {kind}, and not as it is written. {_QUOTE}"


def _problems(flag: str, value: yaml.Node, seen: set[str]) -> Iterator[str]:
    if (action := vllm_parser.action_of(flag)) is None:
        # vLLM refuses any other unknown flag itself.
        if _is_false(value) or value.value == []:
            yield "would have no effect. Check the name, or give the whole JSON flag"
        return
    yield from _misreadings(value, action)
    if _is_false(value) and flag.startswith("--no-"):
        yield f"would have no effect as false. Write {flag.removeprefix('--no-')}: true"
    if action.dest in seen:
        yield "is given twice, and only one would count. Keep one"
    seen.add(action.dest)


def check(path: str) -> dict[str, str]:
    """For a file within the limits. No message quotes a value, which may be a key.

    `vllm serve` passes over a `false`, so this gives the flag that means it, by the setting's name.
    """
    loader = yaml.SafeLoader(Path(path).read_bytes())
    table = loader.get_single_node()
    assert isinstance(table, yaml.MappingNode)
    loader.flatten_mapping(table)
    seen, negations = set[str](), {}
    for key, value in table.value:
        name = key.value.replace("_", "-")
        for problem in _problems(f"--{name}", value, seen):
            where = f"--config {path}, line {key.start_mark.line + 1}"
            raise SetupError(f"{where}: {key.value!r:.60} {problem}.")
        if _is_false(value) and (negation := vllm_parser.action_of(f"--no-{name}")):
            negations[negation.dest] = f"--no-{name}"
    return negations
