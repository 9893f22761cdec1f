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
from dsv4_kernels.cases import Draw
from dsv4_kernels.cases.case import differences
from dsv4_kernels.device import Target, detect
from dsv4_kernels.ops import OPS
from vllm_dsv4_rocm.bench import measure, timing
from vllm_dsv4_rocm.bench import workloads as w

GPU = torch.device("cuda", 0)


def grid(make, *axes) -> list[tiles.Tile]:
    return list(itertools.starmap(make, itertools.product(*axes)))


def linears(tokens: int) -> list[tiles.Tile]:
    if tokens <= 16:
        thin = grid(tiles.linear, (16, 32), (8, 16), (4,), (4,), (3, 5))
        return thin + grid(tiles.linear, (64,), (16,), (1,), (4,), (4, 6))
    broad = grid(tiles.linear, (64,), (32, 64), (1,), (4,), (3, 4), (1, 2, 4, 8))
    return [tiles.linear(32, 16, 4, 4, 3), *broad, tiles.linear(128, 128, 1, 8, 4), tiles.BLAS]


def experts(rows: int, depths: tuple[int, ...]) -> list[tiles.Tile]:
    if rows <= 16:
        tokens = (8, 16) if rows <= 4 else (16, 32)
        small = grid(tiles.experts, (16,), tokens, depths, (1,), (3, 4))
        small += grid(tiles.experts, (32,), tokens, depths, (2,), (3, 4))
        return small + grid(tiles.experts, (64,), tokens, depths, (4,), (3,))
    middle = grid(tiles.experts, (64, 128), (32, 64, 128), depths[:1], (4,), (3,))
    return middle + grid(tiles.experts, (128, 256), (64, 128), (128,), (8,), (3,))


def attentions(heads: int) -> list[tiles.Tile]:
    if heads == 16:
        return grid(tiles.attention, (16,), (32, 64), (4, 8), (2, 3))
    some = grid(tiles.attention, (16, 32), (32, 64), (4,), (2,))
    return some + grid(tiles.attention, (64,), (32, 64), (8,), (1, 2, 3))


def pageds(heads: int) -> list[tiles.Tile]:
    return [tile | {"resident": count} for tile in attentions(heads) for count in (1, 2, 4)]


_LINEAR_SHAPES = {
    "linear_bf16_thin": [(256, 4096, "bf16")],
    "linear_bf16": [(2048, 4096, "bf16")],
    "linear_narrow": [(1536, 4096, "fp8"), (2048, 4096, "fp8")],
    "linear_medium": [(4096, 8192, "fp8"), (4096, 2048, "fp8")],
    "linear_wide": [(8192, 4096, "fp8"), (8192, 1024, "fp8")],
    "linear_widest": [(32768, 1024, "fp8"), (16384, 4096, "fp8")],
}
_LOGITS = ((64, 128), (4,), (3, 5, 7, 9))
PLAN: list[tuple[str, w.Workload, list[tiles.Tile]]] = [
    *(
        (kernel, w.linear(tokens, *shape), linears(tokens))
        for kernel, shapes in _LINEAR_SHAPES.items()
        for shape in shapes
        for tokens in (8, 32, 64, 128)
    ),
    *(
        (kernel, w.experts(tokens, kind), experts(tokens * 6 // 32, depths))
        for kernel, kind, depths in (("experts_fp4", "fp4", (256,)), ("experts", "fp8", (128,)))
        for tokens in (1, 8, 64, 160, 512)
    ),
    *(("paged_few_heads", w.sparse_decode(t, 16), pageds(16)) for t in (1, 8, 64, 448)),
    *(("paged_many_heads", w.sparse_decode(t, 64, 512), pageds(64)) for t in (1, 8, 64)),
    *(("paged_many_heads", w.sparse_decode(t, 128), pageds(128)) for t in (8, 64)),
    *(("gathered_attention", w.sparse_prefill(4096, h), attentions(h)) for h in (16, 128)),
    *(
        ("decode_logits", w.decode_indexer(*shape, False), grid(tiles.logits, (1,), *_LOGITS))
        for shape in ((1, 8192), (1, 262144), (64, 8192), (64, 32768))
    ),
    (
        "prefill_logits",
        w.prefill_logits(2048, 8192),
        grid(tiles.logits, (2, 4), (64, 128), (4, 8), (3, 5)),
    ),
    *(
        ("top_k", w.top_k(*shape), [{"num_warps": warps} for warps in (4, 8, 16, 32)])
        for shape in ((1, 2052), (1, 8192), (8, 32768), (1, 262144), (4096, 2048), (2048, 8192))
    ),
    *(
        ("mhc", w.mhc(tokens), grid(tiles.mhc, (16, 32), (32, 64), (2, 4), stages))
        for tokens, stages in ((1, (1,)), (64, (1, 2)), (4096, (2, 3)))
    ),
]


def using(kernel: str, tile: tiles.Tile) -> Target:
    target = detect(GPU)
    return dataclasses.replace(target, tiles=target.tiles | {kernel: {tiles.ANY: tile}})


@functools.lru_cache(1)
def _call(index: int):
    torch.cuda.empty_cache()
    return PLAN[index][1].case.make(Draw(GPU, detect(GPU).fnuz_window))


def compile_one(index: int, tile: tiles.Tile) -> str | None:
    """Fill Triton's disk cache. A tile that the GPU cannot hold gives the reason."""
    kernel, workload, _ = PLAN[index]
    try:
        measure.run(workload, measure.kernels(using(kernel, tile)), _call(index))
    except Exception as error:
        return type(error).__name__
    return None


def time_all(index: int, usable: list[tiles.Tile]) -> list[tuple[float, tiles.Tile]]:
    kernel, workload, _ = PLAN[index]
    calls = measure.make_calls(workload, GPU, detect(GPU))
    first, op = calls[0], OPS[workload.case.op]
    expected = first.observe(op.reference(*first.args))
    expected = {name: seen._replace(values=seen.values.clone()) for name, seen in expected.items()}
    times = []
    for tile in usable:
        target = using(kernel, tile)
        if wrong := differences(first.observe(op.on(target)(*first.args)), expected):
            print(f"  WRONG {workload.name} {label(tile)}: {wrong[0]}")
        else:
            times.append((measure.time_ours(workload, calls, target), tile))
    return sorted(times, key=lambda item: item[0])


def label(tile: tiles.Tile) -> str:
    return ",".join(map(str, tile.values())) or "BLAS"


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
        print(f"{workload.name} (floor {limits.floor(workload.moved, workload.flop):.1f}): {best}")
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
