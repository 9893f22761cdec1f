"""Patches that only `bench` and the load test use."""

import contextlib
from collections.abc import Callable, Iterable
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
