"""Serve a few prompts on an emulated AMD GPU, and report what each worker built and ran."""

import collections
import sys
from types import SimpleNamespace

from tests.agreement import assert_agrees
from tests.harness import TWO_LAYERS, Engine, prompt
from vllm_dsv4_rocm.toolkit.evaluation.scoring import score

REPLY = 5
# One is chunked, and ends a C128 row as it replies. The other decodes beside it.
PROMPTS = [prompt(125), prompt(9, 1)]
SHORT = TWO_LAYERS | {"index_topk": 16}
OPTIONS = {
    "max_model_len": 256,
    "max_num_batched_tokens": 72,
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": None,
    "num_gpu_blocks_override": 200,
    "gpu_memory_utilization": 0.9,
    "enforce_eager": False,
    "async_scheduling": True,
    # The mode of the `tp` recipe.
    "compilation_config": {
        "cudagraph_mode": "FULL_AND_PIECEWISE",
        "cudagraph_capture_sizes": [2],
    },
}


def binaries_built():
    """How many binaries Triton holds of each of our kernels."""
    from triton.runtime import JITFunction

    kernels = {
        function
        for name, module in list(sys.modules.items())
        if name.startswith("dsv4_kernels")
        for function in vars(module).values()
        if isinstance(function, JITFunction)
    }
    counts = collections.Counter()
    for kernel in kernels:
        counts[kernel.__name__] += sum(len(cache[0]) for cache in kernel.device_caches.values())
    return +counts


def _state(worker):
    from vllm.platforms import current_platform

    from rocm_on_cpu import hip, machine
    from vllm_dsv4_rocm.runtime.self_check import binaries_of

    runtime, aiter = worker.get_model().runtime, sys.modules.get("aiter._gpu")
    return {
        "is_rocm": current_platform.is_rocm(),
        "rows": {op: (backend, reason) for op, backend, reason in runtime.rows()},
        "listed": dict(collections.Counter(b.kernel for b in binaries_of(runtime.launches))),
        "built": dict(binaries_built()),
        "launches": dict(machine.LAUNCHES),
        "replays": dict(hip.REPLAYS),
        "aiter_calls": dict(aiter.CALLS) if aiter else {},
        "aiter_builds": sorted(aiter.BUILDS) if aiter else [],
    }


def serve(llm, prompts):
    before = llm.collective_rpc(_state)
    results = score(llm, prompts, REPLY)
    pairs = zip(before, llm.collective_rpc(_state), strict=True)
    return results, [[SimpleNamespace(**state) for state in pair] for pair in pairs]


def start(architecture, folder, streams, prompts=PROMPTS, env=None, **options):
    flags = {"VLLM_DSV4_ROCM_MULTI_STREAM": streams}
    return Engine(
        serve, folder, prompts, emulate=architecture, env=flags | (env or {}), **OPTIONS | options
    )


def grown(before, after):
    return collections.Counter(after) - collections.Counter(before)


def assert_sound(folder, outcome, aiter=()):
    """`aiter` names the families that it must serve. Triton must serve the others."""
    results, workers = outcome
    assert_agrees(folder, results, REPLY)
    for before, after in workers:
        assert after.is_rocm and grown(before.launches, after.launches)
        for family in ("kv_insert", "compressor", "indexer", "sparse_mla", "mhc", "linear", "moe"):
            backend, reason = after.rows[family]
            assert backend == ("aiter" if family in aiter else "triton"), reason
            checked, listed = reason.partition("checked ")[2].split()[:3:2]
            assert checked == listed != "0", reason
        assert (after.built, after.aiter_builds) == (before.built, before.aiter_builds)
        if not aiter:
            # So every binary that ran, from the profile run on, is one that the self-check ran.
            assert after.built == after.listed
