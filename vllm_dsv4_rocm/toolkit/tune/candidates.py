"""The tiles worth trying in a slot: its neighbours', a few of other shapes, and small changes."""

import dataclasses
import functools
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from dsv4_kernels.gpus import AMD_GPUS, Gpu
from dsv4_kernels.tiles import ANY, Tile, Tiles
from dsv4_kernels.tiles.experts import ExpertTile
from vllm_dsv4_rocm.toolkit.tune import shapes
from vllm_dsv4_rocm.toolkit.tune.shapes import Fields
from vllm_dsv4_rocm.toolkit.tune.work import Candidate, Slot, tile_in

_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)

_MAX_STAGES, _MAX_THREADS, _MAX_SIZE = 8, 1024, 512
_MAX_SUMS_A_LANE = 256
"""A larger accumulator fits no GPU's registers, and takes minutes to compile."""
_MAX_NORMED_TOKENS = 16
"""Each program of `linear_normed` normalises its tokens for itself, which more cannot repay."""
_SCALED_TOGETHER = (
    ("block_n", "num_warps"),
    ("block_m", "num_warps"),
    ("block_m", "slices"),
    ("block_m", "dots"),
    ("split_k", "programs_per_cu"),
)


def _made(gpu: Gpu, kind: type[Tile], wanted: Fields) -> Tile | None:
    """Unless it breaks a rule, or is hopeless here. Other kinds' fields are passed over."""
    fields = {name: value for name, value in wanted.items() if name in _hints(kind)}
    slices = fields.get("warp_split_k", 1)
    if slices == 1 and "diagonal" in fields:
        fields["diagonal"] = False  # It would be the same dot, compiled again.
    try:
        tile = kind(**fields)
    except ValueError:
        return None
    threads = tile.num_warps * gpu.wave_size
    sums = fields.get("block_m", 1) * fields.get("block_n", 1) * slices
    sums *= slices if fields.get("diagonal") else 1
    return tile if threads <= _MAX_THREADS and sums <= _MAX_SUMS_A_LANE * threads else None


def _changed(gpu: Gpu, tile: Tile, changes: Fields) -> Tile | None:
    return _made(gpu, type(tile), vars(tile) | changes)


def _kinds(table: str) -> tuple[Any, ...]:
    """What a table may hold: a kind of tile, and perhaps None."""
    _, kind = typing.get_args(_hints(Tiles)[table])
    return typing.get_args(kind) or (kind,)


def _needs_no_tile(slot: Slot) -> bool:
    return slot.table == "linear_normed" and slot.bound > _MAX_NORMED_TOKENS


def _of_relatives(gpu: Gpu, slot: Slot) -> Iterator[Tile | None]:
    for other in AMD_GPUS.values():
        if other.wave_size == gpu.wave_size and (tile := tile_in(other, slot)):
            yield _changed(gpu, tile, {} if shapes.packs_k(gpu) else {"kpack": 1})


def starts(gpu: Gpu, slot: Slot) -> list[Candidate]:
    """The slot's shapes, no tile at all, and on AMD the shipped tiles of GPUs with its waves."""
    if _needs_no_tile(slot):
        return [None]
    kind, *may_be_empty = _kinds(slot.table)
    made = [_made(gpu, kind, fields) for fields in shapes.for_slot(gpu, slot, kind)]
    made += _of_relatives(gpu, slot) if gpu.amd_compiler else ()
    return [*filter(None, made), *(None for _ in may_be_empty)]


def borrowed(gpu: Gpu, slot: Slot, winners: Iterable[Slot]) -> list[Candidate]:
    """The tiles beside it in its table, and those that have won at its size in tables like it."""
    found: list[Candidate] = []
    if slot.bound == ANY or _needs_no_tile(slot):
        return found
    for bound in filter(None, (slot.bound // 2, 2 * slot.bound)):
        found.append(tile := tile_in(gpu, Slot(slot.table, bound)))
        if tile is not None and getattr(tile, "block_m", None) == bound:
            found += filter(None, [_changed(gpu, tile, {"block_m": slot.bound})])
    alike = (tile_in(gpu, other) for other in winners if other.bound == slot.bound)
    return found + [tile for tile in alike if type(tile) is _kinds(slot.table)[0]]


def _listed_values(gpu: Gpu, tile: Tile) -> dict[str, tuple[Any, ...]]:
    """For the fields that take one of a few values. It has none where the GPU would ignore one."""
    passed = gpu.launch_options(tile)
    waves = (0, 1, 2, 4) if gpu.is_instinct else (0, 4, 8)
    return {
        "matrix_instr_nonkdim": (16, 32) if "matrix_instr_nonkdim" in passed else (),
        "waves_per_eu": waves if "waves_per_eu" in passed else (),
        "kpack": (1, 2) if shapes.packs_k(gpu) else (),
        "fnuz_casts": (False, True) if gpu.fnuz_casts else (),
        # It is a threshold, so one step may change nothing where two would.
        "min_k_to_split": (1024, 2048, 4096, 8192),
    }


def _neighbours(tile: Tile, name: str) -> Iterator[tuple[str, Any]]:
    """The values next to a field's, by its type alone, so that a new field needs no code here."""
    value, hint = getattr(tile, name), _hints(type(tile))[name]
    if typing.get_origin(hint) is Literal:
        yield from ((f"= {other}", other) for other in typing.get_args(hint))
    elif isinstance(value, bool):
        yield f"= {not value}", not value
    elif name == "num_stages":
        yield from ((f"{n:+}", value + n) for n in (1, -1, 2) if 1 <= value + n <= _MAX_STAGES)
    elif isinstance(value, int):
        yield from [("up", max(1, 2 * value))] if value < _MAX_SIZE else []
        yield from [("down", value // 2)] if value > 1 else []
    elif value is None and int in typing.get_args(hint):
        yield from ((f"= {number}", number) for number in (2, 1))
    elif value is None and isinstance(tile, ExpertTile) and tile.block_m >= 64:
        yield "short", dataclasses.replace(tile, block_m=tile.block_m // 4, slices=1)
    if value is not None and type(None) in typing.get_args(hint):
        yield "= None", None


def _rank(tile: Tile, name: str) -> tuple[bool, ...]:
    """Stages and sizes matter more than switches, and those more than the compiler's options."""
    is_option = name in _hints(Tile) and name != "num_warps"
    return name != "num_stages", is_option, isinstance(getattr(tile, name), bool)


def steps(gpu: Gpu, tile: Tile) -> dict[str, Tile]:
    """Each small change, under a name that is the same for every tile of its kind."""
    listed, changes = _listed_values(gpu, tile), dict[str, Fields]()
    for name in sorted(vars(tile), key=functools.partial(_rank, tile)):
        if name in listed:
            changes |= {f"{name} = {value}": {name: value} for value in listed[name]}
        else:
            changes |= {f"{name} {how}": {name: value} for how, value in _neighbours(tile, name)}
    for first, second in _SCALED_TOGETHER:
        for how in ("up", "down"):
            both = [changes.get(f"{name} {how}") for name in (first, second)]
            if both[0] and both[1]:
                changes[f"{first} and {second} {how}"] = both[0] | both[1]
    made = {name: _changed(gpu, tile, each) for name, each in changes.items()}
    kind = type(tile).__name__
    return {f"{kind}: {name}": each for name, each in made.items() if each and each != tile}
