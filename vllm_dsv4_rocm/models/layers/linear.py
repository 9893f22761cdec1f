"""vLLM's linear layers, which shard and load the weights, around our GEMM."""

import functools
from collections.abc import Callable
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
from vllm.model_executor.utils import refill_derived

from dsv4_kernels.dims import GEMM_BLOCK
from dsv4_kernels.ops.linear import Projection, fuses, fuses_input_norm
from dsv4_kernels.weights import Weight, WeightFormat, are_even_fp8_scales
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.runtime.state import Runtime


class FixedMethod(Fp8Config):
    """A quantization config that gives one layer a method of ours.

    It is never registered: vLLM's own V4 and V4.1 classes need the registered one.
    """

    def __init__(self, make: Callable[[Any], Any]) -> None:
        super().__init__(is_checkpoint_fp8_serialized=True, weight_block_size=[GEMM_BLOCK] * 2)
        self._make = make

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        return self._make(layer)


@register_weight_loader_v2_supported_method
class Dsv4LinearMethod(LinearMethodBase):
    """Keeps a weight as the checkpoint stores it.

    The keywords are those of the `linear` op, but `fp8_activations` applies only to large GEMMs.
    """

    supports_pre_processed_weights = True
    has_even_scales = True

    def __init__(
        self,
        runtime: Runtime,
        format: WeightFormat,
        *,
        scale_block: int = GEMM_BLOCK,
        groups: int = 1,
        swiglu_limit: float | None = None,
        out_dtype: torch.dtype = torch.bfloat16,
        fp8_activations: bool = False,
    ) -> None:
        self.ops, self.gpu, self.format = runtime.ops, runtime.gpu, format
        self.runtime, self.device, self.scale_block = runtime, runtime.device, scale_block
        self.groups, self.swiglu_limit, self.out_dtype = groups, swiglu_limit, out_dtype
        self.fp8_activations = fp8_activations and format == "fp8"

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
        dtype = torch.float8_e4m3fn if self.format == "fp8" else torch.bfloat16
        values = torch.empty(shape, dtype=dtype)
        layer.register_parameter("weight", ModelWeightParameter(data=values, **axes))
        if self.format == "fp8":
            scales = torch.empty([size // self.scale_block for size in shape], dtype=torch.float32)
            layer.register_parameter(
                "weight_scale_inv", BlockQuantScaleParameter(data=scales, **axes)
            )
            layer.weight_block_size = [self.scale_block] * 2

    def weight(self, layer: Any) -> Weight:
        if self.format == "fp8":
            return Weight("fp8", layer.weight.view(torch.uint8), layer.weight_scale_inv)
        return Weight("bf16", layer.weight)

    def _gains_from_fp8(self, layer: Any) -> bool:
        (n, k), thresholds = layer.weight.shape, self.gpu.tiles.thresholds
        is_large = n >= thresholds.min_fp8_outputs and k >= thresholds.min_fp8_inputs
        return self.fp8_activations and is_large

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._gains_from_fp8(layer) and not layer.weight.is_meta:
            self.has_even_scales = are_even_fp8_scales(layer.weight_scale_inv.data)

    def apply(self, layer: nn.Module, x: torch.Tensor, bias: None = None) -> torch.Tensor:
        weight, thresholds = self.weight(layer), self.gpu.tiles.thresholds
        is_long = x.shape[0] > thresholds.max_tokens_in_bf16
        in_fp8 = is_long and self.has_even_scales and self._gains_from_fp8(layer)
        return self.ops.linear(x, weight, self.groups, self.swiglu_limit, self.out_dtype, in_fp8)


@register_weight_loader_v2_supported_method
class Dsv4EinsumMethod(Dsv4LinearMethod):
    """`wo_a` from a BF16 copy, for VLLM_DSV4_ROCM_WOA_BMM=0."""

    matrix: torch.Tensor

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        if self.format == "fp8":
            matrix = self.weight(layer).dequantize().to(self.device, torch.bfloat16)
            refill_derived(self, "matrix", matrix)

    def apply(self, layer: nn.Module, x: torch.Tensor, bias: None = None) -> torch.Tensor:
        matrix = self.matrix if self.format == "fp8" else self.weight(layer).values
        matrix = matrix.unflatten(0, (self.groups, -1))
        y = torch.einsum("tgk,gnk->tgn", x.unflatten(1, (self.groups, -1)), matrix)
        return y.flatten(1).contiguous()


@register_weight_loader_v2_supported_method
class AiterLinearMethod(Dsv4LinearMethod):
    """The same parameters, multiplied by AITER at the sizes that are its own."""

    scales: torch.Tensor

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        from vllm_dsv4_rocm.backends.aiter import linear as aiter_linear

        super().process_weights_after_loading(layer)
        prepared = aiter_linear.prepare_in_place(self.gpu, self.weight(layer))
        refill_derived(self, "scales", prepared.scales.to(self.device, copy=True))
        self.aiter, self.dtype = aiter_linear, prepared.values.dtype

    def apply(self, layer: Any, x: torch.Tensor, bias: None = None) -> torch.Tensor:
        if self.runtime.backend("linear", len(x)) != "aiter":
            return super().apply(layer, x)
        # Offloading and reloading give the parameter other storage, so no view of it is kept.
        weight = self.aiter.PreparedWeight(layer.weight.data.view(self.dtype), self.scales)
        return self.aiter.gemm(x, weight, self.swiglu_limit)


def method(
    spec: ModelSpec, runtime: Runtime, swiglu_limit: float | None = None
) -> Dsv4LinearMethod:
    """The method of a matrix that quantized checkpoints store as FP8, but for `wo_a`."""
    uses_aiter = spec.dense_format == "fp8" and runtime.is_aiters("linear")
    method_class = AiterLinearMethod if uses_aiter else Dsv4LinearMethod
    return method_class(
        runtime,
        spec.dense_format,
        scale_block=spec.scale_block,
        swiglu_limit=swiglu_limit,
        fp8_activations=runtime.fp8_activations,
    )


Linear = nn.Module | Projection
"""One of our linear layers with one group, or a bare weight."""
Output = Callable[[], torch.Tensor]
"""Gives a projection's result. If no fused launch has made it, it runs now, on this stream."""


def projection(linear: Linear) -> Projection:
    """For one of our own ops. AITER rearranges its weights, so ask `Runtime.fuses` first."""
    if isinstance(linear, Projection):
        return linear
    quant_method: Any = linear.quant_method
    return Projection(
        quant_method.weight(linear), quant_method.swiglu_limit, quant_method.out_dtype
    )


def multiply(linear: Any, x: torch.Tensor) -> torch.Tensor:
    """The same as calling one of our linear layers, which have no bias and no collective.

    A layer that the host paces cannot spare the time that vLLM's `forward` takes to find that out.
    """
    return linear.quant_method.apply(linear, x)


def finished(results: tuple[torch.Tensor, ...]) -> list[Output]:
    return [functools.partial(results.__getitem__, index) for index in range(len(results))]


class FusedLinear:
    """Runs several projections of one input: in one launch if the batch is short, or else apart."""

    def __init__(self, runtime: Runtime) -> None:
        self.ops, self._runtime = runtime.ops, runtime

    def _fuses(self, x: torch.Tensor) -> bool:
        num_tokens = x.shape[0]
        return self._runtime.fuses(num_tokens, "linear") and fuses(self._runtime.gpu, num_tokens)

    def _alone(self, x: torch.Tensor, linear: Linear) -> torch.Tensor:
        if isinstance(linear, Projection):
            return self.ops.linear(x, linear.weight, 1, linear.swiglu_limit, linear.out_dtype)
        return multiply(linear, x)

    def project(self, x: torch.Tensor, *linears: Linear) -> list[Output]:
        """One for each of `linears`. Call each once, and keep it until its stream has joined."""
        if self._fuses(x):
            return finished(self.ops.linears(x, tuple(map(projection, linears))))
        return [functools.partial(self._alone, x, linear) for linear in linears]

    def norms_results(self, x: torch.Tensor) -> bool:
        """Whether a norm between two projections belongs with the first. If not, the second."""
        return self._fuses(x) and not fuses_input_norm(self._runtime.gpu, len(x))

    def project_and_norm(
        self,
        x: torch.Tensor,
        norms: tuple[torch.Tensor, torch.Tensor],
        eps: float,
        *linears: Linear,
    ) -> list[Output]:
        """`project`, with the first result as two normalised parts. Ask `norms_results` first."""
        return finished(self.ops.linears_and_norm(x, norms, eps, tuple(map(projection, linears))))

    def norm_and_project(
        self,
        x: torch.Tensor,
        norms: tuple[torch.Tensor, torch.Tensor],
        eps: float,
        *linears: Linear,
    ) -> tuple[list[Output], torch.Tensor]:
        """Normalise x's two parts. `project` the first, and give the second as it is."""
        if self._fuses(x):
            projections = tuple(map(projection, linears))
            results, second = self.ops.normed_linears(x, norms, eps, projections)
            return finished(results), second
        first, second = self.ops.rms_norm(x, norms, eps)
        return self.project(first, *linears), second


def _options(quant_method: Dsv4LinearMethod, prefix: str, disable_tp: bool) -> dict[str, Any]:
    return {
        "bias": False,
        "return_bias": False,
        "quant_config": FixedMethod(lambda _: quant_method),
        "prefix": prefix,
        "disable_tp": disable_tp,
    }


def column_parallel(
    input_size: int,
    output_sizes: list[int],
    quant_method: Dsv4LinearMethod,
    prefix: str,
    disable_tp: bool = False,
) -> nn.Module:
    """One or more stacked matrices. Each rank holds a slice of each one's outputs."""
    options = _options(quant_method, prefix, disable_tp)
    return MergedColumnParallelLinear(input_size, output_sizes, **options)


def replicated(
    input_size: int, output_sizes: list[int], quant_method: Dsv4LinearMethod, prefix: str
) -> nn.Module:
    """One or more stacked matrices, whole on every rank."""
    return column_parallel(input_size, output_sizes, quant_method, prefix, disable_tp=True)


def row_parallel(
    input_size: int,
    output_size: int,
    quant_method: Dsv4LinearMethod,
    prefix: str,
    disable_tp: bool = False,
) -> nn.Module:
    """Each rank holds a slice of the inputs, and gives a partial sum."""
    options = _options(quant_method, prefix, disable_tp)
    return RowParallelLinear(input_size, output_size, reduce_results=False, **options)
