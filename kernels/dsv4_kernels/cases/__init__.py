"""The cases on which every implementation of an op must match its reference.

Each of `MODULES` has, for its ops:

- a builder named after the op, which makes its inputs at any size;
- CASES, which are small enough for Triton's interpreter;
- SERVED, which turns the arguments of a recorded launch into a case. See `served`.
"""

from dsv4_kernels.cases import (
    attention,
    by_token,
    candidates,
    dense,
    engram,
    indexer,
    joined,
    latents,
    mhc,
    moe,
)
from dsv4_kernels.cases.case import Case, Inputs, check, tensor_case
from dsv4_kernels.cases.random_batch import RandomBatch, batch_case
from dsv4_kernels.cases.rng import Rng

__all__ = [
    "CASES",
    "MODULES",
    "QUICK_CASES",
    "Case",
    "Inputs",
    "RandomBatch",
    "Rng",
    "batch_case",
    "check",
    "tensor_case",
]

MODULES = (attention, latents, indexer, candidates, joined, mhc, dense, engram, moe, by_token)
CASES: list[Case] = [case for module in MODULES for case in module.CASES]
QUICK_CASES = [case for case in CASES if case.quick]
