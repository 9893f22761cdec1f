"""Compare a plan's figures with a real engine on this machine's first GPU.

It starts a few layers of a released model on dummy weights, with the `tp` recipe's flags and any
that you add. It fails if the weights, or all that is not cache, differ by over 5%.
"""

import argparse
import copy
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from vllm_dsv4_rocm import cpu
from vllm_dsv4_rocm.cli.support import positive
from vllm_dsv4_rocm.toolkit import display
from vllm_dsv4_rocm.toolkit.recipes import book, machine, plan

TOLERANCE = 0.05


def _measure(launch: plan.Launch) -> dict[str, int]:
    from vllm import EngineArgs, LLMEngine
    from vllm.usage.usage_lib import UsageContext

    args = copy.copy(launch.flags.args)
    args.model, args.skip_tokenizer_init, args.reasoning_parser = launch.model, True, ""
    engine = LLMEngine.from_engine_args(
        EngineArgs.from_cli_args(args), UsageContext.OPENAI_API_SERVER
    )

    def read(worker: Any) -> dict[str, int]:
        return {
            "weights": worker.model_runner.model_memory_usage,
            "profiled": worker.peak_activation_memory - worker.cudagraph_memory_estimate,
            "graphs": worker.cudagraph_memory_estimate,
        }

    return engine.collective_rpc(read)[0] | {
        "blocks": engine.vllm_config.cache_config.num_gpu_blocks
    }


def _compare(folder: str, flags: list[str], gpu: machine.Machine) -> int:
    from vllm_dsv4_rocm.toolkit.plan import layouts

    model, user = plan.read([folder, "--load-format", "dummy", *flags])
    launch = plan.plan(book.load()["tp"], model, user, os.environ, gpu)
    budget = layouts.budget(launch, gpu)
    rank = budget.fullest(budget.shape)
    os.environ.update(launch.env)
    real = _measure(launch)
    # Only the first two are judged: vLLM's profile counts the others in its own way.
    pairs = {
        "Weights and draft": (rank.weights + rank.draft, real["weights"]),
        "Peak, without the cache": (
            rank.allowed - rank.left,
            rank.allowed - real["blocks"] * rank.block_bytes,
        ),
        "Activations": (rank.activations, real["profiled"]),
        "Graphs": (rank.graphs, real["graphs"]),
    }
    rows = [(name, *(f"{size / machine.GIB:.2f}" for size in pair)) for name, pair in pairs.items()]
    display.table((f"GiB on {gpu.title}", "Planned", "Measured"), rows, right=[1, 2])
    judged = list(pairs.values())[:2]
    agrees = all(abs(planned - found) <= TOLERANCE * found for planned, found in judged)
    print("PASSED" if agrees else f"FAILED: the plan is off by over {TOLERANCE:.0%}.")
    return int(not agrees)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--shapes", choices=("flash", "pro"), default="flash")
    parser.add_argument("--layers", type=positive, default=6)
    parser.add_argument("--draft", choices=plan.OWN_DRAFTS)
    args, flags = parser.parse_known_args()
    if (here := machine.present()) is None:
        parser.error("PyTorch sees no GPU")
    os.environ.update(cpu.LOCAL_ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    # It frees all that it takes before the weights are made.
    os.environ.setdefault("VLLM_DSV4_ROCM_SELF_CHECK", "0")
    from vllm_dsv4_rocm.checkpoint import released

    if args.draft:
        flags += ["--spec-method", args.draft, "--spec-tokens", "1" if args.draft == "mtp" else "5"]
    with tempfile.TemporaryDirectory() as folder:
        content = released.config(args.shapes, args.layers, args.draft)
        Path(folder, "config.json").write_text(json.dumps(content))
        return _compare(folder, flags, machine.spread(here, 1))


if __name__ == "__main__":
    sys.exit(main())
