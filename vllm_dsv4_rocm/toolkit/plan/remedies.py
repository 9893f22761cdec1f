"""The nearest changes that make a deployment fit, and hold its load."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from vllm.utils.cpu_resource_utils import get_available_memory

from dsv4_kernels.dims import cdiv, next_power_of_2
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.toolkit.plan.budget import Budget, Shape
from vllm_dsv4_rocm.toolkit.plan.load import Load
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
    more = math.ceil(budget.fullest(shape).shortfall / GIB)
    if budget.machine.shares_host_memory or more <= 0:
        return None
    return replace(shape, cpu_offload_gb=math.ceil(shape.cpu_offload_gb) + more)


def _host_room(budget: Budget) -> int:
    """On each node. A host that is not this one is taken to have as much as its GPUs."""
    machine = budget.machine
    if machine.shares_host_memory:
        return 0
    whole = (
        get_available_memory() if machine.is_present else machine.gpus * (machine.memory_bytes or 0)
    )
    return whole - budget.host_bytes


def _host_cache(budget: Budget, load: Load) -> Remedy | None:
    """Not beside another KV connector, which the flag would replace."""
    shape, config, (concurrency, length) = budget.shape, budget.config, load
    has_other = config.kv_transfer_config and config.cache_config.kv_offloading_size is None
    if concurrency is None or length is None or has_other:
        return None
    if not (config.cache_config.enable_prefix_caching and budget.requests(shape, length)):
        return None
    ranks = shape.tensor_parallel_size * shape.pipeline_parallel_size
    needed = cdiv(concurrency, shape.data_parallel_size) * budget.offloaded_request_bytes(length)
    gib_a_rank = next_power_of_2(cdiv(needed, ranks * GIB))  # PyTorch would pin as much anyway.
    if gib_a_rank * GIB * min(shape.gpus, budget.machine.gpus) > _host_room(budget):
        return None
    return Remedy("a cache in host memory", ["--kv-offloading-size", str(ranks * gib_a_rank)])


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


def _is_enough(budget: Budget, load: Load, shape: Shape | None) -> bool:
    return shape is not None and budget.is_allowed(shape) and load.is_held(budget, shape)


def find(budget: Budget, load: Load) -> list[Remedy]:
    """Each of them is enough by itself. Those that cost the least come first."""
    given = shape = budget.shape
    is_enough = functools.partial(_is_enough, budget, load)
    if load.length and load.concurrency and load.length > shape.max_model_len:
        if load.length > budget.context_limit:
            return []
        if is_enough(shape := replace(shape, max_model_len=load.length)):
            return [Remedy("a longer context", _flags(given, shape))]
    smaller = list(_smaller_batches(shape))
    changes = {"fewer batched tokens": next(filter(is_enough, smaller), None)}
    if not budget.fits(shape):
        changes["a shorter context"] = _shortened(budget, shape)
        if smaller and not changes["fewer batched tokens"]:
            changes["fewer batched tokens and a shorter context"] = _shortened(budget, smaller[-1])
    if shape.gpu_memory_utilization < 0.95:
        changes["more of each GPU's memory"] = replace(shape, gpu_memory_utilization=0.95)
    found = [
        Remedy(change, _flags(given, new))
        for change, new in changes.items()
        if new and is_enough(new)
    ]
    if host_cache := _host_cache(budget, load):
        found.append(host_cache)
    if wider := next(filter(is_enough, _wider(budget, shape)), None):
        nodes = math.ceil(wider.gpus / budget.machine.max_per_node)
        change = f"{wider.gpus} GPUs" + f" on {nodes} nodes" * (nodes > 1)
        found.append(Remedy(change, _flags(given, wider), wider.gpus))
    if (offloaded := _offloaded(budget, shape)) and is_enough(offloaded):
        found.append(Remedy("slow offload to host memory", _flags(given, offloaded)))
    return found
