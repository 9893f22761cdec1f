"""The routed experts' weights, kept as the checkpoint stores them, in vLLM's MoE layer."""

import functools
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.utils import set_weight_attrs
from vllm.platforms import current_platform

from dsv4_kernels.experts import Experts
from dsv4_kernels.linear import Weight
from dsv4_kernels.quant import FP4_BLOCK, fp4_peaks
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint.spec import BLOCK, ModelSpec
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.expert_parallel.experts import BatchedExperts, StandardExperts
from vllm_dsv4_rocm.layers.parameters import parameter
from vllm_dsv4_rocm.runtime import Runtime

SCALE_NAMES = {"fp4": "weight_scale", "fp8": "weight_scale_inv"}


def experts_method(spec: ModelSpec, runtime: Runtime, moe_config: Any) -> FusedMoEMethodBase:
    if runtime.choices["moe"].backend != "aiter":
        return Dsv4ExpertsMethod(spec, runtime, moe_config)
    from vllm_dsv4_rocm.aiter_ops import experts as aiter_experts

    if isinstance(found := aiter_experts.method(spec, moe_config), str):
        flag = settings.variable("moe")
        raise SetupError(f"AITER's experts cannot serve this layer: {found}. Set {flag}=triton.")
    return found


class Dsv4ExpertsMethod(FusedMoEMethodBase):
    def __init__(self, spec: ModelSpec, runtime: Runtime, moe_config: Any) -> None:
        super().__init__(moe_config)
        self.spec, self.runtime = spec, runtime

    @property
    def dispatches(self) -> bool:
        """Whether tokens travel between ranks to reach their experts."""
        parallel = self.moe.moe_parallel_config
        return parallel.dp_size > 1 or parallel.use_all2all_kernels

    @property
    def id_dtype(self) -> torch.dtype:
        """The type of expert ids that the transport will ask for, known before it exists."""
        is_wide = self.moe.use_deepep_ht_kernels or self.moe.use_batched_activation_format
        return self.topk_indices_dtype or (torch.int64 if is_wide else torch.int32)

    def create_weights(
        self,
        layer: nn.Module,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        weight_loader: Any,
        **_: Any,
    ) -> None:
        def add(name: str, rows: int, columns: int, dtype: torch.dtype) -> None:
            values = parameter(num_experts, rows, columns, dtype=dtype)
            set_weight_attrs(values, {"weight_loader": weight_loader, "quant_method": "block"})
            layer.register_parameter(name, values)

        inner, kind = intermediate_size_per_partition, self.spec.format
        for name, rows, columns in (("w13", 2 * inner, hidden_size), ("w2", hidden_size, inner)):
            if kind == "fp4":
                add(f"{name}_weight", rows, columns // 2, torch.uint8)
                add(f"{name}_{SCALE_NAMES[kind]}", rows, columns // FP4_BLOCK, torch.uint8)
                peaks = torch.zeros(num_experts, rows, dtype=torch.uint8)
                layer.register_buffer(f"{name}_peaks", peaks, persistent=False)
            elif kind == "fp8":
                add(f"{name}_weight", rows, columns, torch.float8_e4m3fn)
                add(f"{name}_{SCALE_NAMES[kind]}", rows // BLOCK, columns // BLOCK, torch.float32)
            else:
                add(f"{name}_weight", rows, columns, torch.bfloat16)

    def bank(self, layer: nn.Module) -> Experts:
        def stored(name: str) -> Weight:
            values = getattr(layer, f"{name}_weight").data
            if self.spec.format == "bf16":
                return Weight(values)
            scales = getattr(layer, f"{name}_{SCALE_NAMES[self.spec.format]}").data
            return Weight(values.view(torch.uint8), scales, getattr(layer, f"{name}_peaks", None))

        # As in vLLM's linear placement, the first ranks take one expert more.
        rank, ranks = self.moe.ep_rank, self.moe.ep_size
        each, spare = divmod(self.spec.experts, ranks)
        first = rank * each + min(rank, spare)
        return Experts(stored("w13"), stored("w2"), self.spec.swiglu_limit, first, ranks)

    def get_fused_moe_quant_config(self, layer: nn.Module) -> FusedMoEQuantConfig:
        """The form in which rows travel: BF16, or as in vLLM, FP8 to low-latency FP8 experts."""
        if self.spec.format == "fp8" and self.moe.use_deepep_ll_kernels:
            return FusedMoEQuantConfig.make(
                current_platform.fp8_dtype(), block_shape=[BLOCK, BLOCK]
            )
        return FusedMoEQuantConfig.make()

    def local_experts(self, layer: nn.Module) -> StandardExperts | BatchedExperts:
        """The step between dispatch and combine."""
        wire = self.get_fused_moe_quant_config(layer)
        common = (self.runtime, functools.partial(self.bank, layer), self.moe, wire)
        if self.moe.use_batched_activation_format:
            return BatchedExperts(*common, self.moe.max_num_tokens, self.moe.ep_size)
        return StandardExperts(*common)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.spec.format == "fp4":
            for values, scales, peaks in self.bank(layer)[:2]:
                assert scales is not None and peaks is not None
                peaks.copy_(fp4_peaks(values, scales))
        if not self.dispatches or self.supports_internal_mk:
            return
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        transport = all2all_utils.maybe_make_prepare_finalize(
            self.moe, self.moe_quant_config, allow_new_interface=True
        )
        self.moe_kernel = FusedMoEKernel(transport, self.local_experts(layer))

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
        return self.moe_kernel.apply(
            x, layer.w13_weight, layer.w2_weight, topk_weights, topk_ids, layer.activation,
            layer.global_num_experts, layer.expert_map, False, shared_experts, shared_experts_input,
        )  # fmt: skip
