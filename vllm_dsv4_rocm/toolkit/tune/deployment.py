"""The deployment that is tuned: the calls in its steps, and the launches of its self-check."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from dsv4_kernels.cases.served import Launch, case_for
from dsv4_kernels.gpus import Gpu
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.models.launches import steps
from vllm_dsv4_rocm.models.launches.unstarted import UnstartedEngine
from vllm_dsv4_rocm.runtime.state import Runtime, on_triton
from vllm_dsv4_rocm.toolkit.tune.work import Work

_MIN_LAYERS = 0.1
"""A call that a smaller part of the layers makes, such as routing by hash, is not timed."""
_OF_THE_CHECK = r" to \d+|, over 2 GiB"
"""These parts of a case's name describe the self-check's inputs alone."""


def _fusing(gpu: Gpu) -> Gpu:
    """With tiles that fuse the linears of every decode step, so that both ways can be timed."""
    table = gpu.tiles.linear_joined
    some = next(filter(None, (*table.values(), *gpu.tiles.linear_narrow.values())), None)
    longer = {bound: tile for bound, tile in table.items() if bound > steps.MAX_DECODE_TOKENS}
    joined = {steps.MAX_DECODE_TOKENS: some} | longer
    return replace(gpu, tiles=replace(gpu.tiles, linear_joined=joined))


def _runtime(gpu: Gpu) -> Runtime:
    return on_triton(settings.load(), torch.device("meta"), gpu)


def works(engine: UnstartedEngine, gpu: Gpu, batches: Sequence[int], context: int) -> list[Work]:
    context = min(context, engine.config.model_config.max_model_len)
    found, seen, fewest = [], Counter[str](), _MIN_LAYERS * engine.spec.num_layers
    for launch, count in engine.calls(_runtime(_fusing(gpu)), batches, context):
        if count >= fewest:
            name = re.sub(_OF_THE_CHECK, "", str(case_for(launch)))
            seen[name] += 1
            name += f" ({seen[name]})" if seen[name] > 1 else ""
            found.append(Work(name, launch, count, context))
    return found


def launches(engine: UnstartedEngine, gpu: Gpu) -> Sequence[Launch]:
    """What a server's self-check would run with these tiles."""
    return engine.launches(_runtime(gpu))
