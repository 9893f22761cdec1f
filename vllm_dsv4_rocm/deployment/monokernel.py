"""Which models vLLM's --monokernel is built for, and what it needs of a deployment.

Both follow `amd/mono_decode.py` in each of vLLM's two packages.
"""

from collections.abc import Mapping
from typing import NamedTuple

from vllm_dsv4_rocm.deployment.options import Options

_EXPERTS, _EXPERTS_A_TOKEN, _SWIGLU_LIMIT = 384, 6, 10.0


class _Build(NamedTuple):
    routed_scaling_factor: float
    tp_sizes: Mapping[str, tuple[int, ...]]
    """By architecture."""


_BUILDS = {
    "deepseek_v4": _Build(2.5, {"gfx950": (8,)}),
    "deepseek_v41": _Build(1.5, {"gfx942": (4, 8), "gfx950": (2, 4, 8)}),
}


def has_layers(options: Options) -> bool:
    """Whether any layer could qualify. Of a checkpoint that we cannot read, any might."""
    if (spec := options.spec) is None:
        return True
    return (
        spec.expert_format == "fp4"
        and (spec.n_routed_experts, spec.num_experts_per_tok) == (_EXPERTS, _EXPERTS_A_TOKEN)
        and spec.routed_scaling_factor == _BUILDS[spec.model_type].routed_scaling_factor
        and spec.swiglu_limit == _SWIGLU_LIMIT
        and spec.norm_topk_prob
    )


def is_used(options: Options) -> bool:
    return options.monokernel and has_layers(options)


def unmet_need(options: Options) -> str | None:
    tp_sizes = _BUILDS[options.generation.model_type].tp_sizes
    if options.enable_expert_parallel or options.data_parallel_size > 1:
        return "no expert or data parallelism"
    if options.architecture is None:
        return None
    if options.architecture not in tp_sizes:
        return f"{' or '.join(tp_sizes)}, not {options.architecture}"
    if options.tensor_parallel_size not in (sizes := tp_sizes[options.architecture]):
        return f"--tensor-parallel-size {' or '.join(map(str, sizes))}"
    return None if options.aiter.is_on else "VLLM_ROCM_USE_AITER=1"
