"""Time candidate tiles on this GPU, to fill in a table of `dsv4_kernels.tiles`.

    python tools/tune.py [KERNEL ...] [--json FILE]

Candidates compile in parallel, and each is checked against the reference
before it is timed. The best few for each workload are printed, in microseconds.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from dsv4_kernels import tiles
from dsv4_kernels.cases import Rng
from dsv4_kernels.cases.case import differences
from dsv4_kernels.device import detect
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.registry import OPS, triton_ops
from dsv4_kernels.tiles.attention import AttentionTile, DecodeTile, LogitsTile
from dsv4_kernels.tiles.experts import ExpertTile
from dsv4_kernels.tiles.linear import BLAS, LinearTile
from dsv4_kernels.tiles.mhc import MhcTile
from vllm_dsv4_rocm.toolkit.bench import measure, timing
from vllm_dsv4_rocm.toolkit.bench import workloads as w

GPU = torch.device("cuda", 0)


Candidate = tiles.Tile | None


def grid(kind: type[tiles.Tile], **axes: int | tuple[int, ...]) -> list[Candidate]:
    """Every combination of the axes."""
    choices = [values if isinstance(values, tuple) else (values,) for values in axes.values()]
    return [kind(**dict(zip(axes, values, strict=True))) for values in itertools.product(*choices)]


def linears(tokens: int) -> list[Candidate]:
    if tokens <= 16:
        thin = grid(
            LinearTile, block_n=(16, 32), block_m=(8, 16), warp_split_k=4, num_stages=(3, 5)
        )
        return thin + grid(LinearTile, block_n=64, block_m=16, num_stages=(4, 6))
    return [
        LinearTile(block_n=32, block_m=16, warp_split_k=4, num_stages=3),
        *grid(LinearTile, block_n=64, block_m=(32, 64), num_stages=(3, 4), split_k=(1, 2, 4, 8)),
        LinearTile(block_n=128, block_m=128, num_warps=8, num_stages=4),
        BLAS,
    ]


def experts(rows: int, block_k: int) -> list[Candidate]:
    if rows <= 16:
        small = functools.partial(
            grid, ExpertTile, block_m=(8, 16) if rows <= 4 else (16, 32), block_k=block_k
        )
        return [
            *small(block_n=16, num_warps=1, num_stages=(3, 4)),
            *small(block_n=32, num_warps=2, num_stages=(3, 4)),
            *small(block_n=64, num_warps=4, num_stages=3),
        ]
    large = functools.partial(grid, ExpertTile, num_stages=3)
    return [
        *large(block_n=(64, 128), block_m=(32, 64, 128), block_k=block_k),
        *large(block_n=(128, 256), block_m=(64, 128), block_k=128, num_warps=8),
    ]


def attentions(
    heads: int, kind: type[tiles.Tile] = AttentionTile, **more: tuple[int, ...]
) -> list[Candidate]:
    some = functools.partial(grid, kind, block_n=(32, 64), **more)
    if heads == 16:
        return some(block_h=16, block_d=128, num_warps=(4, 8), num_stages=(2, 3))
    return some(block_h=(16, 32), block_d=128, num_stages=2) + some(
        block_h=64, num_warps=8, num_stages=(1, 2, 3)
    )


def decodes(heads: int) -> list[Candidate]:
    return attentions(heads, DecodeTile, programs_per_cu=(1, 2, 4))


_LINEAR_SHAPES = {
    "linear_bf16_thin": [(256, 4096, "bf16")],
    "linear_bf16": [(2048, 4096, "bf16")],
    "linear_narrow": [(1536, 4096, "fp8"), (2048, 4096, "fp8")],
    "linear_medium": [(4096, 8192, "fp8"), (4096, 2048, "fp8")],
    "linear_wide": [(8192, 4096, "fp8"), (8192, 1024, "fp8")],
    "linear_widest": [(32768, 1024, "fp8"), (16384, 4096, "fp8")],
}
_DECODE_LOGITS = grid(LogitsTile, block_m=1, block_n=(64, 128), num_stages=(3, 5, 7, 9))
PLAN: list[tuple[str, w.Workload, list[Candidate]]] = [
    *(
        (kernel, w.linear(tokens, *shape), linears(tokens))
        for kernel, shapes in _LINEAR_SHAPES.items()
        for shape in shapes
        for tokens in (8, 32, 64, 128)
    ),
    *(
        (kernel, w.experts(tokens, kind), experts(tokens * 6 // 32, block_k))
        for kernel, kind, block_k in (("experts_fp4", "fp4", 256), ("experts", "fp8", 128))
        for tokens in (1, 8, 64, 160, 512)
    ),
    *(("paged_few_heads", w.sparse_decode(t, 16), decodes(16)) for t in (1, 8, 64, 448)),
    *(("paged_many_heads", w.sparse_decode(t, 64, 512), decodes(64)) for t in (1, 8, 64)),
    *(("paged_many_heads", w.sparse_decode(t, 128), decodes(128)) for t in (8, 64)),
    *(("gathered_attention", w.sparse_prefill(4096, h), attentions(h)) for h in (16, 128)),
    *(
        ("decode_logits", w.decode_indexer(*shape, False), _DECODE_LOGITS)
        for shape in ((1, 8192), (1, 262144), (64, 8192), (64, 32768))
    ),
    (
        "prefill_logits",
        w.prefill_logits(2048, 8192),
        grid(LogitsTile, block_m=(2, 4), block_n=(64, 128), num_warps=(4, 8), num_stages=(3, 5)),
    ),
    *(
        ("top_k", w.top_k(*shape), grid(tiles.Tile, num_warps=(4, 8, 16, 32)))
        for shape in ((1, 2052), (1, 8192), (8, 32768), (1, 262144), (4096, 2048), (2048, 8192))
    ),
    *(
        (
            "mhc",
            w.mhc(tokens),
            grid(MhcTile, block_m=(16, 64), block_k=(32, 64), num_warps=(4, 8), num_stages=stages),
        )
        for tokens, stages in ((1, (1,)), (64, (1, 2)), (4096, (2, 3)))
    ),
]


_LABELS = {
    LinearTile: "block_n block_m warp_split_k num_stages split_k num_warps num_stages",
    ExpertTile: "block_n block_m block_k num_stages num_warps num_stages",
    AttentionTile: "block_h block_n num_warps num_stages",
    DecodeTile: "block_h block_n num_warps num_stages programs_per_cu",
    LogitsTile: "block_m block_n num_stages num_warps num_stages",
    MhcTile: "block_m block_k num_warps num_stages",
    tiles.Tile: "num_warps",
}
"""The fields that name a tile in the output. These names are the keys of the JSON."""


_SHORT_TABLES = {"top_k": "short_top_k", "linear_medium": "linear_small"}
"""The shortest workloads under these names are served from tables of their own."""


def using(kernel: str, tile: Candidate) -> Gpu:
    gpu = detect(GPU)
    names = (kernel, _SHORT_TABLES.get(kernel, kernel))
    tables = dataclasses.replace(gpu.tiles, **{name: {tiles.ANY: tile} for name in names})
    return dataclasses.replace(gpu, tiles=tables)


@functools.lru_cache(1)
def _call(index: int):
    torch.cuda.empty_cache()
    return PLAN[index][1].case.make(Rng(GPU, detect(GPU).fnuz_window))


def compile_one(index: int, tile: Candidate) -> str | None:
    """Fill Triton's disk cache. A tile that the GPU cannot hold gives the reason."""
    kernel, workload, _ = PLAN[index]
    try:
        measure.run(workload, triton_ops(using(kernel, tile)), _call(index))
    except Exception as error:
        return type(error).__name__
    return None


