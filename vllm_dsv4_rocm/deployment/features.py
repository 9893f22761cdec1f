"""The options that only vLLM's whole config shows: which are handed over, and which do nothing.

docs/features.md lists these beside `rules`, and a test keeps it equal to them.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.models.expert_substitution import get_expert_substitution_spec

from vllm_dsv4_rocm.checkpoint import headers, speculation
from vllm_dsv4_rocm.checkpoint.generations import is_known
from vllm_dsv4_rocm.compat import vllm_gpu
from vllm_dsv4_rocm.deployment import rules
from vllm_dsv4_rocm.deployment.options import Aiter, Options, connectors
from vllm_dsv4_rocm.deployment.rules import CACHE_DTYPE


class Chosen(NamedTuple):
    """What start-up settled on."""

    backends: Mapping[str, str]
    """By family of ops."""
    index_keys: str
    has_streams: bool
    requested_cache_dtype: str
    """As it was before start-up wrote ours into the config."""


class Handover(NamedTuple):
    feature: str
    note: str
    applies: Callable[[VllmConfig], object]


class NoEffect(NamedTuple):
    feature: str
    note: str
    applies: Callable[[VllmConfig, Chosen], object]


def dispatches(config: VllmConfig) -> bool:
    """Whether vLLM moves tokens to their experts through --all2all-backend."""
    parallel = config.parallel_config
    return parallel.enable_expert_parallel and parallel.data_parallel_size > 1


def _quantizes_online(config: VllmConfig) -> bool:
    model = config.model_config
    if getattr(model.hf_config, "quantization_config", None):
        return getattr(config.quant_config, "online_quantization_config", None) is not None
    return model.quantization is not None


def _offloads_by_copying(config: VllmConfig) -> bool:
    offload = config.offload_config
    if offload.offload_backend != "uva" and offload.prefetch.offload_group_size > 0:
        return True
    return offload.uva.cpu_offload_gb > 0 and envs.VLLM_WEIGHT_OFFLOADING_DISABLE_UVA


def _loads_vllms_save(config: VllmConfig) -> bool:
    if config.load_config.load_format not in ("sharded_state", "runai_streamer_sharded"):
        return False
    model = config.model_config
    return headers.is_saved_by_vllms_class(Path(model.model_weights or model.model))


HANDED_OVER = (
    Handover(
        "online quantisation (--quantization, --quantization-config)",
        "Our layers keep weights as they are stored.",
        _quantizes_online,
    ),
    Handover(
        "pooling (--convert)",
        "vLLM's adapters rename and reload the weights.",
        lambda config: config.model_config.convert_type != "none",
    ),
    Handover(
        "expert substitution",
        "Our experts do not read such a checkpoint's constants.",
        lambda config: get_expert_substitution_spec(config.model_config) is not None,
    ),
    Handover(
        "weight offload by copying (--offload-group-size, VLLM_WEIGHT_OFFLOADING_DISABLE_UVA)",
        "Our warm-up runs only some layers, and the copies expect all in turn.",
        _offloads_by_copying,
    ),
    Handover(
        "hisparse_config",
        "Our attention reads its caches from GPU memory only.",
        lambda config: config.attention_config.hisparse_config is not None,
    ),
    Handover(
        "VLLM_BATCH_INVARIANT",
        "Our kernels choose their tiles by the batch's size.",
        lambda config: envs.VLLM_BATCH_INVARIANT,
    ),
    Handover(
        "a sharded_state save of vLLM's class",
        "It may hold weights as that class rearranged them. Only a local folder is recognised.",
        _loads_vllms_save,
    ),
)

_IGNORED_BY_BOTH = "vLLM's class ignores it too."
WITHOUT_EFFECT = (
    NoEffect(
        "--monokernel where no layer qualifies",
        "As with V4-Flash, whose routing it is not built for.",
        lambda config, _: config.kernel_config.monokernel,
    ),
    NoEffect(
        "--linear-backend",
        "Unless it names the backend in use. Set VLLM_DSV4_ROCM_LINEAR.",
        lambda config, chosen: (
            config.kernel_config.linear_backend not in ("auto", chosen.backends["linear"])
        ),
    ),
    NoEffect(
        "linear_backend_per_quant",
        "Set VLLM_DSV4_ROCM_LINEAR.",
        lambda config, _: config.kernel_config.linear_backend_per_quant,
    ),
    NoEffect(
        "--moe-backend",
        "Unless it names the backend in use. Set VLLM_DSV4_ROCM_MOE.",
        lambda config, chosen: (
            config.kernel_config.moe_backend not in ("auto", chosen.backends["moe"])
        ),
    ),
    NoEffect(
        "--attention-backend and backend_per_kind",
        "Set VLLM_DSV4_ROCM_SPARSE_MLA.",
        lambda config, _: (
            config.attention_config.backend is not None or config.attention_config.backend_per_kind
        ),
    ),
    NoEffect(
        "sparse_indexer_topk_backend",
        "Set VLLM_DSV4_ROCM_INDEXER.",
        lambda config, _: config.kernel_config.sparse_indexer_topk_backend != "auto",
    ),
    NoEffect(
        "indexer_kv_dtype",
        "Unless it names the format in use: fp8, or mxfp4 with AITER's indexer on gfx950.",
        lambda config, chosen: (
            config.attention_config.indexer_kv_dtype not in ("auto", chosen.index_keys)
        ),
    ),
    NoEffect(
        "indexer_sparse_logits",
        "V4 has no candidates. V4.1's later indexers score only theirs, whatever this says.",
        lambda config, _: (
            config.attention_config.indexer_sparse_logits
            and not hasattr(config.model_config.hf_text_config, "candidate_topk_blocks")
        ),
    ),
    NoEffect(
        "indexer_logits_dtype=bfloat16",
        "Our logits are float32.",
        lambda config, _: config.attention_config.indexer_logits_dtype == "bfloat16",
    ),
    NoEffect(
        "another FP8 --kv-cache-dtype",
        f"As in vLLM's class, the cache is {CACHE_DTYPE}.",
        lambda _, chosen: (
            chosen.requested_cache_dtype not in ("auto", "fp8", "fp8_e4m3", CACHE_DTYPE)
        ),
    ),
    NoEffect(
        "--kv-cache-dtype-skip-layers",
        _IGNORED_BY_BOTH,
        lambda config, _: config.cache_config.kv_cache_dtype_skip_layers,
    ),
    NoEffect(
        "draft_tensor_parallel_size",
        "V4's drafts are split over their target's ranks.",
        lambda config, _: (
            speculation.draft_model(config)
            and config.speculative_config.draft_tensor_parallel_size
            not in (None, config.parallel_config.tensor_parallel_size)
        ),
    ),
    NoEffect(
        "--expert-placement-strategy",
        _IGNORED_BY_BOTH,
        lambda config, _: config.parallel_config.expert_placement_strategy != "linear",
    ),
    NoEffect(
        "--all2all-backend without data and expert parallelism",
        f"{_IGNORED_BY_BOTH} `dsv4-rocm serve` refuses DeepEP there.",
        lambda config, _: (
            config.parallel_config.all2all_backend != "allgather_reducescatter"
            and not dispatches(config)
        ),
    ),
)

HONOURED_VARIABLES = (
    "VLLM_ROCM_USE_AITER",
    "VLLM_ROCM_USE_AITER_LINEAR",
    "VLLM_ROCM_USE_AITER_MLA",
    "VLLM_ROCM_USE_AITER_MOE",
    # vLLM's output head, all-reduce and sleep mode read the rest.
    "VLLM_ROCM_USE_AITER_TRITON_GEMM",
    "VLLM_ROCM_USE_SKINNY_GEMM",
    "VLLM_ROCM_USE_AITER_CUSTOM_AR",
    "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION",
    "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION_MIN_SIZE_KB",
    "VLLM_ROCM_QUICK_REDUCE_CAST_BF16_TO_FP16",
    "VLLM_ROCM_QUICK_REDUCE_MAX_SIZE_BYTES_MB",
    "VLLM_ROCM_QUICK_REDUCE_MIN_SIZE_BYTES_MB",
    "VLLM_ROCM_SLEEP_MEM_CHUNK_SIZE",
)
AITER_EXPERTS_VARIABLES = (
    "VLLM_ROCM_USE_AITER_MOE_A4W4_DSV4",
    "VLLM_ROCM_AITER_MOE_DISPATCH_POLICY",
)
"""Honoured where AITER's experts serve, which are vLLM's own layer."""
STREAM_VARIABLES = (
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM",
    "VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD",
    "VLLM_MULTI_STREAM_GEMM_TOKEN_THRESHOLD",
)
"""They govern vLLM's side streams, and not ours."""


