"""Carry a report from each worker to the API servers, as vLLM's endpoint plugins would.

Those load only if VLLM_PLUGINS names them, and otherwise warn on every server. A stat logger plugin
cannot reach a worker, and overrides --disable-log-stats for every model.
Remove when a model can bring an endpoint plugin of its own.
"""

import sys
from collections.abc import Awaitable, Callable
from typing import Any

from vllm_dsv4_rocm.compat import replace

_METHOD = "dsv4_rocm_report"
_APP_STATE = "vllm.entrypoints.launchers.api_server.app_state"
_STOCK: dict[str, Any] = {}


def offer_report(report: Any) -> None:
    """In a worker. The first offer stands, since vLLM builds a target before its draft."""
    from vllm.v1.worker.worker_base import WorkerBase

    if not hasattr(WorkerBase, _METHOD):
        setattr(WorkerBase, _METHOD, lambda worker: report)


async def reports(engine_client: Any) -> dict[int, list[Any]]:
    """Every worker's, by data-parallel rank. `collective_rpc` would keep the first rank's only."""
    core = engine_client.engine_core
    replies = await core.call_utility_all_async("collective_rpc", _METHOD)
    return dict(zip(core.engine_ranks_managed, replies, strict=True))


def before_serving(action: Callable[[Any], Awaitable[None]]) -> None:
    """If this process is an API server, give `action` its `EngineClient` before it listens."""
    if (app_state := sys.modules.get(_APP_STATE)) is None:
        return
    name = "init_endpoint_plugins_state"
    stock = _STOCK.setdefault(name, getattr(app_state, name))

    async def init_state(engine_client: Any, *args: Any) -> None:
        await stock(engine_client, *args)
        await action(engine_client)

    replace(app_state, name, init_state)
