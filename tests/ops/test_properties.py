"""Kernels against references over drawn shapes, lengths and block tables.

The builders put gaps between rows, shuffle the pages and fill unused memory with NaN.
"""

from hypothesis import given, settings
from hypothesis import strategies as st

from dsv4_kernels.cases import (
    Case,
    Rng,
    attention,
    batch_case,
    check,
    dense,
    indexer,
    mhc,
    moe,
    tensor_case,
)
from dsv4_kernels.device import detect
from dsv4_kernels.registry import OPS

few = settings(max_examples=8)
seeds = st.integers(0, 99)
widths = st.integers(1, 4).map(lambda blocks: 128 * blocks)
pasts = st.builds(
    lambda edge, shift: max(0, edge + shift),
    st.sampled_from([0, 64, 128, 256, 2048]),
    st.integers(-5, 3),
)
requests = st.lists(st.tuples(pasts, st.integers(0, 5)), min_size=1, max_size=3)
paddings = st.integers(0, 2)


def assert_matches(case, seed, device):
    gpu = detect(device)
    seeded = Case(case.op, "", lambda _: case.make(Rng(device, gpu.fnuz_window, seed)))
    assert not check(seeded, OPS[case.op].on(gpu), device)


@few
@given(seeds, requests, paddings, st.integers(0, 9))
def test_kv_insert(device, seed, batch, padding, heads):
    assert_matches(batch_case(attention.kv_insert, "", batch, heads, padding=padding), seed, device)


@few
@given(
    seeds, requests, paddings, st.sampled_from([attention.C4, attention.C128, attention.INDEX_KEYS])
)
def test_compress(device, seed, batch, padding, kind):
    assert_matches(batch_case(attention.compress, "", batch, kind, padding=padding), seed, device)


@few
@given(seeds, requests, paddings, st.integers(1, 64))
def test_index_logits(device, seed, batch, padding, heads):
    assert_matches(
        batch_case(indexer.index_logits, "", batch, heads, padding=padding), seed, device
    )


@few
@given(
    seeds, st.lists(st.integers(0, 9000), max_size=3), st.sampled_from([1, 40, 512]), st.booleans()
)
def test_top_k(device, seed, lengths, k, ties):
    kind = "near ties" if ties else "normal"
    assert_matches(tensor_case(indexer.top_k, "", lengths, k, kind), seed, device)


@few
@given(seeds, requests, paddings, st.integers(1, 20), st.sampled_from([(None,), (4, 40), (128,)]))
def test_sparse_mla(device, seed, batch, padding, heads, keys):
    case = batch_case(attention.sparse_mla, "", batch, heads, *keys, padding=padding)
    assert_matches(case, seed, device)


@few
@given(seeds, st.sampled_from(["fp8", "bf16"]), st.integers(0, 70), widths, widths, st.booleans())
def test_linear(device, seed, kind, tokens, outputs, inputs, gated):
    case = tensor_case(dense.linear, "", kind, tokens, 2 * outputs, inputs, gated=gated)
    assert_matches(case, seed, device)


@few
@given(seeds, st.integers(0, 40), widths, st.booleans(), st.booleans())
def test_mhc(device, seed, tokens, width, first, head):
    assert_matches(tensor_case(mhc.mhc_step, "", tokens, width, first, head), seed, device)


@few
@given(seeds, st.integers(0, 9), st.integers(6, 400), st.sampled_from(["bias", "hash", "ties"]))
def test_route(device, seed, tokens, experts, kind):
    assert_matches(tensor_case(moe.route, "", tokens, experts, kind), seed, device)


@few
@given(
    seeds,
    st.sampled_from(["fp4", "fp8"]),
    st.lists(st.integers(0, 20), min_size=1, max_size=4),
    widths,
)
def test_batched_experts(device, seed, kind, counts, width):
    assert_matches(tensor_case(moe.batched_experts, "", kind, counts, 20, width, 128), seed, device)
