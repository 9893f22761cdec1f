"""The graphs of an engine whose user has not chosen them: every step of up to 2,048 tokens has one.

A turn of a conversation adds about that many to a cached prefix, and would wait for Python.
"""

from vllm.config import CUDAGraphMode, VllmConfig

from vllm_dsv4_rocm.deployment import features

MAX_GRAPH_TOKENS = 2048
_FINEST_STEP, _SIZES_AN_OCTAVE = 8, 4
"""A step is padded by at most a quarter. Padding reaches neither attention nor the experts."""


def _sizes(most: int) -> list[int]:
    sizes, size = {1, 2, 4, most}, _FINEST_STEP
    while size < most:
        sizes.add(size)
        size += max(_FINEST_STEP, (1 << size.bit_length() - 1) // _SIZES_AN_OCTAVE)
    return sorted(size for size in sizes if size <= most)


def choose_sizes(config: VllmConfig) -> None:
    """For the moment when vLLM builds its config, before it chooses its own."""
    graphs = config.compilation_config
    chosen = (
        graphs.cudagraph_capture_sizes,
        graphs.max_cudagraph_capture_size,
        graphs.prefill_cudagraph_capture_token_sizes,
        graphs.max_prefill_cudagraph_capture_tokens,
    )
    # Only a piecewise graph leaves a prefill its own kernels.
    is_piecewise = graphs.cudagraph_mode not in (CUDAGraphMode.FULL, CUDAGraphMode.FULL_DECODE_ONLY)
    if is_piecewise and all(each is None for each in chosen) and features.is_served(config):
        most = min(MAX_GRAPH_TOKENS, config.scheduler_config.max_num_batched_tokens)
        graphs.prefill_cudagraph_capture_token_sizes = _sizes(most)
