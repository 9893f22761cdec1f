"""The tiles worth trying in a slot: a few of quite different shape, and then small changes.

The shapes follow what wins on an H100 and in AITER's tables, cut to the GPU at hand.
"""

import dataclasses
import functools
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from dsv4_kernels import dims
from dsv4_kernels.gpus import AMD_GPUS, Gpu
from dsv4_kernels.tiles import ANY, Tile, Tiles
from dsv4_kernels.tiles.attention import AttentionTile, DecodeTile, LogitsTile
from dsv4_kernels.tiles.experts import ExpertTile
from dsv4_kernels.tiles.linear import LinearTile
from dsv4_kernels.tiles.mhc import MhcTile
from vllm_dsv4_rocm.toolkit.tune.work import Candidate, Slot, tile_in

Changes = dict[str, Any]

_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)

_MAX_STAGES, _MAX_THREADS, _MAX_SIZE = 8, 1024, 512
_MAX_SUMS_A_LANE = 256
"""A larger accumulator fits no GPU's registers, and takes minutes to compile."""
_SCALED_TOGETHER = (
    ("block_n", "num_warps"),
    ("block_m", "num_warps"),
    ("block_m", "slices"),
    ("split_k", "programs_per_cu"),
)


def _stages(gpu: Gpu) -> int:
    """What the LDS usually holds."""
    return 2 if gpu.lds_bytes <= 64 << 10 else 3


def _columns(gpu: Gpu) -> int:
    """The fewest that a matrix instruction has."""
    return 16 if gpu.amd_compiler else 8


