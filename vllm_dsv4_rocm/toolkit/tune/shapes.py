"""Where the search of a slot begins: a few tiles of quite different shape, the likeliest first.

They follow what wins on an H100 and in AITER's tables, cut to the GPU at hand. None depends on the
tile in use, so a poor start costs nothing. A field that a shape leaves out keeps its default.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from dsv4_kernels import dims
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.tiles import Tile
from dsv4_kernels.tiles.attention import AttentionTile, DecodeTile, LogitsTile
from dsv4_kernels.tiles.experts import NARROW_K, ExpertTile
from dsv4_kernels.tiles.linear import Fp8LinearTile, LinearTile
from dsv4_kernels.tiles.mhc import MhcTile
from vllm_dsv4_rocm.toolkit.tune.work import Slot

Fields = dict[str, Any]

_LONG_TABLES = ("linear_wide", "linear_widest", "linear_wide_32", "linear_widest_32")
"""Their weights have enough rows to fill a GPU with plain tiles."""


def packs_k(gpu: Gpu) -> bool:
    """Triton heeds `kpack` only on the Instinct GPUs before gfx950."""
    return gpu.amd_compiler and gpu.is_instinct and not gpu.fp4_dot


def _stages(gpu: Gpu) -> int:
    """What the LDS usually holds."""
    return 2 if gpu.lds_bytes <= 64 << 10 else 3


def _columns(gpu: Gpu) -> int:
    """The fewest that a matrix instruction has."""
    return 16 if gpu.amd_compiler else 8


def _thin_linears(gpu: Gpu, tokens: int) -> Iterator[Fields]:
    """Slices of K side by side give a short batch more programs."""
    columns = _columns(gpu)
    if tokens <= columns // 2:
        diagonal = {"warp_split_k": 4, "diagonal": True, "block_m": max(tokens, columns // 4)}
        yield diagonal | {"block_n": 8, "num_warps": 2}
        yield diagonal | {"block_n": 32}
    if tokens <= 32:
        # Before gfx950, a 3-D dot's reads of LDS conflict.
        rows = min(max(tokens, columns), 16)
        yield {"block_m": rows, "block_n": 16, "warp_split_k": 4, "diagonal": packs_k(gpu)}


def _broad_linears(gpu: Gpu, tokens: int) -> Iterator[Fields]:
    plain = {"block_m": min(max(tokens, _columns(gpu)), 64), "block_n": 64}
    square = {"block_n": 128, "num_warps": 8, "split_k": 8, "programs_per_cu": 1}
    if tokens >= 256:
        yield square | {"block_m": 256, "block_k": 64, "scales_first": True}
    yield plain
    if tokens >= 64:
        yield square | {"block_m": min(tokens, 128)}
    if tokens >= 16:
        yield plain | {"split_k": 8}


def _linears(gpu: Gpu, slot: Slot) -> Iterator[Fields]:
    tokens = slot.bound
    usual: Fields = {"num_stages": 4}
    if gpu.amd_compiler:
        # Two to three times an H100's compute units want more splits, and AMD's loads a shorter
        # pipeline. Weights are read once only if one tile holds all tokens.
        usual = {"num_stages": 2, "split_k": 8, "programs_per_cu": 1, "min_k_to_split": 1024}
        usual |= {"non_temporal": tokens <= 64, "fnuz_casts": gpu.fnuz_casts and tokens > 16}
    thin, broad = _thin_linears(gpu, tokens), _broad_linears(gpu, tokens)
    for shape in (*broad, *thin) if slot.table in _LONG_TABLES else (*thin, *broad):
        yield usual | shape


def _token_experts(gpu: Gpu, slot: Slot) -> Iterator[Fields]:
    thin, stages = {"block_m": _columns(gpu), "block_n": 64}, _stages(gpu)
    if slot.table == "experts_token_up":
        yield thin | {"block_k": 128, "slices": 8, "num_stages": stages + 1}
        yield thin | {"block_k": 256, "slices": 4}
    else:
        yield thin | {"block_k": 128, "num_stages": 1 if slot.bound <= NARROW_K else stages}
        yield thin | {"block_k": 256}


def _grouped_experts(gpu: Gpu, slot: Slot) -> Iterator[Fields]:
    is_narrow, rows = slot.table in ("experts_fp4_narrow", "experts_fp4_medium"), slot.bound
    if rows <= 8:
        thin = {"block_m": _columns(gpu)}
        if is_narrow:
            yield thin | {"block_n": 128, "block_k": 128, "steps": 2, "num_stages": 2}
        else:
            thin["slices"] = _columns(gpu) // 4 if rows == 1 else 1
            yield thin | {"block_n": 32, "block_k": 512, "num_warps": 2}
        yield thin | {"block_n": 64, "block_k": 256}
        return
    for block_m in (min(rows, 128), min(2 * rows, 128), min(rows, 64)):
        # Joined planes serve only Hopper's wgmma.
        broad = {"block_m": block_m, "joins_planes": block_m >= 32 and not gpu.amd_compiler}
        yield broad | {"block_n": 128, "block_k": 128, "steps": 8 if is_narrow else 1}
        yield broad | {"block_n": 64, "block_k": 256}


def _experts(gpu: Gpu, slot: Slot) -> Iterator[Fields]:
    by_token = slot.table.startswith("experts_token")
    for shape in (_token_experts if by_token else _grouped_experts)(gpu, slot):
        # Under 256, a step reads part of a cache line of FP4, which must stay for the next.
        streams = gpu.amd_compiler and shape["block_k"] >= 256 and (by_token or slot.bound <= 16)
        yield {"num_stages": _stages(gpu), "non_temporal": streams} | shape


def _attentions(gpu: Gpu, slot: Slot, is_decode: bool) -> Iterator[Fields]:
    few = {"block_h": 16, "block_d": 128, "programs_per_cu": 2}
    many = {"block_h": 64, "block_d": dims.HEAD_DIM, "programs_per_cu": 1}
    # A block's scores are too few for more than these threads to share out.
    few["num_warps"], many["num_warps"] = 128 // gpu.wave_size, 256 // gpu.wave_size
    is_radeon = gpu.amd_compiler and not gpu.is_instinct
    usual = {
        "num_stages": 1 if gpu.amd_compiler else _stages(gpu) - (not is_decode),
        "prefetch": gpu.amd_compiler and not is_radeon,
        "holds_q": not is_radeon,
        "fixed_shift": not is_radeon,
    }
    has_many = slot.table == "paged_many_heads" if is_decode else slot.bound >= 64
    for block_n in (16, 32) if is_radeon else (32, 64):
        for shape in (many, few) if has_many and not is_radeon else (few,):
            yield usual | shape | {"block_n": block_n}


def _mhcs(gpu: Gpu, tokens: int) -> Iterator[Fields]:
    block = {"block_m": 16, "block_k": 64, "num_stages": 1}
    if tokens <= 8:
        yield block | {"block_m": 1, "block_k": 256, "max_splits": 32, "gate_num_warps": 4}
    if tokens <= 512:
        yield block | {"programs_per_cu": None}
    if tokens >= 64:
        long = block | {"max_splits": 32, "block_sinkhorn": 16, "gate_num_warps": 4}
        long["num_stages"] = _stages(gpu)
        yield long | {"block_m": 64, "num_warps": 8, "programs_per_cu": 1}
        yield long | {"block_m": 32, "programs_per_cu": 2}


def _logits(gpu: Gpu, slot: Slot) -> Iterator[Fields]:
    table = slot.table.removesuffix("_few_heads")
    shape = {"block_m": 2 if table == "prefill_logits" else 1, "block_n": 64}
    if table != slot.table:
        shape |= {"block_m": 8, "dots": 2}
    elif table == "drafted_logits":
        shape |= {"block_m": 4, "dots": 2}
    if gpu.is_instinct:
        yield shape | {"block_n": 32, "num_warps": 1, "num_stages": 3, "programs_per_cu": 8}
    for programs in (4, 12) if table == "prefill_logits" else (2, 4):
        yield shape | {"num_stages": 2 * _stages(gpu) - 1, "programs_per_cu": programs}


def _of_kind(gpu: Gpu, slot: Slot, kind: type[Tile]) -> Iterable[Fields]:
    if kind is LinearTile:
        return _linears(gpu, slot)
    if kind is Fp8LinearTile:
        return [{"block_m": 128, "num_stages": _stages(gpu)}]
    if kind is ExpertTile:
        return _experts(gpu, slot)
    if issubclass(kind, AttentionTile):
        return _attentions(gpu, slot, kind is DecodeTile)
    if kind is MhcTile:
        return _mhcs(gpu, slot.bound)
    return _logits(gpu, slot) if kind is LogitsTile else ()


def for_slot(gpu: Gpu, slot: Slot, kind: type[Tile]) -> list[Fields]:
    """A kind of tile that has none here is found by small changes alone."""
    kpack = 2 if packs_k(gpu) else 1
    return [{"kpack": kpack} | shape for shape in _of_kind(gpu, slot, kind)]
