"""The few figures of a plan that `doctor` shows for a checkpoint."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from vllm_dsv4_rocm.toolkit.recipes import deploy, machine, session
from vllm_dsv4_rocm.toolkit.recipes.recipe import load_recipes

_MILLION_TOKENS = 1 << 20


def figures(folder: Path) -> dict[str, Any]:
    """As `serve` would deploy it on this machine's GPUs, or else on a node of MI300X."""
    gpus = machine.present() or machine.of_cards("mi300x")
    with session.with_vllm():
        from vllm_dsv4_rocm.toolkit.plan import layouts

        model, user = deploy.read([str(folder.absolute())])
        budget = layouts.budget(
            deploy.prepare(load_recipes()["tp"], model, user, os.environ, gpus), gpus
        )

    def rank(**changes: Any) -> Any:
        return budget.fullest(dataclasses.replace(budget.shape, **changes))

    tp_sizes = [size for size in (1, 2, 4, 8) if budget.spec.o_groups % size == 0]
    weights = {f"TP{size}": rank(tensor_parallel_size=size).weights for size in tp_sizes}
    weights["DP8"] = rank(
        tensor_parallel_size=1, data_parallel_size=8, enable_expert_parallel=True
    ).weights
    cache = rank(max_model_len=_MILLION_TOKENS).request
    return {
        "weights_gib_a_rank": {
            name: round(size / machine.GIB, 1) for name, size in weights.items()
        },
        "cache_gib_a_million_tokens": round(cache / machine.GIB, 1),
        "max_num_batched_tokens": budget.shape.max_num_batched_tokens,
    }
