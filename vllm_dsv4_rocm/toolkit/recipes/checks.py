"""What would stop a command after its weights had loaded, or leave it waiting for ever."""

from collections.abc import Mapping
from typing import Any

from dsv4_kernels import dims, gpus
from vllm_dsv4_rocm.deployment.options import Options, connectors
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.recipes import session
from vllm_dsv4_rocm.toolkit.recipes.flags import Flags
from vllm_dsv4_rocm.toolkit.recipes.machine import Machine
from vllm_dsv4_rocm.toolkit.recipes.placeholders import uses_ray


def _uses_monokernel(flags: Flags) -> bool:
    by_another_name = flags.keys("additional_config").get("decode_backend") == "latency_specialized"
    return bool(flags.value("monokernel")) or by_another_name


def _spec_method(flags: Flags) -> str | None:
    """vLLM infers the method of a draft that names none."""
    has_draft = flags.args.speculative_config or flags.value("spec_model")
    return flags.value("spec_method") or ("draft_model" if has_draft else None)


def options(
    flags: Flags,
    checkpoint: Mapping[str, Any],
    architecture: str | None,
    environment: Mapping[str, str],
) -> Options:
    args = flags.args
    with session.with_vllm(environment):
        from vllm_dsv4_rocm.deployment import features

        aiter = features.aiter_switches()
    dispatches = args.enable_expert_parallel and args.data_parallel_size > 1
    return Options(
        checkpoint=checkpoint,
        architecture=architecture if str(architecture).startswith("gfx") else None,
        aiter=aiter,
        monokernel=_uses_monokernel(flags),
        moe_backend=flags.value("moe_backend"),
        all2all_backend=args.all2all_backend if dispatches else "",
        block_size=args.block_size,
        kv_cache_dtype=args.kv_cache_dtype,
        dtype=args.dtype,
        enable_eplb=args.enable_eplb,
        places_experts=args.enable_eplb
        and bool(flags.keys("eplb_config").get("initial_placement")),
        enable_elastic_ep=args.enable_elastic_ep,
        ubatch_size=0 if args.enable_dbo else args.ubatch_size,
        tensor_parallel_size=args.tensor_parallel_size,
        pipeline_parallel_size=args.pipeline_parallel_size,
        data_parallel_size=args.data_parallel_size,
        enable_expert_parallel=args.enable_expert_parallel,
        decode_context_parallel_size=args.decode_context_parallel_size,
        prefill_context_parallel_size=args.prefill_context_parallel_size,
        async_scheduling=args.async_scheduling,
        disable_hybrid_kv_cache_manager=args.disable_hybrid_kv_cache_manager,
        spec_method=_spec_method(flags),
        kv_connectors=connectors(flags.keys("kv_transfer_config")),
    )


def _kernels(flags: Flags, architecture: str | None) -> None:
    """vLLM checks these only as it builds the layers."""
    args = flags.args
    lacks_aiter = architecture is not None and not gpus.find(architecture).aiter_families
    if lacks_aiter and flags.value("moe_backend") == "aiter":
        raise SetupError(
            f"AITER has no experts for {architecture}. Use --recipe tp with no --moe-backend."
        )
    if lacks_aiter and args.enable_expert_parallel and args.all2all_backend.startswith("mori"):
        raise SetupError(
            f"vLLM runs MoRI only with AITER, which {architecture} lacks. Use --recipe tp."
        )


def ranks_here(args: Any) -> int:
    replica = args.tensor_parallel_size * args.pipeline_parallel_size
    if args.nnodes > 1:
        return dims.cdiv(replica * args.data_parallel_size, args.nnodes)
    if args.data_parallel_external_lb or args.data_parallel_rank is not None:
        return replica
    local = args.data_parallel_size_local
    return replica * (args.data_parallel_size if local is None else local)


def _nodes(flags: Flags, machine: Machine) -> None:
    args = flags.args
    if args.headless and args.api_server_count:
        raise SetupError("A --headless node has no API servers. Drop --api-server-count.")
    if uses_ray(args):
        return
    if (ranks := ranks_here(args)) > machine.gpus:
        raise SetupError(
            f"These flags put {ranks} ranks on a node of {machine.gpus} GPUs. "
            "Lower the parallel sizes, or add nodes with --nnodes."
        )
    if args.nnodes > 1 and not flags.has("master_addr"):
        raise SetupError(
            f"The ranks span {args.nnodes} nodes. Give the first one's address with --master-addr."
        )
    local = args.data_parallel_size_local
    is_spread = local is not None and local < args.data_parallel_size
    if is_spread and not (args.data_parallel_address or flags.has("master_addr")):
        raise SetupError(
            f"{args.data_parallel_size * args.tensor_parallel_size} ranks span several nodes. "
            "Give the first node's address with --data-parallel-address."
        )


def hardware(flags: Flags, machine: Machine) -> None:
    """Whether these GPUs, and so many of them, can run the flags."""
    _kernels(flags, machine.architecture)
    _nodes(flags, machine)
