"""The settings in stock.toml."""

import tomllib
from importlib import resources
from typing import Any

from vllm_dsv4_rocm.checkpoint.generations import GENERATIONS
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.toolkit.recipes.machine import GIB, Machine
from vllm_dsv4_rocm.toolkit.recipes.recipe import Recipe

_BETWEEN_MI300X_AND_MI325X = 224 * GIB
DRAFTS = {"deepseek_v41": {"dspark": 5}}
"""Where all presets draft another number than our recipe, and stock's kernels are tuned for it."""


def published(spec: ModelSpec, machine: Machine, args: Any) -> Recipe:
    """For the layout in vLLM's parsed `args`. Its `about` names the source."""
    others = args.data_parallel_size * args.pipeline_parallel_size
    is_plain = others == 1 and not args.enable_expert_parallel
    facts = {
        "model": GENERATIONS[spec.model_type].title,
        "architecture": machine.architecture,
        "tensor_parallel": args.tensor_parallel_size if is_plain else None,
        "over_192_gib": (machine.memory_bytes or 0) > _BETWEEN_MI300X_AND_MI325X,
    }
    text = resources.files(__package__).joinpath("stock.toml").read_text()
    source = ""
    flags: dict[str, str | bool] = {}
    env: dict[str, str] = {}
    for entry in tomllib.loads(text)["entry"]:
        if all(facts[name] in values for name, values in entry.get("when", {}).items()):
            source = entry.get("source", source)
            flags |= entry.get("flags", {})
            env |= entry.get("env", {})
    return Recipe(source, flags, env)
