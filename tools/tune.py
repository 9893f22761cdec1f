"""Time candidate tiles on this GPU, to fill in a table of `dsv4_kernels.tiles`.

    python tools/tune.py [KERNEL ...] [--json FILE] [--minutes M]

This is the search of `dsv4-rocm tune`, on fixed workloads of several deployments. It prints the
best few tiles for each workload, in microseconds, and then the tables that it would change.
"""

import argparse
import contextlib
import inspect
import json
import math
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

from dsv4_kernels.cases import Rng
from dsv4_kernels.cases.served import Launch
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.registry import OPS
from vllm_dsv4_rocm.cli import tune
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.bench import timing
from vllm_dsv4_rocm.toolkit.bench import workloads as w
from vllm_dsv4_rocm.toolkit.tune import lab
from vllm_dsv4_rocm.toolkit.tune.search import Search
from vllm_dsv4_rocm.toolkit.tune.work import Candidate, Work


class Row(NamedTuple):
    kernel: str
    workload: w.Workload
    tokens: int
    context: int = 8192


_LINEAR_SHAPES = {
    "linear_bf16_thin": [(256, 4096, "bf16")],
    "linear_bf16": [(2048, 4096, "bf16")],
    "linear_narrow": [(1536, 4096, "fp8"), (2048, 4096, "fp8")],
    "linear_medium": [(4096, 8192, "fp8"), (4096, 2048, "fp8")],
    "linear_wide": [(8192, 4096, "fp8"), (8192, 1024, "fp8")],
    "linear_widest": [(32768, 1024, "fp8"), (16384, 4096, "fp8")],
}
PLAN = [
    *(
        Row(kernel, w.linear(t, *shape), t)
        for kernel, shapes in _LINEAR_SHAPES.items()
        for shape in shapes
        for t in (8, 32, 64, 128)
    ),
    *(
        Row(kernel, w.experts(t, kind), t)
        for kernel, kind in (("experts_fp4", "fp4"), ("experts", "fp8"))
        for t in (1, 8, 64, 160, 512)
    ),
    *(Row("paged_few_heads", w.sparse_decode(t, 16), t) for t in (1, 8, 64, 448)),
    *(Row("paged_many_heads", w.sparse_decode(t, 64, 512), t) for t in (1, 8, 64)),
    *(Row("paged_many_heads", w.sparse_decode(t, 128), t) for t in (8, 64)),
    *(Row("gathered_attention", w.sparse_prefill(4096, h), 4096, 49152) for h in (16, 128)),
    *(
        Row("decode_logits", w.decode_indexer(t, keys, False), t, 4 * keys)
        for t, keys in ((1, 8192), (1, 262144), (64, 8192), (64, 32768))
    ),
    Row("prefill_logits", w.prefill_logits(2048, 8192), 2048, 4 * 8192),
    *(
        Row("top_k", w.top_k(t, keys), t, 4 * keys)
        for t, keys in ((1, 2052), (1, 8192), (8, 32768), (1, 262144), (4096, 2048), (2048, 8192))
    ),
    *(Row("mhc", w.mhc(t), t) for t in (1, 64, 4096)),
]

_LABELS = {
    "LinearTile": "block_n block_m warp_split_k num_stages split_k num_warps num_stages",
    "ExpertTile": "block_n block_m block_k num_stages num_warps num_stages",
    "AttentionTile": "block_h block_n num_warps num_stages",
    "DecodeTile": "block_h block_n num_warps num_stages programs_per_cu",
    "LogitsTile": "block_m block_n num_stages num_warps num_stages",
    "MhcTile": "block_m block_k num_warps num_stages",
}
"""The fields in the JSON's keys. Of tiles that differ only in others, the fastest is listed."""


def label(tile: Candidate) -> str:
    if tile is None:
        return "BLAS"
    fields = _LABELS.get(type(tile).__name__, "num_warps").split()
    return ",".join(str(getattr(tile, field)) for field in fields)


def _work(row: Row, device: torch.device, gpu: Gpu) -> Work:
    def shape_of(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    case = row.workload.case
    call = inspect.signature(OPS[case.op].reference).bind(
        *case.make(Rng(device, gpu.fnuz_window)).args
    )
    call.apply_defaults()
    args = pytree.tree_map_only(torch.Tensor, shape_of, call.args)
    return Work(row.workload.name, Launch(case.op, args, frozenset(), row.tokens), 1, row.context)


def _search(rows: list[Row], minutes: float) -> Search:
    device, gpu = tune.hardware()
    with contextlib.closing(lab.Processes(device, lab.default_jobs())) as processes:
        search = Search(gpu, [_work(row, device, gpu) for row in rows], processes)
        torch.cuda.empty_cache()
        deadline = time.monotonic() + 60 * minutes
        with contextlib.suppress(KeyboardInterrupt):
            for _ in search.run(lambda: time.monotonic() > deadline):
                pass
    return search


def _times(search: Search, name: str) -> dict[str, float]:
    times: dict[str, float] = {}
    for work, tile, microseconds in sorted(search.timed, key=lambda each: each[-1]):
        if work.name == name and math.isfinite(microseconds):
            times.setdefault(label(tile), round(microseconds, 1))
    return times


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kernels", nargs="*", help="prefixes of table names; the default is all")
    parser.add_argument("--json", type=Path, help="write every time here")
    parser.add_argument("--minutes", type=tune.minutes, default=10, help="the most (10)")
    args = parser.parse_args(argv)
    if not (rows := [row for row in PLAN if row.kernel.startswith(tuple(args.kernels) or "")]):
        parser.error(f"choose among {', '.join(dict.fromkeys(row.kernel for row in PLAN))}")
    try:
        search = _search(rows, args.minutes)
    except SetupError as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")
    for rejection in search.rejections:
        print(f"  {rejection}")
    limits, results = timing.ceilings(), {}
    print(torch.cuda.get_device_name(), limits)
    for workload in (row.workload for row in rows):
        times = results[workload.name] = _times(search, workload.name)
        best = "  ".join(f"{tile}={time}" for tile, time in list(times.items())[:4])
        floor = limits.roofline(workload.moved, workload.flop)
        print(f"{workload.name} (floor {floor:.1f}): {best or 'NO WORKING TILE'}")
    for table in sorted({slot.table for slot in search.winners}):
        print(f"{table}={getattr(search.gpu.tiles, table)},")
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    return int(not all(results.values()))


if __name__ == "__main__":
    sys.exit(main())
