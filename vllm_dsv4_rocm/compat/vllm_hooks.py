"""Hooks into vLLM's engine, for which it has no public interface."""

import contextlib
import copy
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

from vllm_dsv4_rocm.compat import replace


def declare_variables(names: Iterable[str]) -> None:
    """Stop vLLM from warning about our flags, and have it copy them to Ray workers.

    Remove when vLLM lets plugins declare variables.
    """
    from vllm import envs

    for name in names:
        envs.environment_variables.setdefault(name, functools.partial(os.getenv, name))


class _WarmUp:
    """The part of a `VllmJitKernel` that vLLM's warm-up registry calls."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def get_warmup_keys(self) -> list[None]:
        return [None]

    def compile_many(self, keys: Iterable[None]) -> None:
        self._action()


def before_capture(action: Callable[[], None]) -> None:
    """Run `action` once the caches exist and before graphs are captured.

    Call it while the model is being built. Remove when models get a hook for that moment.
    """
    from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry

    JitWarmupRegistry.register(_WarmUp(action))


def scratch_config(config: Any) -> Any:
    """A copy of a `VllmConfig` for throw-away layers, which the engine must never see.

    Layers register themselves in the config that is current while they are built.
    Remove when vLLM can build a layer without registering it.
    """
    scratch = copy.copy(config)
    scratch.attention_config = copy.copy(config.attention_config)
    scratch.compilation_config = copy.copy(config.compilation_config)
    replace(scratch.compilation_config, "static_forward_context", {})
    replace(scratch.compilation_config, "static_all_moe_layers", [])
    return scratch


def private_rope_tables() -> contextlib.AbstractContextManager[Any]:
    """Layers built in the block neither get vLLM's shared tables nor leave theirs behind.

    Remove when vLLM keys those tables by device.
    """
    from vllm.model_executor.layers import rotary_embedding

    return mock.patch.dict(rotary_embedding._ROPE_DICT, clear=True)


@contextlib.contextmanager
def as_first_rank(parallel: Any) -> Iterator[None]:
    """Let layers be built for a `ParallelConfig`, with no other process and no transport.

    Remove when layers take their parallel sizes from the config.
    """
    from vllm.distributed import parallel_state

    tensor, data = parallel.tensor_parallel_size, parallel.data_parallel_size
    sizes = {"_TP": tensor, "_DP": data, "_EP": tensor * data, "_PP": 1, "_PCP": 1, "_DCP": 1}
    groups: dict[str, Any] = {
        name: SimpleNamespace(
            world_size=n, rank_in_group=0, is_first_rank=True, is_last_rank=n == 1
        )
        for name, n in sizes.items()
    }
    with mock.patch.multiple(parallel_state, **groups), _transport_classes(parallel):
        yield


def _transport_classes(parallel: Any) -> contextlib.AbstractContextManager[Any]:
    """A layer asks DeepEP's classes how they pad its rows, and they import only with DeepEP."""
    from vllm.model_executor.layers.fused_moe import all2all_utils

    if not parallel.all2all_backend.startswith("deepep"):
        return contextlib.nullcontext()
    with mock.patch.dict(sys.modules, deep_ep=mock.MagicMock()):
        from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht, deepep_ll
    return mock.patch.multiple(
        all2all_utils,
        create=True,
        DeepEPHTPrepareAndFinalize=deepep_ht.DeepEPHTPrepareAndFinalize,
        DeepEPLLPrepareAndFinalize=deepep_ll.DeepEPLLPrepareAndFinalize,
    )


def keep_shared_expert_on_main_stream(runner: Any) -> None:
    """vLLM would fork a stream outside graph capture, where event waits have hung on ROCm.

    Remove when `FusedMoEFactory` takes that choice as an argument.
    """
    if runner.shared_experts is not None:
        replace(runner.shared_experts, "_stream", None)


def turn_graphs_off(config: Any) -> None:
    """Remove when vLLM does so for high-throughput DeepEP without torch.compile too."""
    from vllm.config import CUDAGraphMode

    graphs = config.compilation_config
    replace(graphs, "cudagraph_mode", CUDAGraphMode.NONE)
    replace(graphs, "max_cudagraph_capture_size", 0)
    replace(graphs, "cudagraph_capture_sizes", [])
