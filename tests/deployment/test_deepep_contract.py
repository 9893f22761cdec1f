"""What we rely on in `deep_ep`. Run on the stand-in, and on the real library if it imports."""

import importlib.util
import os
import sys

import pytest
import torch
import torch.distributed as dist

from tests.deployment.stand_in import STAND_IN

RANKS, EXPERTS, PICKS, WIDTH, MOST = 2, 16, 6, 2048, 32
LOCAL = EXPERTS // RANKS
# A full batch beside a short one, and then an idle rank.
BATCHES = [(MOST, 5), (7, 0)]
FP8_MAX = {torch.float8_e4m3fnuz: 224, torch.float8_e4m3fn: 448}


def batch(rank, tokens, device):
    random = torch.Generator().manual_seed(100 * rank + tokens)
    x = torch.randn(tokens, WIDTH, generator=random).bfloat16()
    weights, ids = torch.rand(tokens, EXPERTS, generator=random).topk(PICKS)
    ids[1::4, 2:], ids[2::8] = -1, -1
    return x.to(device), ids.to(device), weights.to(device)


def expected(x, ids, weights):
    """Expert e multiplies by e + 1, so an id of -1 adds nothing."""
    return x.float() * (weights * (ids + 1)).sum(1, keepdim=True)


def arrivals(rank, sizes):
    ids = torch.cat([batch(sender, size, "cpu")[1] for sender, size in enumerate(sizes)])
    return ids, [int((ids == rank * LOCAL + expert).sum()) for expert in range(LOCAL)]


def high_throughput(library, rank, device):
    buffer = library.Buffer(
        group=dist.group.WORLD,
        num_nvl_bytes=1 << 30,
        num_rdma_bytes=0,
        low_latency_mode=False,
        num_qps_per_rank=1,
        explicitly_destroy=True,
    )
    for sizes in BATCHES:
        x, ids, weights = batch(rank, sizes[rank], device)
        per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
        assert per_node is None
        rows, local, shares, counts, handle, event = buffer.dispatch(
            x,
            num_tokens_per_rank=per_rank,
            is_token_in_rank=in_rank,
            topk_idx=ids,
            num_tokens_per_expert=per_expert,
            topk_weights=weights,
            async_finish=True,
            config=library.Buffer.get_dispatch_config(RANKS),
        )
        event.current_stream_wait()
        everyone, wanted = arrivals(rank, sizes)
        assert counts == wanted
        assert len(rows) == (everyone // LOCAL == rank).any(1).sum(), "one row for each token"
        assert ((local >= -1) & (local < LOCAL)).all()
        assert not shares[local < 0].any()
        answers = expected(rows, local + rank * LOCAL, shares).bfloat16()
        config = library.Buffer.get_combine_config(RANKS)
        total, _, _ = buffer.combine(answers, handle, config=config)
        torch.testing.assert_close(total.float(), expected(x, ids, weights), rtol=2**-7, atol=0)
    buffer.destroy()


def low_latency(library, rank, device):
    hint = library.Buffer.get_low_latency_rdma_size_hint(MOST, WIDTH, RANKS, EXPERTS)
    assert hint == 8_421_760
    buffer = library.Buffer(
        group=dist.group.WORLD,
        num_nvl_bytes=1 << 30,
        num_rdma_bytes=hint,
        low_latency_mode=True,
        num_qps_per_rank=LOCAL,
        explicitly_destroy=True,
    )
    gains = torch.arange(rank * LOCAL + 1, (rank + 1) * LOCAL + 1, device=device)[:, None, None]
    for sizes, fp8 in ((sizes, fp8) for sizes in BATCHES for fp8 in (False, True)):
        x, ids, weights = batch(rank, sizes[rank], device)
        rows, counts, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, MOST, EXPERTS, use_fp8=fp8, return_recv_hook=True
        )
        hook()
        assert counts.tolist() == arrivals(rank, sizes)[1]
        if fp8:
            assert rows[1].mT.is_contiguous()
            filled = torch.arange(RANKS * MOST, device=device) < counts[:, None]
            maxima = rows[0].float()[filled].unflatten(1, (-1, 128)).abs().amax(2)
            assert (maxima == FP8_MAX[rows[0].dtype]).all(), "built with other flags than ours"
            rows = rows[0].float() * rows[1].repeat_interleave(128, 2)
        assert rows.shape == (LOCAL, RANKS * MOST, WIDTH)
        total, _, hook = buffer.low_latency_combine(
            (rows.float() * gains).bfloat16(), ids, weights, handle, return_recv_hook=True
        )
        hook()
        tolerance = {"rtol": 2**-3, "atol": 2**-8} if fp8 else {"rtol": 2**-7, "atol": 0}
        torch.testing.assert_close(total.float(), expected(x, ids, weights), **tolerance)
    buffer.destroy()


def strictness(library, rank, device):
    """The stand-in must catch what the real library would punish."""
    options = {"group": dist.group.WORLD, "low_latency_mode": True, "num_qps_per_rank": LOCAL}
    with pytest.raises(RuntimeError, match="heap"):
        library.Buffer(num_rdma_bytes=1 << 30, **options)
    buffer = library.Buffer(num_rdma_bytes=1 << 29, **options)
    with pytest.raises(RuntimeError, match="allocator"):
        library.Buffer(**options)
    x, ids, _ = batch(rank, 5, device)
    for message, arguments in {
        "Unsupported hidden": (x[:, :1024].contiguous(), ids, MOST),
        "int64": (x, ids.int(), MOST),
        "tokens": (x, ids, 4),
        "QP depth": (x, ids, 512),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            buffer.low_latency_dispatch(*arguments, EXPERTS)
    rows, counts, *_, hook = buffer.low_latency_dispatch(
        x, ids, MOST, EXPERTS, use_fp8=False, return_recv_hook=True
    )
    assert rows.isnan().all()
    hook()
    assert rows.isfinite().all(2).sum(1).tolist() == counts.tolist()


def run_rank(rank, checks, real, store):
    if real:
        torch.cuda.set_device(rank)
    else:
        sys.path.insert(0, str(STAND_IN))
    import deep_ep

    assert hasattr(deep_ep, "IS_STAND_IN") != real
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    for check in checks:
        check(deep_ep, rank, "cuda" if real else "cpu")
    dist.barrier()
    os._exit(0)


@pytest.mark.parametrize("dialect", ["float8_e4m3fnuz", "float8_e4m3fn"])
def test_the_stand_in(dialect, tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_FP8", dialect)
    checks = (high_throughput, low_latency, strictness)
    torch.multiprocessing.spawn(run_rank, (checks, False, tmp_path / "store"), RANKS)


@pytest.mark.skipif(
    not importlib.util.find_spec("deep_ep") or torch.cuda.device_count() < RANKS,
    reason="needs deep_ep and two GPUs",
)
@pytest.mark.parametrize("check", [high_throughput, low_latency])
def test_the_real_library(check, tmp_path):
    """One mode to a process: rocSHMEM initialises only once."""
    torch.multiprocessing.spawn(run_rank, ((check,), True, tmp_path / "store"), RANKS)
