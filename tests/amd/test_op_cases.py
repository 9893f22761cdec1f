"""Every kernel against its reference, as each AMD GPU's assembly in the emulator."""

import pytest
import torch

import amdsim
from dsv4_kernels.cases import CASES, check
from dsv4_kernels.device import AMD_TARGETS
from dsv4_kernels.ops import OPS
from tests.amd.real_cases import REAL_CASES
from tests.emulator.child import in_child
from tests.ops.poison import poisoned

pytestmark = pytest.mark.cpu

# Waves that take turns expose a missing barrier, and each direction exposes different ones.
ORDERS = {
    "gfx90a": "backward",
    "gfx942": "forward",
    "gfx950": "forward",
    "gfx1100": "forward",
    "gfx1151": "backward",
    "gfx1201": "forward",
}


def differences(architecture, order, real, index):
    """A case holds closures, so the child gets its place in a list."""
    case, target = (REAL_CASES if real else CASES)[index], AMD_TARGETS[architecture]
    with amdsim.emulating(architecture, order):
        launcher = poisoned(OPS[case.op].on(target))
        return check(case, launcher, torch.device("cpu"), target.fnuz_window)


def on(architectures, cases):
    """One worker takes all of an architecture, so that it loads each kernel once."""
    return [
        pytest.param(name, index, id=f"{name}-{case}", marks=pytest.mark.xdist_group(name))
        for name in architectures
        for index, case in enumerate(cases)
    ]


@pytest.mark.parametrize(("architecture", "index"), on(AMD_TARGETS, CASES))
def test_assembly_matches_reference(architecture, index):
    assert not in_child(differences, architecture, ORDERS[architecture], False, index)


@pytest.mark.parametrize(("architecture", "index"), on(("gfx942", "gfx950"), REAL_CASES))
def test_assembly_matches_reference_at_real_widths(architecture, index):
    assert not in_child(differences, architecture, "together", True, index)
