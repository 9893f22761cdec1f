"""V4.1's attention. A few layers compress rows and a few choose among them, for all that follow."""

import torch
from torch import nn
from vllm.config import VllmConfig

from dsv4_kernels.batch import Batch
from dsv4_kernels.dims import HEAD_DIM, INDEX_HEAD_DIM
from dsv4_kernels.indexer import select_rows
from dsv4_kernels.ops.candidates import Candidates
from dsv4_kernels.ops.index_query import IndexQuery
from dsv4_kernels.ops.latents import Latents, Pairs
from vllm_dsv4_rocm.checkpoint.spec import LayerSpec, ModelSpec
from vllm_dsv4_rocm.compat import vllm_v41
from vllm_dsv4_rocm.models.layers import attention, linear
from vllm_dsv4_rocm.models.layers.attention import IndexQueryParts
from vllm_dsv4_rocm.models.layers.caches import SharedKeys, Step, step_metadata
from vllm_dsv4_rocm.models.layers.indexer import IndexQueries
from vllm_dsv4_rocm.models.layers.parameters import NormWeight
from vllm_dsv4_rocm.models.layers.tokens import Tokens
from vllm_dsv4_rocm.models.v41 import caches
from vllm_dsv4_rocm.runtime.state import Runtime


class Compressor(nn.Module):
    """At ratio 2, a token has values and scores in float32. At ratio 1 it has its row, in BF16."""

    def __init__(self, spec: ModelSpec, ratio: int, runtime: Runtime, prefix: str) -> None:
        super().__init__()
        dtype = torch.float32 if ratio == 2 else torch.bfloat16
        method = linear.Dsv4LinearMethod(runtime, "bf16", out_dtype=dtype)
        self.fused_wkv_wgate = linear.replicated(
            spec.hidden_size, [HEAD_DIM] * ratio, method, f"{prefix}.fused_wkv_wgate"
        )
        self.norm = NormWeight(HEAD_DIM)
        self.state_cache = caches.RingCache(f"{prefix}.state_cache") if ratio == 2 else None


class Indexer(IndexQueries):
    """A layer with a compressor has the keys' half, and one that chooses has the queries'."""

    def __init__(
        self, config: VllmConfig, spec: ModelSpec, layer: LayerSpec, runtime: Runtime, prefix: str
    ) -> None:
        super().__init__()
        if layer.has_indexer:
            self.add_queries(spec, runtime, prefix)
        if layer.has_compressor:
            in_bf16, ratio = linear.Dsv4LinearMethod(runtime, "bf16"), layer.compress_ratio or 1
            self.wk = linear.replicated(HEAD_DIM, [INDEX_HEAD_DIM], in_bf16, f"{prefix}.wk")
            self.k_norm = NormWeight(INDEX_HEAD_DIM)
            self.k_cache = caches.IndexCache(config, runtime, ratio, f"{prefix}.k_cache")


class Attention(attention.Attention):
    def __init__(
        self,
        config: VllmConfig,
        spec: ModelSpec,
        layer: LayerSpec,
        runtime: Runtime,
        shared: SharedKeys,
        prefix: str,
    ) -> None:
        super().__init__(config, spec, layer, runtime, shared, prefix)
        ratio = layer.compress_ratio or 0
        self.rotary_emb = attention.rotary_embedding(vllm_v41.build_deepseek_v4_rope, config, ratio)
        # vLLM groups caches by the order of their creation, so this follows its own class.
        if layer.has_compressor:
            shared.caches[layer.index] = caches.CompressedCache(config, ratio, prefix)
        self.indexer = Indexer(config, spec, layer, runtime, f"{prefix}.indexer")
        self.window = caches.window_cache(
            config, runtime, spec.sliding_window, f"{prefix}.swa_cache"
        )
        if layer.has_compressor:
            shared.index_caches[layer.index] = self.indexer.k_cache
            self.compressor = Compressor(spec, ratio, runtime, f"{prefix}.compressor")
        self.compressed = None if layer.kv_source is None else shared.caches[layer.kv_source]

    def _compress(self, projected: torch.Tensor, step: Step) -> None:
        assert self.compressed is not None
        norm, ring, pairs = self.compressor.norm.weight, self.compressor.state_cache, None
        spans, eps = step[self.window.prefix].batch.spans, self.spec.rms_norm_eps
        if ring is None:
            (rows,) = self.ops.rms_norm(projected, (norm,), eps)
        else:
            pairs = Pairs(projected, ring.beside(self.window, step))
            rows = self.ops.pool_pairs(pairs, norm, eps, spans)
        latents = Latents(rows, self.indexer.wk(rows), self.indexer.k_norm.weight, eps)
        targets = self.compressed.paged(step), self.indexer.k_cache.paged(step)
        self.ops.store_latents(latents, pairs, spans, self.cos_sin_cache, *targets)

    def write_caches(
        self, x: torch.Tensor, positions: torch.Tensor, tokens: Tokens
    ) -> tuple[torch.Tensor, IndexQueryParts]:
        layer, indexer, step = self.layer_spec, self.indexer, step_metadata()
        of_x = [self.compressor.fused_wkv_wgate] if layer.has_compressor else []
        of_x += [indexer.weights_proj] if layer.has_indexer else []
        from_x = self.project(x, tokens, of_x, indexer.wq_b if layer.has_indexer else None)
        index_query: IndexQueryParts = ()
        with self.streams.fork(len(positions)) as fork:
            if layer.has_compressor:
                with fork.side(0):
                    projected = from_x.others[self.compressor.fused_wkv_wgate]()
                    if step is not None:
                        self._compress(projected, step)
            queries, kv = from_x.low_rank()
            if layer.has_indexer:
                with fork.side(1):
                    weights = from_x.others[indexer.weights_proj]().contiguous()
                    index_query = indexer.query(weights, queries[1](), positions, self.rotary_emb)
            q = queries[0]().unflatten(1, (-1, HEAD_DIM))
            self.insert(q, kv, positions, step)
        return q, index_query

    def _new_candidates(self, like: torch.Tensor) -> Candidates:
        blocks = like.new_empty(len(like), self.spec.candidate_topk_blocks, dtype=torch.int32)
        return Candidates(blocks, self.spec.candidate_block_size)

    def reserve_for_indexer(self, index_query: IndexQueryParts) -> None:
        """Candidates outlive their layer."""
        if self.layer_spec.candidate_source == self.layer_spec.index:
            self.shared.picks.candidates = self._new_candidates(index_query[0])

    def select_rows(self, index_query: IndexQueryParts, batch: Batch, step: Step) -> torch.Tensor:
        layer, shared, keep, among = self.layer_spec, self.shared, None, None
        if layer.candidate_source == layer.index:
            keep = shared.picks.candidates = self._new_candidates(batch.spans)
        elif layer.candidate_source is not None:
            among = shared.picks.candidates
        assert layer.kv_source is not None
        query, keys = IndexQuery(*index_query), shared.index_caches[layer.kv_source].paged(step)
        peers = self.runtime.collectives.indexer_peers()
        return select_rows(self.ops, query, keys, batch, self.spec.index_topk, peers, keep, among)
