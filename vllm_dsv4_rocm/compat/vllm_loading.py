"""Hooks into how vLLM reads a checkpoint and begins an update of it."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload import lifecycle

from vllm_dsv4_rocm.compat import replace

Weights = Iterable[tuple[str, Any]]

_iterate = DefaultModelLoader._get_weights_iterator


def read_through(hook: Callable[[Path, Weights], Weights]) -> None:
    """Pass each folder that vLLM reads, and its tensors, through `hook`. A later call replaces it.

    Remove when a model's `load_weights` is told which file each tensor is from.
    """

    def iterate(loader: Any, source: Any) -> Weights:
        folder, *_ = loader._prepare_weights(
            source.model_or_path,
            source.subfolder,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
        )
        return hook(Path(folder), _iterate(loader, source))

    replace(DefaultModelLoader, "_get_weights_iterator", iterate)


@functools.cache
def announce_updates() -> None:
    """Have vLLM's `start_reload` do its work inside a model's `starting_update()`, if it has one.

    Remove when models get a hook for the start of an update, as they have for its end.
    """

    def announced(begin: Callable[[Any], None], model: Any) -> None:
        with getattr(model, "starting_update", contextlib.nullcontext)():
            begin(model)

    for name in ("begin_direct_reload", "initialize_layerwise_reload"):
        replace(lifecycle, name, functools.partial(announced, getattr(lifecycle, name)))


def skip_layerwise_reload(module: Any) -> None:
    """Remove when a quantisation method can say that it loads in place."""
    vars(module)["_skip_layerwise_reload"] = True
