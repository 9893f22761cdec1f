"""Which kernel vLLM would run for each op on this GPU, and which one we can time.

The rules follow vLLM's `models/deepseek_v4`. An op with no entry has no peer.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from vllm import envs
from vllm.model_executor.layers import mhc
from vllm.platforms import current_platform

from vllm_dsv4_rocm.compat.vllm_rocm import rocm_aiter_ops
from vllm_dsv4_rocm.toolkit.bench import peers

_TRITON = "vLLM's ROCm Triton"
_COMPILED_INSERT = "vLLM's compiled insert"
_BF16_WO_A = "vLLM's ROCm BF16 einsum"


class Peer(NamedTuple):
    name: str
    prepare: Callable[..., peers.Call | None]
    stands_in_for: str = ""
    """What vLLM would really run here, if that is something else, which we cannot call."""


def _on_nvidia() -> dict[str, Peer]:
    """FlashMLA and DeepGEMM need their own layouts, so only the deployments compare with them."""
    return {
        "KV insert": Peer(_COMPILED_INSERT, peers.kv_insert),
        "mHC": Peer("TileLang", peers.mhc),
    }


def _on_amd() -> dict[str, Peer]:
    from vllm.platforms.rocm import get_cdna_version, on_gfx950

    def aiter_if(is_used: bool | None) -> str:
        return "AITER" if is_used else ""

    aiter = rocm_aiter_ops
    paged_attention = aiter_if(aiter.is_triton_sparse_mla_enabled())
    # vLLM hands AITER the prefills of 1,024 tokens or more, as all of ours are.
    prefill = aiter_if(aiter.is_mla_enabled() and get_cdna_version() >= 3) or _TRITON
    top_k = "AITER's top-k, at some sizes" if aiter.is_indexer_top_k_enabled() else ""
    logits = aiter_if(aiter.is_enabled() or aiter.is_rdna_aiter_enabled()) or "PyTorch"
    fp8_wo_a = aiter_if(aiter.is_enabled() and on_gfx950() and envs.VLLM_ROCM_USE_AITER_FP8BMM)
    # vLLM takes AITER's mHC wherever AITER is installed, whatever its switches say.
    hyper = aiter_if(mhc.HAS_AITER_MHC) or ("TileLang" if mhc.HAS_TILELANG_MHC else "PyTorch")
    linear = Peer(_TRITON, peers.linear)
    if aiter.is_linear_enabled():
        linear = Peer("AITER, on unshuffled weights", peers.aiter_linear)
    return {
        "KV insert": Peer(_COMPILED_INSERT, peers.kv_insert),
        "sparse decode": Peer(_TRITON, peers.sparse_decode, paged_attention),
        "sparse prefill": Peer(prefill, peers.sparse_prefill, paged_attention),
        "decode indexer": Peer(_TRITON, peers.decode_indexer, top_k),
        "prefill logits": Peer(logits, peers.prefill_logits),
        "wo_a": Peer(_BF16_WO_A, peers.wo_a, fp8_wo_a),
        "mHC": Peer(hyper, peers.mhc),
        "linear": linear,
        "batched experts": Peer(_TRITON, peers.batched_experts),
    }


@functools.cache
def on_this_gpu() -> dict[str, Peer]:
    """By the group of a workload."""
    return _on_amd() if current_platform.is_rocm() else _on_nvidia()
