"""The one rule for what our model serves, hands over to vLLM's class, or refuses.

It needs no torch. What only vLLM's whole config shows is in `features`.
"""

from vllm_dsv4_rocm.deployment import monokernel, stock
from vllm_dsv4_rocm.deployment.options import Options, Rule
from vllm_dsv4_rocm.errors import SetupError

CACHE_DTYPE = "fp8_ds_mla"


def _blocks(options: Options) -> float:
    """How many of the model's blocks make the one that was asked for."""
    own = options.generation.block_size
    return 1.0 if options.block_size is None else options.block_size / own


def _pipelines_nixl(options: Options) -> bool:
    return options.pipeline_parallel_size > 1 and any(
        name.startswith("Nixl") and (name, role) != ("NixlPushConnector", "kv_producer")
        for name, role in options.kv_connectors
    )


HANDED_OVER = (
    Rule(
        "--monokernel",
        "Its kernel is part of vLLM's class. It is built for V4-Pro and V4.1-Flash.",
        monokernel.is_used,
    ),
    Rule(
        "--kv-cache-dtype fp8_e4m3 on gfx950",
        "Our kernels read only the fp8_ds_mla layout. On other GPUs it means fp8.",
        stock.reads_plain_fp8,
    ),
    Rule(
        "--moe-backend aiter_mega_moe",
        "Its layer is part of vLLM's class.",
        lambda given: given.moe_backend == stock.MEGA_MOE,
    ),
    Rule(
        "--enable-elastic-ep",
        "Our experts keep the ranks that they started with.",
        lambda given: given.enable_elastic_ep,
    ),
    Rule(
        "--ubatch-size",
        "Its parts share one workspace. Our model serves --enable-dbo.",
        lambda given: given.ubatch_size > 1,
    ),
    Rule(
        "a --block-size that is a larger multiple of the model's",
        "Our kernels take one size.",
        lambda given: _blocks(given) > 1 and _blocks(given).is_integer(),
    ),
)

REFUSED = (
    Rule(
        "any other --block-size",
        "V4's caches need --block-size 256, and V4.1's 128.",
        lambda given: _blocks(given) != 1,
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
    Rule(
        "initial_placement",
        "Our experts start in their stored order. Drop initial_placement from --eplb-config.",
        lambda given: given.places_experts,
    ),
)
"""Where our model would serve. Each note is the error's text."""

REFUSED_BY_THE_ENGINE = (
    Rule(
        "--disable-hybrid-kv-cache-manager",
        "These caches need vLLM's hybrid KV cache manager. Drop --disable-hybrid-kv-cache-manager, "
        "or the KV connector that does not support that manager.",
        lambda given: given.disable_hybrid_kv_cache_manager,
    ),
    Rule(
        "a pipeline with NIXL",
        "vLLM's NIXL cannot move these caches to or from a pipeline, but for a NixlPushConnector's "
        "producer. Drop --pipeline-parallel-size.",
        _pipelines_nixl,
    ),
    Rule(
        "a pipeline with a draft and --no-async-scheduling",
        "vLLM runs a draft after a pipeline only with async scheduling. Add --async-scheduling, or "
        "drop the draft.",
        lambda given: (
            given.pipeline_parallel_size > 1
            and given.spec_method is not None
            and given.async_scheduling is False
        ),
    ),
)
"""With either class, vLLM would stop after the weights had loaded, or at the first request."""


def _refuse(rules: tuple[Rule, ...], options: Options) -> None:
    for rule in rules:
        if rule.applies(options):
            raise SetupError(rule.note)


def handover(options: Options) -> str | None:
    if options.foreign_format:
        return f"a checkpoint with {options.foreign_format}"
    return next((rule.feature for rule in HANDED_OVER if rule.applies(options)), None)


def decide(options: Options, known_reason: str | None = None) -> str | None:
    """None if our model serves this, or why vLLM's class does. What neither can serve raises.

    `known_reason` is one for a hand-over that the options do not show.
    """
    _refuse(REFUSED_BY_THE_ENGINE, options)
    if reason := known_reason or handover(options):
        stock.check(options, reason)
    else:
        _refuse(REFUSED, options)
    return reason
