"""Every kernel against its reference: interpreted on a CPU, compiled on a GPU."""

from dataclasses import replace

import pytest
import torch

from dsv4_kernels.cases import CASES, QUICK_CASES, Rng, check, moe, tensor_case
from dsv4_kernels.cases.case import differences
from dsv4_kernels.cases.large import LARGE_CASES
from dsv4_kernels.device import adapt, detect
from dsv4_kernels.gpus import AMD_GPUS, find
from dsv4_kernels.registry import OPS
from dsv4_kernels.tiles import ANY
from dsv4_kernels.tiles.experts import ExpertTile
from tests.amd.real_cases import REAL_CASES
from tests.conftest import HAS_GPU
from tests.ops.poison import poisoned
from vllm_dsv4_rocm.backends.flydsl import FLYDSL

UNLISTED = "sm_80"


@pytest.fixture(autouse=True)
def _free_memory():
    """Workers share the GPU, and some cases reserve many GiB."""
    yield
    torch.cuda.empty_cache()


def test_every_op_has_cases():
    assert {case.op for case in CASES} == set(OPS)


@pytest.mark.parametrize("case", CASES + LARGE_CASES if HAS_GPU else CASES, ids=str)
def test_kernel_matches_reference(case, device):
    gpu = detect(device)
    assert not check(case, poisoned(OPS[case.op].on(gpu)), device, gpu.fnuz_window)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*QUICK_CASES, *REAL_CASES], ids=str)
@pytest.mark.parametrize("architecture", [*AMD_GPUS, UNLISTED])
def test_each_targets_path_matches_reference(architecture, case, device):
    """Without a GPU, `tests/amd/test_op_cases.py` runs each AMD GPU's assembly instead."""
    gpu = adapt(find(architecture), device)
    assert not check(case, poisoned(OPS[case.op].on(gpu)), device, gpu.fnuz_window)


@pytest.mark.gpu
@pytest.mark.parametrize("block_n", [64, 128, 256])
@pytest.mark.parametrize("table", ["experts_fp4", "experts_fp4_narrow"])
def test_the_smallest_fp4_dot_matches_reference(table, block_n, device):
    """The tuner tries such tiles. See `plan.gemm` for what Triton makes of them."""
    tile = ExpertTile(block_m=8, block_n=block_n, block_k=64, steps=2, num_stages=2)
    gpu = detect(device)
    gpu = replace(gpu, tiles=replace(gpu.tiles, **{table: {ANY: tile}}))
    case = tensor_case(moe.experts, "narrow", "fp4", 3, 8, 4096, 384)
    assert not check(case, poisoned(OPS[case.op].on(gpu)), device, gpu.fnuz_window)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [case for case in CASES if case.op == "kv_insert"], ids=str)
def test_flydsl_matches_reference(case, device):
    gpu = detect(device)
    if problem := FLYDSL.unavailable("kv_insert", gpu):
        pytest.skip(problem)
    assert not check(case, FLYDSL.ops("kv_insert", gpu)[case.op], device, gpu.fnuz_window)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize(
    "case", [case for case in CASES if not case.past_4_gib and case.name != "empty"], ids=str
)
def test_graph_replay_matches_eager(case, backend, device):
    """Capture fails on any host synchronisation."""
    op = OPS[case.op]
    function = op.on(detect(device)) if backend == "triton" else op.reference
    eager, captured = (case.make(Rng(device)) for _ in range(2))
    expected = eager.observe(function(*eager.args))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*captured.args)
    graph.replay()
    exact = {name: seen._replace(tolerance=0, outliers=0) for name, seen in expected.items()}
    assert not differences(captured.observe(result), exact)
