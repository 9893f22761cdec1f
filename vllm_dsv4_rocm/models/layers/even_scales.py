"""A layer whose scales are uneven keeps 16-bit activations. Its method checks as it loads."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed import get_ep_group

from dsv4_kernels.weights import MAX_EVEN_SPAN
from vllm_dsv4_rocm import compat, settings
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.runtime.state import Runtime


def _methods(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, module in model.named_modules():
        if hasattr(method := vars(module).get("quant_method"), "has_even_scales"):
            yield name, method


def assume(model: nn.Module, are_even: bool) -> None:
    """For layers whose weights are absent or dummies."""
    for _, method in _methods(model):
        method.has_even_scales = are_even


class Watch:
    """Tells the user of such layers, after each load."""

    def __init__(self, model: nn.Module, config: VllmConfig, runtime: Runtime) -> None:
        self._model, self._config, self._runtime = model, config, runtime
        self._uneven: set[str] | None = None
        """None until the first load, which comes before any graph is captured."""
        self._uneven_anywhere: list[Any] = []

    def _graphs_may_round(self) -> bool:
        graphs = self._config.compilation_config
        # The experts of a data-parallel rank get every rank's tokens.
        ranks = self._config.parallel_config.data_parallel_size
        has_graphs = graphs.cudagraph_mode != CUDAGraphMode.NONE
        return has_graphs and self._runtime.uses_fp8(
            ranks * (graphs.max_cudagraph_capture_size or 0)
        )

    def _balanced(self) -> list[Any]:
        """The methods of the layers whose experts move among the ranks."""
        layers = getattr(self._model, "moe_layers", ())
        methods = (layer.routed_experts.quant_method for layer in layers)
        return [method for method in methods if hasattr(method, "has_even_scales")]

    def _agree(self, balanced: list[Any]) -> None:
        """An uneven expert may come from any rank. They meet only in the first load."""
        if self._uneven is None:
            counts = torch.tensor(
                [not each.has_even_scales for each in balanced], device="cpu"
            ).int()
            get_ep_group().cpu_all_reduce_(counts)
            self._uneven_anywhere = list(itertools.compress(balanced, counts.tolist()))
        for method in self._uneven_anywhere:
            method.has_even_scales = False

    def _who_would_round(self, names: list[str]) -> str | None:
        """After an update that made these layers uneven."""
        if self._graphs_may_round():
            return "The captured graphs"
        moves = any(
            self._model.get_submodule(name).quant_method in self._balanced() for name in names
        )
        return "The ranks to which such an expert moves" if moves else None

    def review(self) -> None:
        if balanced := self._balanced():
            self._agree(balanced)
        uneven = {name for name, method in _methods(self._model) if not method.has_even_scales}
        if self._runtime.fp8_activations and (new := sorted(uneven - (self._uneven or set()))):
            finding = (
                f"The scales of {new[0]}{f' and {len(new) - 1} more' * (len(new) > 1)} span over "
                f"2**{MAX_EVEN_SPAN} within a row, which is too much for FP8 activations."
            )
            if self._uneven is not None and (who := self._who_would_round(new)):
                raise SetupError(
                    f"{finding} {who} would still use them. Start again from these "
                    f"weights, or with {settings.variable('fp8_activations')}=0."
                )
            compat.logger().info("%s They keep 16 bits.", finding)
        self._uneven = uneven
