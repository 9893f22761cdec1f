"""What start-up chose, as gauges on the server's /metrics. docs/monitoring.md lists them.

Each worker offers its samples, and each API server asks for them once. /metrics needs no key, so no
label holds a path or a library's error.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from vllm_dsv4_rocm import compat
from vllm_dsv4_rocm.compat import vllm_server
from vllm_dsv4_rocm.errors import one_line

MODEL = "dsv4_rocm_model_info"
OP_BACKEND = "dsv4_rocm_op_backend_info"
SELF_CHECK = "dsv4_rocm_self_check_info"
TILES_TUNED = "dsv4_rocm_tiles_tuned"
_HELP = {
    MODEL: "Whose model class serves, the plugin's or vLLM's, and the reason for a hand-over.",
    OP_BACKEND: "The backend that serves each family of ops.",
    SELF_CHECK: "How each family of ops came out of the self-check: passed, fell_back or skipped.",
    TILES_TUNED: "1 with tiles from `dsv4-rocm tune`, and 0 with the shipped ones.",
}


class _Sample(NamedTuple):
    name: str
    labels: dict[str, str]
    value: int = 1


def report_handover(reason: str) -> None:
    """In a worker that builds vLLM's own class."""
    vllm_server.offer_report([_Sample(MODEL, {"model_class": "vllm", "reason": reason})])


def report_choices(
    backends: Iterable[tuple[str, str]], results: Mapping[str, str], is_tuned: bool
) -> None:
    """In a worker that builds our class. `backends` pairs an op with each that serves it."""
    vllm_server.offer_report(
        [
            _Sample(MODEL, {"model_class": "plugin", "reason": ""}),
            *(_Sample(OP_BACKEND, {"op": op, "backend": name}) for op, name in backends),
            *(_Sample(SELF_CHECK, {"op": op, "result": word}) for op, word in results.items()),
            _Sample(TILES_TUNED, {}, int(is_tuned)),
        ]
    )


@functools.cache
def _gauge(name: str, labels: tuple[str, ...]) -> Any:
    from prometheus_client import Gauge

    # Several API servers each write the same samples, and this mode shows them once.
    return Gauge(name, _HELP[name], labels, multiprocess_mode="mostrecent")


async def publish(engine_client: Any) -> None:
    """In an API server. Ranks that chose alike share a series."""
    try:
        engines = await vllm_server.reports(engine_client)
    except Exception as error:  # vLLM raises a bare one. The engines can serve all the same.
        compat.logger().warning(
            "/metrics will lack vllm-dsv4-rocm's gauges, as a worker made no report. Is the plugin "
            "installed and enabled on every node? (%s)",
            one_line(error),
        )
        return
    model_name = engine_client.model_config.served_model_name
    for engine, workers in engines.items():
        for name, own_labels, value in (sample for report in workers for sample in report):
            labels = {"model_name": model_name, "engine": str(engine), **own_labels}
            _gauge(name, tuple(labels)).labels(**labels).set(value)
