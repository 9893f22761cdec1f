"""Where the plugin depends on one vLLM release: the version check and the private hooks.

vLLM is imported inside each function, so that an unsupported release gets our message
rather than an import error.
"""

import contextlib
import copy
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from types import SimpleNamespace
from typing import Any
from unittest import mock

from vllm_dsv4_rocm.errors import SetupError

SUPPORTED_VLLM = "0.35"


def require_supported_vllm() -> None:
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        version = "none"
    if version.split(".")[:2] != SUPPORTED_VLLM.split("."):
        raise SetupError(
            f"vllm-dsv4-rocm needs vLLM {SUPPORTED_VLLM}.x and found {version}. Install that "
            "release, or set VLLM_DSV4_ROCM_ENABLE=0 to run vLLM without the plugin."
        )


def logger() -> Any:
    """vLLM configures only the loggers under its own name."""
    from vllm.logger import init_logger

    return init_logger("vllm.dsv4_rocm")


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
    """
    scratch = copy.copy(config)
    scratch.attention_config = copy.copy(config.attention_config)
    scratch.compilation_config = copy.copy(config.compilation_config)
    scratch.compilation_config.static_forward_context = {}
    scratch.compilation_config.static_all_moe_layers = []
    return scratch


def private_rope_tables() -> contextlib.AbstractContextManager[Any]:
    """Layers built in the block neither get vLLM's shared tables nor leave theirs behind."""
    from vllm.model_executor.layers import rotary_embedding

    return mock.patch.dict(rotary_embedding._ROPE_DICT, clear=True)


@contextlib.contextmanager
def as_first_rank(parallel: Any) -> Iterator[None]:
    """Let layers be built for a `ParallelConfig`, with no other process and no transport."""
    from vllm.distributed import parallel_state

    tensor, data = parallel.tensor_parallel_size, parallel.data_parallel_size
    sizes = {"_TP": tensor, "_DP": data, "_EP": tensor * data, "_PP": 1, "_PCP": 1, "_DCP": 1}
    groups: dict[str, Any] = {
        name: SimpleNamespace(world_size=n, rank_in_group=0) for name, n in sizes.items()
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
        runner.shared_experts._stream = None


@contextlib.contextmanager
def rocm_kernels_on_cuda() -> Iterator[None]:
    """For benchmarks: on an NVIDIA GPU, have vLLM's ROCm ops choose as they do on gfx942."""
    import torch
    from vllm.model_executor.layers.fused_moe.experts import fused_batched_moe
    from vllm.platforms import current_platform
    from vllm.v1.attention.ops import rocm_aiter_mla_sparse

    with contextlib.ExitStack() as patches:
        if current_platform.is_cuda():
            for switch in ("_ON_GFX942", "_USE_FUSED_PAGED_MQA_LOGITS"):
                patches.enter_context(mock.patch.object(rocm_aiter_mla_sparse, switch, True))
            # The same question, asked in a way that PyTorch 2.11 understands too.
            name, capturing = "_is_capturing_or_compiling", torch.cuda.is_current_stream_capturing
            patches.enter_context(mock.patch.object(fused_batched_moe, name, capturing))
        yield


@contextlib.contextmanager
def timing_full_graphs(llm: Any) -> Iterator[list[tuple[int, Any, Any]]]:
    """For benchmarks: the tokens, start event and end event of each replay of the target."""
    import torch

    (manager,) = llm.collective_rpc(lambda worker: worker.model_runner.cudagraph_manager)
    replay, events = manager.run_fullgraph, []

    def timed(batch: Any, *args: Any, **kwargs: Any) -> Any:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        result = replay(batch, *args, **kwargs)
        end.record()
        events.append((batch.num_tokens, start, end))
        return result

    with mock.patch.object(manager, "run_fullgraph", timed):
        yield events
