"""The cases on which every implementation of an op must match its reference.

Each of `attention`, `indexer`, `joined`, `dense`, `moe` and `by_token` has, for its ops:

- a builder named after the op, which makes its inputs at any size;
- CASES, which are small enough for Triton's interpreter;
- SERVED, which turns the arguments of a recorded launch into a case. See `served`.
"""

from dsv4_kernels.cases import attention, by_token, dense, indexer, joined, moe
from dsv4_kernels.cases.case import Case, Inputs, check, tensor_case
from dsv4_kernels.cases.random_batch import RandomBatch, batch_case
from dsv4_kernels.cases.rng import Rng

__all__ = [
    "CASES",
    "QUICK_CASES",
    "Case",
    "Inputs",
    "RandomBatch",
    "Rng",
    "batch_case",
    "check",
    "tensor_case",
]

CASES = attention.CASES + indexer.CASES + joined.CASES + dense.CASES + moe.CASES + by_token.CASES
QUICK_CASES = [case for case in CASES if case.quick]
