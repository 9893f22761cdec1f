"""Read JSON as vLLM does, within limits that keep a wrong file from taking the machine.

The largest real document is a header that lists all of Pro: about 145,000 tensors, which make
1.2 million values, three deep.
"""

import array
import codecs
import itertools
import json
import re
import stat
from pathlib import Path
from typing import Any

from vllm_dsv4_rocm.errors import SetupError

MAX_BYTES = 100_000_000
"""Also the safetensors format's own limit for a header."""
MAX_VALUES = 4_000_000
MAX_DEPTH = 32

LFS_POINTER = b"version https://git-lfs"
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def check_limits(text: bytes, name: str) -> None:
    """Measure JSON before it is parsed, since parsing takes up to thirty times its size."""
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    marks = marks.replace(b'""', b"")
    # Only strings that hold punctuation are left. Millions would take seconds to cut out.
    is_small = marks.count(b'"') <= MAX_VALUES and len(marks) <= 4 * MAX_VALUES
    if is_small:
        marks = re.sub(rb'"[^"]*"?', b"", marks)
    if not is_small or sum(map(marks.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise SetupError(f"{name} holds over {MAX_VALUES:,} values, the limit. Check the file.")
    depths = itertools.accumulate(array.array("b", marks.translate(_DEPTH_STEPS, b",")))
    if max(depths, default=0) > MAX_DEPTH:
        raise SetupError(f"{name} is nested over {MAX_DEPTH} deep, the limit. Check the file.")


def parse_json(text: bytes, name: str) -> dict[str, Any]:
    """The object in `text`. Errors start with `name`."""
    if text.startswith(_MARKS):
        raise SetupError(
            f"{name} starts with a byte-order mark, which vLLM rejects. "
            "Save it as UTF-8 without one."
        )
    if text.startswith(LFS_POINTER):
        raise SetupError(f"{name} is a Git LFS pointer. Run `git lfs pull`.")
    check_limits(text, name)
    try:
        content = json.loads(text.decode())
    except UnicodeDecodeError as error:
        raise SetupError(f"{name} is not UTF-8, at byte {error.start}. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise SetupError(f"{name} is not valid JSON: {error}. Download it again.") from None
    except ValueError:
        raise SetupError(f"{name} holds a number of thousands of digits. Check the file.") from None
    if not isinstance(content, dict):
        raise SetupError(f"{name} does not hold a JSON object. Download it again.")
    return content


def check_regular(path: Path) -> int:
    """The file's size. Opening a pipe would wait for ever, and a device has no end."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise SetupError(f"{path} is not a regular file. Check the path.")
    return status.st_size


def read_json(path: Path, allow_mark: bool = False) -> dict[str, Any]:
    """The JSON object in a file. `allow_mark` is for our own files, which vLLM never reads."""
    try:
        if (size := check_regular(path)) > MAX_BYTES:
            raise SetupError(
                f"{path} has {size:,} bytes, and the limit is {MAX_BYTES:,}. Check the file."
            )
        text = path.read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    return parse_json(text.removeprefix(codecs.BOM_UTF8) if allow_mark else text, str(path))
