"""The routed experts' weights, kept as the checkpoint stores them, in vLLM's MoE layer."""

import copy
import functools
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.utils import refill_derived, set_weight_attrs
from vllm.platforms import current_platform

from dsv4_kernels.dims import FP4_BLOCK, GEMM_BLOCK
from dsv4_kernels.ops.experts import ExpertWeights
from dsv4_kernels.weights import Weight, are_even_fp4_scales, are_even_fp8_scales, fp4_scale_range
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.models.layers.modular_experts import BatchedExperts, StandardExperts
from vllm_dsv4_rocm.models.layers.parameters import parameter
from vllm_dsv4_rocm.runtime.state import Runtime

SCALE_NAMES = {"fp4": "weight_scale", "fp8": "weight_scale_inv"}


def experts_method(spec: ModelSpec, runtime: Runtime, moe_config: Any) -> FusedMoEMethodBase:
    if not runtime.is_aiters("moe"):
        return Dsv4ExpertsMethod(spec, runtime, moe_config)
    from vllm_dsv4_rocm.models.layers.aiter import experts as aiter_experts

    try:
        return aiter_experts.method(spec, moe_config)
    except aiter_experts.UnsupportedLayer as why:
        flag = settings.variable("moe")
        raise SetupError(
            f"AITER's experts cannot serve this layer: {why}. Set {flag}=triton."
        ) from why


class Dsv4ExpertsMethod(FusedMoEMethodBase):
    supports_pre_processed_weights = supports_eplb = True
    has_even_scales = True

    def __init__(self, spec: ModelSpec, runtime: Runtime, moe_config: Any) -> None:
        super().__init__(moe_config)
        self.spec, self.runtime = spec, runtime
        self.dispatch_slots: int = moe_config.num_local_experts
        """How many experts a rank has, as the transport is told.

        A process can make only one low-latency buffer, which is laid out for one number of experts.
        A layer with fewer leaves each rank's last slots empty.
        """

    @property
    def dispatches(self) -> bool:
        """Whether tokens travel between ranks to reach their experts."""
        parallel = self.moe.moe_parallel_config
        return parallel.dp_size > 1 or parallel.use_all2all_kernels

    @property
    def _empty_slots(self) -> int:
        return self.dispatch_slots - self.moe.num_local_experts

    @property
    def id_dtype(self) -> torch.dtype:
        """The type of expert ids that the transport will ask for, known before it exists."""
        wants_int64 = self.moe.use_deepep_ht_kernels or self.moe.use_batched_activation_format
        return self.topk_indices_dtype or (torch.int64 if wants_int64 else torch.int32)

    def create_weights(
        self,
        layer: nn.Module,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        weight_loader: Any,
        **_: Any,
    ) -> None:
        def add(name: str, n: int, k: int, dtype: torch.dtype) -> None:
            values = parameter(num_experts, n, k, dtype=dtype)
            set_weight_attrs(values, {"weight_loader": weight_loader, "quant_method": "block"})
            layer.register_parameter(name, values)

        size, format = intermediate_size_per_partition, self.spec.expert_format
        for name, n, k in (("w13", 2 * size, hidden_size), ("w2", hidden_size, size)):
            if format == "fp4":
                add(f"{name}_weight", n, k // 2, torch.uint8)
                add(f"{name}_{SCALE_NAMES[format]}", n, k // FP4_BLOCK, torch.uint8)
                # No buffer, which vLLM's layerwise reload would wait for and then throw away.
                setattr(layer, f"{name}_max_scales", torch.zeros(num_experts, n, dtype=torch.uint8))
            elif format == "fp8":
                add(f"{name}_weight", n, k, torch.float8_e4m3fn)
                block = self.spec.scale_block
                add(f"{name}_{SCALE_NAMES[format]}", n // block, k // block, torch.float32)
            else:
                add(f"{name}_weight", n, k, torch.bfloat16)

    def _weight(self, layer: nn.Module, name: str) -> Weight:
        format, values = self.spec.expert_format, getattr(layer, f"{name}_weight")
        if format == "bf16":
            return Weight(format, values)
        scales = getattr(layer, f"{name}_{SCALE_NAMES[format]}")
        max_scales = getattr(layer, f"{name}_max_scales") if format == "fp4" else None
        return Weight(format, values.view(torch.uint8), scales, max_scales)

    def derived_tensors(self, layer: nn.Module) -> list[torch.Tensor]:
        """Those that have a row for each expert, and are no parameters."""
        found = (self._weight(layer, name).max_scales for name in ("w13", "w2"))
        return [each for each in found if each is not None]

    def expert_weights(self, layer: nn.Module) -> ExpertWeights:
        # As in vLLM's linear placement, the first ranks take one expert more.
        rank, ep_size = self.moe.ep_rank, self.moe.ep_size
        per_rank, remainder = divmod(self.moe.num_experts, ep_size)
        return ExpertWeights(
            self._weight(layer, "w13"),
            self._weight(layer, "w2"),
            self.spec.swiglu_limit,
            first_expert=rank * per_rank + min(rank, remainder),
            ep_size=ep_size,
            has_even_scales=self.has_even_scales,
        )

    def get_fused_moe_quant_config(self, layer: nn.Module) -> FusedMoEQuantConfig:
        """The form in which rows travel: BF16, or as in vLLM, FP8 to low-latency FP8 experts."""
        if self.spec.expert_format == "fp8" and self.moe.use_deepep_ll_kernels:
            block_shape = [GEMM_BLOCK, GEMM_BLOCK]
            return FusedMoEQuantConfig.make(current_platform.fp8_dtype(), block_shape=block_shape)
        return FusedMoEQuantConfig.make()

    def modular_experts(self, layer: nn.Module) -> StandardExperts | BatchedExperts:
        """The step between dispatch and combine."""
        weights = functools.partial(self.expert_weights, layer)
        common = (self.runtime, weights, self.moe, self.get_fused_moe_quant_config(layer))
        if self.moe.use_batched_activation_format:
            sizes = self.moe.max_num_tokens, self.moe.ep_size
            return BatchedExperts(*common, *sizes, num_slots=self.dispatch_slots)
        return StandardExperts(*common)

    def _read_scales(self, layer: nn.Module, name: str) -> bool:
        """Note the largest of each FP4 row, and say whether they are even."""
        format, values, scales, _ = self._weight(layer, name)
        if scales is None or scales.is_meta:
            return True
        if format == "fp8":
            return are_even_fp8_scales(scales)
        smallest, largest = fp4_scale_range(values, scales)
        refill_derived(layer, f"{name}_max_scales", largest.to(self.runtime.device))
        return are_even_fp4_scales(smallest, largest)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.has_even_scales = self._read_scales(layer, "w13") & self._read_scales(layer, "w2")
        if not self.dispatches or self.supports_internal_mk:
            return
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        as_dispatched = copy.copy(self.moe)
        as_dispatched.num_experts += self._empty_slots * self.moe.ep_size
        transport = all2all_utils.maybe_make_prepare_finalize(
            as_dispatched, self.moe_quant_config, allow_new_interface=True
        )
        self.moe_kernel = FusedMoEKernel(transport, self.modular_experts(layer))

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        self.moe_kernel.fused_experts.sent_rows = len(x)
        if self._empty_slots:
            ranks = topk_ids.clamp(min=0) // self.moe.num_local_experts
            topk_ids = topk_ids + ranks * self._empty_slots
        return self.moe_kernel.apply(
            hidden_states=x,
            w1=layer.w13_weight,
            w2=layer.w2_weight,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts + self._empty_slots * self.moe.ep_size,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=False,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )
