"""What MoRI needs of a deployment. vLLM would stop after the weights had loaded, or not at all.

The sizes come from `InitializeShmemBuf` in the sources of the amd-mori 1.2.4 wheel.
"""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from dsv4_kernels.dims import FP4_BLOCK, cdiv
from dsv4_kernels.gpus import GPUS_PER_NODE
from vllm_dsv4_rocm.deployment import all2all
from vllm_dsv4_rocm.deployment.all2all import Setup
from vllm_dsv4_rocm.errors import SetupError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_HEAP = "MORI_SHMEM_HEAP_SIZE"
_GIB = 1 << 30
_DEFAULT_HEAP = 4 * _GIB
_SIGNAL_BYTES = 16 << 20
"""An allowance for flags, counters and alignment, which take under 2 MiB on 16 nodes."""


def is_used(setup: Setup) -> bool:
    """vLLM sizes the heap itself for AITER's MegaMoE, whose buffers are not these."""
    is_named = setup.backend.startswith("mori") and setup.moe_backend != "aiter_mega_moe"
    return is_named and setup.dispatches


def _is_v2(setup: Setup, environment: Mapping[str, str]) -> bool:
    """vLLM's choice, or what it will be with the MoRI of its image."""
    if setup.backend != "mori" or setup.mori_ep_v2 is not None:
        return bool(setup.mori_ep_v2)
    if wish := environment.get("VLLM_MORI_EP_V2"):
        return wish.lower() in ("1", "true")
    has_sdma = environment.get("MORI_ENABLE_SDMA", "").lower() in ("1", "true")
    return setup.architecture == "gfx950" and setup.ranks <= GPUS_PER_NODE and not has_sdma


def _buffer_bytes(setup: Setup, top_k: int) -> int:
    """Those of one EPv1 operator, with scales at their widest."""
    values, scales = 2 * setup.spec.hidden_size, setup.spec.hidden_size // FP4_BLOCK
    ids = weights = 4 * top_k
    packed = values + ids + weights + scales + 4
    # A rank has room for every token of every rank, on the way in and on the way back.
    received = packed + values + 3 * weights + 2 * ids + 2 * scales + 4
    nodes = setup.ranks // GPUS_PER_NODE
    sent = values + ((3 * nodes + 1) * packed if nodes > 1 else 0)
    return setup.max_num_batched_tokens * (setup.ranks * received + sent)


def heap_request(setup: Setup) -> int:
    """vLLM makes a second operator for a draft that routes otherwise than its target."""
    return _SIGNAL_BYTES + sum(_buffer_bytes(setup, each.top_k) for each in setup.routings)


def _heap_bytes(environment: Mapping[str, str]) -> int:
    """MoRI would read 5.5G as 5G, and 6T as 6 bytes."""
    text = environment.get(_HEAP, str(_DEFAULT_HEAP))
    if not (match := re.fullmatch(r"([0-9]+)(?:([KMG])(?:i?B)?|([kmg])(?:i?b)?)?", text)):
        raise SetupError(f"{_HEAP}={text!r} is not a size. Write a whole number, such as 6G.")
    unit = (match[2] or match[3] or "").upper()
    return int(match[1]) << {"": 0, "K": 10, "M": 20, "G": 30}[unit]


def _enough(setup: Setup) -> str:
    return f"{cdiv(heap_request(setup), _GIB)}G"


def variables(setup: Setup) -> dict[str, str]:
    """EPv2 has no heap, but vLLM may still fall back from it."""
    is_short = is_used(setup) and heap_request(setup) > _DEFAULT_HEAP
    return {_HEAP: _enough(setup)} if is_short else {}


def reserved_bytes(setup: Setup, environment: Mapping[str, str]) -> int:
    """EPv1 allocates its whole heap. EPv2 maps about as much as EPv1 would use of one."""
    return heap_request(setup) if _is_v2(setup, environment) else _heap_bytes(environment)


def problems(setup: Setup, environment: Mapping[str, str]) -> Iterator[str]:
    yield from all2all.problems(setup, "MoRI")
    if _is_v2(setup, environment):
        return
    if setup.pp_size > 1:  # Each stage's group would wait for a broadcast from the world's rank 0.
        yield (
            "MoRI's EPv1 cannot start in a pipeline. Drop --pipeline-parallel-size, or use "
            "--all2all-backend allgather_reducescatter."
        )
    ranks = setup.ranks
    if ranks not in (2, 4) and ranks % GPUS_PER_NODE:
        yield f"MoRI needs 2, 4 or a multiple of 8 ranks, not {ranks}. Change --data-parallel-size."
    request, heap = heap_request(setup), _heap_bytes(environment)
    if setup.memory_bytes is not None and max(request, heap) >= setup.memory_bytes:
        yield (
            f"A MoRI heap of {max(request, heap) / _GIB:.1f} GiB does not fit this GPU. "
            f"Lower --max-num-batched-tokens and {_HEAP}."
        )
    if heap < request:
        yield (
            f"MoRI's buffers take {request / _GIB:.2f} GiB of a heap of {heap / _GIB:.2f}. "
            f"Set {_HEAP}={_enough(setup)}, or lower --max-num-batched-tokens."
        )


def check_experts(config: "VllmConfig") -> None:
    """In an engine, where vLLM has chosen between EPv1 and EPv2."""
    parallel = config.parallel_config
    dispatches = parallel.enable_expert_parallel and parallel.data_parallel_size > 1
    if not (dispatches and parallel.all2all_backend.startswith("mori")):
        return
    from vllm_dsv4_rocm.compat.vllm_rocm import rocm_aiter_ops

    if not (parallel.mori_ep_v2 or rocm_aiter_ops.is_fused_moe_enabled()):
        raise SetupError(
            "vLLM runs MoRI's EPv1 here, and only with AITER's MoE switched on. Set "
            "VLLM_ROCM_USE_AITER=1 and VLLM_ROCM_USE_AITER_MOE=1, or serve with --recipe mori."
        )
