"""The mixture of experts: a gate, routed experts and a shared one."""

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import (
    get_tensor_model_parallel_rank,
    tensor_model_parallel_all_gather,
    tensor_model_parallel_all_reduce,
)
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

from vllm_dsv4_rocm import compat
from vllm_dsv4_rocm.checkpoint.spec import BLOCK, ModelSpec
from vllm_dsv4_rocm.layers import linear
from vllm_dsv4_rocm.layers.routed_experts import Dsv4ExpertsMethod, experts_method
from vllm_dsv4_rocm.layers.router import GateLayer, Router
from vllm_dsv4_rocm.runtime import Runtime


def _whole_blocks(inner: int, ranks: int) -> int:
    """Round a width up so that no rank gets part of an FP8 block. The loader adds zeros."""
    return -(-inner // (BLOCK * ranks)) * BLOCK * ranks


class SharedExpert(nn.Module):
    """With more than one rank, each gives a partial sum."""

    def __init__(self, spec: ModelSpec, runtime: Runtime, ranks: int, prefix: str) -> None:
        super().__init__()
        self.inner = _whole_blocks(spec.inner * spec.shared_experts, ranks)
        gated = linear.method(spec, runtime, limit=spec.swiglu_limit)
        self.gate_up_proj = linear.by_outputs(
            spec.width, [self.inner, self.inner], gated, f"{prefix}.gate_up_proj", ranks > 1
        )
        self.down_proj = linear.by_inputs(
            self.inner, spec.width, linear.method(spec, runtime), f"{prefix}.down_proj", ranks > 1
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.gate_up_proj(x))


class MoE(nn.Module):
    def __init__(
        self, config: VllmConfig, spec: ModelSpec, runtime: Runtime, hashed: bool, prefix: str
    ) -> None:
        super().__init__()
        parallel = config.parallel_config
        self.ops, self.streams = runtime.ops, runtime.streams
        self.ranks = parallel.tensor_parallel_size
        self.splits_tokens = parallel.use_sequence_parallel_moe
        slices = 1 if parallel.enable_expert_parallel else self.ranks * parallel.data_parallel_size
        self.inner = _whole_blocks(spec.inner, slices)

        self.gate = GateLayer(spec, runtime, hashed)
        self.shared_experts = None
        if spec.shared_experts:
            ranks = 1 if self.splits_tokens else self.ranks
            self.shared_experts = SharedExpert(spec, runtime, ranks, f"{prefix}.shared_experts")
        self.experts = FusedMoEFactory(
            num_experts=spec.experts,
            top_k=spec.picks,
            hidden_size=spec.width,
            intermediate_size=self.inner,
            swiglu_limit=spec.swiglu_limit,
            router=Router(self.gate),
            shared_experts=self.shared_experts,
            is_sequence_parallel=self.splits_tokens,
            quant_config=linear.FixedMethod(
                lambda layer: experts_method(spec, runtime, layer.moe_config)
            ),
            prefix=f"{prefix}.experts",
        )
        compat.keep_shared_expert_on_main_stream(self.experts)

    @property
    def dispatches(self) -> bool:
        """Whether the step runs through vLLM's modular MoE, as AITER's experts always do."""
        method = self.experts.routed_experts.quant_method
        return method.dispatches if isinstance(method, Dsv4ExpertsMethod) else True

    def warm_up(
        self, x: torch.Tensor, token_ids: torch.Tensor, padding: torch.Tensor | None
    ) -> None:
        """Launch what `forward` would for this batch, with no communication."""
        if not self.dispatches:
            self.on_this_rank(x, token_ids, padding)
            return
        if self.shared_experts is not None:
            self.shared_experts(x)
        routed = self.experts.routed_experts
        if isinstance(method := routed.quant_method, Dsv4ExpertsMethod):
            experts, id_dtype = method.local_experts(routed), method.id_dtype
        else:
            experts, id_dtype = method.moe_kernel.fused_experts, method.topk_indices_dtype
        experts.warm_up(*self.gate(x, token_ids, padding, id_dtype or torch.int32))

    def on_this_rank(
        self, x: torch.Tensor, token_ids: torch.Tensor | None, padding: torch.Tensor | None
    ) -> torch.Tensor:
        """This rank's share of the sum, with no communication."""
        routed, shared = self.experts.routed_experts, None
        bank = routed.quant_method.bank(routed)
        with self.streams.fork(len(x)) as fork:
            if self.shared_experts is not None:
                with fork.side(0):
                    shared = self.shared_experts(x)
            weights, ids = self.experts.router.route(x, token_ids, padding)
            answers = self.ops["experts"](x, ids, bank)
        return self.ops["combine"](answers, weights, ids, bank, shared)

    def _own_rows(self, rows: torch.Tensor | None, fill: bool = False) -> torch.Tensor | None:
        if rows is None:
            return None
        each = -(-len(rows) // self.ranks)
        mine = rows[get_tensor_model_parallel_rank() * each :][:each]
        return torch.cat((mine, rows.new_full((each - len(mine), *rows.shape[1:]), fill)))

    def _dispatched(
        self, x: torch.Tensor | None, token_ids: torch.Tensor | None, padding: torch.Tensor | None
    ) -> torch.Tensor:
        self.experts.router.padding = padding
        return self.experts(hidden_states=x, router_logits=x, input_ids=token_ids)

    def forward(self, x: torch.Tensor, token_ids: torch.Tensor | None) -> torch.Tensor:
        padding = get_moe_padding_mask(len(x))
        if not self.dispatches:
            y = self.on_this_rank(x, token_ids, padding)
            return y if self.ranks == 1 else tensor_model_parallel_all_reduce(y)
        if not self.splits_tokens:
            return self._dispatched(x, token_ids, padding).contiguous()
        # Tensor-parallel peers hold the same tokens, so each dispatches only a slice.
        y = self._dispatched(
            self._own_rows(x), self._own_rows(token_ids), self._own_rows(padding, fill=True)
        )
        return tensor_model_parallel_all_gather(y.contiguous(), 0)[: len(x)]
