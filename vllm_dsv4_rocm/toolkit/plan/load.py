"""How many conversations a deployment holds, and whether that is enough for a load."""

from typing import NamedTuple

from vllm_dsv4_rocm.deployment import host_memory
from vllm_dsv4_rocm.toolkit.plan.budget import Budget, Shape


class Capacity(NamedTuple):
    """In conversations of one length, which share no prefix."""

    on_gpus: int
    on_host: int
    running: int
    """Those on the GPUs that --max-num-seqs lets run at once."""

    @property
    def held(self) -> int:
        """The host has a copy of what is on the GPUs, so the two do not add up."""
        return max(self.on_gpus, self.on_host)


def capacity(budget: Budget, shape: Shape, length: int) -> Capacity:
    on_gpus, on_host, replicas = budget.requests(shape, length), 0, shape.data_parallel_size
    has_same_replica = (
        shape.gpus // replicas == budget.shape.gpus // budget.shape.data_parallel_size
    )
    if on_gpus and has_same_replica and (size := host_memory.cache_bytes(budget.config)):
        on_host = replicas * (size // budget.offloaded_request_bytes(length))
    return Capacity(on_gpus, on_host, min(on_gpus, replicas * shape.max_num_seqs))


class Load(NamedTuple):
    """--concurrency and --request-length. A plan is judged by them only if it has both."""

    concurrency: int | None = None
    length: int | None = None

    def is_held(self, budget: Budget, shape: Shape) -> bool:
        if self.concurrency is None or self.length is None:
            return budget.fits(shape)
        return capacity(budget, shape, self.length).held >= self.concurrency
