"""Every kernel against its reference, as each AMD GPU's assembly in the emulator."""

import pytest
import torch

import amdsim
from dsv4_kernels.cases import CASES, check
from dsv4_kernels.gpus import AMD_GPUS
from dsv4_kernels.registry import OPS
from tests.amd.real_cases import REAL_CASES
from tests.emulator.child import in_child
from tests.marks import CI_GPU, full_unless
from tests.ops.poison import poisoned

pytestmark = pytest.mark.cpu

# Waves that take turns expose a missing barrier, and each direction exposes different ones.
BACKWARD = {"gfx90a", "gfx1151"}
QUICK_IN_CI = {"gfx950", "gfx90a", "gfx1100", "gfx1201"}


def differences(architecture, order, real, index):
    """A case holds closures, so the child gets its place in a list."""
    case, gpu = (REAL_CASES if real else CASES)[index], AMD_GPUS[architecture]
    with amdsim.emulating(architecture, order):
        launcher = poisoned(OPS[case.op].on(gpu))
        return check(case, launcher, torch.device("cpu"), gpu.fnuz_window)


def on(architectures, cases):
    """One worker takes all of an architecture, so that it loads each kernel once."""

    def marks(name, case):
        is_in_ci = name == CI_GPU or (case.quick and name in QUICK_IN_CI)
        return [pytest.mark.xdist_group(name), *full_unless(is_in_ci)]

    return [
        pytest.param(name, index, id=f"{name}-{case}", marks=marks(name, case))
        for name in architectures
        for index, case in enumerate(cases)
    ]


@pytest.mark.parametrize(("architecture", "index"), on(AMD_GPUS, CASES))
def test_assembly_matches_reference(architecture, index):
    order = "backward" if architecture in BACKWARD else "forward"
    assert not in_child(differences, architecture, order, False, index)


@pytest.mark.parametrize(("architecture", "index"), on(("gfx942", "gfx950"), REAL_CASES))
def test_assembly_matches_reference_at_real_widths(architecture, index):
    assert not in_child(differences, architecture, "together", True, index)
