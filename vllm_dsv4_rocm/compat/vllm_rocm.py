"""Private names of vLLM's ROCm port. Remove each when `rocm_aiter_ops` offers the same."""

import functools
from typing import Any

from vllm._aiter_ops import rocm_aiter_ops as rocm_aiter_ops

from vllm_dsv4_rocm.compat import replace


def opus_min_queries() -> int:
    """The length of prefill from which vLLM prefers AITER's OPUS attention."""
    from vllm.v1.attention.ops import rocm_aiter_mla_sparse

    return rocm_aiter_mla_sparse._GFX950_AITER_SPARSE_PREFILL_OPUS_MIN_QUERIES


def opus_attention(*args: Any) -> bool:
    """Run it, and say whether this AITER has it."""
    from vllm.v1.attention.ops import rocm_aiter_mla_sparse

    return rocm_aiter_mla_sparse._rocm_sparse_attn_prefill_ragged_aiter_opus(*args)


@functools.cache
def aiter_mhc_hidden_sizes() -> frozenset[int]:
    """At any other size, AITER may end the process."""
    # This module asks the GPU for its architecture as it is imported.
    from vllm.models.deepseek_v4.amd.model import _AITER_MHC_FUSED_RMSNORM_SIZES

    return _AITER_MHC_FUSED_RMSNORM_SIZES


def replace_experts_class(method: Any, experts_class: type) -> None:
    """Remove when `Mxfp4MoEMethod` takes the class as an argument."""
    replace(method, "experts_cls", experts_class)
