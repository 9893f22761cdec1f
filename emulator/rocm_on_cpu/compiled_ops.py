"""Stand-ins for the few ops of vLLM's compiled extension that this model reaches."""

import torch

# The library must outlive its registrations.
_LIBRARY = torch.library.Library("_C", "FRAGMENT")


def _top_k(
    logits: torch.Tensor,
    next_n: int,
    lengths: torch.Tensor,
    out: torch.Tensor,
    rows: int,
    row_stride: int,
    column_stride: int,
    k: int,
) -> None:
    if next_n != 1 or (row_stride, column_stride) != logits.stride() or out.shape != (rows, k):
        raise ValueError("top_k_per_row_decode got sizes that do not describe its tensors")
    out.fill_(-1)
    for row, length, picks in zip(logits, lengths.flatten().tolist(), out, strict=True):
        best = row[:length].topk(min(k, length)).indices
        picks[: len(best)] = best


# The real op lets a graph's pool reuse the memory. A recorded graph keeps all of its own.
_LIBRARY.define("weak_ref_tensor(Tensor(a) tensor) -> Tensor(a)")
_LIBRARY.impl("weak_ref_tensor", torch.Tensor.detach, "CompositeExplicitAutograd")
_LIBRARY.define(
    "top_k_per_row_decode(Tensor logits, int next_n, Tensor seq_lens, Tensor(a!) indices, "
    "int numRows, int stride0, int stride1, int topK) -> ()"
)
_LIBRARY.impl("top_k_per_row_decode", _top_k, "CompositeExplicitAutograd")

# vLLM's fusion passes look these up as they are imported. Calling one is an error that names it.
for _name in (
    "dynamic_per_token_scaled_fp8_quant", "dynamic_scaled_fp8_quant", "fused_add_rms_norm",
    "fused_add_rms_norm_static_fp8_quant", "fused_qk_norm_rope", "per_token_group_fp8_quant",
    "rms_norm", "rms_norm_dynamic_per_token_quant", "rms_norm_per_block_quant",
    "rms_norm_static_fp8_quant", "rotary_embedding", "silu_and_mul", "silu_and_mul_per_block_quant",
    "silu_and_mul_quant", "static_scaled_fp8_quant",
):  # fmt: skip
    _LIBRARY.define(f"{_name}(Tensor x) -> ()")