def handover_reason(config: VllmConfig) -> str | None:
    return next((row.feature for row in HANDED_OVER if row.applies(config)), None)


def aiter_switches() -> Aiter:
    is_on = envs.VLLM_ROCM_USE_AITER
    return Aiter(
        is_on,
        moe=is_on and envs.VLLM_ROCM_USE_AITER_MOE,
        sparse_mla=is_on and envs.VLLM_ROCM_USE_AITER_TRITON_SPARSE_MLA,
    )


def options(config: VllmConfig) -> Options:
    cache, parallel, kernels = config.cache_config, config.parallel_config, config.kernel_config
    draft, transfer = config.speculative_config, config.kv_transfer_config
    return Options(
        checkpoint=config.model_config.hf_config.to_dict(),
        architecture=vllm_gpu.architecture(),
        aiter=aiter_switches(),
        monokernel=kernels.monokernel,
        moe_backend=kernels.moe_backend,
        all2all_backend=parallel.all2all_backend if dispatches(config) else "",
        block_size=cache.block_size if cache.user_specified_block_size else None,
        kv_cache_dtype=cache.cache_dtype,
        dtype=str(config.model_config.dtype).removeprefix("torch."),
        enable_eplb=parallel.enable_eplb,
        places_experts=parallel.enable_eplb and parallel.eplb_config.initial_placement is not None,
        enable_elastic_ep=parallel.enable_elastic_ep,
        ubatch_size=0 if parallel.enable_dbo else parallel.ubatch_size,
        tensor_parallel_size=parallel.tensor_parallel_size,
        pipeline_parallel_size=parallel.pipeline_parallel_size,
        data_parallel_size=parallel.data_parallel_size,
        enable_expert_parallel=parallel.enable_expert_parallel,
        decode_context_parallel_size=parallel.decode_context_parallel_size,
        prefill_context_parallel_size=parallel.prefill_context_parallel_size,
        async_scheduling=config.scheduler_config.async_scheduling,
        disable_hybrid_kv_cache_manager=config.scheduler_config.disable_hybrid_kv_cache_manager,
        spec_method=draft.method if draft else None,
        kv_connectors=connectors(vars(transfer)) if transfer else (),
    )


def is_served(config: VllmConfig) -> bool:
    """Whether this is an engine of one of our models that will not be handed over."""
    content = config.model_config.hf_config.to_dict()
    return is_known(content) and not (handover_reason(config) or rules.handover(options(config)))


def _is_ignored(variable: str, chosen: Chosen) -> bool:
    if variable in STREAM_VARIABLES:
        return chosen.has_streams  # vLLM's CPU platform sets one of them itself.
    if variable in AITER_EXPERTS_VARIABLES:
        return chosen.backends["moe"] != "aiter"
    return variable.startswith("VLLM_ROCM_") and variable not in HONOURED_VARIABLES


def without_effect(config: VllmConfig, chosen: Chosen, environment: Mapping[str, str]) -> list[str]:
    """The options and variables that were given, and that change nothing in our model."""
    options = [row.feature for row in WITHOUT_EFFECT if row.applies(config, chosen)]
    return options + sorted(name for name in environment if _is_ignored(name, chosen))
