"""vLLM's linear layers, which shard and load the weights, around our product."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    MergedColumnParallelLinear,
    RowParallelLinear,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.parameter import BlockQuantScaleParameter, ModelWeightParameter

from dsv4_kernels import quant
from dsv4_kernels.linear import Weight
from vllm_dsv4_rocm import aiter_ops
from vllm_dsv4_rocm.checkpoint.spec import BLOCK, ModelSpec
from vllm_dsv4_rocm.runtime import Runtime


class FixedMethod(Fp8Config):
    """A quantisation config that gives one layer a method of ours.

    It is never registered: vLLM's own V4 and V4.1 classes need the registered one.
    """

    def __init__(self, make: Any) -> None:
        super().__init__(is_checkpoint_fp8_serialized=True, weight_block_size=[BLOCK, BLOCK])
        self._make = make

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        return self._make(layer)


@register_weight_loader_v2_supported_method
class Dsv4LinearMethod(LinearMethodBase):
    """Keeps a weight as the checkpoint stores it. The options are those of the `linear` op."""

    def __init__(
        self,
        runtime: Runtime,
        fp8: bool,
        groups: int = 1,
        limit: float | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        self.fp8, self.groups, self.limit, self.dtype = fp8, groups, limit, dtype
        self.product, self.target = runtime.ops["linear"], runtime.target

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *_: Any,
        weight_loader: Any,
        **__: Any,
    ) -> None:
        shape = (sum(output_partition_sizes), input_size_per_partition)
        axes = {"output_dim": 0, "input_dim": 1, "weight_loader": weight_loader}
        values = torch.empty(shape, dtype=torch.float8_e4m3fn if self.fp8 else torch.bfloat16)
        layer.register_parameter("weight", ModelWeightParameter(data=values, **axes))
        if self.fp8:
            scales = torch.empty([size // BLOCK for size in shape], dtype=torch.float32)
            layer.register_parameter(
                "weight_scale_inv", BlockQuantScaleParameter(data=scales, **axes)
            )
            layer.weight_block_size = [BLOCK, BLOCK]

    def stored(self, layer: Any) -> Weight:
        if self.fp8:
            return Weight(layer.weight.data.view(torch.uint8), layer.weight_scale_inv.data)
        return Weight(layer.weight.data)

    def apply(self, layer: nn.Module, x: torch.Tensor, bias: None = None) -> torch.Tensor:
        return self.product(x, self.stored(layer), self.groups, self.limit, self.dtype)


@register_weight_loader_v2_supported_method
class Dsv4EinsumMethod(Dsv4LinearMethod):
    """`wo_a` from a BF16 copy, for VLLM_DSV4_ROCM_WOA_BMM=0."""

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        stored = self.stored(layer)
        wide = (
            quant.dequantize(stored.values, stored.scales).bfloat16() if self.fp8 else stored.values
        )
        if hasattr(layer, "wide"):
            layer.get_buffer("wide").copy_(wide)  # Captured graphs hold its address.
        else:
            layer.register_buffer("wide", wide, persistent=False)

    def apply(self, layer: nn.Module, x: torch.Tensor, bias: None = None) -> torch.Tensor:
        matrix = layer.get_buffer("wide").unflatten(0, (self.groups, -1))
        y = torch.einsum("tgk,gnk->tgn", x.unflatten(1, (self.groups, -1)), matrix)
        return y.flatten(1).contiguous()


@register_weight_loader_v2_supported_method
class Dsv4AiterMethod(Dsv4LinearMethod):
    def process_weights_after_loading(self, layer: nn.Module) -> None:
        self.aiter = aiter_ops.adapter("linear")
        ready = self.aiter.prepare(self.stored(layer), self.target)
        if hasattr(self, "ready"):
            self.ready.scales.copy_(ready.scales)  # Captured graphs hold its address.
        else:
            self.ready: Any = ready

    def apply(self, layer: nn.Module, x: torch.Tensor, bias: None = None) -> torch.Tensor:
        return self.aiter.product(x, self.ready, self.limit)


def method(spec: ModelSpec, runtime: Runtime, limit: float | None = None) -> Dsv4LinearMethod:
    """The method of a matrix that quantised checkpoints store as FP8."""
    fp8 = spec.format != "bf16"
    with_aiter = fp8 and runtime.choices["linear"].backend == "aiter"
    return (Dsv4AiterMethod if with_aiter else Dsv4LinearMethod)(runtime, fp8, limit=limit)


def _options(how: Dsv4LinearMethod, prefix: str, sharded: bool) -> dict[str, Any]:
    return {
        "bias": False,
        "return_bias": False,
        "quant_config": FixedMethod(lambda _: how),
        "prefix": prefix,
        "disable_tp": not sharded,
    }


def by_outputs(
    inputs: int, outputs: list[int], how: Dsv4LinearMethod, prefix: str, sharded: bool = False
) -> nn.Module:
    """One or more stacked matrices. If `sharded`, each rank holds a slice of each one's rows."""
    return MergedColumnParallelLinear(inputs, outputs, **_options(how, prefix, sharded))


def by_inputs(
    inputs: int, outputs: int, how: Dsv4LinearMethod, prefix: str, sharded: bool
) -> nn.Module:
    """A matrix whose columns are sharded. Each rank gives a partial sum."""
    options = _options(how, prefix, sharded)
    return RowParallelLinear(inputs, outputs, reduce_results=False, **options)
