"""Every call of an op in whole steps of a model, and how often a step makes it."""

from collections.abc import Sequence

import torch
from vllm.config import VllmConfig

from dsv4_kernels.batch import Request, Run, prefill_run
from dsv4_kernels.cases.served import Launch
from vllm_dsv4_rocm.models.launches.record import cache_sizes
from vllm_dsv4_rocm.models.launches.recorder import Recorder
from vllm_dsv4_rocm.models.launches.skeleton import Skeleton
from vllm_dsv4_rocm.runtime.state import Runtime

MAX_DECODE_TOKENS = 512
"""vLLM's usual largest graph. A longer step is taken for a prefill."""
_MAX_GRAPH_LENGTH = 1 << 17
"""A graph is captured for the longest context. Past this length its launches hardly change."""


def _run(num_tokens: int, context: int, longest: int, query_len: int) -> Run:
    if num_tokens <= MAX_DECODE_TOKENS:
        return Run(0, num_tokens, min(longest, max(context, _MAX_GRAPH_LENGTH)), None, query_len)
    request = Request(0, 0, num_tokens, max(num_tokens, context))
    return prefill_run([request], torch.device("meta"))


@torch.inference_mode()
def calls(
    config: VllmConfig, runtime: Runtime, memory: int, batches: Sequence[int], context: int
) -> list[tuple[Launch, int]]:
    """The target's, in a step of each size whose requests have `context` tokens."""
    recorder = Recorder(runtime.gpu)
    skeleton = Skeleton(config, runtime, recorder.ops)
    skeleton.bind_caches(cache_sizes(runtime.gpu, memory)[-1])
    layers = [skeleton.stand_in(layer.index) for layer in skeleton.spec.layers]
    query_len = config.uniform_decode_query_len
    for num_tokens in batches:
        recorder.batch = num_tokens
        run = _run(num_tokens, context, config.model_config.max_model_len, query_len)
        metadata = skeleton.target.metadata(num_tokens, run)
        with skeleton.target.step(num_tokens, metadata, layers, is_padding=False) as forward:
            forward()
    return [(call.launch(), call.count) for call in recorder.calls.values()]
