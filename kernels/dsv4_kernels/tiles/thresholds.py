"""The sizes at which one method gives way to another."""

from dataclasses import dataclass

from dsv4_kernels import dims


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """The defaults were timed on an H100. `dsv4-rocm tune` finds those of another GPU."""

    max_tokens_by_token: int = 2
    """Up to here the experts skip their sort. At Pro's TP8 it breaks even at two tokens."""
    max_tokens_unpooled: int = 8
    """Above it, a launch of 2 us shares out the pooling of C128 rows, which takes 22 us a row."""
    max_tokens_joined: int = 128
    """Up to here a serial step joins its cache writes, and its sum with the shared expert."""
    max_tokens_in_bf16: int = 1024
    """Shorter steps are graphs, or wait for the host, which FP8's extra launches only slow."""
    min_fp8_outputs: int = 1536
    min_fp8_inputs: int = 1024
    """For a smaller linear, rounding to FP8 costs as much as the GEMM saves."""
    min_fp8_rows: int = 65
    """With fewer rows for each expert, the weights' bytes set the time, whatever the arithmetic."""
    min_rows_to_convert: int = 384
    """Converting Flash's FP4 experts costs what FP8 saves on 350 rows for each expert."""
    min_rows_per_cu: int = 512
    """With fewer rows of experts' weights, some CUs get a fifth more, so K is cut into slices."""
    merge_cost: int = 2
    """Merging split-KV's results takes as long as this many blocks: 64 tokens of 64 heads."""

    def writer_warps(self, num_tokens: int) -> int:
        """A sum's order follows the warps, so a launch that may be joined has the joined one's."""
        return 4 if num_tokens <= self.max_tokens_joined else 2

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value < 1:
                raise ValueError(f"{name} must be positive")
            # The warm-up and the self-check meet each method at a power of two, or just above one.
            if name.startswith("max_tokens") and value != dims.next_power_of_2(value):
                raise ValueError(f"{name} must be a power of two")
