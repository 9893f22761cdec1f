"""The launcher that vLLM calls on gfx950. Without a tuned row, it takes the Triton kernel."""

from aiter.ops.triton.attention.fp8_mqa_logits import fp8_mqa_logits as mqa_logits

__all__ = ["mqa_logits"]
