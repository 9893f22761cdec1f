"""Whether a graph with side streams replays what an eager run computes."""

import torch

from dsv4_kernels.cases import Draw, dense
from dsv4_kernels.device import Target
from dsv4_kernels.ops import OPS
from vllm_dsv4_rocm.streams import Streams

# On AMD GPUs the BF16 product of this many tokens goes through hipBLASLt, as the compressors' do.
_TOKENS = 64
_KINDS = ("fp8", "bf16", "fp8", "bf16")


def replays_equal(device: torch.device, target: Target) -> bool:
    """Three side streams and the main one feed a sum, under a graph whose input then changes."""
    linear, streams = OPS["linear"].on(target), Streams(device, True)
    # Each is a different length, so the branches finish out of order.
    calls = [
        dense.linear(Draw(device, seed=i), kind, _TOKENS, 1024, 512 << i).args
        for i, kind in enumerate(_KINDS)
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
