"""How layers reach the other ranks. A dummy step does without them, so a rank can run it alone."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Literal

import torch

from dsv4_kernels.indexer import Peers
from vllm_dsv4_rocm.runtime.sharing import Sharing

Mode = Literal["real", "local", "skipped"]
"""vLLM's MoE layer communicates by itself, so a dummy step cannot enter it. With "local" the
experts then run on rows as they might arrive, and with "skipped" they do not run."""


class Collectives:
    """Those of vLLM's tensor-parallel group, along the first axis."""

    def __init__(self, sharing: Sharing | None = None) -> None:
        self.mode: Mode = "real"
        self.sharing = sharing or Sharing()

    @contextlib.contextmanager
    def switched_to(self, mode: Mode) -> Iterator[None]:
        before, self.mode = self.mode, mode
        try:
            yield
        finally:
            self.mode = before

    @property
    def _group(self) -> Any:
        from vllm.distributed import get_tp_group

        return get_tp_group()

    @property
    def size(self) -> int:
        return self._group.world_size

    @property
    def rank(self) -> int:
        return self._group.rank_in_group

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        return self._group.all_reduce(x) if self.mode == "real" else x

    def reduce_scatter(self, x: torch.Tensor) -> torch.Tensor:
        if self.mode != "real":
            return x.chunk(self.size)[self.rank].clone()
        return self._group.reduce_scatter(x, 0)

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        if self.mode != "real":
            return torch.cat([x] * self.size)
        # AITER's faster all-gather takes only floats.
        bits = x.view(torch.float32) if x.dtype == torch.int32 else x
        return self._group.all_gather(bits, 0).view(x.dtype)

    def indexer_peers(self) -> Peers | None:
        """A dummy step has none: its rank would not choose for the others' tokens."""
        if self.mode != "real" or self.size == 1:
            return None
        pays = functools.partial(self.sharing.indexer_pays, self.size)
        return Peers(self.rank, self.size, self.all_gather, pays)
