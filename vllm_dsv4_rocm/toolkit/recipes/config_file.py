"""Limits on a `--config` file, checked before vLLM's parser reads it whole."""

from pathlib import Path

import yaml

from vllm_dsv4_rocm.checkpoint import files
from vllm_dsv4_rocm.errors import SetupError

MAX_BYTES = 256 << 10
MAX_DEPTH = 32
MAX_VALUES = 10_000
"""An alias counts as all the values that it stands for."""
MAX_CHARACTERS = 1 << 20
"""Likewise, since vLLM spells every alias out."""

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def _too_deep(name: str) -> SetupError:
    return SetupError(f"{name} is nested over {MAX_DEPTH} deep, the limit. Check the file.")


def _measure(text: bytes, name: str) -> None:
    """Walk the parser's events, which expands no alias and needs no recursion."""
    values = characters = 0
    anchors: dict[str | None, tuple[int, int, int]] = {}
    """The values, characters and levels that each stands for."""
    opened: list[tuple[str | None, int, int]] = []
    deepest: list[int] = []
    """The deepest level so far inside each open collection."""
    for event in yaml.parse(text, _Loader):
        level = len(opened)
        if isinstance(event, yaml.CollectionStartEvent):
            anchors.pop(event.anchor, None)
            opened.append((event.anchor, values, characters))
            values, level = values + 1, level + 1
            deepest.append(level)
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, values_before, characters_before), level = opened.pop(), deepest.pop()
            anchors[anchor] = (
                values - values_before,
                characters - characters_before,
                level - len(opened),
            )
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = (1, len(event.value), 0)
            values, characters = values + 1, characters + len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise SetupError(f"{name} has an alias that is undefined, or inside its anchor.")
            more_values, more_characters, levels = anchors[event.anchor]
            values, characters = values + more_values, characters + more_characters
            level += levels
        if deepest:
            deepest[-1] = max(deepest[-1], level)
        if level > MAX_DEPTH:
            raise _too_deep(name)
        if values > MAX_VALUES or characters > MAX_CHARACTERS:
            raise SetupError(
                f"{name} holds over {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters once "
                "its aliases are spelled out, the limit. Check the file."
            )


def check(path: str) -> None:
    """No message quotes the file, which may hold a key."""
    name = f"--config {path}"
    try:
        if (size := files.check_regular(Path(path))) > MAX_BYTES:
            raise SetupError(f"{name} has {size:,} bytes, and the limit is {MAX_BYTES:,}.")
        text = Path(path).read_bytes()
        text.decode()
        _measure(text, name)
        content = yaml.load(text, _Loader)
    except OSError as error:
        raise SetupError(f"Cannot read {name}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise SetupError(f"{name} is not UTF-8, which vLLM needs. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # LibYAML looks ahead, and has its own limit.
            raise _too_deep(name) from None
        where = f", at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SetupError(f"{name} is not valid YAML{where}: {error.problem}.") from None
    except SetupError:
        raise
    except (yaml.YAMLError, ValueError, KeyError, AttributeError):
        # PyYAML's constructors raise the last three on a malformed number, truth value or date.
        raise SetupError(f"{name} holds a character or value that YAML cannot read.") from None
    if not isinstance(content, dict) or not all(isinstance(key, str) for key in content):
        raise SetupError(f"{name} must hold flags and their values, as in `port: 8000`.")
