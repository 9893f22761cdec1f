"""The file that `dsv4-rocm tune` writes for a GPU, and what start-up makes of it."""

import dataclasses
import functools
import hashlib
import json
import os
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pydantic
import triton

import dsv4_kernels
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.tiles import ANY, Table, Tiles
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.backends.interface import FAMILIES

FORMAT = 1
_MAX_BYTES = 4 << 20
_LAST_BOUND = "any"
_RACERS = ("triton", "aiter")
_STRICT = pydantic.ConfigDict(strict=True, extra="forbid")


class Unusable(Exception):
    """The text completes a sentence that starts with the file's name."""


@dataclass(frozen=True)
class Tuning:
    tiles: Tiles
    faster: Mapping[str, str] = field(default_factory=dict)
    """For each family that was raced, "triton" or "aiter"."""

    def digest(self) -> str:
        text = repr((self.tiles, sorted(self.faster.items())))
        return hashlib.sha256(text.encode()).hexdigest()[:12]


@functools.cache
def kernel_version() -> str:
    """It changes with the kernels' source, the shipped tiles and Triton's minor release."""
    root, digest = Path(dsv4_kernels.__file__).parent, hashlib.sha256()
    for source in sorted(root.rglob("*.py")):
        if source.parent != root / "cases":
            digest.update(source.read_text(encoding="utf-8").encode())
    return f"{digest.hexdigest()[:12]} on Triton {'.'.join(triton.__version__.split('.')[:2])}"


def _device(gpu: Gpu) -> str:
    """A partition of a card has fewer compute units, and wants other tiles."""
    return f"{gpu.name}-{gpu.compute_units}cu"


def path_for(folder: Path, gpu: Gpu) -> Path:
    return folder / f"{_device(gpu)}.json"


def _encoded(table: Table[Any]) -> dict[str, Any]:
    return {
        _LAST_BOUND if bound == ANY else str(bound): tile and dataclasses.asdict(tile)
        for bound, tile in table.items()
    }


def save(path: Path, gpu: Gpu, tuning: Tuning, about: Mapping[str, Any]) -> None:
    """Write the tables that differ from `gpu`'s. `about` is for people, and is never read back."""
    shipped = vars(gpu.tiles)
    tables = {name: table for name, table in vars(tuning.tiles).items() if table != shipped[name]}
    content = {
        "format": FORMAT,
        "device": _device(gpu),
        "kernels": kernel_version(),
        "faster": dict(tuning.faster),
        "tiles": {name: _encoded(table) for name, table in tables.items()},
        "about": about,
    }
    # A server that starts meanwhile, or after a crash, finds a whole file.
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_text(json.dumps(content, indent=1) + "\n")
    partial.replace(path)


def _decoded(name: str, entries: Any) -> Table[Any]:
    if (kind := typing.get_type_hints(Tiles).get(name)) is None or not isinstance(entries, dict):
        raise ValueError(f"{name} is no table of tiles")
    by_bound = {ANY if bound == _LAST_BOUND else bound: tile for bound, tile in entries.items()}
    try:
        return pydantic.TypeAdapter(kind, config=_STRICT).validate_json(json.dumps(by_bound))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, (name, *first["loc"]))).replace(str(ANY), _LAST_BOUND)
        raise ValueError(f"{place}: {first['msg']}") from None


def _parse(content: Any, gpu: Gpu) -> Tuning:
    if not isinstance(content, dict):
        raise ValueError("it holds no JSON object")
    if content["format"] != FORMAT:
        raise Unusable(f"has format {content['format']!r:.40}, and this release reads {FORMAT}")
    if content["device"] != _device(gpu):
        raise Unusable(f"is for another GPU, {content['device']!s:.40}, and this is {_device(gpu)}")
    if content["kernels"] != kernel_version():
        raise Unusable(
            f"is for another kernel version, {content['kernels']!s:.40}, "
            f"and this is {kernel_version()}"
        )
    faster, tables = dict(content["faster"]), dict(content["tiles"])
    if not all(family in FAMILIES and name in _RACERS for family, name in faster.items()):
        raise ValueError("`faster` must give triton or aiter for families of ops")
    tiles = replace(gpu.tiles, **{name: _decoded(name, each) for name, each in tables.items()})
    # A `Gpu` has rules for its tiles too.
    return Tuning(replace(gpu, tiles=tiles).tiles, faster)


def read(path: Path, gpu: Gpu) -> Tuning:
    try:
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            raise Unusable(f"is not a file of at most {_MAX_BYTES >> 20} MiB")
        return _parse(json.loads(path.read_bytes()), gpu)
    except OSError as error:
        raise Unusable(f"cannot be read ({error.strerror})") from None
    except KeyError as error:
        raise Unusable(f"is damaged (it lacks {error})") from None
    except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
        # A tile's rules quote the whole tile.
        cause = re.sub(r"(Value error, )?\w*Tile\(.*\): ", "", " ".join(str(error).split()))
        raise Unusable(f"is damaged ({cause[:200]})") from None


def find(folder: Path, is_named: bool, gpu: Gpu) -> tuple[Tuning | None, str | None]:
    """This GPU's tuning, or else a warning if there is reason to think that one was meant."""
    path = path_for(folder, gpu)
    try:
        names = sorted(each.name for each in folder.iterdir() if each.suffix == ".json")
    except OSError as error:
        is_usual = isinstance(error, FileNotFoundError) and not is_named
        return None, None if is_usual else f"The folder {folder} cannot be read ({error.strerror})."
    if path.name not in names:
        others = f"This GPU's file would be {path}. Not used: {', '.join(names[:8])}."
        return None, others if names else None
    try:
        return read(path, gpu), None
    except Unusable as why:
        return None, f"{path} {why}. It is not used; `dsv4-rocm tune` writes a new one."


def in_use(gpu: Gpu) -> Gpu:
    """With the tiles that a server here would start from, for the commands that stand in for it."""
    flags = settings.load()
    found, _ = find(flags.tuning_folder, flags.tuning_is_named, gpu)
    return gpu if found is None else replace(gpu, tiles=found.tiles)
