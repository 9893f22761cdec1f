"""Faults of other ports that no single call of one op can show."""

import itertools

import pytest
import torch
from torch.utils import _pytree as pytree

from dsv4_kernels import batch, dims, kv_cache
from dsv4_kernels.cases import RandomBatch, Rng, attention, indexer, mhc, moe
from dsv4_kernels.cases.case import differences
from dsv4_kernels.device import detect
from dsv4_kernels.indexer import select_rows
from dsv4_kernels.ops import top_k
from dsv4_kernels.registry import triton_ops
from dsv4_kernels.scratch import scratch_bytes
from tests.conftest import HAS_GPU

LIMIT = 1 << 20


@pytest.fixture
def ops(device):
    return triton_ops(detect(device))


def compress_in_chunks(compress, call, cuts):
    projected, weights, spans, cos_sin_cache, state, cache = call.args
    for start, stop in itertools.pairwise([0, *cuts, len(spans)]):
        some = spans[start:stop].clone()
        some[:, dims.SPAN_OFFSET] -= start
        pages = (p._replace(slot_mapping=p.slot_mapping[start:stop]) for p in (state, cache))
        compress(projected[start:stop], weights, some, cos_sin_cache, *pages)
    return cache.data


@pytest.mark.parametrize("kind", [attention.INDEX_KEYS, attention.C128])
def test_where_a_prompt_is_cut_changes_no_cache_byte(kind, ops, device):
    whole, *others = (
        compress_in_chunks(
            ops.compress,
            attention.compress(RandomBatch(Rng(device), [(110, 22)]), kind),
            cuts,
        )
        for cuts in ([], [1, 2, 7], [17, 18], [10])
    )
    assert (whole != 0xFF).any() and all(other.equal(whole) for other in others)


