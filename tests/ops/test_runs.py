"""How a step is cut into runs, and what that costs the host."""

import itertools
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

from dsv4_kernels import dims
from dsv4_kernels.batch import MAX_PREFILLS, Batch, split_runs
from dsv4_kernels.cases import RandomBatch, Rng, attention
from dsv4_kernels.device import detect
from dsv4_kernels.gpus import AMD_GPUS
from dsv4_kernels.indexer import select_rows
from dsv4_kernels.kv_cache import CacheFormat, PagedCache
from dsv4_kernels.ops.index_query import IndexQuery
from dsv4_kernels.ops.sparse_mla import CompressedKeys, Keys, Queries
from dsv4_kernels.registry import triton_ops
from dsv4_kernels.scratch import scratch_bytes

META = torch.device("meta")
HEADS, TOP_K, WINDOW = 8, 512, 128


def runs_of(requests, padding=0):
    starts = [0, *itertools.accumulate(new for _, new in requests)]
    return split_runs(starts, [sum(request) for request in requests], starts[-1] + padding, META)


class HostWork(TorchDispatchMode):
    """The kernels that a block would launch, its PyTorch calls, and the sizes of their results."""

    def __init__(self):
        super().__init__()
        self.kernels, self.calls, self.allocations = [], [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.calls.append(function)
        if not function.is_view:
            self.allocations.append(result.nbytes)
        return result


def host_work(requests):
    """Of one C4 layer. Its tensors have no values, so a wait for one would raise."""

    def empty(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device=META)

    def cache(row_bytes, format):
        return PagedCache(empty(9, 64, row_bytes, dtype=torch.uint8), empty(9, 9), None, format, 4)

    runs, ops = runs_of(requests), triton_ops(AMD_GPUS["gfx942"])
    tokens, kv = runs[-1].stop, cache(dims.KV_ROW_BYTES, CacheFormat.KV)
    batch = Batch(empty(tokens, dims.SPAN_SIZE), runs, WINDOW)
    q = empty(tokens, HEADS, dims.HEAD_DIM, dtype=torch.bfloat16)
    queries = Queries(q, empty(HEADS, dtype=torch.float32), empty(tokens), empty(9, 64))
    query = IndexQuery(empty(tokens, 64, 128), empty(tokens, 64, dtype=torch.float32))
    index_keys, work = cache(dims.INDEX_ROW_BYTES, CacheFormat.INDEX_KEYS), HostWork()

    def launcher(kernel, grid):
        return lambda *_, **__: work.kernels.append(kernel.fn.__name__)

    with mock.patch.object(KernelInterface, "__getitem__", launcher), work:
        indices = select_rows(ops, query, index_keys, batch, TOP_K)
        ops.sparse_mla(queries, Keys(kv, CompressedKeys(kv, indices)), batch, q)
    return work


@pytest.mark.parametrize(("cached", "launches"), [(0, 3), (3000, 6), (6000, 5)])
def test_2_and_32_prefills_cost_the_host_the_same(cached, launches):
    few, many = (host_work([(cached, 200)] * count) for count in (2, 32))
    assert few.kernels == many.kernels and len(many.kernels) == launches
    assert few.calls == many.calls


def test_decodes_beside_prefills_add_one_set_of_launches():
    few, many = (host_work([(3000, 1)] * count + [(0, 200)] * count) for count in (2, 32))
    assert few.kernels == many.kernels and few.calls == many.calls


def test_runs_cover_requests_in_any_order():
    runs = runs_of([(9, 1), (0, 64), (7, 70), (500, 63), (0, 0), (0, 99)], padding=2)
    assert [(run.start, run.stop, run.max_seq_len, run.num_prefills) for run in runs] == [
        (0, 1, 10, 0),
        (1, 135, 77, 2),
        (135, 198, 563, 0),
        (198, 297, 99, 1),
        (297, 299, 0, 0),
    ]


def test_a_run_holds_no_more_prefills_than_its_kernel_searches():
    runs = runs_of([(0, 64)] * (MAX_PREFILLS + 1))
    assert [run.num_prefills for run in runs] == [MAX_PREFILLS, 1]


@pytest.mark.parametrize("cached", [0, 1984, 60_000, 1_000_000])
def test_no_buffer_of_many_prefills_outgrows_the_scratch(cached):
    work = host_work([(cached, 64)] * 64)
    indices, *others = work.allocations
    assert (
        indices + max(others) <= scratch_bytes(64 * 64, cached + 64, WINDOW, TOP_K, 4) < 512 << 20
    )


def test_one_prefills_nan_does_not_reach_its_neighbour(device):
    """The first ends in the middle of a block of tokens."""
    step = RandomBatch(Rng(device), [(0, 65), (0, 64)])
    queries, keys, batch, out = attention.sparse_mla(step, HEADS, None).args
    keys.window.data[keys.window.block_table[0, :2].long()] = 0xFF
    triton_ops(detect(device)).sparse_mla(queries, keys, batch, out)
    assert out[:65].isnan().any() and out[65:].isfinite().all()
