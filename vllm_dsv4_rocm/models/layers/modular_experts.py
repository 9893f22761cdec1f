"""Our expert kernels as the middle step of vLLM's modular MoE, in both activation formats."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)
from vllm.utils.math_utils import round_up

from dsv4_kernels.dims import GEMM_BLOCK, cdiv
from dsv4_kernels.ops.batched_experts import ReceiveBuffer
from dsv4_kernels.ops.experts import ExpertWeights, gains_from_fp8, max_expert_tokens
from vllm_dsv4_rocm.runtime.state import Runtime


def run_experts(
    runtime: Runtime, x: torch.Tensor, topk_ids: torch.Tensor, weights: ExpertWeights
) -> torch.Tensor:
    """The `experts` op, with FP8 activations where they are wanted and pay."""
    may_round = runtime.uses_fp8(x.shape[0]) and weights.has_even_scales
    in_fp8 = may_round and gains_from_fp8(runtime.gpu, weights, topk_ids.numel())
    return runtime.ops.experts(x, topk_ids, weights, in_fp8)


def _always(*_: Any) -> bool:
    return True


class _Experts(mk.FusedMoEExpertsModular):
    # These feed vLLM's own choice among kernels, in which ours take no part.
    _supports_current_device = _supports_no_act_and_mul = staticmethod(_always)
    _supports_quant_scheme = _supports_activation = staticmethod(_always)
    _supports_parallel_config = staticmethod(_always)

    def __init__(
        self, runtime: Runtime, get_weights: Callable[[], ExpertWeights], *args: Any
    ) -> None:
        super().__init__(*args)
        self.runtime, self.ops, self.get_weights = runtime, runtime.ops, get_weights
        self.sent_rows = 0
        """How many rows this rank dispatches in this step."""


class StandardExperts(_Experts):
    """Rows with global ids, as high-throughput DeepEP, all-gather and MoRI deliver them."""

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.PaddedStandard

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        expert_tokens_meta: Any,
        **_: Any,
    ) -> None:
        rows = slice(None)
        if self.moe_config.moe_parallel_config.use_mori_epv1_kernels:
            # MoRI hands over its whole buffer, and the number of rows that are new.
            rows = slice(self._max_received())
            row = torch.arange(len(topk_ids[rows]), device=topk_ids.device)[:, None]
            topk_ids = topk_ids[rows].masked_fill(row >= expert_tokens_meta.expert_num_tokens, -1)
        self._compute(hidden_states[rows], topk_weights[rows], topk_ids, output)

    def _max_received(self) -> int | None:
        """A token arrives once at most, and the host knows every data-parallel rank's batch."""
        config = self.moe_config
        step = get_forward_context().dp_metadata if is_forward_context_available() else None
        if step is None or self.sent_rows > int(step.num_tokens_across_dp_cpu[config.dp_rank]):
            return None  # The counts are missing, or are those of another step.
        # Tensor-parallel peers each send a shard of their batch, padded to one length.
        peers = config.ep_size // config.dp_size
        batches = step.num_tokens_across_dp_cpu.tolist()
        return peers * sum(cdiv(num_tokens, config.sp_size) for num_tokens in batches)

    def _weights(self, top_k: int) -> ExpertWeights:
        weights = self.get_weights()
        if not self.moe_config.moe_parallel_config.use_deepep_ht_kernels:
            return weights
        # Only tokens that chose one of our experts arrive, so more of their choices are ours.
        arriving = 1 - (1 - 1 / weights.ep_size) ** top_k
        return weights._replace(ep_size=max(1, round(weights.ep_size * arriving)))

    def _compute(
        self, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, out: torch.Tensor
    ) -> None:
        """In equal chunks, so that scratch does not grow with the number of ranks that send."""
        num_tokens, top_k = topk_ids.shape
        weights = self._weights(top_k)
        num_chunks = max(1, cdiv(num_tokens, max_expert_tokens(weights, top_k)))
        # Triton would compile another binary for a chunk that is not aligned.
        size = round_up(max(1, cdiv(num_tokens, num_chunks)), 16)
        for start in range(0, num_tokens, size):
            chunk = slice(start, min(start + size, num_tokens))
            outputs = run_experts(self.runtime, x[chunk], topk_ids[chunk], weights)
            out[chunk] = self.ops.combine(outputs, topk_weights[chunk], topk_ids[chunk], weights)
            del outputs  # Before the next chunk's are allocated.

    def warm_up(self, topk_weights: torch.Tensor, topk_ids: torch.Tensor) -> None:
        """A rank may receive its own batch, one from every rank, or just a whole chunk."""
        (num_tokens, top_k), dp_size = topk_ids.shape, self.moe_config.dp_size
        topk_weights, topk_ids = topk_weights.repeat(dp_size, 1), topk_ids.repeat(dp_size, 1)
        whole_chunk = min(len(topk_ids), max_expert_tokens(self.get_weights(), top_k))
        for size in sorted({num_tokens, whole_chunk, len(topk_ids)}):
            x = topk_ids.new_zeros(size, self.moe_config.hidden_dim, dtype=torch.bfloat16)
            self._compute(x, topk_weights[:size], topk_ids[:size], out=x)


class BatchedExperts(_Experts):
    """Rows grouped by expert, as low-latency DeepEP delivers them. It also does the weighting."""

    def __init__(self, *args: Any, num_slots: int) -> None:
        """Of the `num_slots` groups that arrive, those after this rank's experts are empty."""
        super().__init__(*args)
        self._num_slots = num_slots

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (self._num_slots, M, K)

    def moe_problem_size(self, a1: torch.Tensor, w1: torch.Tensor, *args: Any) -> Any:
        return super().moe_problem_size(a1[: len(w1)], w1, *args)

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_ids: torch.Tensor,
        a1q_scale: torch.Tensor | None,
        expert_tokens_meta: Any,
        **_: Any,
    ) -> None:
        own, counts = slice(self.moe_config.num_local_experts), expert_tokens_meta.expert_num_tokens
        scales = None if a1q_scale is None else a1q_scale[own]
        self._compute(hidden_states[own], scales, counts[own], topk_ids, output[own])

    def _compute(
        self,
        rows: torch.Tensor,
        scales: torch.Tensor | None,
        counts: torch.Tensor,
        topk_ids: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        num_experts, capacity, _ = rows.shape
        # The other ranks probably sent about as many rows as this one did.
        expected_m = cdiv(topk_ids.numel(), num_experts)
        received = ReceiveBuffer(rows, scales, counts, capacity * topk_ids.shape[1], expected_m)
        self.ops.batched_experts(received, self.get_weights(), out)

    def warm_up(self, topk_weights: torch.Tensor, topk_ids: torch.Tensor) -> None:
        """An empty receive buffer of the real size and type."""
        num_experts, hidden_size = self.moe_config.num_local_experts, self.moe_config.hidden_dim
        capacity = self.max_num_tokens * self.num_dispatchers
        rows = out = topk_ids.new_empty(num_experts, capacity, hidden_size, dtype=torch.bfloat16)
        scales = None
        if self.quant_dtype is not None:
            rows = torch.empty_like(out, dtype=self.quant_dtype)
            # DeepEP transposes the scales in memory.
            scales = topk_weights.new_empty(num_experts, hidden_size // GEMM_BLOCK, capacity).mT
        counts = topk_ids.new_zeros(num_experts, dtype=torch.int32)
        self._compute(rows, scales, counts, topk_ids, out)
