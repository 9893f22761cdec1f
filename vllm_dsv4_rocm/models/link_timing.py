"""Time the links between tensor-parallel ranks against the work that sharing would save.

Every rank runs the same collectives here, and all take the mean of their times, so they agree.
"""

import functools
import math
import statistics
from collections.abc import Callable, Sequence

import torch
from vllm.config import VllmConfig

from dsv4_kernels.cases import RandomBatch, Rng, indexer, mhc
from dsv4_kernels.indexer import select_rows
from vllm_dsv4_rocm import compat
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.models.layers.tokens import SharedTokens, Tokens
from vllm_dsv4_rocm.runtime.sharing import MIN_SHARED_TOKENS, USUAL_CONTEXT
from vllm_dsv4_rocm.runtime.state import Runtime
from vllm_dsv4_rocm.runtime.streams import gpu_microseconds

_READINGS = 5
_BUSY_BYTES, _BUSY_PASSES = 64 << 20, 24
"""About a millisecond of work on an H100, in which the host launches what is timed."""
_MIN_TIMED_TOKENS = 512
"""Shorter steps are mostly decodes, in which a second collective costs more than it saves."""
_INDEXER_TOKENS = 256


def _microseconds(runtime: Runtime, calls: Sequence[Callable[[], object]]) -> list[float]:
    busy, medians = torch.zeros(_BUSY_BYTES // 4, device=runtime.device), []
    for call in calls:
        call()
        readings = []
        for _ in range(_READINGS):
            for _ in range(_BUSY_PASSES):
                busy.neg_()
            # The ranks then start together.
            runtime.collectives.all_reduce(busy[:4].clone())
            readings.append(gpu_microseconds(call))
        medians.append(statistics.median(readings))
    total = runtime.collectives.all_reduce(torch.tensor(medians, device=runtime.device))
    return (total / runtime.collectives.size).tolist()


def _sublayer_boundaries(
    runtime: Runtime, spec: ModelSpec, num_tokens: int
) -> list[Callable[[], object]]:
    """Whole and shared. They leave out the projections, which sharing saves too."""
    y, residual, weights = mhc.mhc_step(Rng(runtime.device), num_tokens, spec.hidden_size).args

    def boundary(tokens: Tokens) -> Callable[[], object]:
        own = type(residual)(*map(tokens.own, residual))
        return lambda: tokens.gather(runtime.ops.mhc_step(tokens.reduce(y), own, weights)[0])

    collectives = runtime.collectives
    return [boundary(Tokens(collectives)), boundary(SharedTokens(collectives, num_tokens))]


def _time_tokens(runtime: Runtime, spec: ModelSpec, max_tokens: int) -> None:
    """Down from the longest step, for as long as sharing wins."""
    sharing, num_tokens = runtime.collectives.sharing, max_tokens
    while num_tokens >= max(min(_MIN_TIMED_TOKENS, max_tokens), MIN_SHARED_TOKENS):
        whole, shared = _microseconds(runtime, _sublayer_boundaries(runtime, spec, num_tokens))
        compat.logger().info(
            "mHC and its collectives at %d tokens: whole %.0f us, shared %.0f us.",
            *(num_tokens, whole, shared),
        )
        if shared >= whole:
            return
        sharing.min_tokens, num_tokens = num_tokens, num_tokens // 2


def _time_indexer(runtime: Runtime, spec: ModelSpec, config: VllmConfig) -> None:
    collectives, ratio, k = runtime.collectives, min(spec.index_ratios), spec.index_topk
    max_tokens = config.scheduler_config.max_num_batched_tokens
    context = min(config.model_config.max_model_len, USUAL_CONTEXT)
    num_tokens = min(_INDEXER_TOKENS, max_tokens, context)
    step = RandomBatch(Rng(runtime.device), [(context - num_tokens, num_tokens)])
    query, keys, *_ = indexer.index_logits(step, spec.index_n_heads, ratio=ratio).args
    most = math.ceil(max_tokens / collectives.size)
    calls: list[Callable[[], object]] = [
        functools.partial(select_rows, runtime.ops, query, keys, step.batch, k),
        *(
            functools.partial(collectives.all_gather, step.batch.spans.new_zeros(rows, k))
            for rows in (1, most)
        ),
    ]
    choosing, few, many = _microseconds(runtime, calls)
    a_logit = choosing / (num_tokens * (context // ratio))
    a_row = max(many - few, 0) / (most * collectives.size)
    collectives.sharing.fixed_cost, collectives.sharing.row_cost = few / a_logit, a_row / a_logit
    compat.logger().info(
        "The indexer takes %.0f us for %d tokens at a context of %d. "
        "Gathering its picks takes %.0f us, and %.3f more a token.",
        *(choosing, num_tokens, context, few, a_row),
    )


def choose(config: VllmConfig, spec: ModelSpec, runtime: Runtime) -> None:
    """Settle whatever `runtime`'s sharing has left to a timing. Call it on every rank."""
    sharing = runtime.collectives.sharing
    if sharing.times_tokens:
        _time_tokens(runtime, spec, config.scheduler_config.max_num_batched_tokens)
    longest = config.model_config.max_model_len
    if sharing.times_indexer and any(longest // n > spec.index_topk for n in spec.index_ratios):
        _time_indexer(runtime, spec, config)
    sharing.times_tokens = sharing.times_indexer = False
