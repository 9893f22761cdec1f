"""A stand-in for ROCm DeepEP over gloo. It is stricter than the real library, never kinder.

It enforces the real limits, fills unused rows with NaN and shuffles arrivals. It withholds results
until they are waited for: by their hook, their event, or the stream that carried them. An emulated
GPU can capture low latency in a graph.

It follows ROCm/DeepEP: `deep_ep/buffer.py` at e84464ec, the low-latency checks of
`csrc/deep_ep.cpp` at 727de3b8, and the limits at 92b4ae1. vLLM's image pins 0f63d3e9 and our
Dockerfile e38ca42b, and neither has been compared. Arguments that it leaves out of the real order
make the later ones keyword-only.
"""

import os
import threading
from typing import NamedTuple

import torch
import torch.distributed as dist

from rocm_on_cpu import hip

IS_STAND_IN = True
_LOW_LATENCY_WIDTHS = (2048, 2560, 4096, 5120, 7168)
# gfx942, as built with --rocm-gfx942-fp8-fnuz-max 224, and gfx950.
_FP8_MAX = {torch.float8_e4m3fnuz: 224, torch.float8_e4m3fn: 448}
TRACE = []
"""Each thread's transfers, as ("sent", thread) once the rows are ready, and then "arrived"."""


def trace(what):
    TRACE.append((what, threading.get_ident()))


def _require(condition, message):
    if not condition:
        raise RuntimeError(f"Failed: Assertion error: {message}")


def _require_dense(tensor, dtype):
    _require(tensor.dtype == dtype and tensor.is_contiguous(), f"contiguous {dtype}")


def _poison(*shape, dtype):
    """0xFF is NaN in all of our types but fnuz, where 0x80 is."""
    out = torch.empty(shape, dtype=dtype)
    out.view(torch.uint8).fill_(0x80 if dtype == torch.float8_e4m3fnuz else 0xFF)
    return out


class Config(NamedTuple):
    ranks: int


class EventOverlap:
    """An asynchronous call's results appear only once its event has been waited for."""

    def __init__(self, deliver=None):
        self.event, self.stream = deliver, hip.current_stream()

    def current_stream_wait(self):
        self.event()


def _arrival():
    thread = threading.get_ident()
    return lambda: TRACE.append(("arrived", thread))


def _deferred(values, source, previous_event, asynchronous):
    """The results of a high-throughput transfer of `source`, and its event."""
    late = [_poison(*each.shape, dtype=each.dtype) for each in values]
    sent, arrived = source.clone(), _arrival()

    def deliver():
        is_unchanged = torch.equal(source.view(torch.int16), sent.view(torch.int16))
        _require(is_unchanged, "the rows changed while they were being sent")
        for target, each in zip(late, values, strict=True):
            target.copy_(each)
        arrived()

    if asynchronous:
        return *late, EventOverlap(deliver)
    if previous_event is None or previous_event.stream is hip.current_stream():
        deliver()
    else:
        hip.current_stream().unfinished.append(deliver)
    return *late, EventOverlap()


