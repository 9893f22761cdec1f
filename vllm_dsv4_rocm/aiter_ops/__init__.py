"""AITER's hand-tuned kernels, through vLLM's wrappers, on the targets where vLLM uses them.

An adapter has `ops(target)`, which replace Triton ops of the same signature, and
`checks(target, served)`, where `served` holds its family's cases at the deployment's shapes.
Adapters load only once they are chosen.
"""

import importlib
import importlib.util
from types import ModuleType
from typing import NamedTuple

from dsv4_kernels.device import Target


class _Use(NamedTuple):
    module: str
    targets: tuple[str, ...]
    switch: str
    """vLLM's variable, and then the method of `rocm_aiter_ops` that reads it."""
    enabled: str


_BOTH, _NEWEST = ("gfx942", "gfx950"), ("gfx950",)
_USES = {
    "linear": _Use("linear", _BOTH, "VLLM_ROCM_USE_AITER_LINEAR", "is_linear_enabled"),
    "mhc": _Use("mhc", _BOTH, "VLLM_ROCM_USE_AITER", "is_enabled"),
    "indexer": _Use("indexer", _BOTH, "VLLM_ROCM_USE_AITER", "is_enabled"),
    "sparse_mla": _Use("sparse_prefill", _NEWEST, "VLLM_ROCM_USE_AITER_MLA", "is_mla_enabled"),
    "moe": _Use("experts", _NEWEST, "VLLM_ROCM_USE_AITER_MOE", "is_fused_moe_enabled"),
}


def problem(family: str, target: Target) -> str | None:
    """Why AITER cannot serve `family` here, if it cannot."""
    use = _USES[family]
    if target.name not in use.targets:
        return f"AITER serves this op on {' and '.join(use.targets)}, not on {target.name}"
    if importlib.util.find_spec("aiter") is None:
        return "AITER is not installed"
    from vllm._aiter_ops import rocm_aiter_ops

    if not rocm_aiter_ops.is_enabled():
        return "VLLM_ROCM_USE_AITER is off"
    return None if getattr(rocm_aiter_ops, use.enabled)() else f"{use.switch} is off"


def adapter(family: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{_USES[family].module}")
