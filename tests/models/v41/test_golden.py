"""V4.1 against DeepSeek's own code: prefill, cache hits, chunks, decode and the draft."""

import itertools

import pytest

from tests.conftest import HAS_GPU
from tests.marks import full_unless
from tests.models.test_sharing import SHARED
from tests.models.v41 import oracle
from tests.models.v41.oracle import assert_passes
from vllm_dsv4_rocm import settings

TP2 = {"tensor_parallel_size": 2}
LAYOUTS = {
    "TP2": TP2,
    "TP2, shared": TP2 | {"env": SHARED},
    "TP2 with expert parallelism": TP2 | {"enable_expert_parallel": True},
    "PP2": {"pipeline_parallel_size": 2},
}


@pytest.mark.parametrize(
    ("name", "draft"),
    [
        pytest.param(*pair, marks=full_unless(pair == ("odd", True)))
        for pair in itertools.product(oracle.CASES, (False, True))
    ],
)
def test_one_rank(golden, name, draft):
    """On a GPU, under the default graphs."""
    assert_passes(golden(name), name, draft, enforce_eager=not HAS_GPU)


@pytest.mark.cpu
@pytest.mark.full
@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks(golden, layout):
    # The second stage starts at the layer whose rows all later ones read.
    assert_passes(golden("odd"), "odd", layout != "PP2", **LAYOUTS[layout])


@pytest.mark.cpu
@pytest.mark.full
def test_with_the_kernels_that_only_v41_has(golden):
    """A CPU engine otherwise runs the references."""
    flags = {settings.variable(family): "triton" for family in ("kv_insert", "compressor")}
    assert_passes(golden("odd"), "odd", False, env=flags)
