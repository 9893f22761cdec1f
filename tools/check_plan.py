"""Compare a plan's figures with real engines on this machine's first GPU, which must be idle.

Each engine has a few layers of a released model on dummy weights, with the `tp` recipe's flags and
any that you add. It fails if the weights, or all that is not cache, differ by over 5%.
Without --shapes it checks Flash with a draft and then Pro, which need a GPU of 64 GiB.
"""

import argparse
import copy
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from vllm_dsv4_rocm import cpu
from vllm_dsv4_rocm.cli.support import positive
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit import display
from vllm_dsv4_rocm.toolkit.recipes import deploy, machine
from vllm_dsv4_rocm.toolkit.recipes.recipe import load_recipes

TOLERANCE = 0.05
_USUAL = ("--shapes flash --layers 6 --draft mtp", "--shapes pro --layers 3")


class Figure(NamedTuple):
    name: str
    planned: int
    measured: int
    is_judged: bool

    @property
    def outcome(self) -> str:
        if not self.is_judged:
            return ""
        return "ok" if abs(self.planned - self.measured) <= TOLERANCE * self.measured else "failed"


def _measure(deployment: deploy.Deployment) -> dict[str, int]:
    from vllm import EngineArgs, LLMEngine
    from vllm.usage.usage_lib import UsageContext

    args = copy.deepcopy(deployment.flags.args)
    args.model, args.skip_tokenizer_init, args.reasoning_parser = deployment.model, True, ""
    engine = LLMEngine.from_engine_args(
        EngineArgs.from_cli_args(args), UsageContext.OPENAI_API_SERVER
    )

    def read(worker: Any) -> dict[str, int]:
        return {
            "allowed": worker.requested_memory,
            "blocks": worker.cache_config.num_gpu_blocks,
            "weights": worker.model_runner.model_memory_usage,
            "activations": worker.peak_activation_memory - worker.cudagraph_memory_estimate,
            "graphs": worker.cudagraph_memory_estimate,
        }

    return engine.collective_rpc(read)[0]


def _figures(words: list[str], gpu: machine.Machine) -> list[Figure]:
    recipe = load_recipes()["tp"]
    # Before vLLM is imported, as `serve` has them.
    for name, value in recipe.variables(gpu.architecture).items():
        os.environ.setdefault(name, value)
    deployment = deploy.prepare(recipe, *deploy.read(words), os.environ, gpu)
    # The engine goes first, so that it meets nothing of the platform that a plan pretends.
    real = _measure(deployment)
    from vllm_dsv4_rocm.toolkit.plan import layouts

    budget = layouts.budget(deployment, gpu)
    rank = budget.fullest(budget.shape)
    not_cache = real["allowed"] - real["blocks"] * rank.block_bytes
    return [
        Figure("Weights and draft", rank.weights + rank.draft, real["weights"], True),
        Figure("Peak, without the cache", rank.allowed - rank.left, not_cache, True),
        # These only show where a difference lies, since vLLM's profile divides them its own way.
        Figure("vLLM may use", rank.allowed, real["allowed"], False),
        Figure("Activations", rank.activations, real["activations"], False),
        Figure("Graphs", rank.graphs, real["graphs"], False),
    ]


def report(title: str, figures: list[Figure]) -> int:
    rows = [
        (each.name, *(f"{size / machine.GIB:.3f}" for size in each[1:3]), each.outcome)
        for each in figures
    ]
    display.table((f"GiB: {title}", "Planned", "Measured", ""), rows, right=[1, 2])
    return int(any(each.outcome == "failed" for each in figures))


def _check_one(args: argparse.Namespace, flags: list[str]) -> int:
    if (here := machine.present()) is None:
        raise SetupError("PyTorch sees no GPU.")
    from vllm_dsv4_rocm.checkpoint import released, tiny

    if args.shapes == "tiny":
        content = tiny.config(draft=args.draft)
    else:
        content = released.config(args.shapes, args.layers, args.draft)
    if args.draft:
        tokens = "1" if args.draft == "mtp" else "5"
        flags = ["--spec-method", args.draft, "--spec-tokens", tokens, *flags]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(content))
        figures = _figures([folder, "--load-format", "dummy", *flags], machine.spread(here, 1))
    return report(f"{content['num_hidden_layers']} layers of {args.shapes}, {here.title}", figures)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--shapes", choices=("flash", "pro", "tiny"), help="check only this one")
    parser.add_argument("--layers", type=positive, default=3, help="of flash or pro (3)")
    parser.add_argument("--draft", choices=deploy.OWN_DRAFTS)
    args, flags = parser.parse_known_args()
    os.environ.update(cpu.LOCAL_ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    # It takes minutes, and frees all that it takes before the weights are made.
    os.environ.setdefault("VLLM_DSV4_ROCM_SELF_CHECK", "0")
    if args.shapes is None:
        # An engine gives its memory back only when its process ends.
        commands = [[sys.executable, __file__, *each.split(), *sys.argv[1:]] for each in _USUAL]
        failures = sum(subprocess.call(command) != 0 for command in commands)
        print(f"FAILED for {failures} of {len(commands)} engines." if failures else "PASSED")
        return int(failures > 0)
    try:
        return _check_one(args, flags)
    except SetupError as error:
        sys.exit(f"{parser.prog}: error: {error}")


if __name__ == "__main__":
    sys.exit(main())
