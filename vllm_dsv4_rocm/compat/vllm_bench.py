"""Patches that only `bench` and the load test use."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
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


def weights_from(
    make: Callable[[Any], Iterable[tuple[str, Any]]],
) -> contextlib.AbstractContextManager[Any]:
    """Models built in the block load `make(device)`, so their folder needs only a config.

    Remove when vLLM takes a checkpoint's tensors as an argument.
    """
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    def get_all_weights(_loader: Any, _config: Any, model: Any) -> Iterable[tuple[str, Any]]:
        devices = (parameter.device for parameter in model.parameters() if not parameter.is_meta)
        return make(next(devices))

    return mock.patch.object(DefaultModelLoader, "get_all_weights", get_all_weights)


def around_full_graphs(
    llm: Any, watch: Callable[[], contextlib.AbstractContextManager[Any]]
) -> contextlib.AbstractContextManager[Any]:
    """In the block, each replay of the target model's whole graph runs inside a `watch()`.

    Remove when vLLM reports the number and the time of its replays.
    """
    (manager,) = llm.collective_rpc(lambda worker: worker.model_runner.cudagraph_manager)
    replay = manager.run_fullgraph

    def watched(*args: Any, **kwargs: Any) -> Any:
        with watch():
            return replay(*args, **kwargs)

    return mock.patch.object(manager, "run_fullgraph", watched)
