"""Every kernel against its reference, as each AMD GPU's assembly in the emulator."""

import pytest
import torch

import amdsim
from dsv4_kernels.cases import CASES, Rng, check
from dsv4_kernels.cases.case import EXACT, Observed
from dsv4_kernels.cases.case import differences as compare
from dsv4_kernels.gpus import AMD_GPUS
from dsv4_kernels.registry import OPS, triton_ops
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


def joined_and_apart(architecture):
    """How the results of joined launches differ from those of their parts."""
    gpu, cpu = AMD_GPUS[architecture], torch.device("cpu")
    ops = triton_ops(gpu)

    def write_apart(window, rows, indexing, spans, positions, cos_sin):
        ops.kv_insert(window.q, window.kv, positions, cos_sin, window.cache, window.eps)
        for each in (rows, indexing.keys):
            ops.compress(each.kv_score, each.weights, spans, cos_sin, each.state, each.cache)
        return ops.index_query(indexing.q, indexing.weights, positions, cos_sin)

    def combine_apart(*args):
        return ops.combine(*args[:-2], ops.linear(*args[-2:]))

    def bits(name, function):
        inputs = next(case for case in CASES if str(case) == name).make(Rng(cpu, gpu.fnuz_window))
        observed = inputs.observe(function(*inputs.args))
        return {key: Observed(each.values, EXACT) for key, each in observed.items()}

    pairs = (
        ("write_caches: C4", ops.write_caches, write_apart),
        ("combine: with its down projection", ops.combine, combine_apart),
    )
    with amdsim.emulating(architecture):
        return [x for name, a, b in pairs for x in compare(bits(name, a), bits(name, b))]


@pytest.mark.parametrize(
    "architecture", [pytest.param(name, marks=full_unless(name == CI_GPU)) for name in AMD_GPUS]
)
def test_joined_launches_give_the_bits_of_their_parts(architecture):
    """So the race between one stream and several decides only the speed."""
    assert not in_child(joined_and_apart, architecture)
