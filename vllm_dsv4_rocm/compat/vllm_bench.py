"""Patches that only `bench` uses."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock


@contextlib.contextmanager
def rocm_kernels_on_cuda() -> Iterator[None]:
    """On an NVIDIA GPU, have vLLM's ROCm ops choose as they do on gfx942.

    Remove when the project's figures come from an AMD GPU.
    """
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
    """The tokens, start event and end event of each replay of the target model.

    Remove when vLLM reports the time of a graph.
    """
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
