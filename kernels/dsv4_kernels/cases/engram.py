"""Cases of Engram's look-up and gate."""

import itertools
from typing import Any

import torch

from dsv4_kernels import dims
from dsv4_kernels.cases.case import BF16, EXACT, Case, Inputs, Served, one_result, tensor_case
from dsv4_kernels.cases.random_batch import (
    DECODE,
    FEW,
    MIXED,
    NOTHING,
    RandomBatch,
    batch_case,
    spread,
)
from dsv4_kernels.cases.rng import Rng
from dsv4_kernels.ops.engram import SCALE_GROUP, Hashing, History, Table

_PRIMES = (67, 71, 73, 79, 83, 89, 97, 101)
_CLASSES = 99092


def engram_lookup(
    step: RandomBatch,
    num_heads: int,
    width: int = 256,
    longest: int = 4,
    vocab_size: int = 48,
    pad_class: int = 2,
) -> Inputs:
    rng, primes = step.rng, list(itertools.islice(itertools.cycle(_PRIMES), num_heads))
    first_rows = itertools.accumulate(primes, initial=0)
    lengths = itertools.cycle(range(2, longest + 1))
    hashing = Hashing(
        classes=rng.integers(0, _CLASSES, vocab_size),
        pad_class=pad_class,
        multipliers=rng.integers(0, 2**63 // _CLASSES, longest, dtype=torch.int64) | 1,
        heads=rng.tensor(list(zip(lengths, primes, first_rows, strict=False)), torch.int64),
    )
    codes = rng.integers(0, 256, sum(primes), width, dtype=torch.uint8)
    codes.masked_fill_(codes & 0x7F == 0x7F, 0x80)  # NaN becomes -0.
    scales = rng.integers(110, 130, len(codes), width // SCALE_GROUP, dtype=torch.uint8)
    # Padding's ids are anything.
    token_ids = rng.integers(-1, vocab_size + 1, step.num_tokens)
    lookback = rng.integers(-1, vocab_size, len(step.requests), longest - 1)
    history = History(token_ids, step.batch.spans, lookback)
    return one_result(EXACT, history, hashing, Table(codes, scales))


def engram_gate(rng: Rng, num_tokens: int, hidden_size: int) -> Inputs:
    # So small that the epsilon of V4 would show.
    states = rng.normal(num_tokens, dims.HC_MULT, hidden_size) * 2**-11
    keys_and_value = rng.normal(num_tokens, (dims.HC_MULT + 1) * hidden_size) * 2**-10
    states[:1, 0] = 0
    weights = (rng.normal(dims.HC_MULT, hidden_size) + 1.5 for _ in range(2))
    return one_result(BF16, states, keys_and_value, *weights, 1e-20)


CASES = [
    batch_case(engram_lookup, "decode", DECODE, 6, padding=2, quick=True),
    batch_case(engram_lookup, "every head", MIXED, 24),
    batch_case(engram_lookup, "short n-grams", [(0, 5), (1, 3)], 3, 64, 2),
    batch_case(engram_lookup, "long n-grams", FEW, 5, 32, 6),
    batch_case(engram_lookup, "empty", NOTHING, 3),
    tensor_case(engram_gate, "ragged", 5, 384, quick=True),
    tensor_case(engram_gate, "empty", 0, 128),
]


def _served_engram_lookup(history: History, hashing: Hashing, table: Table) -> Case:
    num_heads, requests = len(hashing.heads), spread(len(history.token_ids))
    sizes = table.codes.shape[1], len(hashing.multipliers), len(hashing.classes), hashing.pad_class
    return batch_case(engram_lookup, f"{num_heads} heads", requests, num_heads, *sizes)


def _served_engram_gate(states: torch.Tensor, *_: Any) -> Case:
    return tensor_case(engram_gate, f"width {states.shape[2]}", len(states), states.shape[2])


SERVED: Served = {"engram_lookup": _served_engram_lookup, "engram_gate": _served_engram_gate}
