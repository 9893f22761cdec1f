"""Configs with the shapes of the released models, for benchmarks and compile checks."""

from typing import Any

from vllm_dsv4_rocm.checkpoint.generations import GENERATIONS
from vllm_dsv4_rocm.checkpoint.spec import Format

_MAKERS = {name: make for each in GENERATIONS.values() for name, make in each.releases.items()}
NAMES = tuple(_MAKERS)
HUB_IDS = {name: make for each in GENERATIONS.values() for name, make in each.hub_ids.items()}


def config(
    name: str,
    layers: int | None = None,
    draft: str | None = None,
    kind: Format = "fp4",
    **changes: Any,
) -> dict[str, Any]:
    """The config of one of `NAMES`, such as "flash", cut to its first `layers` if given."""
    return _MAKERS[name](layers, draft, kind, **changes)
