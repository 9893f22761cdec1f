"""Smoke-test expert parallelism: two offline ranks must match a single rank.

    python tools/data_parallel.py [--backend deepep_low_latency] [--tensor-parallel-size 2]

Run it after building DeepEP. It uses a tiny random checkpoint, so it needs no download. A
DeepEP built for another GPU shows here as `invalid kernel file`.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

from vllm_dsv4_rocm import cpu
from vllm_dsv4_rocm.checkpoint.generations import parse
from vllm_dsv4_rocm.cli.support import positive, use_best_device
from vllm_dsv4_rocm.deployment import deepep
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.servers import free_port

RANKS, TOKENS = 2, 256
# The second rank finishes early, and must go on serving the first one's tokens.
PROMPTS = [random.Random(rank).choices(range(8, 380), k=n) for rank, n in enumerate((600, 40))]
# Another order of summation moves log-probabilities by about 0.005 on average.
MEAN_DIFFERENCE = 0.015


def run_engine(folder: str, rank: int | None, env: dict, options: dict, result: Path) -> None:
    os.environ.update(env)
    import torch
    from vllm import LLM

    from vllm_dsv4_rocm.toolkit.evaluation.scoring import score

    llm = LLM(
        folder,
        max_model_len=2048,
        max_num_batched_tokens=TOKENS,
        max_num_seqs=8,
        kv_cache_memory_bytes=1 << 28,
        enforce_eager=True,
        **options,
    )
    scored = score(llm, PROMPTS if rank is None else [PROMPTS[rank]], 4)
    torch.save([one.logprobs[:-4] for one in scored], result)


def run_together(jobs: list[tuple], timeout: int) -> None:
    """If one engine fails, the others would wait for it for ever."""
    spawn = multiprocessing.get_context("spawn")
    running = [spawn.Process(target=run_engine, args=job) for job in jobs]
    for process in running:
        process.start()
    try:
        while running:
            if not wait([process.sentinel for process in running], timeout):
                raise SetupError(f"No engine finished in {timeout} s. See the log above.")
            if any(process.exitcode for process in running):
                raise SetupError("An engine failed. See the log above.")
            running = [process for process in running if process.exitcode is None]
    finally:
        for process in running:
            process.terminate()


def compare(args: argparse.Namespace, scratch: Path) -> float:
    import torch

    from vllm_dsv4_rocm.checkpoint import tiny

    folder, config, tp_size = scratch / "model", tiny.config(), args.tensor_parallel_size
    tiny.write(folder, config)
    # Only the sizes are wanted here. Each engine checks the limits on its own GPU.
    setup = deepep.Setup(
        spec=parse(config),
        backend=args.backend,
        expert_parallel=True,
        dp_size=RANKS,
        tp_size=tp_size,
        max_num_batched_tokens=TOKENS,
        architecture="",
    )
    shared = {"HSA_NO_SCRATCH_RECLAIM": "1", **deepep.variables(setup, os.environ)}
    shared = {name: os.environ.get(name, value) for name, value in shared.items()} | {
        "VLLM_DP_SIZE": str(RANKS),
        "VLLM_DP_MASTER_IP": "127.0.0.1",
        "VLLM_DP_MASTER_PORT": str(free_port()),
    }
    options = {
        "enable_expert_parallel": True,
        "all2all_backend": args.backend,
        "tensor_parallel_size": tp_size,
    }
    jobs = []
    for rank in range(RANKS):
        env = shared | {"VLLM_DP_RANK": str(rank), "VLLM_DP_RANK_LOCAL": str(rank)}
        jobs.append((str(folder), rank, env, options, scratch / str(rank)))
    run_together(jobs, args.timeout)
    run_together([(str(folder), None, {}, {}, scratch / "single")], args.timeout)
    spread = [torch.load(scratch / str(rank))[0] for rank in range(RANKS)]
    pairs = zip(spread, torch.load(scratch / "single"), strict=True)
    return float(torch.stack([(ours - single).abs().mean() for ours, single in pairs]).max())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    backends = (deepep.HIGH_THROUGHPUT, deepep.LOW_LATENCY, "allgather_reducescatter", "mori")
    parser.add_argument("--backend", choices=backends, default=backends[0])
    parser.add_argument("--tensor-parallel-size", type=int, choices=(1, 2), default=1)
    parser.add_argument("--timeout", type=positive, default=900, help="in seconds (900)")
    args = parser.parse_args()
    try:
        use_best_device()
        os.environ.update(cpu.LOCAL_ENVIRONMENT, HF_HUB_OFFLINE="1")
        deepep.check_library(args.backend)
        with tempfile.TemporaryDirectory() as scratch:
            difference = compare(args, Path(scratch))
    except SetupError as error:
        print(f"FAILED: {error}", file=sys.stderr)
        return 1
    passed = difference < MEAN_DIFFERENCE
    print(
        f"{'PASSED' if passed else 'FAILED'}: over {args.backend}, log-probabilities differ from "
        f"a single rank's by {difference:.4f} on average (limit {MEAN_DIFFERENCE})."
    )
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