class Buffer:
    _alive = 0

    def __init__(
        self,
        group,
        num_nvl_bytes=0,
        num_rdma_bytes=0,
        low_latency_mode=False,
        num_qps_per_rank=24,
        allow_nvlink_for_low_latency_mode=True,
        allow_mnnvl=False,
        *,
        explicitly_destroy=False,
        enable_shrink=False,
    ):
        _require(not Buffer._alive, "Unknown allocator type")
        heap = int(os.environ.get("ROCSHMEM_HEAP_SIZE", 1 << 30))
        _require(num_rdma_bytes < heap, "rocSHMEM heap exhausted")
        self.group, self.rank, self.ranks = group, group.rank(), group.size()
        if low_latency_mode:
            _require(self.ranks in (2, 4) or self.ranks % 8 == 0, "rank count")
        else:
            _require(self.ranks in (2, 4, 8, 16, 32, 64, 128), "Unsupported ranks")
        self.low_latency_mode, self.rdma_bytes = low_latency_mode, num_rdma_bytes
        self.queue_pairs, self._may_be_destroyed = num_qps_per_rank, explicitly_destroy
        self._queue_depth, self._issued = int(os.environ.get("NVSHMEM_QP_DEPTH", 1024)), 0
        self._layout = None
        self._random = torch.Generator().manual_seed(self.rank)
        Buffer._alive += 1

    def destroy(self):
        _require(self._may_be_destroyed, "explicitly_destroy")
        Buffer._alive -= 1

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts
    ):
        size = 4 * num_experts * num_max_dispatch_tokens_per_rank * (2 * hidden + 16)
        return (size + 16 * num_experts + 128) // 128 * 128

    @staticmethod
    def get_dispatch_config(ranks):
        _require(ranks in (2, 4, 8, 16, 24, 32, 64, 128, 144, 160), "Unsupported number of ranks")
        return Config(ranks)

    get_combine_config = get_dispatch_config

    @staticmethod
    def capture():
        """A transfer that is given this event waits for no later work."""
        trace("sent")
        return EventOverlap()

    @staticmethod
    def set_num_sms(count):
        _require(count % 2 == 0, "The SM count must be even")

    def _exchange(self, parcel):
        """Every rank's parcel."""
        parcels = [None] * self.ranks
        dist.all_gather_object(parcels, parcel, group=self.group)
        return parcels

    def _shuffled(self, items):
        return [items[i] for i in torch.randperm(len(items), generator=self._random)]

    def _local_experts(self, ids, experts):
        _require_dense(ids, torch.int64)
        _require(experts % self.ranks == 0, "num_experts % num_ranks == 0")
        _require(((ids >= -1) & (ids < experts)).all(), "expert ids")
        return experts // self.ranks

    def get_dispatch_layout(
        self,
        topk_idx,
        num_experts,
        previous_event=None,
        async_finish=False,
        allocate_on_comm_stream=False,
    ):
        local = self._local_experts(topk_idx, num_experts)
        in_rank = (topk_idx[:, :, None] // local == torch.arange(self.ranks)).any(1)
        each = torch.bincount(topk_idx[topk_idx >= 0], minlength=num_experts).int()
        return in_rank.sum(0).int(), None, each, in_rank, EventOverlap()

    def dispatch(
        self,
        x,
        handle=None,
        num_tokens_per_rank=None,
        num_tokens_per_rdma_rank=None,
        is_token_in_rank=None,
        num_tokens_per_expert=None,
        topk_idx=None,
        topk_weights=None,
        expert_alignment=1,
        *,
        config=None,
        previous_event=None,
        async_finish=False,
        allocate_on_comm_stream=False,
    ):
        _require_dense(x, torch.bfloat16)
        _require_dense(topk_weights, torch.float32)
        local = self._local_experts(topk_idx, len(num_tokens_per_expert))
        _require(x.shape[1] * x.itemsize % 16 == 0, "row bytes")
        _require(local <= 128 and topk_idx.shape[1] <= 64, "experts a rank and a token")
        parcels = self._exchange([t.clone() for t in (x, topk_idx, topk_weights, is_token_in_rank)])
        rows, ids, weights, wanted = (torch.cat(parts) for parts in zip(*parcels, strict=True))
        order = wanted[:, self.rank].nonzero()[:, 0]
        order = order[torch.randperm(len(order), generator=self._random)]
        here = ids[order] // local == self.rank
        ids = torch.where(here, ids[order] % local, -1)
        counts = torch.bincount(ids[here], minlength=local).tolist()
        start = sum(len(parcel[0]) for parcel in parcels[: self.rank])
        results = rows[order], ids, weights[order] * here
        *results, event = _deferred(results, x, previous_event, async_finish)
        handle = (order, len(rows), slice(start, start + len(x)))
        return *results, counts, handle, event

    def combine(
        self,
        x,
        handle,
        topk_weights=None,
        config=None,
        previous_event=None,
        async_finish=False,
        allocate_on_comm_stream=False,
    ):
        order, everyone, mine = handle
        _require_dense(x, torch.bfloat16)
        _require(len(x) == len(order), "one row for each received")
        total = torch.zeros(everyone, x.shape[1]).index_add_(0, order, x.float())
        dist.all_reduce(total, group=self.group)
        combined, event = _deferred([total[mine].bfloat16()], x, previous_event, async_finish)
        return combined, None, event

    def _hooked(self, receive, async_finish, return_recv_hook):
        _require(not (async_finish and return_recv_hook), "not (async and return_recv_hook)")
        number = self._issued = self._issued + 1
        if not return_recv_hook:
            receive()
            return None
        trace("sent")
        arrived = _arrival()

        def hook():
            # Dispatches and combines take turns in the same two buffers.
            _require(self._issued - number < 2, "at most two low-latency operations in flight")
            receive()
            arrived()

        return hook

    def low_latency_dispatch(
        self,
        x,
        topk_idx,
        num_max_dispatch_tokens_per_rank,
        num_experts,
        *,
        use_fp8=True,
        round_scale=False,
        use_ue8m0=False,
        async_finish=False,
        return_recv_hook=False,
    ):
        most, width = num_max_dispatch_tokens_per_rank, x.shape[1]
        local = self._local_experts(topk_idx, num_experts)
        _require_dense(x, torch.bfloat16)
        _require(self.low_latency_mode and self.queue_pairs == local, "low-latency mode")
        _require(width in _LOW_LATENCY_WIDTHS, "Unsupported hidden")
        _require(len(x) <= most and topk_idx.shape[1] <= 9, "tokens and top-k")
        _require(self.ranks * most % 4 == 0, "ranks times tokens")
        _require(self._queue_depth >= 2 * (most + 1), "QP depth")
        hint = self.get_low_latency_rdma_size_hint(most, width, self.ranks, num_experts)
        _require(hint <= self.rdma_bytes and not use_ue8m0, "buffer size and scale format")

        dtype = getattr(torch, os.environ.get("STAND_IN_FP8", "float8_e4m3fnuz"))
        rows = _poison(local, self.ranks * most, width, dtype=dtype if use_fp8 else x.dtype)
        scales = _poison(local, width // 128, self.ranks * most, dtype=torch.float32).mT
        counts, senders = torch.full((local,), -1, dtype=torch.int32), []
        parcel = (x.clone(), topk_idx.clone())
        layout = self._layout = self._layout or (most, width, num_experts)
        _require(layout == (most, width, num_experts), "another layout, in an uncleaned buffer")

        @hip.kernel
        def receive():
            senders.clear()
            parcels = self._exchange(parcel)
            for expert in range(local):
                found = self._shuffled([
                    (rank, token)
                    for rank, (_, ids) in enumerate(parcels)
                    for token in (ids == self.rank * local + expert).nonzero()[:, 0].tolist()
                ])  # fmt: skip
                senders.append(found)
                counts[expert] = len(found)
                if not found:
                    continue
                values = torch.stack([parcels[rank][0][token] for rank, token in found])
                if use_fp8:
                    groups = values.float().unflatten(1, (-1, 128))
                    steps = groups.abs().amax(2).clamp(min=1e-4) / _FP8_MAX[dtype]
                    scales[expert, : len(found)] = steps
                    values = (groups / steps[..., None]).flatten(1).to(dtype)
                rows[expert, : len(found)] = values

        hook = self._hooked(receive, async_finish, return_recv_hook)
        handle = (senders, rows.shape)
        return (rows, scales) if use_fp8 else rows, counts, handle, EventOverlap(), hook

    def low_latency_combine(
        self,
        x,
        topk_idx,
        topk_weights,
        handle,
        *,
        zero_copy=False,
        async_finish=False,
        return_recv_hook=False,
        out=None,
    ):
        senders, shape = handle
        _require_dense(x, torch.bfloat16)
        _require_dense(topk_weights, torch.float32)
        _require(x.shape == shape and topk_idx.shape == topk_weights.shape, "shapes")
        out = x.new_empty(len(topk_idx), x.shape[2]) if out is None else out
        _require_dense(out, torch.bfloat16)
        _require(out.shape == (len(topk_idx), x.shape[2]), "shape of out")
        _require(len(topk_idx) <= shape[1] // self.ranks, "tokens")
        out.fill_(torch.nan)
        sent = x.clone()

        @hip.kernel
        def receive():
            parcel = [(found, sent[i, : len(found)].clone()) for i, found in enumerate(senders)]
            total = torch.zeros(out.shape)
            everyone = [answer for answers in self._exchange(parcel) for answer in answers]
            for expert, (found, rows) in enumerate(everyone):
                mine = [i for i, (rank, _) in enumerate(found) if rank == self.rank]
                tokens = torch.tensor([found[i][1] for i in mine], dtype=torch.int64)
                # A hash table may name one expert twice for a token; each pick has its own row.
                picked = topk_idx[tokens] == expert
                weights = (topk_weights[tokens] * picked).sum(1) / picked.sum(1)
                total.index_add_(0, tokens, rows[mine].float() * weights[:, None])
            out.copy_(total)

        return out, EventOverlap(), self._hooked(receive, async_finish, return_recv_hook)