def _linears(gpu: Gpu, tokens: int) -> Iterator[Changes]:
    plain = {"block_k": dims.FP8_BLOCK, "warp_split_k": 1, "diagonal": False, "num_warps": 4}
    plain |= {"split_k": 1, "programs_per_cu": 2, "scales_first": False}
    plain["num_stages"] = _stages(gpu) + (not gpu.amd_compiler)
    rows = min(max(tokens, _columns(gpu)), 64)
    if tokens <= _columns(gpu):
        diagonal = plain | {"warp_split_k": 4, "diagonal": True}
        diagonal["block_m"] = max(tokens, _columns(gpu) // 4)
        yield diagonal | {"block_n": _columns(gpu), "num_warps": 2}
        yield diagonal | {"block_n": 32}
    if tokens <= 32:
        yield plain | {"block_m": min(rows, 16), "block_n": 16, "warp_split_k": 4}
    if tokens >= 64:
        square = plain | {"block_n": 128, "num_warps": 8, "split_k": 8, "programs_per_cu": 1}
        yield square | {"block_m": min(tokens, 128)}
        if tokens >= 256:
            yield square | {"block_m": 256, "block_k": 64, "scales_first": True}
    yield plain | {"block_m": rows, "block_n": 64}
    yield plain | {"block_m": rows, "block_n": 64, "split_k": 8}


def _experts(gpu: Gpu, slot: Slot, tile: ExpertTile) -> Iterator[Changes]:
    usual = {"num_stages": _stages(gpu), "num_warps": 4, "tail": None}
    if slot.table.startswith("experts_token"):
        thin = usual | {"block_m": _columns(gpu)}
        yield thin | {"num_stages": _stages(gpu) + 1}
        yield thin | {"block_k": 256, "slices": min(tile.slices, 4)}
        yield thin | {"num_stages": 1}
    elif slot.bound <= 8:
        thin = usual | {"block_m": _columns(gpu), "joins_planes": False}
        thin["slices"] = max(1, tile.slices * _columns(gpu) // tile.block_m)
        yield thin | {"block_n": 32, "block_k": 512, "num_warps": 2}
        yield thin | {"block_n": 128, "block_k": 128, "steps": 2, "num_stages": 2}
        yield thin | {"block_n": 64, "block_k": 256}
    else:
        for rows in (slot.bound, 2 * slot.bound):
            broad = usual | {"block_m": min(rows, 128), "slices": 1, "joins_planes": rows >= 32}
            yield broad | {"block_n": 128, "block_k": 128, "steps": 8}
            yield broad | {"block_n": 64, "block_k": 256}


def _attentions(gpu: Gpu, slot: Slot, tile: AttentionTile) -> Iterator[Changes]:
    few = {"block_h": 16, "block_d": 128, "num_warps": 4, "programs_per_cu": 2}
    many = {"block_h": 64, "block_d": dims.HEAD_DIM, "num_warps": 8, "programs_per_cu": 1}
    is_decode = isinstance(tile, DecodeTile)
    has_many = slot.table == "paged_many_heads" if is_decode else slot.bound >= 64
    for shape in (many, few) if has_many else (few,):
        for block_n in (32, 64):
            yield shape | {"block_n": block_n, "num_stages": _stages(gpu) - (not is_decode)}


def _mhcs(gpu: Gpu, tokens: int) -> Iterator[Changes]:
    short = {"num_warps": 4, "num_stages": 1, "block_sinkhorn": 1}
    if tokens <= 8:
        yield short | {"block_m": 1, "block_k": 256, "max_splits": 32, "gate_num_warps": 4}
    block = {"block_m": 16, "block_k": 64}
    if tokens <= 512:
        yield short | block | {"programs_per_cu": None, "max_splits": 128, "gate_num_warps": 8}
    if tokens >= 64:
        long = block | {"max_splits": 32, "block_sinkhorn": 16, "gate_num_warps": 4}
        long["num_stages"] = _stages(gpu)
        yield long | {"block_m": 64, "num_warps": 8, "programs_per_cu": 1}
        yield long | {"block_m": 32, "num_warps": 4, "programs_per_cu": 2}


def _shapes(gpu: Gpu, slot: Slot, tile: Tile) -> Iterable[Changes]:
    """A kind of tile that has none here gets only `steps`."""
    match tile:
        case LinearTile():
            return _linears(gpu, slot.bound)
        case ExpertTile():
            return _experts(gpu, slot, tile)
        case AttentionTile():
            return _attentions(gpu, slot, tile)
        case MhcTile():
            return _mhcs(gpu, slot.bound)
        case LogitsTile():
            return [{"num_stages": 2 * _stages(gpu) - 1, "programs_per_cu": n} for n in (2, 4)]
    return ()


def _changed(gpu: Gpu, tile: Tile, changes: Changes) -> Tile | None:
    """Unless it breaks a rule, or is hopeless here."""
    fields = vars(tile) | {name: value for name, value in changes.items() if name in vars(tile)}
    threads = fields["num_warps"] * gpu.wave_size
    sums = fields.get("block_m", 1) * fields.get("block_n", 1)
    if threads > _MAX_THREADS or sums > _MAX_SUMS_A_LANE * threads:
        return None
    try:
        return type(tile)(**fields)
    except ValueError:
        return None


def _kinds(table: str) -> tuple[type, ...]:
    """What a table may hold."""
    _, kind = typing.get_args(_hints(Tiles)[table])
    return typing.get_args(kind) or (kind,)


def shapes(gpu: Gpu, slot: Slot) -> list[Candidate]:
    """Those of this module, and then those of AMD GPUs with the same waves."""
    tiles = (tile_in(gpu, slot), *reversed(getattr(gpu.tiles, slot.table).values()))
    found: list[Candidate] = []
    if base := next((tile for tile in tiles if tile is not None), None):
        made = (_changed(gpu, base, changes) for changes in _shapes(gpu, slot, base))
        found += [tile for tile in made if tile is not None]
    if type(None) in _kinds(slot.table):
        found.append(None)
    relatives = (other for other in AMD_GPUS.values() if other.wave_size == gpu.wave_size)
    return found + [tile_in(other, slot) for other in relatives if gpu.amd_compiler]


def borrowed(gpu: Gpu, slot: Slot, winners: Iterable[Slot]) -> list[Candidate]:
    """The tiles that have won nearby. One from the same table is usually compiled already."""
    found: list[Candidate] = []
    for other in sorted(winners, key=lambda other: other.table != slot.table):
        tile = tile_in(gpu, other)
        if other.table == slot.table and other.bound in (slot.bound // 2, 2 * slot.bound):
            found.append(tile)
            if tile is not None and getattr(tile, "block_m", None) == other.bound:
                found += filter(None, [_changed(gpu, tile, {"block_m": slot.bound})])
        elif other.bound == slot.bound != ANY and type(tile) in _kinds(slot.table):
            found.append(tile)
    return found


def _compiler_options(gpu: Gpu, tile: Tile) -> dict[str, tuple[int, ...]]:
    """The values of each of AMD's options. It has none where the GPU would ignore it."""
    options: dict[str, tuple[int, ...]] = {
        "matrix_instr_nonkdim": (16, 32),
        "waves_per_eu": (0, 1, 2, 4) if gpu.is_instinct else (0, 4, 8),
        # Triton forces it to 1 on gfx950.
        "kpack": () if gpu.name == "gfx950" else (1, 2),
    }
    passed = gpu.launch_options(tile)
    return {name: values if name in passed else () for name, values in options.items()}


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
        yield "= 2", 2
    elif value is None and isinstance(tile, ExpertTile) and tile.block_m >= 64:
        yield "short", dataclasses.replace(tile, block_m=tile.block_m // 4, slices=1)
    if value is not None and type(None) in typing.get_args(hint):
        yield "= None", None


def steps(gpu: Gpu, tile: Tile) -> dict[str, Tile]:
    """Each small change, under a name that is the same for every tile of its kind."""
    options, changes = _compiler_options(gpu, tile), dict[str, Changes]()
    # A kind's own fields come first, as they matter more than the compiler's options.
    for name in sorted(vars(tile), key=lambda name: (name != "num_stages", name in vars(Tile()))):
        if name in options:
            changes |= {f"{name} = {value}": {name: value} for value in options[name]}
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
