"""Every kernel against its reference: interpreted on a CPU, compiled on a GPU."""

import pytest
import torch

from dsv4_kernels import flydsl_ops
from dsv4_kernels.cases import CASES, Draw, check
from dsv4_kernels.cases.case import differences
from dsv4_kernels.cases.large import LARGE_CASES
from dsv4_kernels.device import AMD_TARGETS, detect, rehearse
from dsv4_kernels.ops import OPS
from tests.conftest import HAS_GPU
from tests.ops.poison import poisoned
from vllm_dsv4_rocm import self_check


def test_every_op_has_cases():
    assert {case.op for case in CASES} == set(OPS)


@pytest.mark.parametrize("case", CASES + LARGE_CASES * HAS_GPU, ids=str)
def test_kernel_matches_reference(case, device):
    target = detect(device)
    assert not check(case, poisoned(OPS[case.op].on(target)), device, target.fnuz_window)


@pytest.mark.gpu
@pytest.mark.parametrize("case", self_check.CASES, ids=str)
@pytest.mark.parametrize("architecture", AMD_TARGETS)
def test_each_amd_targets_path_matches_reference(architecture, case, device):
    """Without a GPU, `tests/amd/test_op_cases.py` runs each target's assembly instead."""
    target = rehearse(AMD_TARGETS[architecture], device)
    assert not check(case, poisoned(OPS[case.op].on(target)), device, target.fnuz_window)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [case for case in CASES if case.op == "kv_insert"], ids=str)
def test_flydsl_matches_reference(case, device):
    target = detect(device)
    if problem := flydsl_ops.problem(target):
        pytest.skip(problem)
    assert not check(case, flydsl_ops.ops(target)[case.op], device, target.fnuz_window)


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
