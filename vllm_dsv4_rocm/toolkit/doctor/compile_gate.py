"""Build every kernel that the released models use for an AMD GPU, with no GPU present."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dsv4_kernels.cases.served import Launch
from dsv4_kernels.gpus import AMD_GPUS, GPUS_PER_NODE, Gpu
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint import released
from vllm_dsv4_rocm.checkpoint.spec import Format
from vllm_dsv4_rocm.compat import triton_jit
from vllm_dsv4_rocm.deployment import deepep
from vllm_dsv4_rocm.models.launches.unstarted import UnstartedEngine
from vllm_dsv4_rocm.runtime import self_check
from vllm_dsv4_rocm.runtime.state import on_triton

_MODELS: list[tuple[str, Format, str]] = [
    ("flash", "fp4", "mtp"),
    ("flash", "fp8", "mtp"),
    ("pro", "fp4", "dspark"),
    ("v41-flash", "fp4", "dspark"),
]
_DRAFT_TOKENS = {"mtp": 1, "dspark": 6}
_TRANSPORTS = {deepep.HIGH_THROUGHPUT: 8192, deepep.LOW_LATENCY: 256}
"""Each with the batched tokens of its recipe."""


def _engines(gpu: Gpu) -> Iterator[UnstartedEngine]:
    """Each release with its draft, at TP1 or TP4 and at TP8, and at DP8 over DeepEP."""
    for name, kind, draft in _MODELS:
        content = released.config(name, draft=draft, kind=kind)
        # No card holds V4.1 alone, and its recipes take four.
        sizes = (4 if name == "v41-flash" else 1, 8)
        layouts: list[dict[str, object]] = [{"tensor_parallel_size": ranks} for ranks in sizes]
        if gpu.has_deepep:
            spread = {"data_parallel_size": GPUS_PER_NODE, "enable_expert_parallel": True}
            layouts += [
                spread | {"all2all_backend": backend, "max_num_batched_tokens": tokens}
                for backend, tokens in _TRANSPORTS.items()
            ]
        for layout in layouts:
            speculative = {"method": draft, "num_speculative_tokens": _DRAFT_TOKENS[draft]}
            yield UnstartedEngine(content, layout | {"speculative_config": speculative})


class Resources(NamedTuple):
    """What a kernel compiled for an AMD GPU uses."""

    name: str
    vgprs: int
    spills: int
    lds_bytes: int
    matrix_instructions: int
    dots: int
    """In its source."""
    race: str
    """Empty unless the compiler is known to get it wrong."""


def _resources(kernel: Any) -> Resources:
    isa = kernel.asm["amdgcn"]
    counts = dict(re.findall(r"\.(vgpr_count|vgpr_spill_count):\s+(\d+)", isa))
    return Resources(
        name=kernel.name,
        vgprs=int(counts["vgpr_count"]),
        spills=int(counts["vgpr_spill_count"]),
        lds_bytes=kernel.metadata.shared,
        matrix_instructions=len(re.findall(r"^\s+v_(?:mfma|wmma)", isa, re.MULTILINE)),
        dots=len(re.findall(r"= tt\.dot", kernel.asm["ttir"])),
        race=triton_jit.known_race(kernel) or "",
    )


def launches(gpu: Gpu) -> list[Launch]:
    """Those of every deployment. Triton must be targeting `gpu`."""
    runtime = on_triton(settings.load({}), torch.device("cpu"), gpu)
    return [launch for engine in _engines(gpu) for launch in engine.launches(runtime)]


def build(architecture: str) -> list[Resources]:
    gpu = AMD_GPUS[architecture]
    with triton_jit.targeting(gpu):
        built = self_check.compile_launches(launches(gpu), gpu)
    return sorted(map(_resources, built.values()))


def problems(architecture: str, kernels: Sequence[Resources]) -> list[str]:
    """Spills only cost speed. They count on Instinct GPUs, which have twice the registers."""
    found = [kernel.race for kernel in kernels if kernel.race]
    for kernel in kernels:
        if kernel.lds_bytes > AMD_GPUS[architecture].lds_bytes:
            found.append(f"{kernel.name} needs {kernel.lds_bytes} bytes of LDS")
        if kernel.dots and not kernel.matrix_instructions:
            found.append(f"{kernel.name} multiplies without the matrix unit")
        if kernel.spills and AMD_GPUS[architecture].is_instinct:
            found.append(f"{kernel.name} spills {kernel.spills} vector registers")
    return found
