"""How layers reach the other ranks. A dummy step does without them, so a rank can run it alone."""

import contextlib
from collections.abc import Iterator
from typing import Literal

import torch

Mode = Literal["real", "local", "skipped"]
"""vLLM's MoE layer communicates by itself, so a dummy step cannot enter it. With "local" the
experts then run on rows as they might arrive, and with "skipped" they do not run."""


class Collectives:
    def __init__(self) -> None:
        self.mode: Mode = "real"

    @contextlib.contextmanager
    def switched_to(self, mode: Mode) -> Iterator[None]:
        before, self.mode = self.mode, mode
        try:
            yield
        finally:
            self.mode = before

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """The sum over the tensor-parallel ranks."""
        from vllm.distributed import tensor_model_parallel_all_reduce

        return tensor_model_parallel_all_reduce(x) if self.mode == "real" else x
