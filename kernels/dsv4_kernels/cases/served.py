"""Turn a recorded launch into a case that runs the same binaries on drawn values.

A case keeps whatever selects a binary, such as widths, types and the batch's size. It cuts
whatever only costs time, such as the length of a context.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree
from triton import cdiv

from dsv4_kernels.batch import Batch, Run
from dsv4_kernels.batched_experts import Inbox
from dsv4_kernels.cases import attention, dense, plain, staged
from dsv4_kernels.cases.case import Call, Case, Draw
from dsv4_kernels.cases.scene import Requests, Scene
from dsv4_kernels.compressor import CompressorWeights
from dsv4_kernels.experts import Experts
from dsv4_kernels.index_query import IndexQuery
from dsv4_kernels.linear import Weight
from dsv4_kernels.mhc import MhcWeights, Residual
from dsv4_kernels.recording import Launch
from dsv4_kernels.routing import Gate
from dsv4_kernels.sparse_mla import Keys, Queries

Tensor = torch.Tensor

_SMALL_STORAGE = 2**31 - 1
"""Up to this many bytes, AMD GPUs reach a storage with other instructions."""
_CONTEXT = 512
"""It ends a row of each compressor."""
_COMPRESSED_ROWS = 1024
"""As many as any indexer picks, and enough to call for the most splits."""
_REQUESTS = 4
_COMBINED_TOKENS = 64


def _requests(tokens: int, context: int = _CONTEXT) -> Requests:
    """A few requests that share the tokens. The first ends at `context`, and the rest earlier."""
    count = max(min(tokens, _REQUESTS), cdiv(tokens, context))
    news = [tokens // count + (i < tokens % count) for i in range(count)]
    return [((context - new) * (count - i) // count, new) for i, new in enumerate(news)]


def _kind(weight: Weight) -> str:
    if weight.scales is None:
        return "bf16"
    return "fp4" if weight.scales.dtype == torch.uint8 else "fp8"


def _widths(bank: Experts) -> tuple[int, int]:
    return bank.down.values.shape[1], bank.gate_up.values.shape[1] // 2


def _first(bank: Experts) -> int:
    """A middle rank, which sees the ids of others on both sides."""
    return bank.size * (bank.ranks - 1) // 2


def _rms_norm(x: Tensor, weights: tuple[Tensor, ...], _: float) -> Case:
    widths = [len(weight) for weight in weights]
    return plain(dense.rms_norm, f"widths {widths}", len(x), *widths)


def _kv_insert(q: Tensor | None, kv: Tensor, *_: Any) -> Case:
    heads = 0 if q is None else q.shape[1]
    return staged(attention.kv_insert, f"{heads} heads", _requests(len(kv)), heads)


def _compress(projected: Tensor, weights: CompressorWeights, *_: Any) -> Case:
    ratio, width = len(weights.position_bias), len(weights.norm)
    name = f"C{ratio}, width {width}"
    return staged(attention.compress, name, _requests(len(projected)), ratio, width)


def _index_query(q: Tensor, *_: Any) -> Case:
    return staged(attention.index_query, f"{q.shape[1]} heads", _requests(len(q)), q.shape[1])


def _index_logits(query: IndexQuery, _: Any, __: Tensor, ___: int, shared: bool) -> Case:
    tokens, heads = query.weights.shape
    requests = [(_CONTEXT, tokens)] if shared else _requests(tokens)
    name = "prefill" if shared else "decode"
    return staged(attention.index_logits, name, requests, heads, shared=shared)


def _top_k(logits: Tensor, _: Tensor, out: Tensor) -> Case:
    tokens, k = out.shape
    # Rows on either side of k, and one that the kernel cannot hold at once.
    seen = [(10 * k, k + 1, k - 1, 3 * k)[token % 4] for token in range(tokens)]
    return plain(attention.top_k, f"{k} picks", seen, k)


def _fill_spans(spans: Tensor, *rest: Any) -> Case:
    causal = rest[-1]
    name = "causal" if causal else "a draft's block"
    return staged(attention.fill_spans, name, _requests(len(spans)), causal=causal)


def _sparse_mla(queries: Queries, keys: Keys, batch: Batch, _: Tensor) -> Case:
    (run,), (tokens, heads, _width) = batch.runs, queries.q.shape
    ratio, k = keys.ratio, 0 if keys.picks is None else keys.picks.shape[1]
    context, decode = min(run.context, ratio * _COMPRESSED_ROWS), run.request is None
    requests = _requests(tokens, context) if decode else [(max(context - tokens, 0), tokens)]

    def make(draw: Draw) -> Call:
        scene = Scene(draw, requests)
        runs = (Run(0, tokens, max(scene.lengths), run.request),)
        scene.batch = Batch(scene.batch.spans, runs, max(batch.window, scene.batch.window))
        return attention.sparse_mla(scene, heads, ratio, k)

    layer = f"C{ratio}" if ratio > 1 else "window"
    return Case("sparse_mla", f"{layer} {'decode' if decode else 'prefill'} to {context}", make)


def _mhc_step(y: Tensor | None, residual: Residual, weights: MhcWeights) -> Case:
    tokens, streams, width = residual.streams.shape
    form = {"first": y is None, "head": len(weights.base) == streams}
    form["norm"] = weights.norm is not None
    name = ", ".join(trait for trait, present in form.items() if present)
    return plain(dense.mhc_step, name, tokens, width, **form, iterations=weights.iterations)


def _mhc_post(y: Tensor, _: Residual) -> Case:
    return plain(dense.mhc_post, f"width {y.shape[1]}", *y.shape)


def _linear(x: Tensor, weight: Weight, groups: int, limit: float | None, dtype: Any) -> Case:
    kind, (outputs, inputs) = _kind(weight), weight.values.shape
    name = f"{kind} {outputs} x {inputs}"
    return plain(dense.linear, name, kind, len(x), outputs, inputs, groups, bool(limit), dtype)


def _route(logits: Tensor, gate: Gate, ids: Tensor, padding: Tensor | None, dtype: Any) -> Case:
    name = ("bias" if gate.table is None else "hash") + ", padded" * (padding is not None)

    def make(draw: Draw) -> Call:
        tokens, experts = logits.shape
        call = dense.route(draw, tokens, experts)
        drawn, token_ids = gate._replace(bias=call.args[1].bias), None
        if gate.table is not None:
            drawn = gate._replace(table=draw.integers(0, experts, *gate.table.shape))
            token_ids = draw.integers(0, len(gate.table), tokens, dtype=ids.dtype)
        padded = None if padding is None else draw.floats(tokens) > 0.5
        return call._replace(args=(call.args[0], drawn, token_ids, padded, dtype))

    return Case("route", name, make)


def _experts(x: Tensor, ids: Tensor, bank: Experts) -> Case:
    kind, form = _kind(bank.down), dense.Picks(ids.shape[1], ids.dtype)
    sizes = (len(x), bank.size, *_widths(bank), _first(bank))
    return plain(dense.experts, kind, kind, *sizes, gain=4, picks=form, ranks=bank.ranks)


def _batched_experts(inbox: Inbox, bank: Experts, _: Tensor) -> Case:
    kind, (size, capacity, _width) = _kind(bank.down), inbox.rows.shape
    # Experts that get nothing, their share, and twice that.
    counts = [min((expert + 1) % 3 * inbox.typical, capacity) for expert in range(size)]
    dtype = inbox.rows.dtype
    dispatch = None if inbox.scales is None else (dtype, torch.finfo(dtype).max)
    sizes = (counts, capacity, *_widths(bank), dispatch)
    return plain(dense.batched_experts, kind, kind, *sizes, gain=4, typical=inbox.typical)


def _combine(answers: Tensor, _: Tensor, ids: Tensor, bank: Experts, shared: Tensor | None) -> Case:
    tokens, picks, width = answers.shape
    return plain(
        dense.combine, "alone" if shared is None else "with the shared expert",
        min(tokens, _COMBINED_TOKENS), width, _first(bank), shared is not None,
        dense.Picks(picks, ids.dtype), bank.size,
    )  # fmt: skip


_CASES: dict[str, Callable[..., Case]] = {
    "rms_norm": _rms_norm,
    "kv_insert": _kv_insert,
    "compress": _compress,
    "index_query": _index_query,
    "index_logits": _index_logits,
    "top_k": _top_k,
    "fill_spans": _fill_spans,
    "sparse_mla": _sparse_mla,
    "mhc_step": _mhc_step,
    "mhc_post": _mhc_post,
    "linear": _linear,
    "route": _route,
    "experts": _experts,
    "batched_experts": _batched_experts,
    "combine": _combine,
}


def _is_large(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.untyped_storage().nbytes() > _SMALL_STORAGE


def _move_to_large_storage(tensor: Tensor) -> None:
    """In place, since the case that drew the tensor will observe it."""
    storage = tensor.new_empty(_SMALL_STORAGE + 1, dtype=torch.uint8).untyped_storage()
    values = tensor.clone()
    tensor.set_(storage, 0, tensor.shape, tensor.stride()).copy_(values)


def case_for(launch: Launch) -> Case:
    case = _CASES[launch.op](*launch.args)
    large = {path for path, leaf in pytree.tree_leaves_with_path(launch.args) if _is_large(leaf)}

    def make(draw: Draw) -> Call:
        call = case.make(draw)
        for path, leaf in pytree.tree_leaves_with_path(call.args):
            if path in large and isinstance(leaf, Tensor) and not _is_large(leaf):
                _move_to_large_storage(leaf)
        return call

    name = f"{case.name}, batch of {launch.batch}" + ", over 2 GiB" * bool(large)
    return Case(launch.op, name, make)
