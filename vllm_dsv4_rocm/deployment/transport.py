"""The variables, limits and memory of whichever library --all2all-backend names.

`serve` asks with a `Setup` from its flags, and the model with one from vLLM's config.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from dsv4_kernels.gpus import GPUS_PER_NODE
from vllm_dsv4_rocm.checkpoint import speculation
from vllm_dsv4_rocm.deployment import deepep, mori
from vllm_dsv4_rocm.deployment.all2all import Setup
from vllm_dsv4_rocm.errors import SetupError

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def has_limits(backend: str) -> bool:
    """Whether its sizes and limits follow from the model's config."""
    return backend.startswith(("deepep", "mori"))


def variables(setup: Setup, environment: Mapping[str, str]) -> dict[str, str]:
    return deepep.variables(setup, environment) | mori.variables(setup)


def check(setup: Setup, environment: Mapping[str, str]) -> None:
    """Raise on the first limit that the deployment breaks."""
    deepep.check(setup, environment)
    if mori.is_used(setup) and (problem := next(mori.problems(setup, environment), None)):
        raise SetupError(problem)


def reserved_bytes(setup: Setup, environment: Mapping[str, str]) -> int:
    """What the library takes of each GPU, outside PyTorch's allocator."""
    if mori.is_used(setup):
        return mori.reserved_bytes(setup, environment)
    return deepep.reserved_bytes(setup, environment)


def of_engine(
    config: "VllmConfig", architecture: str, compute_units: int | None, memory_bytes: int | None
) -> Setup:
    parallel = config.parallel_config
    return Setup(
        spec=speculation.engine_spec(config),
        backend=parallel.all2all_backend,
        expert_parallel=parallel.enable_expert_parallel,
        dp_size=parallel.data_parallel_size,
        tp_size=parallel.tensor_parallel_size,
        pp_size=parallel.pipeline_parallel_size,
        max_num_batched_tokens=config.scheduler_config.max_num_batched_tokens,
        architecture=architecture,
        compute_units=compute_units,
        memory_bytes=memory_bytes,
        moe_backend=config.kernel_config.moe_backend,
        redundant_experts=parallel.eplb_config.num_redundant_experts,
        draft=speculation.method(config),
        mori_ep_v2=parallel.mori_ep_v2,
    )


def _ranks_by_node() -> list[int]:
    """Measured, since under Ray or an outside balancer no flag says where the ranks are.

    For every eighth rank, how many of it and the next seven share its node. All ranks must ask.
    """
    from vllm.distributed.parallel_state import get_ep_group, in_the_same_node_as

    group = get_ep_group()
    return [
        sum(in_the_same_node_as(group.cpu_group, first)[first : first + GPUS_PER_NODE])
        for first in range(0, group.world_size, GPUS_PER_NODE)
    ]


def check_engine(
    config: "VllmConfig", architecture: str, compute_units: int | None, memory_bytes: int | None
) -> None:
    """On every rank of an engine that dispatches, before it builds a layer."""
    setup = of_engine(config, architecture, compute_units, memory_bytes)
    if not has_limits(setup.backend):
        return
    check(replace(setup, ranks_on_this_node=min(_ranks_by_node())), os.environ)
    deepep.check_library(setup.backend)
    mori.check_experts(config)
