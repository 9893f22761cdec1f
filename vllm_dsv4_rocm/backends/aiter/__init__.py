"""AITER's hand-tuned kernels, through vLLM's wrappers, on the GPUs where vLLM uses them.

AITER comes in three ways:

- Op replacements have an op's signature: `mhc`, `indexer` and `sparse_prefill`.
- The linear method, `linear`, prepares a weight once, so a layer calls it instead of the op.
- Layer swaps replace a whole layer: the experts and the MXFP4 indexer, in `models.layers.aiter`.

Each module here has `ops(gpu)` and `checks(gpu, served)`, and loads only once it is chosen.
"""

import importlib
import importlib.util
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from dsv4_kernels.gpus import AMD_GPUS, Gpu
from vllm_dsv4_rocm.backends.interface import Backend, Check, Functions

if TYPE_CHECKING:
    from dsv4_kernels.cases import Case


class _Use(NamedTuple):
    module: str | None
    """None for a layer swap."""
    variable: str
    """vLLM's switch."""
    is_enabled: str
    """The method of `rocm_aiter_ops` that reads the switch."""


_USES = {
    "linear": _Use("linear", "VLLM_ROCM_USE_AITER_LINEAR", "is_linear_enabled"),
    "mhc": _Use("mhc", "VLLM_ROCM_USE_AITER", "is_enabled"),
    "indexer": _Use("indexer", "VLLM_ROCM_USE_AITER", "is_enabled"),
    "sparse_mla": _Use("sparse_prefill", "VLLM_ROCM_USE_AITER_MLA", "is_mla_enabled"),
    "moe": _Use(None, "VLLM_ROCM_USE_AITER_MOE", "is_fused_moe_enabled"),
}


def _unavailable(family: str, gpu: Gpu) -> str | None:
    if family not in gpu.aiter_families:
        names = [name for name, other in AMD_GPUS.items() if family in other.aiter_families]
        return f"AITER serves this op on {' and '.join(names)}, not on {gpu.name}"
    if importlib.util.find_spec("aiter") is None:
        return "AITER is not installed"
    from vllm_dsv4_rocm.compat.vllm_rocm import rocm_aiter_ops

    if not rocm_aiter_ops.is_enabled():
        return "VLLM_ROCM_USE_AITER is off"
    use = _USES[family]
    return None if getattr(rocm_aiter_ops, use.is_enabled)() else f"{use.variable} is off"


def _module(family: str) -> ModuleType | None:
    name = _USES[family].module
    return None if name is None else importlib.import_module(f"{__name__}.{name}")


def _ops(family: str, gpu: Gpu) -> Functions:
    module = _module(family)
    return {} if module is None else module.ops(gpu)


def _checks(family: str, gpu: Gpu, served: Sequence["Case"]) -> list[Check]:
    module = _module(family)
    return [] if module is None else module.checks(gpu, served)


AITER = Backend(
    name="aiter",
    families=tuple(_USES),
    unavailable=_unavailable,
    ops=_ops,
    own_checks=_checks,
    is_automatic=lambda gpu, use_aiter: use_aiter,
    preference=2,
)
