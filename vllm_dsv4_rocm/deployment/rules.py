"""The one rule for what our model serves, hands over to vLLM's class, or refuses.

`serve` fills `Options` from its flags, and the model from vLLM's config. It needs no torch.
What only the model can see is in `features`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from vllm_dsv4_rocm.deployment.deepep import HIGH_THROUGHPUT, LOW_LATENCY
from vllm_dsv4_rocm.errors import SetupError

CACHE_DTYPE = "fp8_ds_mla"


@dataclass(frozen=True, kw_only=True)
class Options:
    """Flags of `vllm serve`, under their own names. None has a default, so none is forgotten."""

    foreign_format: str | None
    """No flag: what the checkpoint has that we do not read."""
    model_block_size: int
    """No flag: the --block-size of the checkpoint's generation."""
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


class Rule(NamedTuple):
    """A row of docs/features.md."""

    feature: str
    note: str
    applies: Callable[[Options], object]


HANDED_OVER = (
    Rule("--monokernel", "Its kernel is part of vLLM's class.", lambda given: given.monokernel),
    Rule(
        "--kv-cache-dtype fp8_e4m3",
        "Our kernels read only the fp8_ds_mla layout.",
        lambda given: given.kv_cache_dtype == "fp8_e4m3",
    ),
    Rule(
        "--moe-backend aiter_mega_moe",
        "Its layer is part of vLLM's class.",
        lambda given: given.moe_backend == "aiter_mega_moe",
    ),
    Rule(
        "--enable-eplb",
        "vLLM's class accepts it, but moves no expert either.",
        lambda given: given.enable_eplb,
    ),
    Rule(
        "--enable-dbo and --ubatch-size",
        "Our layers run a step whole.",
        lambda given: given.enable_dbo,
    ),
    Rule(
        "a --block-size that is a larger multiple of the model's",
        "Our kernels take one size.",
        lambda given: (
            given.block_size > given.model_block_size
            and given.block_size % given.model_block_size == 0
        ),
    ),
)

REFUSED = (
    Rule(
        "any other --block-size",
        "V4's caches need --block-size 256, and V4.1's 128.",
        lambda given: given.block_size != given.model_block_size,
    ),
    Rule(
        "a --kv-cache-dtype that is not FP8",
        "V4's caches need --kv-cache-dtype fp8.",
        lambda given: not given.kv_cache_dtype.startswith(("auto", "fp8")),
    ),
    Rule(
        "any other --dtype",
        "V4's kernels need --dtype bfloat16.",
        lambda given: given.dtype not in ("auto", "bfloat16"),
    ),
    Rule(
        "-dcp and -pcp",
        "V4's attention has no context parallelism. Drop --decode-context-parallel-size and "
        "--prefill-context-parallel-size.",
        lambda given: given.decode_context_parallel_size * given.prefill_context_parallel_size > 1,
    ),
)
"""vLLM's class cannot run these either. Each note is the error's text."""

MONOKERNEL_WITH_DEEPEP = Rule(
    "--monokernel with DeepEP",
    "--monokernel cannot run with expert parallelism. Drop it.",
    lambda given: given.monokernel and given.all2all_backend in (LOW_LATENCY, HIGH_THROUGHPUT),
)


def handover(options: Options) -> str | None:
    if options.foreign_format:
        return f"a checkpoint with {options.foreign_format}"
    return next((rule.feature for rule in HANDED_OVER if rule.applies(options)), None)


def decide(options: Options) -> str | None:
    """None if our model serves this, or why vLLM's class does. What neither can serve raises."""
    if MONOKERNEL_WITH_DEEPEP.applies(options):
        raise SetupError(MONOKERNEL_WITH_DEEPEP.note)
    if reason := handover(options):
        return reason
    for rule in REFUSED:
        if rule.applies(options):
            raise SetupError(rule.note)
    return None
