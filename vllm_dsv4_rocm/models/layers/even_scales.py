"""A layer whose scales are uneven keeps 16-bit activations. Its method checks as it loads."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from vllm.config import CUDAGraphMode, VllmConfig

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

    def _graphs_may_round(self) -> bool:
        graphs = self._config.compilation_config
        # The experts of a data-parallel rank get every rank's tokens.
        ranks = self._config.parallel_config.data_parallel_size
        has_graphs = graphs.cudagraph_mode != CUDAGraphMode.NONE
        return has_graphs and self._runtime.uses_fp8(
            ranks * (graphs.max_cudagraph_capture_size or 0)
        )

    def review(self) -> None:
        uneven = {name for name, method in _methods(self._model) if not method.has_even_scales}
        if self._runtime.fp8_activations and (new := sorted(uneven - (self._uneven or set()))):
            finding = (
                f"The scales of {new[0]}{f' and {len(new) - 1} more' * (len(new) > 1)} span over "
                f"2**{MAX_EVEN_SPAN} within a row, which is too much for FP8 activations."
            )
            if self._uneven is not None and self._graphs_may_round():
                raise SetupError(
                    f"{finding} The captured graphs would still use them. Start again from these "
                    f"weights, or with {settings.variable('fp8_activations')}=0."
                )
            compat.logger().info("%s They keep 16 bits.", finding)
        self._uneven = uneven
