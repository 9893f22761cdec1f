"""A token reaches each rank that holds one of its experts once. Ids of -1 go nowhere.

Dispatch returns whole buffers. Past the count they hold NaN rows that name a real expert.
"""

import dataclasses
import enum

import torch
import torch.distributed as dist

from mori import shmem
from rocm_on_cpu import hip


class EpDispatchCombineKernelType(enum.Enum):
    IntraNode, InterNode, InterNodeV1, InterNodeV1LL, AsyncLL, IntraNodeLL = range(6)


@dataclasses.dataclass
class EpDispatchCombineConfig:
    data_type: torch.dtype
    rank: int
    world_size: int
    hidden_dim: int
    scale_dim: int
    scale_type_size: int
    max_token_type_size: int
    max_num_inp_token_per_rank: int
    num_experts_per_rank: int
    num_experts_per_token: int
    _: dataclasses.KW_ONLY
    warp_num_per_block: int
    block_num: int
    kernel_type: EpDispatchCombineKernelType
    rdma_block_num: int
    gpu_per_node: int


def _from_everyone(mine):
    everyone = [None] * shmem.GROUP.size()
    dist.all_gather_object(everyone, mine, shmem.GROUP)
    return everyone


class EpDispatchCombineOp:
    def __init__(self, config):
        assert shmem.GROUP is not None and config.world_size == shmem.GROUP.size()
        assert config.kernel_type is EpDispatchCombineKernelType.IntraNode
        # As in MoRI, of every rank of the engine, and not only of this group.
        dist.barrier()
        self.config = config
        capacity = config.world_size * config.max_num_inp_token_per_rank
        self._rows = torch.empty(capacity, config.hidden_dim, dtype=config.data_type)
        self._scales = torch.empty(
            capacity, config.scale_dim * config.scale_type_size, dtype=torch.uint8
        )
        self._weights = torch.empty(capacity, config.num_experts_per_token, dtype=torch.float32)
        self._ids = torch.empty(self._weights.shape, dtype=torch.int32)

    @hip.kernel
    def dispatch(self, input, weights, scales, indices):
        config, rows, ids = self.config, input, indices
        # MoRI takes bare pointers, and checks none of this.
        assert rows.dtype == config.data_type and ids.dtype == torch.int32
        assert weights.dtype == torch.float32 and weights.is_contiguous() and ids.is_contiguous()
        assert weights.shape == ids.shape == (len(rows), config.num_experts_per_token)
        scale_bytes = self._scales[: len(rows)] if scales is None else scales.view(torch.uint8)
        assert (scales is None) == (config.scale_dim == 0)
        assert scale_bytes.shape == (len(rows), self._scales.shape[1])
        assert len(rows) <= config.max_num_inp_token_per_rank and rows.is_contiguous()
        # As bytes, since PyTorch cannot index FP8. These are NaN in every type.
        buffers = (self._rows.view(torch.uint8), self._weights, self._ids, self._scales)
        buffers[0].fill_(255), self._scales.fill_(255), self._weights.fill_(1)
        self._ids.fill_(config.rank * config.num_experts_per_rank)
        self._sent, self._sources, count = len(rows), [], 0
        parts = (rows.view(torch.uint8), weights, ids, scale_bytes)
        for sent in _from_everyone([part.clone() for part in parts]):
            mine = (sent[2] // config.num_experts_per_rank == config.rank).any(1).nonzero()[:, 0]
            for buffer, values in zip(buffers, sent, strict=True):
                buffer[count : count + len(mine)] = values[mine]
            self._sources.append(mine)
            count += len(mine)
        received_scales = None if scales is None else self._scales.view(scales.dtype)
        return self._rows, self._weights, received_scales, self._ids, ids.new_tensor([count])

    @hip.kernel
    def combine(self, input, weights, indices):
        if len(indices) != self._sent:
            raise ValueError(f"{len(indices)} rows of ids, for {self._sent} dispatched tokens")
        assert weights is None and input.dtype == torch.bfloat16 and input.is_contiguous()
        counts = [len(tokens) for tokens in self._sources]
        parts = [part.clone() for part in input[: sum(counts)].split(counts)]
        total = torch.zeros(self.config.max_num_inp_token_per_rank, self.config.hidden_dim).float()
        for theirs in _from_everyone(list(zip(self._sources, parts, strict=True))):
            tokens, part = theirs[self.config.rank]
            total.index_add_(0, tokens, part.float())
        return total.bfloat16(), None
