"""Whether a graph with side streams replays what an eager run computes."""

import torch

from dsv4_kernels.cases import Rng, dense
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.registry import triton_ops
from dsv4_kernels.weights import WeightFormat
from vllm_dsv4_rocm.runtime.streams import Streams

# On AMD GPUs the BF16 GEMM of this many tokens goes through hipBLASLt, as the compressors' do.
_TOKENS = 64
_FORMATS: tuple[WeightFormat, ...] = ("fp8", "bf16", "fp8", "bf16")


def replays_equal(device: torch.device, gpu: Gpu) -> bool:
    """Three side streams and the main one feed a sum, under a graph whose input then changes."""
    linear, streams = triton_ops(gpu).linear, Streams(device, True)
    # Each is a different length, so the branches finish out of order.
    calls = [
        dense.linear(Rng(device, seed=i), kind, _TOKENS, 1024, 512 << i).args
        for i, kind in enumerate(_FORMATS)
    ]

    def step() -> torch.Tensor:
        with streams.fork(_TOKENS) as fork:
            results = []
            for index, args in enumerate(calls[1:]):
                with fork.side(index):
                    results.append(linear(*args))
            results.append(linear(*calls[0]))
        return torch.stack(results)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for _ in range(5):
        for x, *_rest in calls:
            x.normal_()
        graph.replay()
        if not replayed.equal(step()):
            return False
    return True
