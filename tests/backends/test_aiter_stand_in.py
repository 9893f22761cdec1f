"""The stand-in refuses what AITER refuses. Otherwise the tests over it would prove little."""

import pytest
import torch

from dsv4_kernels.cases import Rng, mhc
from tests.emulated import on
from tests.models.aiter.deployment import CPU


@on("gfx950")
def test_connections_abort_at_other_widths():
    from aiter._gpu import Abort
    from vllm._aiter_ops import rocm_aiter_ops

    assert not issubclass(Abort, Exception)
    for width in (256, 1024):
        y, residual, weights = mhc.mhc_step(Rng(CPU), 2, width).args
        with pytest.raises(Abort, match="two or more"):
            rocm_aiter_ops.mhc_post(y, *residual)
        with pytest.raises(Abort, match="fused norm"):
            rocm_aiter_ops.mhc_pre(residual.states, *weights[:3], 0, 0, 0, 2, 20, weights.norm)


@on("gfx950")
def test_keys_lie_where_vllm_documents_them():
    """As [chunk, key, byte] and [exponent % lanes, key, exponent // lanes], in runs of keys."""
    from aiter import _pages
    from vllm.v1.attention.ops.rocm_paged_mxfp4_indexer import rocm_paged_mxfp4_cache_layout

    layout = rocm_paged_mxfp4_cache_layout(64, 128, 64)
    assert layout == (32, 16, 2)
    values, exponents = _pages.places(64, 128, layout)
    # Key 37 is number 5 of the second run.
    assert values[37, 2 * 16 + 3] == 32 * 64 + (2 * 32 + 5) * 16 + 3
    assert exponents[37, 1] == 64 * 64 + 32 * 4 + (1 * 32 + 5) * 2 + 0
    assert torch.cat((values, exponents), 1).flatten().sort().values.equal(torch.arange(64 * 68))


@on("gfx950")
def test_fp4_rounds_ties_to_even_and_never_saturates():
    from aiter import _mx

    x = torch.zeros(2, 32)
    x[0, :8] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, -3.5, 5])
    x[1, 0] = 7.5
    rounded = _mx.unpack_fp4(*_mx.pack_fp4(x))
    assert rounded[0, :8].tolist() == [6, 0, 1, 1, 2, 2, -4, 4]
    assert rounded[1, 0] == 8


@on("gfx950")
def test_a_split_k_product_may_not_first_meet_a_stream_in_a_capture():
    from aiter.tuned_gemm import tgemm

    x, weight = Rng(CPU).normal(2, 64, 256)
    tgemm.mm(x, weight)
    with pytest.raises(BaseException, match="semaphore"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        tgemm.mm(x, weight)
