"""Whether V4.1 replays: an approximation that vLLM's --swa-bounded-replay turns on by default.

Windows then stay out of the prefix cache, and a hit computes its last one again. And from the last
layer that writes compressed rows on, a prefill runs only its last window of tokens.
"""

from vllm.config import VllmConfig

from vllm_dsv4_rocm.checkpoint.spec import ModelSpec

OFF, WINDOWS, WINDOWS_AND_LAYERS = "off", "windows", "windows and layers"


def first_layer(spec: ModelSpec) -> int:
    return max((layer.index for layer in spec.layers if layer.has_compressor), default=0)


def _obstacle(config: VllmConfig, spec: ModelSpec) -> str | None:
    """Why every layer must run on every token."""
    first, *later = spec.layers[first_layer(spec) :]
    if first.compress_ratio != 1 or not first.has_indexer or not later:
        return "no layer follows one that keeps and chooses a row for each token"
    if any(layer.has_engram for layer in (first, *later)):
        return "an Engram layer needs every token"
    if config.parallel_config.use_sequence_parallel_moe:
        return "sequence parallelism cannot follow a batch that shrinks"
    if config.parallel_config.use_ubatching:
        return "the halves of an overlapped step cannot shrink"
    draft = config.speculative_config and config.speculative_config.draft_model_config
    window = draft and getattr(draft.hf_config, "sliding_window", None)
    if draft and not (window and window <= spec.sliding_window):
        return "the draft reads states from before the window"
    return None


def choose(config: VllmConfig, spec: ModelSpec) -> tuple[str, str]:
    """What replays, and why."""
    if not config.cache_config.swa_bounded_replay:
        return OFF, "exact, by --no-swa-bounded-replay"
    reason = "approximate; --no-swa-bounded-replay is exact"
    if obstacle := _obstacle(config, spec):
        return WINDOWS, f"{reason}; all layers run whole, as {obstacle}"
    return WINDOWS_AND_LAYERS, reason
