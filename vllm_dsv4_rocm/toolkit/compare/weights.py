"""A load format that gives any model class the same random checkpoint, with no file of it.

vLLM's dummy format fills parameters, whose layout differs among classes, and sends every token to
the same experts. This one makes the released tensors, which each class then loads in its own way.
"""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.platforms import current_platform

from vllm_dsv4_rocm.checkpoint import files, generations, random_weights
from vllm_dsv4_rocm.toolkit.compare.model import LOAD_FORMAT


@register_model_loader(LOAD_FORMAT)
class SeededLoader(DefaultModelLoader):
    def download_model(self, model_config: Any) -> None:
        """There is nothing to download."""

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        self.counter_before_loading_weights = time.perf_counter()
        spec = generations.parse(files.read_json(Path(model_config.model, "config.json")))
        return random_weights.stream(spec, 0, current_platform.device_type, plain=True)


class WorkerExtension:
    """Naming it makes each worker import this module, even with the plugin off."""
