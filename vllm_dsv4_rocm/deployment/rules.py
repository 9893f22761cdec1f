"""The one rule for what our model serves, hands over to vLLM's class, or refuses.

`serve` fills `Options` from its flags, and the model from vLLM's config. It needs no torch.
"""

from dataclasses import dataclass

from dsv4_kernels.dims import BLOCK_SIZE
from vllm_dsv4_rocm.deployment.deepep import HIGH_THROUGHPUT, LOW_LATENCY
from vllm_dsv4_rocm.errors import SetupError

CACHE_DTYPE = "fp8_ds_mla"


@dataclass(frozen=True, kw_only=True)
class Options:
    """Flags of `vllm serve`, under their own names. None has a default, so none is forgotten."""

    foreign_format: str | None
    """No flag: what the checkpoint has that we do not read."""
    monokernel: bool
    moe_backend: str
    all2all_backend: str
    block_size: int
    kv_cache_dtype: str
    dtype: str
    enable_eplb: bool
    enable_dbo: bool
    """Also --ubatch-size."""
    decode_context_parallel_size: int
    prefill_context_parallel_size: int
    expert_placement_strategy: str


def decide(options: Options) -> str | None:
    """None if our model serves this, or why vLLM's class does. What neither can serve raises."""
    if options.monokernel and options.all2all_backend in (LOW_LATENCY, HIGH_THROUGHPUT):
        raise SetupError("--monokernel cannot run with expert parallelism. Drop it.")
    if reason := _handover_reason(options):
        return reason
    _require_supported(options)
    return None


def _handover_reason(options: Options) -> str | None:
    if options.foreign_format:
        return f"a checkpoint with {options.foreign_format}"
    features = {
        "--monokernel": options.monokernel,
        "--kv-cache-dtype fp8_e4m3": options.kv_cache_dtype == "fp8_e4m3",
        "--moe-backend aiter_mega_moe": options.moe_backend == "aiter_mega_moe",
    }
    return next((feature for feature, used in features.items() if used), None)


def _require_supported(options: Options) -> None:
    if options.block_size != BLOCK_SIZE:
        raise SetupError(f"V4's caches need --block-size {BLOCK_SIZE}, not {options.block_size}.")
    if options.kv_cache_dtype not in ("auto", "fp8", CACHE_DTYPE):
        raise SetupError(f"V4's caches need --kv-cache-dtype fp8, not {options.kv_cache_dtype}.")
    if options.dtype not in ("auto", "bfloat16"):
        raise SetupError(f"V4's kernels need --dtype bfloat16, not {options.dtype}.")
    if options.enable_eplb:
        raise _unsupported("EPLB", "--enable-eplb")
    if options.enable_dbo:
        raise _unsupported("dual-batch overlap", "--enable-dbo and --ubatch-size")
    if options.decode_context_parallel_size > 1 or options.prefill_context_parallel_size > 1:
        flags = "--decode-context-parallel-size and --prefill-context-parallel-size"
        raise _unsupported("context parallelism", flags)
    if (placement := options.expert_placement_strategy) != "linear":
        raise _unsupported(f"{placement} experts", "--expert-placement-strategy")


def _unsupported(feature: str, flags: str) -> SetupError:
    return SetupError(f"The plugin does not support {feature}. Drop {flags}.")
