"""Run cases on the user's own GPU, which each chosen backend must pass before it serves."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch

from dsv4_kernels import cases, offline, recording
from dsv4_kernels.device import Target
from dsv4_kernels.ops import OPS
from vllm_dsv4_rocm.errors import one_line

Check = tuple[cases.Case, Callable[..., Any]]
"""A case, and the function that must pass it."""

_NAMES = {
    "rms_norm": ["query and KV"],
    "kv_insert": ["decode"],
    "compress": ["C4 decode", "C128 decode", "index keys"],
    "index_query": ["64 heads"],
    "index_logits": ["decode", "prefill"],
    "top_k": ["around k", "near ties", "negative"],
    "fill_spans": ["mixed"],
    "sparse_mla": ["C4 decode", "C4, 64 heads", "C128 prefill, 40 heads"],
    "mhc_step": ["between sublayers"],
    "mhc_post": ["ragged"],
    "linear": ["FP8", "wo_a", "clamped SwiGLU", "FP8, long", "FP8, shared inputs, 40 tokens"],
    "route": ["160 experts", "hash"],
    "experts": ["fp4, clamped", "fp4, a later rank", "fp8, clamped"],
    "batched_experts": ["fp4, clamped"],
    "combine": ["with the shared expert"],
}
_BY_NAME = {(case.op, case.name): case for case in cases.CASES}
CASES = [_BY_NAME[op, name] for op, names in _NAMES.items() for name in names]
"""For Triton's interpreter, which has no binaries to list, and is too slow for real shapes."""


def compile_launches(launches: Iterable[recording.Launch], target: Target) -> None:
    """Compile them side by side. A failure comes again, and is reported, when its case runs."""
    with contextlib.suppress(Exception), offline.compiling_only():
        recording.replay(launches, target)


def compile_ahead(some: Iterable[cases.Case], device: torch.device, target: Target) -> None:
    """Compile the Triton kernels of these cases side by side. `problem` reports any failure."""
    if device.type == "cpu":
        return
    with contextlib.suppress(Exception), offline.compiling_only():
        for case in some:
            if not case.far:
                OPS[case.op].on(target)(*case.make(cases.Draw(device, target.fnuz_window)).args)


def problem(
    case: cases.Case, function: Callable[..., Any], device: torch.device, target: Target
) -> str | None:
    """How `function` fails `case`, if it does."""
    try:
        wrong = cases.check(case, function, device, target.fnuz_window)
    except Exception as error:  # A kernel can fail to compile or launch in many ways.
        return one_line(error)
    return wrong[0] if wrong else None


def first_problem(checks: Iterable[Check], device: torch.device, target: Target) -> str | None:
    for case, function in checks:
        if found := problem(case, function, device, target):
            return f"{case}: {found}"
    return None