def test_the_reader_finds_what_the_writer_wrote(ops, device):
    """Through the real writer, and against scores taken straight from its rows."""
    tokens, k = (16384, 512) if HAS_GPU else (400, 32)
    random = RandomBatch(Rng(device), [(0, tokens)])
    call = attention.compress(random, attention.INDEX_KEYS)
    ops.compress(*call.args)
    keys, last = call.args[-1], RandomBatch(Rng(device), [(tokens - 1, 1)])
    query = ops.index_query(*indexer.index_query(last, 64).args)
    (indices,) = select_rows(ops, query, keys, last.batch, k)
    rows = kv_cache.read_rows(keys, keys.slot_mapping[3::4] // 4)
    scores = query.weights[0] @ (query.codes[0].view(torch.float8_e4m3fn).float() @ rows.T).relu()
    assert set(indices.tolist()) == set(scores.topk(k).indices.tolist())


def test_the_scratch_bound_is_under_512_mib():
    spans = 8192 * dims.SPAN_SIZE * 4
    assert scratch_bytes(8192, LIMIT, 128, 1024, 4) + spans < 512 << 20


def peak_bytes(action):
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    action()
    return torch.cuda.max_memory_allocated() - held


def attention_step(ops, random, k=1024):
    query, index_keys, *_ = indexer.index_logits(random, 64).args
    queries, keys, step, out = attention.sparse_mla(random, 8, 4).args

    def run(step=step):
        indices = select_rows(ops, query, index_keys, step, k)
        ops.sparse_mla(
            queries,
            keys._replace(compressed=keys.compressed._replace(topk_indices=indices)),
            step,
            out,
        )
        return out

    return run


@pytest.mark.gpu
@pytest.mark.parametrize(
    "requests", [[(LIMIT - 8192, 8192)], [(262144 - 512, 512)], [(8191, 1)] * 64], ids=len
)
def test_real_scratch_stays_under_the_bound(requests, ops, device):
    random = RandomBatch(Rng(device), requests)
    assert peak_bytes(attention_step(ops, random)) <= scratch_bytes(
        random.num_tokens, max(random.seq_lens), 128, 1024, 4
    )


@pytest.mark.gpu
def test_scratch_ignores_the_size_of_the_cache(ops, device):
    queries, keys, step, out = attention.sparse_mla(
        RandomBatch(Rng(device), [(900, 99)]), 8, 4, 64
    ).args
    cache = keys.compressed.cache
    data = cache.data.new_empty(100_000, *cache.data.shape[1:])
    data[: len(cache.data)] = cache.data
    large = keys._replace(compressed=keys.compressed._replace(cache=cache._replace(data=data)))
    peaks = [peak_bytes(lambda k=k: ops.sparse_mla(queries, k, step, out)) for k in (keys, large)]
    assert peaks[0] == peaks[1]


@pytest.mark.gpu
def test_a_graph_captured_cold_at_the_longest_context_serves_short_requests(ops, device):
    """No other test uses this k, so its kernel compiles during the capture."""
    random = RandomBatch(
        Rng(device), [(length, 1) for length in (900, 3, 127, 400, 0, 256, 64, 700)]
    )
    run, spans = attention_step(ops, random, k=37), random.batch.spans
    real, graph = spans.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run(random.batch._replace(runs=(batch.Run(0, 8, LIMIT),)))
    for live in (3, 8, 1):
        spans.copy_(real)[live:] = 0
        graph.replay()
        replayed = out.clone()
        torch.testing.assert_close(replayed, run(), rtol=2**-6, atol=2**-9)
        assert replayed[:live].any() and not replayed[live:].any()


DENSE = {
    "index_query": lambda rng: indexer.index_query(RandomBatch(rng, [(0, 2)]), 64),
    "top_k": lambda rng: indexer.top_k(rng, [60000, 500], 512),
    "mhc_step": lambda rng: mhc.mhc_step(rng, 2, 7168),
    "combine": lambda rng: moe.combine(rng, 2, 7168),
}


@pytest.mark.gpu
@pytest.mark.xdist_group("large memory")
@pytest.mark.parametrize("op", DENSE)
def test_contiguous_rows_past_4_gib(op, ops, device):
    """These ops take no row stride, so the batch itself has to be that long."""
    small, large = (DENSE[op](Rng(device)) for _ in range(2))
    expected = small.observe(getattr(ops, op)(*small.args))
    cos_sin_cache = large.args[3] if op == "index_query" else None

    def batched(x):
        return isinstance(x, torch.Tensor) and len(x) == 2 and x is not cos_sin_cache

    copies = (9 << 29) // max(x.nbytes for x in pytree.tree_leaves(large.args) if batched(x))
    args = pytree.tree_map(
        lambda x: x.repeat(copies, *[1] * (x.ndim - 1)) if batched(x) else x, large.args
    )
    result = pytree.tree_map(lambda x: x if x is None else x[-2:], getattr(ops, op)(*args))
    if op == "top_k":
        large.args[2].copy_(args[2][-2:])
    assert not differences(large.observe(result), expected)
    del args, result
    torch.cuda.empty_cache()


def test_padding_gets_no_expert_and_no_weight(ops, device):
    """MoRI's EPv2 sends a row whose ids are -1 to real experts."""
    logits, gate, *_ = moe.route(Rng(device), 4, 16).args
    padding = torch.tensor([False, True, False, True], device=device)
    weights, ids = ops.route(logits, gate, None, padding)
    assert (ids[padding] == -1).all() and not weights[padding].any() and weights[~padding].all()


@pytest.mark.cpu
@pytest.mark.parametrize("score", [1.5, -torch.inf, torch.nan])
def test_top_k_reads_a_row_of_equal_scores_only_a_few_times(score, ops, device, monkeypatch):
    blocks_read, load = [], top_k._load
    monkeypatch.setattr(top_k, "_load", lambda *args: blocks_read.append(1) or load(*args))
    num_blocks = 5
    logits, spans, out, ratio = indexer.top_k(
        Rng(device), [num_blocks * top_k.block_size(512)], 512
    ).args
    ops.top_k(logits.fill_(score), spans, out, ratio)
    assert sorted(out[0].tolist()) == list(range(512))
    # A sample, a filter that keeps all or none, and two passes by rank.
    assert len(blocks_read) == 1 + 3 * num_blocks
