"""Every launch of a model, made on tensors that have shapes and no memory."""

from typing import Any

import torch

from dsv4_kernels.batch import Batch, Run
from dsv4_kernels.batched_experts import Inbox
from dsv4_kernels.cache_layout import INDEX_ROW_BYTES, KV_ROW_BYTES, Pages
from dsv4_kernels.compressor import CompressorWeights
from dsv4_kernels.device import Target
from dsv4_kernels.experts import Experts
from dsv4_kernels.indexer import choose_rows
from dsv4_kernels.linear import Weight
from dsv4_kernels.mhc import MhcWeights, Residual
from dsv4_kernels.ops import OPS
from dsv4_kernels.routing import Gate
from dsv4_kernels.sparse_mla import Keys, Queries
from vllm_dsv4_rocm.checkpoint.spec import BLOCK, HEAD, INDEX_HEAD, STREAMS, ModelSpec
from vllm_dsv4_rocm.expert_parallel.preflight import ARCHITECTURES, NODE

_BF16, _F32, _U8, _I32, _I64 = torch.bfloat16, torch.float32, torch.uint8, torch.int32, torch.int64
_CONTEXT, _PAGE = 1 << 20, 37440 * 4
_BATCHES = [1 << shift for shift in range(14)]


def _empty(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _weight(kind: str, *shape: int) -> Weight:
    *rows, inputs = shape
    if kind == "bf16":
        return Weight(_empty(_BF16, *shape))
    if kind == "fp4":
        return Weight(*(_empty(_U8, *rows, *n) for n in ([inputs // 2], [inputs // 32], [])))
    blocks = (*shape[:-2], shape[-2] // BLOCK, inputs // BLOCK)
    return Weight(_empty(_U8, *shape), _empty(_F32, *blocks))


class _Step:
    """One rank's launches for one batch size."""

    def __init__(self, spec: ModelSpec, ranks: int, tokens: int, target: Target) -> None:
        self.spec, self.ranks, self.tokens, self.target = spec, ranks, tokens, target
        self.ops = {name: op.on(target) for name, op in OPS.items()}
        self.positions, self.angles = self.rows(_I64), _empty(_F32, _CONTEXT, 64)

    def rows(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return _empty(dtype, self.tokens, *shape)

    def linears(self) -> None:
        spec, width, groups = self.spec, self.spec.width, self.spec.groups // self.ranks
        inner = spec.inner // self.ranks

        def product(kind: str, outputs: int, inputs: int, groups: int = 1, **options: Any) -> None:
            x = self.rows(_BF16, groups * inputs)
            self.ops["linear"](x, _weight(kind, outputs, inputs), groups, **options)

        product("fp8", spec.q_rank + HEAD, width)
        product("fp8", spec.heads * HEAD // self.ranks, spec.q_rank)
        product("fp8", spec.index_heads * INDEX_HEAD, spec.q_rank)
        product("fp8", groups * spec.o_rank, spec.heads * HEAD // spec.groups, groups)
        product("fp8", width, groups * spec.o_rank)
        product("fp8", 2 * inner, width, limit=spec.swiglu_limit)
        product("fp8", width, inner)
        product("bf16", spec.index_heads, width)
        for outputs in (spec.experts, 4 * INDEX_HEAD, 2 * HEAD, 4 * HEAD):
            product("bf16", outputs, width, dtype=_F32)
        norms = (_empty(_BF16, spec.q_rank), _empty(_BF16, HEAD))
        self.ops["rms_norm"](self.rows(_BF16, spec.q_rank + HEAD), norms, spec.norm_eps)

    def connections(self) -> None:
        width, y = self.spec.width, self.rows(_BF16, self.spec.width)
        mix = self.rows(_F32, STREAMS), self.rows(_F32, STREAMS, STREAMS)
        residual = Residual(self.rows(_BF16, STREAMS, width), *mix)
        for previous, outputs in ((None, 24), (y, 24), (y, STREAMS)):
            weights = MhcWeights(
                _empty(_F32, outputs, STREAMS * width), _empty(_F32, 3), _empty(_F32, outputs),
                _empty(_BF16, width), 1e-6, 1e-6, self.spec.sinkhorn_iterations,
            )  # fmt: skip
            self.ops["mhc_step"](
                previous, residual if previous is y else Residual(residual[0]), weights
            )
        self.ops["mhc_post"](y, residual)

    def _bank(self, size: int, inner: int, ranks: int = 1) -> Experts:
        spec = self.spec
        gate_up = _weight(spec.format, size, 2 * inner, spec.width)
        return Experts(
            gate_up, _weight(spec.format, size, spec.width, inner), spec.swiglu_limit, 0, ranks
        )

    def moe(self) -> None:
        spec, x = self.spec, self.rows(_BF16, self.spec.width)
        table = _empty(_I32, spec.vocabulary, spec.picks)
        for choice in ({"bias": _empty(_F32, spec.experts)}, {"table": table}):
            gate = Gate(spec.picks, spec.routed_scale, spec.normalize, **choice)
            logits, padding = self.rows(_F32, spec.experts), self.rows(torch.bool)
            weights, ids = self.ops["route"](logits, gate, self.rows(_I32), padding)
        bank = self._bank(spec.experts, spec.inner // self.ranks)
        self.ops["combine"](self.ops["experts"](x, ids, bank), weights, ids, bank, x)
        if self.ranks == 1 and self.target.name in ARCHITECTURES and self.tokens <= 256:
            size = spec.experts // NODE
            out, scales = _empty(_BF16, size, NODE * 256, spec.width), None
            if spec.format == "fp8":
                scales = _empty(_F32, size, spec.width // BLOCK, NODE * 256).mT
            fp8 = torch.float8_e4m3fnuz if self.target.fnuz_window else torch.float8_e4m3fn
            rows = out if scales is None else _empty(fp8, *out.shape)
            typical = -(-ids.numel() // size)
            inbox = Inbox(rows, scales, _empty(_I32, size), NODE * 256 * spec.picks, typical)
            self.ops["batched_experts"](inbox, self._bank(size, spec.inner, NODE), out)

    def attention(self, cache_bytes: int) -> None:
        spec, ops, spans = self.spec, self.ops, self.rows(_I32, 4)
        table, storage = _empty(_I32, 64, _CONTEXT // 4), _empty(_U8, cache_bytes)

        def pages(rows: int, width: int, dtype: torch.dtype = _U8, fnuz: bool = False) -> Pages:
            strides = (_PAGE // dtype.itemsize, width, 1)
            data = storage.view(dtype).as_strided((cache_bytes // _PAGE, rows, width), strides)
            return Pages(data, table, self.rows(_I64), fnuz)

        window, keys = (
            pages(64, KV_ROW_BYTES, fnuz=self.target.fnuz_window),
            pages(64, INDEX_ROW_BYTES),
        )
        far = {ratio: pages(256 // ratio, KV_ROW_BYTES) for ratio in (4, 128)}
        q, lengths = self.rows(_BF16, spec.heads // self.ranks, HEAD), _empty(_I32, 64)
        ops["fill_spans"](spans, lengths, lengths, window.slots, lengths, spec.window, True)
        ops["kv_insert"](q, self.rows(_BF16, HEAD), self.positions, self.angles, window, 1e-6)
        for ratio, width, cache in (
            (4, HEAD, far[4]),
            (128, HEAD, far[128]),
            (4, INDEX_HEAD, keys),
        ):
            half, rows = (2 * width, 4) if ratio == 4 else (width, 8)
            weights = CompressorWeights(_empty(_F32, ratio, half), _empty(_BF16, width), 1e-6)
            state = pages(rows, 2 * half, _F32)
            ops["compress"](self.rows(_F32, 2 * half), weights, spans, self.angles, state, cache)
        index_q = self.rows(_BF16, spec.index_heads, INDEX_HEAD)
        query = ops["index_query"](
            index_q, self.rows(_BF16, spec.index_heads), self.positions, self.angles
        )
        queries = Queries(q, _empty(_F32, q.shape[1]), self.positions, self.angles)
        for request in (None, 0):
            batch = Batch(spans, (Run(0, self.tokens, 1 << 14, request),), spec.window)
            picks = choose_rows(
                query, keys, batch, spec.index_topk, ops["index_logits"], ops["top_k"]
            )
            for seen in (Keys(window), Keys(window, far[4], 4, picks), Keys(window, far[128], 128)):
                ops["sparse_mla"](queries, seen, batch, torch.empty_like(q))


def launch_all(spec: ModelSpec, ranks: int, target: Target) -> None:
    """Call this under `offline.compiling_for`, with the tensor-parallel size as `ranks`."""
    for tokens in _BATCHES:
        step = _Step(spec, ranks, tokens, target)
        step.linears()
        step.connections()
        step.moe()
        # AMD GPUs use other load instructions on a storage of over 2 GiB.
        for cache_bytes in (1 << 30, 1 << 36):
            step.attention(cache_bytes)
