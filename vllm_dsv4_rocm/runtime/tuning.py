"""The file that `dsv4-rocm tune` writes for a GPU, and what start-up makes of it.

A tile is only a choice of speed, so a file outlives changes to the kernels and to Triton. The rules
of the tiles and the self-check decide which of its tables still serve.
"""

import dataclasses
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

from dsv4_kernels.gpus import Gpu
from dsv4_kernels.tiles import ANY, Table, Thresholds, Tiles
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.backends.interface import FAMILIES

FORMAT = 1
_MAX_BYTES = 4 << 20
_LAST_BOUND = "any"
_COMPARED = ("triton", "aiter")
WHOLE_FAMILIES = ("moe",)
"""AITER rearranges their weights, so one backend serves every size."""
_STRICT = pydantic.ConfigDict(strict=True, extra="forbid")
_DAMAGE = (ValueError, TypeError, ArithmeticError, RecursionError)


Winner = str | Table[str]
"""Either "triton" or "aiter", for every call or by its tokens."""


class Unusable(Exception):
    """The text completes a sentence that starts with the file's name."""


@dataclass(frozen=True)
class Tuning:
    tiles: Tiles
    faster: Mapping[str, Winner] = field(default_factory=dict)
    """For each family in which both were timed."""
    dropped: Mapping[str, str] = field(default_factory=dict)
    """The tables of its file that cannot be used, each with the cause."""

    def losses(self, path: Path) -> str | None:
        """A warning that names them, if there are any."""
        causes = "; ".join(f"{name} ({cause})" for name, cause in self.dropped.items())
        remedy = "The shipped ones serve in their place; `dsv4-rocm tune` finds others."
        return f"{path} has tables that are not used: {causes}. {remedy}" if causes else None

    def digest(self) -> str:
        text = repr((self.tiles, sorted(self.faster.items())))
        return hashlib.sha256(text.encode()).hexdigest()[:12]


def _device(gpu: Gpu) -> str:
    """A partition of a card has fewer compute units, and wants other tiles."""
    return f"{gpu.name}-{gpu.compute_units}cu"


def path_for(folder: Path, gpu: Gpu) -> Path:
    return folder / f"{_device(gpu)}.json"


def _key(bound: int) -> str:
    return _LAST_BOUND if bound == ANY else str(bound)


def _encoded(table: Table[Any] | Thresholds) -> dict[str, Any]:
    if isinstance(table, Thresholds):
        return dataclasses.asdict(table)
    return {_key(bound): tile and dataclasses.asdict(tile) for bound, tile in table.items()}


def _encoded_winner(winner: Winner) -> Any:
    if isinstance(winner, str):
        return winner
    return {_key(bound): name for bound, name in winner.items()}


def _decoded_winner(family: str, entry: Any) -> Winner:
    table = {ANY: entry}
    if isinstance(entry, dict):
        table = {ANY if bound == _LAST_BOUND else int(bound): name for bound, name in entry.items()}
    if family not in FAMILIES or not all(name in _COMPARED for name in table.values()):
        raise ValueError("`faster` must give triton or aiter for families of ops")
    if ANY not in table or (family in WHOLE_FAMILIES and len(table) > 1):
        raise ValueError(f"`faster` must give {family} one winner, or where it can a list to any")
    return dict(sorted(table.items())) if len(table) > 1 else table[ANY]


def tuned_tables(gpu: Gpu, tiles: Tiles) -> dict[str, Table[Any] | Thresholds]:
    """Those that differ from the shipped ones. The thresholds count as one."""
    return {name: table for name, table in vars(tiles).items() if table != vars(gpu.tiles)[name]}


def save(path: Path, gpu: Gpu, tuning: Tuning, about: Mapping[str, Any]) -> None:
    """Write the tables that differ from `gpu`'s. `about` is for people, and is never read back."""
    tables = tuned_tables(gpu, tuning.tiles)
    content = {
        "format": FORMAT,
        "device": _device(gpu),
        "faster": {name: _encoded_winner(each) for name, each in tuning.faster.items()},
        "tiles": {name: _encoded(table) for name, table in tables.items()},
        "about": about,
    }
    # A server that starts meanwhile, or after a crash, finds a whole file.
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        partial.write_text(json.dumps(content, indent=1) + "\n")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _decoded(name: str, entries: Any) -> Any:
    if (kind := typing.get_type_hints(Tiles).get(name)) is None or not isinstance(entries, dict):
        raise ValueError("this release has no such table of tiles")
    by_bound = {ANY if bound == _LAST_BOUND else bound: tile for bound, tile in entries.items()}
    # Under its name, since pydantic takes no config for a bare dataclass.
    adapter = pydantic.TypeAdapter(dict[str, kind], config=_STRICT)  # type: ignore[valid-type]
    try:
        return adapter.validate_json(json.dumps({name: by_bound}))[name]
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])).replace(str(ANY), _LAST_BOUND)
        raise ValueError(f"{place}: {first['msg']}") from None


def _cause(error: Exception) -> str:
    """A tile's rules quote the whole tile."""
    return re.sub(r"(Value error, )?\w*Tile\(.*\): ", "", " ".join(str(error).split()))[:200]


def _parse(content: Any, gpu: Gpu) -> Tuning:
    if not isinstance(content, dict):
        raise ValueError("it holds no JSON object")
    if content["format"] != FORMAT:
        raise Unusable(f"has format {content['format']!r:.40}, and this release reads {FORMAT}")
    if content["device"] != _device(gpu):
        raise Unusable(f"is for another GPU, {content['device']!s:.40}, and this is {_device(gpu)}")
    faster = {name: _decoded_winner(name, each) for name, each in dict(content["faster"]).items()}
    tables = dict(content["tiles"])
    dropped = {}
    for name, entries in tables.items():
        try:
            # A `Gpu` has rules for its tiles too.
            gpu = replace(gpu, tiles=replace(gpu.tiles, **{name: _decoded(name, entries)}))
        except _DAMAGE as error:
            dropped[f"{name:.40}"] = _cause(error)
    return Tuning(gpu.tiles, faster, dropped)


def read(path: Path, gpu: Gpu) -> Tuning:
    try:
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            raise Unusable(f"is not a file of at most {_MAX_BYTES >> 20} MiB")
        return _parse(json.loads(path.read_bytes()), gpu)
    except OSError as error:
        raise Unusable(f"cannot be read ({error.strerror})") from None
    except KeyError as error:
        raise Unusable(f"is damaged (it lacks {error})") from None
    except _DAMAGE as error:
        raise Unusable(f"is damaged ({_cause(error)})") from None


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
