"""Have every rank of an engine reach the same verdict, so that all choose the same backends."""

from typing import Any

import torch.distributed as dist
from vllm.distributed import get_world_group

from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.errors import SetupError, one_line


def _gather(mine: Any) -> list[Any]:
    """Through host memory, which still works on a rank whose GPU has faulted."""
    world = get_world_group()
    everyone = [mine] * world.world_size
    try:
        if world.world_size > 1:
            dist.all_gather_object(everyone, mine, group=world.cpu_group)
    except RuntimeError as error:
        raise SetupError(
            "Another rank ended while the ranks were choosing backends. Its log names the cause, "
            f"and `dsv4-rocm doctor` checks its GPU. ({one_line(error)})"
        ) from error
    return everyone


def require_same_flags(flags: settings.Settings) -> None:
    """Otherwise the ranks would vote on different candidates, or wait in different collectives."""
    mine = {settings.variable(family): wanted for family, wanted in flags.backends.items()}
    for flag in ("share_indexer", "share_tokens"):
        wish = getattr(flags, flag)
        mine[settings.variable(flag)] = "auto" if wish is None else f"{wish:d}"
    everyone = _gather(mine | {"VLLM_ROCM_USE_AITER": f"{flags.aiter:d}"})
    for rank, theirs in enumerate(everyone):
        for name, value in theirs.items():
            if value != everyone[0][name]:
                raise SetupError(
                    f"{name} is {everyone[0][name]} on rank 0 and {value} on rank {rank}. "
                    "Give every rank the same value."
                )


def any_problem(mine: str | None) -> str | None:
    """The problem of the first rank that has one. Every rank must ask at the same point."""
    everyone = _gather(mine)
    if len(set(everyone)) == 1:
        return mine
    return next(f"on rank {rank}, {problem}" for rank, problem in enumerate(everyone) if problem)
