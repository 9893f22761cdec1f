"""Build every kernel that the released models use for an AMD GPU, with no GPU present."""

from collections.abc import Iterator, Sequence

from vllm.config import VllmConfig

from dsv4_kernels import offline, recording
from dsv4_kernels.device import AMD_TARGETS
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint import released
from vllm_dsv4_rocm.checkpoint.spec import Format
from vllm_dsv4_rocm.expert_parallel import preflight
from vllm_dsv4_rocm.launches import unstarted

_MEMORY = 192 << 30
_MODELS: list[tuple[str, Format, str]] = [
    ("flash", "fp4", "mtp"),
    ("flash", "fp8", "mtp"),
    ("pro", "fp4", "dspark"),
]
_DRAFT_TOKENS = {"mtp": 1, "dspark": 6}
_TRANSPORTS = {preflight.HIGH_THROUGHPUT: 8192, preflight.LOW_LATENCY: 256}
"""Each with the batched tokens of its recipe."""


def _deployments(architecture: str) -> Iterator[VllmConfig]:
    """Flash, Flash-Base and Pro with their drafts, at TP1 and TP8, and at DP8 over DeepEP."""
    for name, kind, draft in _MODELS:
        content = released.config(name, draft=draft, kind=kind)
        layouts: list[dict[str, object]] = [{"tensor_parallel_size": ranks} for ranks in (1, 8)]
        if architecture in preflight.ARCHITECTURES:
            spread = {"data_parallel_size": preflight.NODE, "enable_expert_parallel": True}
            layouts += [
                spread | {"all2all_backend": backend, "max_num_batched_tokens": tokens}
                for backend, tokens in _TRANSPORTS.items()
            ]
        for layout in layouts:
            speculative = {"method": draft, "num_speculative_tokens": _DRAFT_TOKENS[draft]}
            yield unstarted.engine_config(content, speculative_config=speculative, **layout)


def build(architecture: str) -> list[offline.Resources]:
    target, flags = AMD_TARGETS[architecture], settings.load({})
    launches: list[recording.Launch] = []
    with offline.pretending(architecture):
        for config in _deployments(architecture):
            launches += unstarted.launches(config, flags, target, _MEMORY)
    with offline.compiling_for(architecture) as built:
        recording.replay(launches, target)
    return sorted(map(offline.resources, built.values()))


def problems(architecture: str, kernels: Sequence[offline.Resources]) -> list[str]:
    """Spills only cost speed. They count on Instinct GPUs, which have twice the registers."""
    found = []
    for kernel in kernels:
        if kernel.lds_bytes > AMD_TARGETS[architecture].lds_bytes:
            found.append(f"{kernel.name} needs {kernel.lds_bytes} bytes of LDS")
        if kernel.products and not kernel.matrix_instructions:
            found.append(f"{kernel.name} multiplies without the matrix unit")
        if kernel.spills and architecture.startswith("gfx9"):
            found.append(f"{kernel.name} spills {kernel.spills} vector registers")
    return found
