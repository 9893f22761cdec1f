"""vLLM's engine under its real ROCm platform, on a CPU. `docs/emulator.md` lists the limits.

This module imports nothing heavy: it only describes the environment of such a process.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from vllm_dsv4_rocm import cpu

GPUS = 8
MEMORY_BYTES = 2 << 30
"""vLLM fills what it is told of with cache, and here that is the host's memory."""

_ARCHITECTURE = "EMULATED_AMD_GPU"
_SOURCE_ROOT = Path(__file__).resolve().parents[1]


def architecture() -> str:
    """The GPU of this process."""
    return os.environ[_ARCHITECTURE]


def gpu_name() -> str:
    return f"Emulated {architecture()}"


def environment(gpu: str, inherited: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The variables of a Python process in which every GPU is an emulated `gpu`."""
    paths = [str(_SOURCE_ROOT / "site"), str(_SOURCE_ROOT), inherited.get("PYTHONPATH", "")]
    kept = {name: value for name, value in inherited.items() if name not in cpu.ENVIRONMENT}
    return {
        **cpu.LOCAL_ENVIRONMENT,
        **kept,
        _ARCHITECTURE: gpu,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        # vLLM keeps Triton only when no GPU is visible on purpose.
        "CUDA_VISIBLE_DEVICES": "",
        "HIP_VISIBLE_DEVICES": "",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        # These select compiled libraries: RCCL, AITER's all-reduce, and vLLM's thin GEMM.
        "VLLM_DISABLE_PYNCCL": "1",
        "VLLM_ROCM_USE_AITER_CUSTOM_AR": "0",
        "VLLM_ROCM_USE_SKINNY_GEMM": "0",
    }


def platform_class() -> str:
    """The entry point of `vllm.platform_plugins`."""
    return "rocm_on_cpu.platform.RocmOnCpu"
