"""A weight matrix as the checkpoint stores it."""

from typing import Literal, NamedTuple

import torch

from dsv4_kernels import checks, dims, quant

WeightFormat = Literal["fp4", "fp8", "bf16"]

MAX_EVEN_SPAN = 10
"""How many powers of two a row's scales may span, if its GEMM is to run in FP8.

Past that, FP4 that is copied to FP8 loses its smallest groups. And an input that is too small to
survive its token's one FP8 scale may meet weights so large that it counts.
"""


class Weight(NamedTuple):
    """A matrix [N, K], or a stack of them [experts, N, K]."""

    format: WeightFormat
    values: torch.Tensor
    """BF16, or uint8 that holds OCP FP8 or pairs of FP4."""
    scales: torch.Tensor | None = None
    """With FP4, a UE8M0 byte for each 32 columns. With FP8, a float32 for each square block,
    which in blocks under 128 is a power of two."""
    max_scales: torch.Tensor | None = None
    """With FP4, each row's largest scale, from `fp4_scale_range`."""

    @property
    def scale_block(self) -> int:
        """The side of an FP8 weight's blocks. Kernels step through a BF16 one in the largest."""
        if self.format != "fp8" or self.scales is None:
            return dims.GEMM_BLOCK
        return self.values.shape[-1] // self.scales.shape[-1]

    def require_whole_scale_blocks(self, user: str) -> None:
        """For the kernels that keep one scale for a whole step of a GEMM."""
        if self.scale_block != dims.GEMM_BLOCK:
            raise ValueError(f"{user} need scale blocks of 128, not {self.scale_block}")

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
        scales = self.scales.repeat_interleave(self.scale_block, -2)
        return quant.decode_fp8(self.values) * scales.repeat_interleave(self.scale_block, -1)


def fp4_scale_range(
    values: torch.Tensor, scales: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's smallest and largest scale. A group of zeros may carry any, so it has no say."""
    smallest, largest = [], []
    for packed, exponents in zip(values, scales, strict=True):
        # A group is two 64-bit words. The mask drops the sign of each nibble.
        magnitudes = packed.view(torch.int64).unflatten(-1, (-1, 2)) & 0x7777777777777777
        is_used = magnitudes.any(-1)
        largest.append((exponents * is_used).amax(-1))
        smallest.append(torch.where(is_used, exponents, largest[-1][..., None]).amin(-1))
    return torch.stack(smallest), torch.stack(largest)


def are_even_fp4_scales(smallest: torch.Tensor, largest: torch.Tensor) -> bool:
    """Whether no row's scales span more than `MAX_EVEN_SPAN`."""
    return bool((largest - smallest).max() <= MAX_EVEN_SPAN)


def are_even_fp8_scales(scales: torch.Tensor) -> bool:
    """The same for block scales. Those of padding are zero."""
    sizes = scales.abs()
    return bool(((sizes * 2**MAX_EVEN_SPAN >= sizes.amax(-1, keepdim=True)) | (sizes == 0)).all())
