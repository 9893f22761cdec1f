"""What several commands need before they import Triton or vLLM."""

import argparse
import importlib
import os
from importlib import metadata

from dsv4_kernels.gpus import AMD_GPUS
from vllm_dsv4_rocm import cpu, settings

ARCHITECTURES = tuple(AMD_GPUS)
_ABSENT = "not installed"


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


def _imported_version(name: str) -> str:
    """ROCm's Triton is installed under several names, so only the module itself can tell."""
    try:
        return str(importlib.import_module(name).__version__)
    except ModuleNotFoundError:
        return _ABSENT


def _installed_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return _ABSENT


def versions() -> dict[str, str]:
    found = {name: _imported_version(name) for name in ("torch", "triton")}
    return found | {name: _installed_version(name) for name in ("vllm", "vllm-dsv4-rocm")}


def rocm_version() -> str | None:
    """The one that torch was built for, or None with another build."""
    if _imported_version("torch") == _ABSENT:
        return None
    import torch

    return getattr(torch.version, "rocm", None) or torch.version.hip


def add_model_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", choices=("v4", "v4.1"), default="v4", help="the generation (v4)")
