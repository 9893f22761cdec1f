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
from vllm.utils.math_utils import cdiv

from dsv4_kernels.batched_experts import Inbox
from dsv4_kernels.experts import Experts
from dsv4_kernels.quant import FP8_BLOCK
from vllm_dsv4_rocm.runtime import Runtime


def _always(*_: Any) -> bool:
    return True


class _Experts(mk.FusedMoEExpertsModular):
    # These feed vLLM's own choice among kernels, in which ours take no part.
    _supports_current_device = _supports_no_act_and_mul = staticmethod(_always)
    _supports_quant_scheme = _supports_activation = staticmethod(_always)
    _supports_parallel_config = staticmethod(_always)

    def __init__(self, runtime: Runtime, bank: Callable[[], Experts], *args: Any) -> None:
        super().__init__(*args)
        self.bank, self.ops = bank, runtime.ops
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
        some = slice(None)
        if self.moe_config.moe_parallel_config.use_mori_epv1_kernels:
            # MoRI hands over its whole buffer, and the number of rows that are new.
            some = slice(self._most_received())
            row = torch.arange(len(topk_ids[some]), device=topk_ids.device)[:, None]
            topk_ids = topk_ids[some].masked_fill(row >= expert_tokens_meta.expert_num_tokens, -1)
        output[some] = self._answer(hidden_states[some], topk_weights[some], topk_ids)

    def _most_received(self) -> int | None:
        """A token arrives once at most, and the host knows every data-parallel rank's batch."""
        config = self.moe_config
        step = get_forward_context().dp_metadata if is_forward_context_available() else None
        if step is None or self.sent_rows > int(step.num_tokens_across_dp_cpu[config.dp_rank]):
            return None  # The counts are missing, or are those of another step.
        # Tensor-parallel peers each send a slice of their batch, padded to one length.
        peers = config.ep_size // config.dp_size
        batches = step.num_tokens_across_dp_cpu.tolist()
        return peers * sum(cdiv(tokens, config.sp_size) for tokens in batches)

    def _answer(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        bank = self.bank()
        return self.ops["combine"](self.ops["experts"](x, ids, bank), weights, ids, bank)

    def warm_up(self, weights: torch.Tensor, ids: torch.Tensor) -> None:
        """A rank may receive its own batch, or one from every rank."""
        for copies in (1, self.moe_config.dp_size):
            rows = ids.new_zeros(
                copies * len(ids), self.moe_config.hidden_dim, dtype=torch.bfloat16
            )
            self._answer(rows, weights.repeat(copies, 1), ids.repeat(copies, 1))


class BatchedExperts(_Experts):
    """Rows grouped by expert, as low-latency DeepEP delivers them. It also does the weighting."""

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (self.moe_config.num_local_experts, M, K)

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_ids: torch.Tensor,
        a1q_scale: torch.Tensor | None,
        expert_tokens_meta: Any,
        **_: Any,
    ) -> None:
        self._answer(
            hidden_states, a1q_scale, expert_tokens_meta.expert_num_tokens, topk_ids, output
        )

    def _answer(
        self,
        rows: torch.Tensor,
        scales: torch.Tensor | None,
        counts: torch.Tensor,
        ids: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        size, capacity, _ = rows.shape
        # The other ranks probably sent about as many picks as this one did.
        inbox = Inbox(rows, scales, counts, capacity * ids.shape[1], -(-ids.numel() // size))
        self.ops["batched_experts"](inbox, self.bank(), out)

    def warm_up(self, weights: torch.Tensor, ids: torch.Tensor) -> None:
        """An empty inbox of the real size and type."""
        size, width = self.moe_config.num_local_experts, self.moe_config.hidden_dim
        capacity = self.max_num_tokens * self.num_dispatchers
        rows = out = ids.new_empty(size, capacity, width, dtype=torch.bfloat16)
        scales = None
        if self.quant_dtype is not None:
            rows = torch.empty_like(out, dtype=self.quant_dtype)
            # DeepEP transposes the scales in memory.
            scales = weights.new_empty(size, width // FP8_BLOCK, capacity).mT
        self._answer(rows, scales, ids.new_zeros(size, dtype=torch.int32), ids, out)
