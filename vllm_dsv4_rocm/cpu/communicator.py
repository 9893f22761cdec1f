"""The uneven collectives that data-parallel experts need and vLLM's CPU communicator lacks."""

from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class GlooCommunicator(CpuCommunicator):
    def all_gatherv(self, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        if isinstance(input_, list):
            return [self.all_gatherv(tensor, dim, sizes) for tensor in input_]
        rows = input_.movedim(dim, 0)
        sizes = sizes or [len(rows)] * self.world_size
        parts = [rows.new_empty(size, *rows.shape[1:]) for size in sizes]
        parts[self.rank_in_group].copy_(rows)
        for rank, part in zip(self.ranks, parts, strict=True):
            dist.broadcast(part, rank, group=self.device_group)
        return torch.cat(parts).movedim(0, dim)

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        total = input_.clone()
        dist.all_reduce(total, group=self.device_group)
        return total.split(sizes or total.shape[dim] // self.world_size, dim)[self.rank_in_group]
