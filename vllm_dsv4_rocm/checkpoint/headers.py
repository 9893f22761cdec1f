"""Check a checkpoint's shards against its config from their headers alone."""

import json
import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

from vllm_dsv4_rocm.checkpoint import schema
from vllm_dsv4_rocm.checkpoint.files import read_json
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.errors import SetupError

_INDEX = "model.safetensors.index.json"
_LARGEST_HEADER = 100_000_000  # The format's own limit.
_POINTER = b"version https://git-lfs"
_AGAIN = "Download it again."


class Stored(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


def _entry(entry: Any) -> tuple[Stored, int, int]:
    dtype, shape, (start, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    if not isinstance(dtype, str) or any(type(n) is not int or n < 0 for n in (*shape, start, end)):
        raise ValueError(entry)
    return Stored(dtype, shape), start, end


def parse_header(text: bytes, data_bytes: int, shard: str) -> dict[str, Stored]:
    """The tensors of a header that is followed by `data_bytes` of data."""
    try:
        content = json.loads(text)
        entries = {name: _entry(item) for name, item in content.items() if name != "__metadata__"}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise SetupError(f"{shard} has a damaged header. {_AGAIN}") from None
    reached = 0
    for name, (stored, start, end) in sorted(entries.items(), key=lambda item: item[1][1:]):
        size = schema.ITEM_BYTES.get(stored.dtype)
        if (
            start != reached
            or end < start
            or (size and end - start != size * math.prod(stored.shape))
        ):
            raise SetupError(f"{shard} gives {name} a wrong place or size. {_AGAIN}")
        reached = end
    if reached != data_bytes:
        state = "is cut short" if data_bytes < reached else "is too long"
        raise SetupError(
            f"{shard} {state}: {data_bytes:,} bytes of data, not {reached:,}. {_AGAIN}"
        )
    return {name: stored for name, (stored, _, _) in entries.items()}


def read_header(path: Path) -> dict[str, Stored]:
    try:
        with path.open("rb") as file:
            start, size = file.read(len(_POINTER)), path.stat().st_size
            if start == _POINTER:
                raise SetupError(f"{path.name} is a Git LFS pointer. Run `git lfs pull`.")
            (length,) = struct.unpack("<Q", start[:8].ljust(8, b"\0"))
            if length > _LARGEST_HEADER:
                raise SetupError(f"{path.name} claims a header of over 100 MB. {_AGAIN}")
            if size < 8 + length:
                raise SetupError(f"{path.name} is cut short within its header. {_AGAIN}")
            file.seek(8)
            return parse_header(file.read(length), size - 8 - length, path.name)
    except FileNotFoundError:
        raise SetupError(f"{path.name} is missing. Download it.") from None
    except OSError as error:
        raise SetupError(f"Cannot read {path.name}: {error.strerror}.") from None


def _shards(folder: Path) -> list[Path]:
    if not (folder / _INDEX).exists():
        return sorted(folder.glob("*.safetensors"))
    places = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise SetupError(f"{_INDEX} has no weight_map of file names. {_AGAIN}")
    return [folder / name for name in sorted(set(places.values()))]


def problems(folder: Path, spec: ModelSpec) -> list[str]:
    """Damaged shards first. Tensors are called missing only when every shard could be read."""
    shards, found = _shards(folder), []
    if not shards:
        return [f"{folder} holds no .safetensors file. Download the weights."]
    tensors: dict[str, Stored] = {}
    for shard in shards:
        try:
            tensors |= read_header(shard)
        except SetupError as error:
            found.append(str(error))
    # A checkpoint may leave its draft out.
    has_draft = any(name.startswith("mtp.") for name in tensors)
    expected = schema.target(spec) | (schema.draft(spec) if has_draft else {})
    missing = [] if found else [name for name in expected if name not in tensors]
    for name, stored in tensors.items():
        if name not in expected:
            found.append(f"Tensor {name} is not implied by the config.")
        elif mismatch := expected[name].mismatch(name, *stored):
            found.append(mismatch)
    return found + [f"Tensor {name} is missing." for name in missing]
