"""Damage planted in the real kernels' assembly makes their emulated cases fail."""

import dataclasses
import re
from typing import NamedTuple

import pytest
import torch

import amdsim
from dsv4_kernels.cases import CASES, check
from dsv4_kernels.gpus import AMD_GPUS
from dsv4_kernels.registry import OPS
from tests.emulator.child import in_child

pytestmark = [pytest.mark.cpu, pytest.mark.xdist_group("emulator")]

WRONG, OUTSIDE = "values differ", "an access outside the tensors"


class Damage(NamedTuple):
    architecture: str
    case: str
    pattern: str
    replacement: str
    symptom: str = WRONG
    most: int = 0
    """How many matches in each kernel to replace, or 0 for all."""
    order: str = "together"


NO_BARRIERS = Damage("gfx942", "sparse_mla: window decode", "s_barrier", "s_nop 0")
DAMAGES = {
    "-0 reaches fnuz, where it is NaN": Damage(
        "gfx942", "index_logits: decode", "0x7f7f7f7f", "0xffffffff"
    ),
    "no barriers, first wave first": NO_BARRIERS._replace(order="forward"),
    "no barriers, last wave first": NO_BARRIERS._replace(order="backward"),
    "no wait for loads into LDS": Damage(
        "gfx950", "linear: FP8, shared inputs", r"vmcnt\(\d+\)", "vmcnt(63)"
    ),
    "a plain read for a transposing one": Damage("gfx950", "sparse_mla: C4 decode", "_tr_b16", ""),
    "one MFMA dropped": Damage(
        "gfx942", "experts: fp4, one token", r"v_mfma.*\], v\[\d+:\d+\]\n", "s_nop 0\n", most=1
    ),
    "the wrong byte of FP4": Damage(
        "gfx950",
        "experts: fp4, one token",
        r"(f16_fp4.*)op_sel:\[1,0,0\]",
        r"\1op_sel:[0,1,0]",
        most=1,
    ),
    "masked lanes pass the buffer's range check": Damage(
        "gfx942", "linear: FP8", "0x7ffffffe", "0xfffffffe", OUTSIDE
    ),
    "an offset past 4 GiB loses its high word": Damage(
        "gfx942", "rms_norm: past 4 GiB", r"s_addc_u32 (s\d+, s\d+), s\d+", r"s_addc_u32 \1, 0"
    ),
}


class Damaging(amdsim.EmulatedDriver):
    def __init__(self, damage):
        super().__init__(damage.architecture, damage.order)
        self.damage, self.matches = damage, 0

    def submit(self, launch):
        damage = self.damage
        text, matches = re.subn(
            damage.pattern, damage.replacement, launch.assembly, count=damage.most
        )
        self.matches += matches
        super().submit(dataclasses.replace(launch, assembly=text))


def trial(damage):
    """How often the pattern matched, and what went wrong."""
    (case,) = (case for case in CASES if str(case) == damage.case)
    gpu = AMD_GPUS[damage.architecture]
    with Damaging(damage).activated() as driver:
        try:
            lines = check(case, OPS[case.op].on(gpu), torch.device("cpu"), gpu.fnuz_window)
        except amdsim.Fault as fault:
            lines = [str(fault)]
    return driver.matches, "\n".join(lines)


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_damage_is_caught(damage):
    matches, complaints = in_child(trial, damage._replace(replacement=r"\g<0>"))
    assert matches and not complaints, "the control, which replaces each match with itself"
    matches, complaints = in_child(trial, damage)
    assert matches and damage.symptom in complaints
