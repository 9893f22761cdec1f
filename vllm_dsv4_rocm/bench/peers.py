"""vLLM's ROCm kernels, without AITER, on the inputs of our own workloads.

Each function prepares a call and returns it. Index lists are built outside the timed call,
though vLLM pays for them in every layer.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from vllm.model_executor.kernels.mhc import torch as torch_mhc
from vllm.model_executor.layers.fused_moe import config as moe
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.fused_batched_moe import BatchedTritonExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import ExpertTokensMetadata
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.models.deepseek_v4.common.ops.cache_utils import dequantize_and_gather_k_cache
from vllm.platforms import current_platform
from vllm.v1.attention.ops import rocm_aiter_mla_sparse as rocm

from dsv4_kernels import cache_layout, quant
from dsv4_kernels.cases.dense import PICKS
from vllm_dsv4_rocm.bench.workloads import TOP_K

Peer = Callable[[], object]

_SCALE, _PLAIN, _ROTARY = 512**-0.5, 448, 64
_BLOCK = [quant.FP8_BLOCK] * 2


def _fp8(codes: torch.Tensor) -> torch.Tensor:
    return codes.view(current_platform.fp8_dtype())


def _row_starts(lists: torch.Tensor) -> torch.Tensor:
    return torch.arange(len(lists) + 1, dtype=torch.int32, device=lists.device) * lists.shape[1]


def kv_insert(q: Any, kv: Any, positions: Any, angles: Any, cache: Any, eps: float) -> Peer:
    op = torch.ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert
    pages, q, kv = cache.data.flatten(1), q.contiguous(), kv.contiguous()
    return partial(op, q, kv, pages, cache.slots, positions, angles, q.shape[1], eps, cache.rows)


def sparse_decode(queries: Any, keys: Any, batch: Any, out: Any) -> Peer:
    request, first = batch.spans[:, :2, None].long().unbind(1)
    near = keys.window.slots_of(
        request, first + torch.arange(batch.window, device=out.device)
    ).int()
    far = keys.compressed.slots_of(request, keys.picks.long()).int()
    return partial(
        rocm._rocm_sparse_attn_decode_ragged_triton, queries.q.contiguous(), keys.window.data,
        near.flatten(), _row_starts(near), _SCALE, queries.sinks, _PLAIN, _ROTARY,
        keys.compressed.data, far.flatten(), _row_starts(far),
    )  # fmt: skip


def sparse_prefill(queries: Any, keys: Any, batch: Any, out: Any) -> Peer:
    (run,), q = batch.runs, queries.q.contiguous()
    far, near = run.context // keys.ratio, len(q) + batch.window - 1
    rows, out = q.new_empty(1, far + near, 512), torch.empty_like(q)
    window = far + torch.arange(near, device=q.device).unfold(0, batch.window, 1)
    lists = torch.cat((keys.picks, window.int()), 1)
    starts = _row_starts(lists)
    far_length, length, near_length = (lists.new_tensor([n]) for n in (far, run.context, near))

    def gather(cache: Any, lengths: Any, newest: Any, offset: int) -> None:
        dequantize_and_gather_k_cache(
            rows, cache.data, lengths, newest, cache.table, cache.rows, offset, cache.fnuz
        )

    def call() -> None:
        gather(keys.compressed, far_length, None, 0)
        gather(keys.window, length, near_length, far)
        rocm.rocm_sparse_attn_prefill(
            q, rows.view(-1, 1, 512), None, None, _SCALE, 512, _PLAIN, _ROTARY, queries.sinks,
            out, lists.flatten(), starts,
        )  # fmt: skip

    return call


def decode_indexer(query: Any, keys: Any, spans: Any, width: int, shared: bool) -> Peer:
    lengths, picks = spans[:, 2:3] // 4, spans.new_empty(len(spans), TOP_K)

    def call() -> None:
        logits = rocm.rocm_fp8_paged_mqa_logits_triton(
            _fp8(query.codes)[:, None], keys.data[:, :, None], query.weights, lengths, keys.table,
            width,
        )  # fmt: skip
        torch.ops._C.top_k_per_row_decode(
            logits, 1, lengths, picks, len(picks), logits.stride(0), 1, TOP_K
        )

    return call


def prefill_logits(query: Any, keys: Any, spans: Any, width: int, shared: bool) -> Peer:
    rows = torch.arange(width, device=spans.device)
    slots = keys.slots_of(torch.zeros_like(rows), rows)
    codes, scales = (part.flatten(0, 1)[slots] for part in cache_layout.parts(keys.data))
    k, ends = (_fp8(codes), scales.view(torch.float32)[:, 0]), spans[:, 2] // 4
    return partial(
        rocm.fp8_mqa_logits_torch, _fp8(query.codes), k, query.weights, ends * 0, ends,
    )  # fmt: skip


def wo_a(x: Any, weight: Any, groups: int, *_: Any) -> Peer:
    wide = quant.dequantize(weight.values, weight.scales).bfloat16().unflatten(0, (groups, -1))
    heads = x.contiguous().unflatten(1, (-1, 512))
    layer, rope = SimpleNamespace(_dsv4_wo_a_bf16=wide), SimpleNamespace(cos_sin_cache=None)
    return lambda: rocm.rocm_inv_rope_einsum(
        rope, heads, None, _ROTARY, groups, wide.shape[1], layer, inverse_rope=False
    ).flatten(1)


def mhc(y: Any, residual: Any, weights: Any) -> Peer:
    def call() -> None:
        post, matrix, _ = torch_mhc.mhc_pre_torch(
            residual.streams, weights.projection, weights.scale, weights.base,
            weights.norm_eps, weights.eps, weights.eps, 2.0, weights.iterations,
        )  # fmt: skip
        torch_mhc.mhc_post_torch(y, residual.streams, post, matrix)

    return call


def linear(x: Any, weight: Any, *_: Any) -> Peer:
    x = x.contiguous()

    def call() -> None:
        codes, scales = fp8_utils.per_token_group_quant_fp8(x, quant.FP8_BLOCK)
        fp8_utils.w8a8_triton_block_scaled_mm(
            codes, _fp8(weight.values), scales, weight.scales, _BLOCK, x.dtype
        )

    return call


def batched_experts(inbox: Any, bank: Any, out: Any) -> Peer | None:
    if inbox.scales is None:
        return None  # vLLM has no batched MXFP4 kernel for ROCm.
    (size, capacity, width), inner = out.shape, bank.down.values.shape[2]
    config = moe.FusedMoEConfig(
        size, PICKS, width, inner, size, size, MoEActivation.SILU, out.device,
        moe.RoutingMethodType.DeepseekV4, moe.FusedMoEParallelConfig.make_no_parallel(), out.dtype,
        swiglu_limit=bank.limit,
    )  # fmt: skip
    scales = moe.fp8_w8a8_moe_quant_config(
        bank.gate_up.scales, bank.down.scales, block_shape=_BLOCK
    )
    kernel = BatchedTritonExperts(config, scales, capacity // 8, 8)
    ids = inbox.counts.new_zeros(capacity // 8, PICKS)
    spare = (out.new_empty(size, capacity, n) for n in (max(width, 2 * inner), inner))
    return partial(
        kernel.apply, out, _fp8(inbox.rows), _fp8(bank.gate_up.values), _fp8(bank.down.values),
        ids.float(), ids, MoEActivation.SILU, size, None, inbox.scales, None, *spare,
        ExpertTokensMetadata(inbox.counts, None), False,
    )  # fmt: skip


PEERS: dict[str, Callable[..., Peer | None]] = {
    "KV insert": kv_insert,
    "sparse decode": sparse_decode,
    "sparse prefill": sparse_prefill,
    "decode indexer": decode_indexer,
    "prefill logits": prefill_logits,
    "wo_a": wo_a,
    "mHC": mhc,
    "linear": linear,
    "batched experts": batched_experts,
}
"""By the group of a workload."""
