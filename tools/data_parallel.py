"""Smoke-test expert parallelism: two offline ranks must match a single rank.

    python tools/data_parallel.py [--backend deepep_low_latency] [--tensor-parallel-size 2]
        [--enable-dbo] [--enable-eplb [--eplb-config JSON]]

Run it after building DeepEP. It uses a tiny random checkpoint, so it needs no download. A
DeepEP built for another GPU shows here as `invalid kernel file`. With --enable-dbo it also fails
if no step was split, and with --enable-eplb if no expert had changed ranks before the last scores.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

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
# A step is split only if every rank has this many tokens.
DBO = {"enable_dbo": True, "dbo_prefill_token_threshold": 32}
EPLB = {"window_size": 4, "step_interval": 4}
# Moves run in the background, a layer at a time. The prompts are scored again until one has landed.
MAX_ROUNDS = 20


class Outcome(NamedTuple):
    """What one engine did."""

    rounds: list[list[Any]]
    """The log-probabilities of each of its prompts, each time that they were scored."""
    split_steps: int = 0
    moved_experts: int = 0
    """Before the last round began."""


def watch(worker: Any) -> None:
    """From now on, so that nothing which start-up does is counted."""
    runner = worker.model_runner
    worker.split_steps, worker.first_placement = 0, placement(worker)
    if runner.ubatch_runner is not None:
        run = runner.ubatch_runner.run

        def counted(*args: Any) -> Any:
            worker.split_steps += 1
            return run(*args)

        runner.ubatch_runner.run = counted


def placement(worker: Any) -> set[tuple[int, int, int]]:
    """Each layer, rank and logical expert that it holds. Empty unless EPLB knows the model."""
    from vllm.distributed import get_ep_group

    state = worker.model_runner.eplb.state
    return {
        (layer, slot * get_ep_group().world_size // len(experts), expert)
        for model in (state.model_states.values() if state else ())
        for layer, experts in enumerate(model.physical_to_logical_map.tolist())
        for slot, expert in enumerate(experts)
    }


def seen(worker: Any) -> tuple[int, int]:
    """The steps that were split, and the experts on a rank that did not have them at first."""
    return worker.split_steps, len(placement(worker) - worker.first_placement)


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
    llm.collective_rpc(watch)
    rounds, moved = [], 0
    for _ in range(MAX_ROUNDS if options.get("enable_eplb") else 1):
        # Every rank has the same placement, so all leave together.
        _, moved = llm.collective_rpc(seen)[0]
        scored = score(llm, PROMPTS if rank is None else [PROMPTS[rank]], 4)
        rounds.append([one.logprobs[:-4] for one in scored])
        if moved:
            break
    torch.save((rounds, llm.collective_rpc(seen)[0][0], moved), result)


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


def skew_routing(folder: Path) -> None:
    """No learned router then picks the last two experts. vLLM leaves an even load where it is."""
    from safetensors.torch import load_file, save_file

    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, tensor in tensors.items():
        if name.endswith(".ffn.gate.bias"):
            tensor[-2:] = -100
    save_file(tensors, file)


def run_engines(args: argparse.Namespace, scratch: Path) -> tuple[list[Outcome], Outcome]:
    """The ranks, and then a single one with neither DBO nor EPLB."""
    import torch

    from vllm_dsv4_rocm.checkpoint import tiny

    folder, config, tp_size = scratch / "model", tiny.config(), args.tensor_parallel_size
    tiny.write(folder, config)
    options = {
        "enable_expert_parallel": True,
        "all2all_backend": args.backend,
        "tensor_parallel_size": tp_size,
    }
    if args.enable_dbo:
        options |= DBO
    eplb = EPLB | {"num_redundant_experts": RANKS * tp_size} | args.eplb_config
    if args.enable_eplb:
        options |= {"enable_eplb": True, "eplb_config": eplb}
        skew_routing(folder)
    # Only the sizes are wanted here. Each engine checks the limits on its own GPU.
    setup = deepep.Setup(
        spec=parse(config),
        backend=args.backend,
        expert_parallel=True,
        dp_size=RANKS,
        tp_size=tp_size,
        max_num_batched_tokens=TOKENS,
        architecture="",
        redundant_experts=eplb["num_redundant_experts"] if args.enable_eplb else 0,
    )
    shared = {"HSA_NO_SCRATCH_RECLAIM": "1", **deepep.variables(setup, os.environ)}
    shared = {name: os.environ.get(name, value) for name, value in shared.items()} | {
        "VLLM_DP_SIZE": str(RANKS),
        "VLLM_DP_MASTER_IP": "127.0.0.1",
        "VLLM_DP_MASTER_PORT": str(free_port()),
    }
    jobs = []
    for rank in range(RANKS):
        env = shared | {"VLLM_DP_RANK": str(rank), "VLLM_DP_RANK_LOCAL": str(rank)}
        jobs.append((str(folder), rank, env, options, scratch / str(rank)))
    run_together(jobs, args.timeout)
    run_together([(str(folder), None, {}, {}, scratch / "single")], args.timeout)
    *ranks, single = (Outcome(*torch.load(scratch / str(n))) for n in (*range(RANKS), "single"))
    return ranks, single


def findings(
    args: argparse.Namespace, ranks: list[Outcome], single: Outcome
) -> list[tuple[bool, str]]:
    """Whether each thing that was asked for holds, and what was seen of it."""
    import torch

    means = [
        (scores - wanted).abs().mean()
        for rank, wanted in zip(ranks, single.rounds[0], strict=True)
        for (scores,) in rank.rounds
    ]
    difference = float(torch.stack(means).max())
    said = (
        f"over {args.backend}, log-probabilities differ from a single rank's by {difference:.4f} "
        f"on average (limit {MEAN_DIFFERENCE})."
    )
    found = [(difference < MEAN_DIFFERENCE, said)]
    if args.enable_dbo:
        steps = min(rank.split_steps for rank in ranks)
        found.append((steps > 0, f"steps that every rank ran in two halves: {steps}."))
    if args.enable_eplb:
        moved = min(rank.moved_experts for rank in ranks)
        found.append((moved > 0, f"experts that changed ranks before the last scores: {moved}."))
    return found


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    backends = (deepep.HIGH_THROUGHPUT, deepep.LOW_LATENCY, "allgather_reducescatter", "mori")
    parser.add_argument("--backend", choices=backends, default=backends[0])
    parser.add_argument("--tensor-parallel-size", type=int, choices=(1, 2), default=1)
    parser.add_argument("--enable-dbo", action="store_true", help="split steps in two halves")
    parser.add_argument("--enable-eplb", action="store_true", help="move experts between the ranks")
    parser.add_argument(
        "--eplb-config", type=json_object, default={}, metavar="JSON", help="as for vllm serve"
    )
    parser.add_argument("--timeout", type=positive, default=900, help="in seconds (900)")
    args = parser.parse_args()
    if args.eplb_config and not args.enable_eplb:
        parser.error("--eplb-config needs --enable-eplb")
    try:
        use_best_device()
        os.environ.update(cpu.LOCAL_ENVIRONMENT, HF_HUB_OFFLINE="1")
        # Only then does a rank that has finished wait for the other, which still needs its experts.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        deepep.check_library(args.backend)
        with tempfile.TemporaryDirectory() as scratch:
            found = findings(args, *run_engines(args, Path(scratch)))
    except SetupError as error:
        print(f"FAILED: {error}", file=sys.stderr)
        return 1
    for holds, said in found:
        print(f"{'PASSED' if holds else 'FAILED'}: {said}")
    return int(not all(holds for holds, _ in found))


if __name__ == "__main__":
    sys.exit(main())
