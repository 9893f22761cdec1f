"""What the GPU ran, kernel by kernel."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch


class Kernel(NamedTuple):
    """One launch, copy or fill on the GPU."""

    start_us: float
    duration_us: float
    stream: int
    name: str


def can_record() -> bool:
    """Some builds of PyTorch cannot trace the GPU."""
    return torch.profiler.ProfilerActivity.CUDA in torch.profiler.supported_activities()


@contextlib.contextmanager
def recording(kernels: list[Kernel]) -> Iterator[None]:
    """Add what the GPU runs in the block. The process is slower ever after."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield
        torch.cuda.synchronize()
    kernels += sorted(
        Kernel(
            round(event.time_range.start, 1),
            round(event.device_time, 1),
            event.device_resource_id,
            event.name[:100],
        )
        for event in profile.events()
        if event.device_type == torch.autograd.DeviceType.CUDA
    )