def time_all(index: int, usable: list[Candidate]) -> list[tuple[float, Candidate]]:
    kernel, workload, _ = PLAN[index]
    calls = measure.make_calls(workload, GPU, detect(GPU))
    first, op = calls[0], OPS[workload.case.op]
    expected = first.observe(op.reference(*first.args))
    expected = {name: seen._replace(values=seen.values.clone()) for name, seen in expected.items()}
    times = []
    for tile in usable:
        gpu = using(kernel, tile)
        if wrong := differences(first.observe(op.on(gpu)(*first.args)), expected):
            print(f"  WRONG {workload.name} {label(tile)}: {wrong[0]}")
        else:
            times.append((measure.time_ours(workload, calls, gpu), tile))
    return sorted(times, key=lambda item: item[0])


def label(tile: Candidate) -> str:
    if tile is None:
        return "BLAS"
    return ",".join(str(getattr(tile, field)) for field in _LABELS[type(tile)].split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kernels", nargs="*", help="prefixes of table names; the default is all")
    parser.add_argument("--json", type=Path, help="write every time here")
    args = parser.parse_args()
    chosen = [i for i, row in enumerate(PLAN) if row[0].startswith(tuple(args.kernels) or "")]
    jobs = [(index, tile) for index in chosen for tile in PLAN[index][2]]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        errors = list(pool.map(compile_one, *zip(*jobs, strict=True)))
    limits, results = timing.ceilings(), {}
    print(torch.cuda.get_device_name(), limits)
    for index in chosen:
        workload = PLAN[index][1]
        usable = [tile for (i, tile), e in zip(jobs, errors, strict=True) if i == index and not e]
        times = {label(tile): round(time, 1) for time, tile in time_all(index, usable)}
        results[workload.name] = times
        best = "  ".join(f"{tile}={time}" for tile, time in list(times.items())[:4])
        print(
            f"{workload.name} (floor {limits.roofline(workload.moved, workload.flop):.1f}): {best}"
        )
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
