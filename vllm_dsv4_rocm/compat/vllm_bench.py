"""Patches and private names that only `bench` and the load test use."""

import contextlib
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any
from unittest import mock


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


def compiled_op(name: str) -> Callable[..., Any]:
    """One of vLLM's C++ ops, for which it has no Python wrapper that takes our arguments."""
    import torch

    return getattr(torch.ops._C, name)


def rocm_sparse_decode() -> Callable[..., Any]:
    """The Triton attention of vLLM's ROCm port, without its index lists."""
    from vllm.v1.attention.ops import rocm_aiter_mla_sparse

    return rocm_aiter_mla_sparse._rocm_sparse_attn_decode_ragged_triton


def layer_with_wo_a(matrix: Any) -> Any:
    """As vLLM's ROCm einsum finds its BF16 copy."""
    return SimpleNamespace(_dsv4_wo_a_bf16=matrix)
