"""What vLLM's own ROCm class cannot run. It would find most of it only after the weights load."""

from vllm_dsv4_rocm.deployment import monokernel
from vllm_dsv4_rocm.deployment.deepep import HIGH_THROUGHPUT, LOW_LATENCY
from vllm_dsv4_rocm.deployment.options import Options, Rule
from vllm_dsv4_rocm.errors import SetupError

MEGA_MOE = "aiter_mega_moe"


def reads_plain_fp8(options: Options) -> bool:
    """Whether that class has a cache layout of its own for --kv-cache-dtype fp8_e4m3."""
    return options.kv_cache_dtype == "fp8_e4m3" and options.architecture == "gfx950"


def _has_fp4_experts(options: Options) -> bool:
    return (spec := options.spec) is not None and spec.expert_format == "fp4"


def _runs_aiters_experts(options: Options) -> bool:
    """AITER has FP8 experts for both GPUs that DeepEP runs on, and MXFP4 ones for gfx950."""
    is_asked = (
        options.aiter.moe if options.moe_backend == "auto" else options.moe_backend == "aiter"
    )
    return is_asked and (options.architecture == "gfx950" or not _has_fp4_experts(options))


def _suits_mega_moe(options: Options) -> bool:
    return (
        options.architecture == "gfx950"
        and options.aiter.moe
        and options.all2all_backend.startswith("mori")
        and options.tensor_parallel_size == options.pipeline_parallel_size == 1
    )


LIMITS = (
    Rule(
        "a hand-over on MI250",
        "Its indexer needs AITER, which has nothing for gfx90a.",
        lambda given: given.architecture == "gfx90a",
    ),
    Rule(
        "a hand-over without AITER, off gfx950",
        "Its indexer needs VLLM_ROCM_USE_AITER=1 on this GPU.",
        lambda given: given.architecture != "gfx950" and not given.aiter.is_on,
    ),
    Rule(
        "a hand-over of MXFP4 experts over low-latency DeepEP",
        "It has no MXFP4 experts for deepep_low_latency.",
        lambda given: given.all2all_backend == LOW_LATENCY and _has_fp4_experts(given),
    ),
    Rule(
        "a hand-over of AITER's experts over high-throughput DeepEP",
        "It gives AITER's experts the wrong count of tokens after deepep_high_throughput, so it "
        "needs VLLM_ROCM_USE_AITER_MOE=0 and no --moe-backend aiter.",
        lambda given: given.all2all_backend == HIGH_THROUGHPUT and _runs_aiters_experts(given),
    ),
    Rule(
        "fp8_e4m3 on gfx950 without AITER's attention",
        "It reads fp8_e4m3 only with VLLM_ROCM_USE_AITER=1 and "
        "VLLM_ROCM_USE_AITER_TRITON_SPARSE_MLA=1, where --kv-cache-dtype fp8 needs neither.",
        lambda given: reads_plain_fp8(given) and not given.aiter.sparse_mla,
    ),
    Rule(
        "aiter_mega_moe in any other deployment",
        "Its MegaMoE needs gfx950 and --recipe mori, with no tensor or pipeline parallelism.",
        lambda given: given.moe_backend == MEGA_MOE and not _suits_mega_moe(given),
    ),
    Rule(
        "a hand-over of V4.1 with --enable-eplb",
        "It balances V4.1's experts only with --moe-backend aiter_mega_moe.",
        lambda given: (
            given.enable_eplb
            and given.generation.model_type == "deepseek_v41"
            and given.moe_backend != MEGA_MOE
        ),
    ),
    Rule(
        "a hand-over of DSpark with a pipeline",
        "It passes no hidden states from stage to stage for DSpark.",
        lambda given: given.spec_method == "dspark" and given.pipeline_parallel_size > 1,
    ),
)
"""Each note is the end of the error's text."""


def check(options: Options, reason: str) -> None:
    """Raise if that class, which `reason` selects, could not start on this AMD GPU."""
    if monokernel.is_used(options) and (need := monokernel.unmet_need(options)):
        raise SetupError(f"vLLM's --monokernel needs {need}. Add --no-monokernel.")
    if options.architecture is None:
        return
    for rule in LIMITS:
        if rule.applies(options):
            raise SetupError(
                f"Only vLLM's own model class takes {reason}, and it cannot run here. {rule.note}"
            )
