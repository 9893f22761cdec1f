"""What an instruction costs a compute unit, in cycles. docs/emulator.md gives the assumptions.

A compute unit has four SIMDs. On a Radeon that is a workgroup processor, which is also what its
driver counts.
"""

import re
from typing import NamedTuple

import numpy as np

from amdcost.trace import Access, Event
from amdsim.gpus import GPUS
from amdsim.memory import Array

_SIMDS = 4
_QUARTER_RATE = re.compile(r"v_(exp|rcp|rsq|log|sqrt|mul_lo_u32|mul_hi|mad_(co_)?[iu]64)")
_MATRIX = re.compile(r"v_(?:mfma|wmma)\w*?_(\d+)x(\d+)x(\d+)")
_LDS_BYTES = 128
"""What 32 banks move in a cycle."""
_UNBANKED_CYCLES = 2
"""For a permutation of lanes, which passes through LDS's crossbar."""
# Which of four cycles serves each four of 32 lanes, in an Instinct's 16-byte read.
_WIDE_READ_PHASES = {32: np.array([0, 1, 2, 3, 1, 0, 3, 2]), 64: np.array([0, 1, 1, 0, 1, 0, 0, 1])}


class Card(NamedTuple):
    name: str
    gigahertz: float
    terabytes_per_second: float
    matrix_flops: int
    """A SIMD's in a cycle, in 16-bit types. FP8 doubles it."""
    read_banks: int = 32
    """Of LDS, for reads of 8 bytes or more."""


CARDS = {
    "gfx90a": Card("one die of an MI250", 1.7, 1.6, 256),
    "gfx942": Card("MI300X", 2.1, 5.3, 512),
    "gfx950": Card("MI355X", 2.4, 8.0, 1024, read_banks=64),
    "gfx1100": Card("RX 7900 XTX", 2.5, 0.96, 256),
    "gfx1151": Card("Strix Halo", 2.9, 0.256, 256),
    "gfx1201": Card("R9700", 2.92, 0.64, 512),
}


def is_matrix(event: Event) -> bool:
    return event.text.startswith(("v_mfma", "v_wmma"))


def memory_cycles(architecture: str, num_bytes: float) -> float:
    """Each compute unit gets an equal share of the peak bandwidth."""
    card = CARDS[architecture]
    per_cycle = 1000 * card.terabytes_per_second / card.gigahertz / GPUS[architecture].compute_units
    return num_bytes / per_cycle


def vector_cycles(architecture: str, event: Event) -> float:
    """A SIMD takes four cycles for 64 lanes on an Instinct, and one for 32 on a Radeon."""
    if not event.text.startswith("v_"):
        return 0
    cycles = 4 if GPUS[architecture].cdna else 1
    return event.waves * cycles * (4 if _QUARTER_RATE.match(event.text) else 1) / _SIMDS


def matrix_cycles(architecture: str, event: Event) -> float:
    if not (found := _MATRIX.match(event.text)):
        return 0
    m, n, k = map(int, found.groups())
    flops = CARDS[architecture].matrix_flops * (2 if re.search("fp?8", event.name) else 1)
    return event.waves * 2 * m * n * k / flops / _SIMDS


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


def lds_cycles(architecture: str, event: Event) -> float:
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
    return event.waves * cycles / (1 if GPUS[architecture].cdna else 2)
