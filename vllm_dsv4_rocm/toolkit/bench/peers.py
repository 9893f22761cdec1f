"""vLLM's kernels, on the inputs of our own workloads. `peer_choice` says which of them to run.

Each function prepares a call and returns it. Index lists are built outside the timed call,
though vLLM pays for them in every layer.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import config as moe
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.fused_batched_moe import BatchedTritonExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import ExpertTokensMetadata
from vllm.model_executor.layers.mhc import MHCFusedPostPreOp
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.platforms import current_platform
from vllm.v1.attention.ops import rocm_aiter_mla_sparse as rocm

from dsv4_kernels.cases.moe import TOP_K as EXPERTS_PER_TOKEN
from dsv4_kernels.device import detect
from dsv4_kernels.dims import GEMM_BLOCK, HEAD_DIM, NOPE_DIM, ROPE_DIM
from vllm_dsv4_rocm.backends.aiter import linear as aiter_linear_method
from vllm_dsv4_rocm.compat import vllm_bench
from vllm_dsv4_rocm.compat.vllm_names import dequantize_and_gather_k_cache
from vllm_dsv4_rocm.toolkit.bench.workloads import TOP_K

Call = Callable[[], object]

_SCALE = HEAD_DIM**-0.5
_BLOCK = [GEMM_BLOCK] * 2
_POST_MULT = 2.0


def _fp8(codes: torch.Tensor) -> torch.Tensor:
    return codes.view(current_platform.fp8_dtype())


def _indptr(indices: torch.Tensor) -> torch.Tensor:
    return (
        torch.arange(len(indices) + 1, dtype=torch.int32, device=indices.device) * indices.shape[1]
    )


def kv_insert(q: Any, kv: Any, positions: Any, cos_sin_cache: Any, cache: Any, eps: float) -> Call:
    op = vllm_bench.compiled_op("fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert")
    tensors = (q.contiguous(), kv.contiguous(), cache.data.flatten(1), cache.slot_mapping)
    return partial(op, *tensors, positions, cos_sin_cache, q.shape[1], eps, cache.page_size)


def sparse_decode(queries: Any, keys: Any, batch: Any, out: Any) -> Call:
    request, first = batch.spans[:, :2, None].long().unbind(1)
    window_rows = first + torch.arange(batch.window, device=out.device)
    window_slots = keys.window.slots_of(request, window_rows).int()
    compressed = keys.compressed.cache
    compressed_slots = compressed.slots_of(request, keys.topk_indices.long()).int()
    main = (keys.window.data, window_slots.flatten(), _indptr(window_slots))
    extra = (compressed.data, compressed_slots.flatten(), _indptr(compressed_slots))
    return partial(
        vllm_bench.rocm_sparse_decode(),
        queries.q.contiguous(),
        *main,
        _SCALE,
        queries.sinks,
        NOPE_DIM,
        ROPE_DIM,
        *extra,
    )


def sparse_prefill(queries: Any, keys: Any, batch: Any, out: Any) -> Call:
    (run,), q = batch.runs, queries.q.contiguous()
    num_compressed, num_window = run.max_seq_len // keys.compress_ratio, len(q) + batch.window - 1
    rows, out = q.new_empty(1, num_compressed + num_window, HEAD_DIM), torch.empty_like(q)
    window = num_compressed + torch.arange(num_window, device=q.device).unfold(0, batch.window, 1)
    indices = torch.cat((keys.topk_indices, window.int()), 1)
    indptr = _indptr(indices)
    compressed_len, seq_len, window_len = (
        indices.new_tensor([n]) for n in (num_compressed, run.max_seq_len, num_window)
    )

    def gather(cache: Any, seq_lens: Any, newest: Any, offset: int) -> None:
        dequantize_and_gather_k_cache(
            rows,
            cache.data,
            seq_lens,
            newest,
            cache.block_table,
            cache.page_size,
            offset,
            cache.fnuz,
        )

    def call() -> None:
        gather(keys.compressed.cache, compressed_len, None, 0)
        gather(keys.window, seq_len, window_len, num_compressed)
        kv, sizes = rows.view(-1, 1, HEAD_DIM), (HEAD_DIM, NOPE_DIM, ROPE_DIM)
        rocm.rocm_sparse_attn_prefill(
            q, kv, None, None, _SCALE, *sizes, queries.sinks, out, indices.flatten(), indptr
        )

    return call


def decode_indexer(query: Any, keys: Any, spans: Any, width: int, *_: Any) -> Call:
    lengths, topk_indices = spans[:, 2:3] // 4, spans.new_empty(len(spans), TOP_K)

    def call() -> None:
        logits = rocm.rocm_fp8_paged_mqa_logits_triton(
            _fp8(query.codes)[:, None],
            keys.data[:, :, None],
            query.weights,
            lengths,
            keys.block_table,
            width,
        )
        vllm_bench.compiled_op("top_k_per_row_decode")(
            logits, 1, lengths, topk_indices, len(topk_indices), logits.stride(0), 1, TOP_K
        )

    return call


def prefill_logits(query: Any, keys: Any, spans: Any, width: int, *_: Any) -> Call:
    k, ends = (_fp8(keys.codes[:width]), keys.scales[:width]), spans[:, 2] // 4
    return partial(
        rocm.rocm_fp8_mqa_logits,
        _fp8(query.codes),
        k,
        query.weights,
        ends * 0,
        ends,
    )


def wo_a(x: Any, weight: Any, groups: int, *_: Any) -> Call:
    matrix = weight.dequantize().bfloat16().unflatten(0, (groups, -1))
    heads = x.contiguous().unflatten(1, (-1, HEAD_DIM))
    layer, rope = vllm_bench.layer_with_wo_a(matrix), SimpleNamespace(cos_sin_cache=None)
    return lambda: rocm.rocm_inv_rope_einsum(
        rope, heads, None, ROPE_DIM, groups, matrix.shape[1], layer, inverse_rope=False
    ).flatten(1)


def mhc(y: Any, residual: Any, weights: Any) -> Call:
    with set_current_vllm_config(VllmConfig()):
        op = MHCFusedPostPreOp()
    return partial(
        op,
        x=y,
        residual=residual.states,
        post_layer_mix=residual.post_mix[:, :, None],
        comb_res_mix=residual.res_mix,
        fn=weights.fn,
        hc_scale=weights.scale,
        hc_base=weights.base,
        rms_eps=weights.norm_eps,
        hc_pre_eps=weights.eps,
        hc_sinkhorn_eps=weights.eps,
        hc_post_mult_value=_POST_MULT,
        sinkhorn_repeat=weights.sinkhorn_iters,
        norm_weight=weights.norm,
        norm_eps=weights.norm_eps,
    )


def aiter_linear(x: Any, weight: Any, *_: Any) -> Call:
    prepared = aiter_linear_method.prepare_in_place(detect(x.device), weight)
    return partial(aiter_linear_method.gemm, x.contiguous(), prepared, None)


def linear(x: Any, weight: Any, *_: Any) -> Call:
    x = x.contiguous()

    def call() -> None:
        codes, scales = fp8_utils.per_token_group_quant_fp8(x, GEMM_BLOCK)
        fp8_utils.w8a8_triton_block_scaled_mm(
            codes, _fp8(weight.values), scales, weight.scales, _BLOCK, x.dtype
        )

    return call


def batched_experts(received: Any, weights: Any, out: Any) -> Call | None:
    if received.scales is None:
        return None  # vLLM has no batched MXFP4 kernel for ROCm.
    (num_experts, capacity, width), intermediate_size = out.shape, weights.w2.values.shape[2]
    config = moe.FusedMoEConfig(
        num_experts=num_experts,
        experts_per_token=EXPERTS_PER_TOKEN,
        hidden_dim=width,
        intermediate_size=intermediate_size,
        num_local_experts=num_experts,
        num_logical_experts=num_experts,
        activation=MoEActivation.SILU,
        device=out.device,
        routing_method=moe.RoutingMethodType.DeepseekV4,
        moe_parallel_config=moe.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=out.dtype,
        swiglu_limit=weights.swiglu_limit,
    )
    scales = moe.fp8_w8a8_moe_quant_config(
        weights.w13.scales, weights.w2.scales, block_shape=_BLOCK
    )
    kernel = BatchedTritonExperts(config, scales, capacity // 8, 8)
    ids = received.counts.new_zeros(capacity // 8, EXPERTS_PER_TOKEN)
    spare = (
        out.new_empty(num_experts, capacity, n)
        for n in (max(width, 2 * intermediate_size), intermediate_size)
    )
    return partial(
        kernel.apply,
        out,
        _fp8(received.rows),
        _fp8(weights.w13.values),
        _fp8(weights.w2.values),
        ids.float(),
        ids,
        MoEActivation.SILU,
        num_experts,
        None,
        received.scales,
        None,
        *spare,
        ExpertTokensMetadata(received.counts, None),
        False,
    )
