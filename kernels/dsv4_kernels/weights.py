"""A weight matrix as the checkpoint stores it."""

from typing import Literal, NamedTuple

import torch

from dsv4_kernels import checks, dims, quant

WeightFormat = Literal["fp4", "fp8", "bf16"]


class Weight(NamedTuple):
    """A matrix [N, K], or a stack of them [experts, N, K]."""

    format: WeightFormat
    values: torch.Tensor
    """BF16, or uint8 that holds OCP FP8 or pairs of FP4."""
    scales: torch.Tensor | None = None
    """With FP8, a float32 for each 128 x 128 block. With FP4, a UE8M0 byte for each 32 columns."""
    max_scales: torch.Tensor | None = None
    """With FP4, each row's largest scale, taken after `clear_unused_fp4_scales_`."""

    def check_layout(self) -> None:
        checks.contiguous(weight=self.values, scales=self.scales, max_scales=self.max_scales)

    def of_expert(self, expert: torch.Tensor) -> "Weight":
        """One matrix of a stack. The index is a tensor [1], so that the host need not wait."""
        scales = None if self.scales is None else self.scales[expert][0]
        return Weight(self.format, self.values[expert][0], scales)

    def dequantize(self) -> torch.Tensor:
        """The whole matrix as float32."""
        if self.format == "bf16":
            return self.values.float()
        assert self.scales is not None
        if self.format == "fp4":
            scales = quant.decode_ue8m0(self.scales).repeat_interleave(dims.FP4_BLOCK, -1)
            return quant.decode_fp4(self.values) * scales
        scales = self.scales.repeat_interleave(dims.FP8_BLOCK, -2)
        return quant.decode_fp8(self.values) * scales.repeat_interleave(dims.FP8_BLOCK, -1)


def clear_unused_fp4_scales_(values: torch.Tensor, scales: torch.Tensor) -> None:
    """Zero the scale of each group of zeros. It may hold anything, and pass for a row's largest."""
    for packed, exponents in zip(values, scales, strict=True):
        # A group is two 64-bit words. The mask drops the sign of each nibble.
        magnitudes = packed.view(torch.int64).unflatten(-1, (-1, 2)) & 0x7777777777777777
        exponents.mul_(magnitudes.any(-1))
