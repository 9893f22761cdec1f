"""What several commands need before they import Triton or vLLM."""

import argparse
import os
from importlib import metadata

from dsv4_kernels.gpus import AMD_GPUS
from vllm_dsv4_rocm import cpu, settings

ARCHITECTURES = tuple(AMD_GPUS)


def positive(text: str) -> int:
    """An argument type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def use_best_device() -> str:
    """Name the first GPU, or else set this process up for the CPU and name that."""
    import torch

    if torch.cuda.is_available() and not settings.load().cpu:
        return "cuda:0"
    os.environ.update(cpu.ENVIRONMENT)
    return "cpu"


def versions() -> dict[str, str]:
    import torch
    import triton

    found = {"torch": str(torch.__version__), "triton": triton.__version__}
    for package in ("vllm", "vllm-dsv4-rocm"):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found
