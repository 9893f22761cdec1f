"""A command's flags as DeepEP and MoRI will see them."""

from typing import Any

from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.deployment import deepep
from vllm_dsv4_rocm.deployment.all2all import Setup
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.recipes.flags import Flags
from vllm_dsv4_rocm.toolkit.recipes.machine import Machine, default_batched_tokens
from vllm_dsv4_rocm.toolkit.recipes.placeholders import uses_ray

_LOW_LATENCY_TOKENS = 256  # vLLM's default there.


def _ranks_on_this_node(args: Any) -> int | None:
    """Of one pipeline stage, whose ranks share its experts. The model measures what flags hide."""
    tp_size, pp_size = args.tensor_parallel_size, args.pipeline_parallel_size
    if args.nnodes > 1:
        here = args.data_parallel_size * tp_size * pp_size // args.nnodes
        return max(here // pp_size, min(here, tp_size))
    is_own_server = args.data_parallel_external_lb or args.data_parallel_rank is not None
    if uses_ray(args) or is_own_server or args.data_parallel_hybrid_lb:
        return None  # Other servers may share this node.
    local = args.data_parallel_size_local
    return tp_size * (args.data_parallel_size if local is None else local) or None


def setup(spec: ModelSpec, flags: Flags, machine: Machine) -> Setup:
    args = flags.args
    if machine.architecture is None and args.all2all_backend.startswith("deepep"):
        raise SetupError("DeepEP needs an AMD GPU, and PyTorch sees none. Name one with --arch.")
    is_low_latency = args.all2all_backend == deepep.LOW_LATENCY
    usual_tokens = _LOW_LATENCY_TOKENS if is_low_latency else default_batched_tokens(machine)
    return Setup(
        spec=spec,
        backend=args.all2all_backend,
        expert_parallel=args.enable_expert_parallel,
        dp_size=args.data_parallel_size,
        tp_size=args.tensor_parallel_size,
        pp_size=args.pipeline_parallel_size,
        max_num_batched_tokens=args.max_num_batched_tokens or usual_tokens,
        architecture=machine.architecture or "",
        compute_units=machine.compute_units,
        memory_bytes=machine.memory_bytes,
        moe_backend=flags.value("moe_backend"),
        redundant_experts=args.eplb_config.num_redundant_experts if args.enable_eplb else 0,
        draft=flags.value("spec_method"),
        ranks_on_this_node=_ranks_on_this_node(args),
    )
