"""The nearest changes that make a deployment fit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.toolkit.plan.budget import Budget, Shape
from vllm_dsv4_rocm.toolkit.recipes.machine import GIB, Machine

_FEWEST_TOKENS = 2048
"""vLLM's default on its smallest GPUs."""
_SHORTEST_CONTEXT = 4096
_MOST_GPUS = 128


class Remedy(NamedTuple):
    change: str
    flags: list[str]
    """Of `vllm serve`, to put after the others."""
    gpus: int | None = None
    """How many it needs, if that is more."""

    def __str__(self) -> str:
        return f"{self.change} ({' '.join(self.flags)})"


def _flags(old: Shape, new: Shape) -> list[str]:
    changed = [(name, value) for name, value in vars(new).items() if value != getattr(old, name)]
    return [word for name, value in changed for word in (f"--{name.replace('_', '-')}", str(value))]


def _smaller_batches(shape: Shape) -> Iterator[Shape]:
    tokens = shape.max_num_batched_tokens
    while (tokens := tokens // 2) >= _FEWEST_TOKENS:
        sequences = min(tokens, shape.max_num_seqs)
        yield replace(shape, max_num_batched_tokens=tokens, max_num_seqs=sequences)


def _shortened(budget: Budget, shape: Shape) -> Shape | None:
    """To a power of two, which leaves a margin for what is only estimated."""
    longest = budget.longest_context(shape)
    if longest < min(_SHORTEST_CONTEXT, shape.max_model_len):
        return None
    return replace(shape, max_model_len=min(shape.max_model_len, 1 << longest.bit_length() - 1))


def _offloaded(budget: Budget, shape: Shape) -> Shape | None:
    if budget.machine.shares_host_memory:
        return None
    more = math.ceil(budget.fullest(shape).shortfall / GIB)
    changed = replace(shape, cpu_offload_gb=math.ceil(shape.cpu_offload_gb) + more)
    return changed if budget.fits(changed) else None


def splits(spec: ModelSpec, machine: Machine, gpus: int) -> list[tuple[int, int]]:
    """Each tensor and pipeline size that uses all of `gpus`, the widest within a node first."""
    widest = min(gpus, machine.max_per_node)
    sizes = [n for n in range(widest, 0, -1) if spec.o_groups % n == 0 and gpus % n == 0]
    return [(n, gpus // n) for n in sizes if gpus // n <= spec.num_layers]


def _wider(budget: Budget, shape: Shape) -> Iterator[Shape]:
    gpus = 1 << shape.gpus.bit_length()
    while gpus <= _MOST_GPUS:
        if shape.data_parallel_size == 1:
            for tp_size, pp_size in splits(budget.spec, budget.machine, gpus):
                yield replace(shape, tensor_parallel_size=tp_size, pipeline_parallel_size=pp_size)
        elif gpus % (replica := shape.gpus // shape.data_parallel_size) == 0:
            yield replace(shape, data_parallel_size=gpus // replica)
        gpus *= 2


def find(budget: Budget) -> list[Remedy]:
    """Each of them fits by itself. Those that cost the least come first."""
    shape, smaller = budget.shape, list(_smaller_batches(budget.shape))
    changes = {
        "fewer batched tokens": next(filter(budget.fits, smaller), None),
        "a shorter context": _shortened(budget, shape),
    }
    if smaller and not changes["fewer batched tokens"]:
        changes["fewer batched tokens and a shorter context"] = _shortened(budget, smaller[-1])
    if shape.gpu_memory_utilization < 0.95:
        roomier = replace(shape, gpu_memory_utilization=0.95)
        changes["more of each GPU's memory"] = roomier if budget.fits(roomier) else None
    found = [Remedy(change, _flags(shape, new)) for change, new in changes.items() if new]
    if wider := next(filter(budget.fits, _wider(budget, shape)), None):
        nodes = math.ceil(wider.gpus / budget.machine.max_per_node)
        change = f"{wider.gpus} GPUs" + f" on {nodes} nodes" * (nodes > 1)
        found.append(Remedy(change, _flags(shape, wider), wider.gpus))
    if offloaded := _offloaded(budget, shape):
        found.append(Remedy("slow offload to host memory", _flags(shape, offloaded)))
    return found
