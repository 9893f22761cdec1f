"""Check a checkpoint's shards against its config from their headers alone."""

import math
import os
import re
import struct
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vllm_dsv4_rocm.checkpoint import files, inventory, schema
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.errors import SetupError

# Pro has about 145,000 tensors of up to two dimensions.
MAX_SHARDS = 10_000
MAX_TENSORS = 1_000_000
MAX_DIMENSIONS = 16

_INDEX = "model.safetensors.index.json"
_SHARDED_STATE = re.compile(r"model-rank-\d+-part-\d+\.safetensors")
_AGAIN = "Download it again."


class Stored(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class Findings(NamedTuple):
    problems: list[str]
    notes: list[str]
    """What was left unchecked, or what vLLM will ignore."""


def _is_name(text: Any) -> bool:
    """Names go into messages, which must stay one short line."""
    return isinstance(text, str) and len(text) <= 1024 and text.isprintable()


def _entry(name: str, entry: Any) -> tuple[Stored, int, int]:
    dtype, shape, (start, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
    if not (_is_name(name) and _is_name(dtype) and isinstance(shape, list)):
        raise ValueError(name)
    numbers = (*shape, start, end)
    if len(shape) > MAX_DIMENSIONS or any(type(n) is not int or n >> 64 for n in numbers):
        raise ValueError(name)
    return Stored(dtype, tuple(shape)), start, end


def parse_header(text: bytes, data_bytes: int, shard: str) -> dict[str, Stored]:
    """The tensors of a header that is followed by `data_bytes` of data."""
    content = files.parse_json(text, f"{shard} has a header that")
    metadata = content.pop("__metadata__", None)
    try:
        entries = {name: _entry(name, item) for name, item in content.items()}
    except (ValueError, TypeError, KeyError):
        raise SetupError(f"{shard} has a damaged header. {_AGAIN}") from None
    if metadata is not None and not (
        isinstance(metadata, dict) and all(isinstance(value, str) for value in metadata.values())
    ):
        raise SetupError(f"{shard} has __metadata__ other than strings. {_AGAIN}")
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
        size = files.check_regular(path)
        with path.open("rb") as file:
            start = file.read(len(files.LFS_POINTER))
            if start == files.LFS_POINTER:
                raise SetupError(f"{path.name} is a Git LFS pointer. Run `git lfs pull`.")
            (length,) = struct.unpack("<Q", start[:8].ljust(8, b"\0"))
            if length > files.MAX_BYTES:
                raise SetupError(f"{path.name} claims a header of over 100 MB. {_AGAIN}")
            if size < 8 + length:
                raise SetupError(f"{path.name} is cut short within its header. {_AGAIN}")
            file.seek(8)
            return parse_header(file.read(length), size - 8 - length, path.name)
    except FileNotFoundError:
        raise SetupError(f"{path.name} is missing. Download it.") from None
    except OSError as error:
        raise SetupError(f"Cannot read {path.name}: {error.strerror}.") from None


def visible(folder: Path, pattern: str) -> list[Path]:
    """vLLM's search skips hidden files, such as the ._ twins that macOS leaves."""
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def is_saved_by_vllms_class(folder: Path) -> bool:
    """For a `sharded_state` save. Only that class stores each gate under its experts."""
    names = (name for shard in visible(folder, "*.safetensors") for name in read_header(shard))
    return any(".ffn.experts.gate." in name for name in names)


def index(folder: Path) -> dict[str, Path]:
    """The shard that the index names for each tensor. Empty if there is no index."""
    if not (folder / _INDEX).is_file():
        return {}
    places = files.read_json(folder / _INDEX).get("weight_map")
    if not places or not isinstance(places, dict) or not all(map(_is_name, places.values())):
        raise SetupError(f"{_INDEX} has no weight_map of file names. {_AGAIN}")
    names = set(places.values())
    _check_count(folder, len(names), MAX_SHARDS, "shards")
    # Links stay unresolved, since those of a hub snapshot lead out of it.
    root = Path(os.path.normpath(folder.absolute()))
    shards = {name: Path(os.path.normpath(root / name)) for name in sorted(names)}
    if outside := [shard for shard in shards.values() if not shard.is_relative_to(root)]:
        raise SetupError(
            f"{_INDEX} lists {outside[0]}, and vLLM refuses a file outside the folder. "
            "Link to it from inside."
        )
    return {tensor: shards[name] for tensor, name in places.items()}


def stale_copies(
    homes: Mapping[str, Path], held: Mapping[Path, Collection[str]]
) -> set[tuple[Path, str]]:
    """The stored tensors for which the index names another copy, under any of their spellings."""
    strays = {(shard, n) for shard, names in held.items() for n in names if homes.get(n) != shard}
    if not strays:
        return strays
    stored = {(shard, name) for shard, names in held.items() for name in names}
    named = {schema.canonical_name(name) for _, name in stored - strays}
    return {(shard, name) for shard, name in strays if schema.canonical_name(name) in named}


def _check_count(folder: Path, count: int, limit: int, things: str) -> None:
    if count > limit:
        raise SetupError(f"{folder} has over {limit:,} {things}, the limit. Check the folder.")


def _read_all(folder: Path, shards: list[Path]) -> tuple[dict[Path, dict[str, Stored]], list[str]]:
    """Each whole shard's tensors, and a line for each other shard."""
    _check_count(folder, len(shards), MAX_SHARDS, "shards")
    read, damage, count = {}, [], 0
    for shard in shards:
        try:
            read[shard] = read_header(shard)
        except SetupError as error:
            damage.append(str(error))
        count += len(read.get(shard, ()))
        _check_count(folder, count, MAX_TENSORS, "tensors")
    return read, damage


def _second_copy(read: Mapping[Path, Mapping[str, Stored]]) -> str | None:
    """A line for the first tensor that two files hold. Unlike the loader, it can name them."""
    homes: dict[str, Path] = {}
    for shard, held in read.items():
        for name in map(schema.canonical_name, held):
            if (home := homes.setdefault(name, shard)) != shard:
                return (
                    f"Tensor {name} is stored twice, in {home.name} and in {shard.name}. "
                    "If the folder holds a second checkpoint, move that out."
                )
    return None


def check(folder: Path, spec: ModelSpec | None) -> Findings:
    """The files that vLLM would read, damaged ones first. With no `spec`, only their wholeness."""
    present, notes = visible(folder, "*.safetensors"), []
    homes: dict[str, Path] = {}
    # vLLM's own script for saving these copies the source's index beside them.
    if present and all(_SHARDED_STATE.fullmatch(shard.name) for shard in present):
        shards, spec = present, None
        notes.append(
            "This is a save for --load-format sharded_state, "
            "so its tensors were not compared with the config."
        )
    elif homes := index(folder):
        shards = sorted(set(homes.values()))
        if unlisted := sorted({path.name for path in present} - {path.name for path in shards}):
            notes.append(f"vLLM ignores what {_INDEX} does not list, such as {unlisted[0]}.")
    elif present:
        shards = present
    elif pickles := visible(folder, "pytorch_model*.bin"):
        return Findings([], [f"Pickled weights, such as {pickles[0].name}, were not checked."])
    else:
        return Findings([f"{folder} holds no .safetensors file. Download the weights."], [])
    read, damage = _read_all(folder, shards)
    if spec is None:
        return Findings(damage, notes)
    for shard, name in (stale := stale_copies(homes, read)):
        del read[shard][name]
    if stale:
        notes.append(f"{len(stale)} tensors have two copies. Those that {_INDEX} names are served.")
    if second_copy := _second_copy(read):
        return Findings([*damage, second_copy], notes)
    tensors = ((name, *stored) for held in read.values() for name, stored in held.items())
    # Tensors are called missing only when every shard could be read.
    return Findings(damage + inventory.problems(spec, tensors, is_whole=not damage), notes)
