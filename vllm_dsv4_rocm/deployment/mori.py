"""What MoRI needs of a deployment. vLLM would stop at a bare assertion, or not at all."""

from vllm.config import VllmConfig

from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.errors import SetupError


def check(config: VllmConfig, spec: ModelSpec) -> None:
    parallel = config.parallel_config
    ranks = parallel.data_parallel_size * parallel.tensor_parallel_size
    dispatches = parallel.enable_expert_parallel and parallel.data_parallel_size > 1
    if not (dispatches and parallel.all2all_backend.startswith("mori")):
        return
    from vllm_dsv4_rocm.compat.vllm_rocm import rocm_aiter_ops

    if not (parallel.mori_ep_v2 or rocm_aiter_ops.is_fused_moe_enabled()):
        raise SetupError(
            "vLLM runs MoRI's EPv1 here, and only with AITER's MoE switched on. Set "
            "VLLM_ROCM_USE_AITER=1 and VLLM_ROCM_USE_AITER_MOE=1, or serve with --recipe mori."
        )
    if spec.n_routed_experts % ranks:
        raise SetupError(
            f"MoRI cannot share {spec.n_routed_experts} experts evenly among {ranks} ranks. "
            "Choose a --data-parallel-size that divides them."
        )
