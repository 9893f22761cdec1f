"""Engine options that our model cannot honour. `serve` and the model both check them."""

from dataclasses import dataclass

from vllm_dsv4_rocm.errors import SetupError

BLOCK_SIZE = 256
CACHE_DTYPE = "fp8_ds_mla"


@dataclass(frozen=True)
class Options:
    block_size: int
    cache_dtype: str
    dtype: str
    eplb: bool
    dual_batch: bool
    context_parallel: bool = False
    placement: str = "linear"


def check(options: Options) -> None:
    if options.block_size != BLOCK_SIZE:
        raise SetupError(f"V4's caches need --block-size {BLOCK_SIZE}, not {options.block_size}.")
    if options.cache_dtype not in ("auto", "fp8", CACHE_DTYPE):
        raise SetupError(f"V4's caches need --kv-cache-dtype fp8, not {options.cache_dtype}.")
    if options.dtype not in ("auto", "bfloat16"):
        raise SetupError(f"V4's kernels need --dtype bfloat16, not {options.dtype}.")
    unsupported = {
        "EPLB. Drop --enable-eplb": options.eplb,
        "dual-batch overlap. Drop --enable-dbo and --ubatch-size": options.dual_batch,
        "context parallelism. Drop --decode-context-parallel-size and "
        "--prefill-context-parallel-size": options.context_parallel,
        f"{options.placement} experts. Drop --expert-placement-strategy": options.placement
        != "linear",
    }
    for feature, used in unsupported.items():
        if used:
            raise SetupError(f"The plugin does not support {feature}.")
