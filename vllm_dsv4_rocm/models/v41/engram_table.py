"""A rank's heads of an Engram table: on the GPU, or in host memory that the GPU reads in place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_engram_dp_group
from vllm.model_executor.utils import set_weight_attrs
from vllm.platforms import current_platform

from dsv4_kernels.ops.engram import SCALE_GROUP, Table
from vllm_dsv4_rocm.compat import vllm_v41
from vllm_dsv4_rocm.deployment import host_memory
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.runtime.state import Runtime

_UNIT_SCALE = 127


def _split(memory: torch.Tensor, rows: int, width: int) -> Table:
    codes, scales = memory.split((rows * width, rows * width // SCALE_GROUP))
    return Table(codes.view(rows, width), scales.view(rows, -1))


def _pinned(num_bytes: int) -> torch.Tensor:
    """PyTorch's own pinned memory would round the size up to a power of two."""
    if (memory := vllm_v41.allocate_huge_page_storage(num_bytes)) is None:
        raise SetupError(
            f"The host cannot pin {num_bytes / 2**30:.1f} GiB for an Engram table. Free some "
            f"memory, or keep the tables on the GPUs with {host_memory.ON_THE_GPUS}."
        )
    return memory


class EngramTable(nn.Module):
    """`rows` are those of the whole table that this rank holds."""

    def __init__(self, config: VllmConfig, runtime: Runtime, rows: range, width: int) -> None:
        super().__init__()
        options, num_bytes = config.engram_config, len(rows) * (width + width // SCALE_GROUP)
        self.is_on_host = options.cpu_offload
        self._views: Table | None = None
        load: Callable[..., Any] = vllm_v41.load_engram_heads
        if not self.is_on_host or torch.get_default_device().type != "cuda":
            held = Table(
                torch.empty(len(rows), width, dtype=torch.uint8),
                torch.empty(len(rows), width // SCALE_GROUP, dtype=torch.uint8),
            )
        elif options.dp_shared_memory and (group := get_engram_dp_group()):
            shared = vllm_v41.DPSharedEngramStorage(len(rows), width, SCALE_GROUP, group)
            held, load = Table(shared.weight, shared.weight_scale_inv), shared.load_weight
            self._views = Table(*(each.view(torch.uint8) for each in shared.get_views(*held)))
        else:
            memory = _pinned(num_bytes)
            held = _split(memory, len(rows), width)
            on_gpu = current_platform.get_accelerator_view_from_cpu_tensor(memory)
            self._views = _split(on_gpu, len(rows), width)
        self.weight = nn.Parameter(held.codes.view(torch.float8_e4m3fn), requires_grad=False)
        self.weight_scale_inv = nn.Parameter(held.scales, requires_grad=False)
        # Random values for so large a table would take minutes.
        for parameter, dummy in ((self.weight, 1.0), (self.weight_scale_inv, _UNIT_SCALE)):
            attributes = {"engram_vocab_start": rows.start, "dummy_weight_value": dummy}
            set_weight_attrs(parameter, attributes | {"weight_loader": load})

    @property
    def table(self) -> Table:
        """As a kernel can read it."""
        return self._views or Table(self.weight.data.view(torch.uint8), self.weight_scale_inv.data)
