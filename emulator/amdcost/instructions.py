"""What one wave's instruction costs each unit, in cycles."""

import re
from typing import NamedTuple

import numpy as np

from amdcost.cards import CARDS
from amdcost.trace import Access, Event
from amdsim.gpus import GPUS
from amdsim.memory import Array

_QUARTER_RATE = re.compile(r"v_(exp|rcp|rsq|log|sqrt|mul_lo_u32|mul_hi|mad_(co_)?[iu]64)")
_MATRIX = re.compile(r"v_(?:mfma|wmma)\w*?_(\d+)x(\d+)x(\d+)")
_LDS_BYTES, _LOAD_BYTES = 128, 64
"""What LDS's 32 banks move in a cycle, and what the path to the caches does."""
_UNBANKED_CYCLES = 2
"""For a permutation of lanes, which passes through LDS's crossbar."""
# Which of four cycles serves each four of 32 lanes, in an Instinct's 16-byte read.
_WIDE_READ_PHASES = {32: np.array([0, 1, 2, 3, 1, 0, 3, 2]), 64: np.array([0, 1, 1, 0, 1, 0, 0, 1])}


class Cycles(NamedTuple):
    vector: float = 0
    matrix: float = 0
    """These two are a SIMD's, and the next two a compute unit's."""
    lds: float = 0
    loads: float = 0


def issue_cycles(architecture: str) -> int:
    """A SIMD takes four cycles for 64 lanes on an Instinct, and one for 32 on a Radeon."""
    return 4 if GPUS[architecture].cdna else 1


def _matrix_cycles(architecture: str, event: Event) -> float:
    if not (found := _MATRIX.match(event.text)):
        return 0
    m, n, k = map(int, found.groups())
    flops = CARDS[architecture].matrix_flops * (2 if re.search("fp?8", event.name) else 1)
    return 2 * m * n * k / flops


def _phases(architecture: str, access: Access, banks: int) -> Array:
    """For each lane, the cycle in which it is served if nothing conflicts."""
    gpu = GPUS[architecture]
    lane = np.arange(gpu.lanes)
    if gpu.cdna and access.size == 16 and not access.is_store:
        return np.asarray(lane // 32 * 4 + _WIDE_READ_PHASES[banks][lane // 4 % 8])
    return lane // min(32, 4 * banks // access.size)


def _bank_cycles(architecture: str, access: Access) -> int:
    """One wave's. Lanes that share a cycle wait for each other if they want one bank's words."""
    is_wide_read = access.size > 4 and not access.is_store
    banks = CARDS[architecture].read_banks if is_wide_read else 32
    wave = access.live.any(1).argmax()
    words = access.addresses[wave, :, None] // 4 + np.arange(max(1, access.size // 4))
    phases, live = _phases(architecture, access, banks), access.live[wave]
    return sum(
        int(np.bincount(np.unique(words[(phases == phase) & live]) % banks, minlength=1).max())
        for phase in np.unique(phases)
    )


def _lds_cycles(architecture: str, event: Event) -> float:
    """A Radeon's workgroup processor has two halves of LDS."""
    accesses = [access for access in event.accesses if access.is_lds]
    if not accesses:
        cycles: float = _UNBANKED_CYCLES if event.text.startswith("ds_") else 0
    elif event.text.startswith("ds_"):
        cycles = sum(_bank_cycles(architecture, access) for access in accesses)
    elif event.text.startswith("s_wait"):
        cycles = 0  # The emulator lands a load into LDS at its wait. It was paid for at its issue.
    else:
        cycles = GPUS[architecture].lanes * accesses[0].size / _LDS_BYTES
    return cycles / (1 if GPUS[architecture].cdna else 2)


def _load_cycles(architecture: str, event: Event) -> float:
    """Activations pay too, wherever they come from. A lane takes a word's time at least."""
    sizes = [access.size for access in event.accesses if not access.is_lds]
    if not (sizes and event.is_vector_memory):
        return 0
    return GPUS[architecture].lanes * max(sizes[0], 4) / _LOAD_BYTES


def cycles(architecture: str, event: Event) -> Cycles:
    if event.text.startswith("v_"):
        vector = issue_cycles(architecture) * (4 if _QUARTER_RATE.match(event.text) else 1)
        return Cycles(vector, _matrix_cycles(architecture, event))
    return Cycles(lds=_lds_cycles(architecture, event), loads=_load_cycles(architecture, event))
