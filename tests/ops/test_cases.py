"""Every kernel against its reference: interpreted on a CPU, compiled on a GPU."""

import pytest
import torch

from dsv4_kernels.cases import CASES, Draw, check
from dsv4_kernels.cases.case import differences
from dsv4_kernels.device import detect
from dsv4_kernels.ops import OPS


def test_every_op_has_cases():
    assert {case.op for case in CASES} == set(OPS)


def poisoned(launcher):
    """Run with every new tensor full of NaN or of the largest integer."""

    def run(*args):
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            return launcher(*args)
        finally:
            torch.use_deterministic_algorithms(False)

    return run


@pytest.mark.parametrize("case", CASES, ids=str)
def test_kernel_matches_reference(case, device):
    target = detect(device)
    assert not check(case, poisoned(OPS[case.op].on(target)), device, target.fnuz_window)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize(
    "case", [case for case in CASES if not case.far and case.name != "empty"], ids=str
)
def test_graph_replay_matches_eager(case, backend, device):
    """Capture fails on any host synchronisation."""
    op = OPS[case.op]
    function = op.on(detect(device)) if backend == "triton" else op.reference
    eager, captured = (case.make(Draw(device)) for _ in range(2))
    expected = eager.observe(function(*eager.args))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*captured.args)
    graph.replay()
    exact = {name: seen._replace(tolerance=0, outliers=0) for name, seen in expected.items()}
    assert not differences(captured.observe(result), exact)
