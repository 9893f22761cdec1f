"""V4's attention: a sliding window, plus compressed rows in C4 and C128 layers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.model_loader.weight_utils import make_attention_sink

from dsv4_kernels.batch import Batch
from dsv4_kernels.dims import HEAD_DIM, ROPE_DIM
from dsv4_kernels.ops.sparse_mla import CompressedKeys, Keys, Queries
from dsv4_kernels.ops.write_caches import Insertion
from dsv4_kernels.scratch import scratch_bytes
from vllm_dsv4_rocm.checkpoint.spec import LayerSpec, ModelSpec
from vllm_dsv4_rocm.compat.vllm_names import build_deepseek_v4_rope
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.models.layers import linear
from vllm_dsv4_rocm.models.layers.caches import (
    CompressedCache,
    SharedKeys,
    Step,
    WindowCache,
    step_metadata,
)
from vllm_dsv4_rocm.models.layers.parameters import NormWeight
from vllm_dsv4_rocm.models.layers.tokens import Tokens
from vllm_dsv4_rocm.models.v4.compressor import Compressor
from vllm_dsv4_rocm.models.v4.indexer import Indexer
from vllm_dsv4_rocm.runtime.state import Runtime


class _Projected(NamedTuple):
    """The projections of x."""

    low_rank: Callable[[], tuple[list[linear.Output], torch.Tensor]]
    """Gives attention's query and the indexer's, and the normalised KV."""
    others: dict[nn.Module, linear.Output]


def _rotary_embedding(config: VllmConfig, layer: LayerSpec) -> Any:
    """vLLM's table, shared among layers, so that cached rows equal vLLM's bit for bit."""
    model = config.model_config
    embedding = build_deepseek_v4_rope(
        model.hf_config,
        head_dim=HEAD_DIM,
        rope_head_dim=ROPE_DIM,
        max_position_embeddings=model.hf_config.max_position_embeddings,
        compress_ratio=layer.compress_ratio or 1,  # vLLM's value for no compression.
    )
    if model.max_model_len > (positions := len(embedding.cos_sin_cache)):
        raise SetupError(
            f"The model's RoPE covers {positions} positions. Set --max-model-len to at most that."
        )
    return embedding


def _indexer(
    config: VllmConfig, spec: ModelSpec, layer: LayerSpec, runtime: Runtime, prefix: str
) -> Indexer:
    if runtime.index_format == "mxfp4":
        from vllm_dsv4_rocm.models.layers.aiter.mxfp4_indexer import Mxfp4Indexer

        return Mxfp4Indexer(config, spec, runtime, layer.compress_ratio or 1, prefix)
    return Indexer(config, spec, layer, runtime, prefix)


class Attention(nn.Module):
    def __init__(
        self,
        config: VllmConfig,
        spec: ModelSpec,
        layer: LayerSpec,
        runtime: Runtime,
        shared: SharedKeys,
        prefix: str,
    ) -> None:
        super().__init__()
        self.ops, self.streams, self.spec = runtime.ops, runtime.streams, spec
        self.runtime, self.fused = runtime, linear.FusedLinear(runtime)
        self.layer_spec, self.model_config, self.shared = layer, config.model_config, shared
        self._lends_top_k = spec.lends_top_k(layer)
        self.tp_size = get_tensor_model_parallel_world_size()
        q_size, o_size = spec.num_heads * HEAD_DIM, spec.o_groups * spec.o_lora_rank

        self.fused_wqa_wkv = linear.replicated(
            spec.hidden_size,
            [spec.q_lora_rank, HEAD_DIM],
            linear.method(spec, runtime),
            f"{prefix}.fused_wqa_wkv",
        )
        self.q_norm, self.kv_norm = NormWeight(spec.q_lora_rank), NormWeight(HEAD_DIM)
        self.wq_b = linear.column_parallel(
            spec.q_lora_rank, [q_size], linear.method(spec, runtime), f"{prefix}.wq_b"
        )
        self.attn_sink = make_attention_sink(spec.num_heads // self.tp_size, torch.float32)
        grouped = linear.Dsv4LinearMethod if runtime.woa_bmm else linear.Dsv4EinsumMethod
        groups = spec.o_groups // self.tp_size
        wo_a_method = grouped(
            runtime, spec.dense_format, scale_block=spec.scale_block, groups=groups
        )
        self.wo_a = linear.column_parallel(
            q_size // spec.o_groups, [o_size], wo_a_method, f"{prefix}.wo_a"
        )
        self.wo_b = linear.row_parallel(
            o_size, spec.hidden_size, linear.method(spec, runtime), f"{prefix}.wo_b"
        )
        self.rotary_emb = _rotary_embedding(config, layer)

        # vLLM groups caches by the order of their creation, so this follows its own class.
        self.indexer = self.compressed = self.compressor = None
        if layer.has_indexer:
            self.indexer = _indexer(config, spec, layer, runtime, f"{prefix}.indexer")
        self.window = WindowCache(config, runtime, spec.sliding_window, f"{prefix}.swa_cache")
        if layer.has_compressor:
            shared.caches[layer.index] = CompressedCache(config, layer.compress_ratio or 1, prefix)
            self.compressor = Compressor(spec, layer, runtime, HEAD_DIM, f"{prefix}.compressor")
        if layer.kv_source is not None:
            self.compressed = shared.caches[layer.kv_source]

    @property
    def cos_sin_cache(self) -> torch.Tensor:
        return self.rotary_emb.cos_sin_cache

    @property
    def _norms(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.q_norm.weight, self.kv_norm.weight

    def project_kv(self, x: torch.Tensor) -> torch.Tensor:
        """The normalised KV row alone."""
        return self.ops.rms_norm(self.fused_wqa_wkv(x), self._norms, self.spec.rms_norm_eps)[1]

    def write_caches(
        self, x: torch.Tensor, positions: torch.Tensor, tokens: Tokens
    ) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
        """Write this step's tokens to every cache, and give attention's query and the indexer's.

        A short batch has one launch for all projections of x, and one for the low-rank query's.
        Otherwise each runs on the stream that needs it.
        """
        from_x = self._project(x, tokens)
        if (step := step_metadata()) is not None and self._joins_writes(len(positions)):
            return self._write_joined(from_x, positions, step)
        return self._write_apart(from_x, positions, step)

    def _joins_writes(self, num_tokens: int) -> bool:
        runtime, families = self.runtime, ["kv_insert", "compressor"]
        # With FP8 keys, AITER's indexer leaves the query to Triton.
        if self.indexer is not None and runtime.backend("indexer", num_tokens) != "aiter":
            families.append("indexer")
        is_ours = self.indexer is None or runtime.index_format == "fp8"
        return self.compressor is not None and is_ours and runtime.joins(num_tokens, *families)

    def _project(self, x: torch.Tensor, tokens: Tokens) -> _Projected:
        fused, norms, eps = self.fused, self._norms, self.spec.rms_norm_eps
        of_x, of_qr = [self.fused_wqa_wkv], [self.wq_b]
        if self.compressor is not None:
            of_x.append(self.compressor.fused_wkv_wgate)
        if self.indexer is not None:
            of_x += [self.indexer.compressor.fused_wkv_wgate, self.indexer.weights_proj]
            of_qr.append(self.indexer.wq_b)
        if fused.norms_results(x):
            qr, kv, *others = tokens.gather_outputs(fused.project_and_norm(x, norms, eps, *of_x))
            return _Projected(
                lambda: (fused.project(qr(), *of_qr), kv()),
                dict(zip(of_x[1:], others, strict=True)),
            )
        qr_kv, *others = tokens.gather_outputs(fused.project(x, *of_x))
        return _Projected(
            lambda: fused.norm_and_project(qr_kv(), norms, eps, *of_qr),
            dict(zip(of_x[1:], others, strict=True)),
        )

    def _write_joined(
        self, from_x: _Projected, positions: torch.Tensor, step: Step
    ) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
        compressor, indexer, indexing = self.compressor, self.indexer, None
        assert compressor is not None and self.compressed is not None
        queries, kv = from_x.low_rank()
        q = queries[0]().unflatten(1, (-1, HEAD_DIM))
        window = Insertion(q, kv, self.window.paged(step), self.spec.rms_norm_eps)
        rows = compressor.job(from_x.others[compressor.fused_wkv_wgate](), self.compressed, step)
        if indexer is not None:
            key_score = from_x.others[indexer.compressor.fused_wkv_wgate]()
            indexing = indexer.job(
                key_score, from_x.others[indexer.weights_proj](), queries[1](), step
            )
        spans = step[self.window.prefix].batch.spans
        query = self.ops.write_caches(window, rows, indexing, spans, positions, self.cos_sin_cache)
        return q, query or ()

    def _write_apart(
        self, from_x: _Projected, positions: torch.Tensor, step: Step | None
    ) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
        compressor, indexer, rotary = self.compressor, self.indexer, self.rotary_emb
        index_query: tuple[torch.Tensor, ...] = ()
        spans = None if step is None else step[self.window.prefix].batch.spans
        with self.streams.fork(len(positions)) as fork:
            if compressor is not None:
                with fork.side(0):
                    kv_score = from_x.others[compressor.fused_wkv_wgate]()
                    compressor(kv_score, self.cos_sin_cache, self.compressed, spans, step)
            if indexer is not None:
                with fork.side(1):
                    key_score = from_x.others[indexer.compressor.fused_wkv_wgate]()
                    indexer.write_keys(key_score, positions, rotary, spans, step)
                with fork.side(2):
                    head_weights = from_x.others[indexer.weights_proj]().contiguous()
            queries, kv = from_x.low_rank()
            if indexer is not None:
                with fork.side(2):
                    index_query = indexer.query(head_weights, queries[1](), positions, rotary)
            q = queries[0]().unflatten(1, (-1, HEAD_DIM))
            if step is not None:
                window, eps = self.window.paged(step), self.spec.rms_norm_eps
                self.ops.kv_insert(q, kv, positions, self.cos_sin_cache, window, eps)
        return q, index_query

    def _reserve_scratch(self, q: torch.Tensor, index_query: tuple[torch.Tensor, ...]) -> None:
        """vLLM is measuring peak memory, so allocate what a real step may need."""
        spec, longest = self.spec, self.model_config.max_model_len
        size = scratch_bytes(
            len(q), longest, spec.sliding_window, spec.index_topk, spec.finest_ratio
        )
        q.new_empty(size, dtype=torch.uint8)
        if self.indexer is not None:
            self.indexer.reserve(index_query)

    def _top_k(
        self, index_query: tuple[torch.Tensor, ...], batch: Batch, step: Step
    ) -> torch.Tensor | None:
        if self.indexer is None:
            return None if self.layer_spec.index_source is None else self.shared.topk_indices
        topk_indices = self.indexer.select_rows(index_query, batch, step)
        if self._lends_top_k:
            self.shared.topk_indices = topk_indices
        return topk_indices

    @eager_break_during_capture
    def attend(
        self,
        q: torch.Tensor,
        positions: torch.Tensor,
        out: torch.Tensor,
        *index_query: torch.Tensor,
    ) -> None:
        """The part whose launches follow the batch's requests. Piecewise graphs leave it out."""
        step = step_metadata()
        if step is None:
            self._reserve_scratch(q, index_query)
            out.zero_()
            return
        batch, compressed = step[self.window.prefix].batch, None
        if not batch.runs:
            out.zero_()
            return
        if self.compressed is not None:
            topk_indices = self._top_k(index_query, batch, step)
            compressed = CompressedKeys(self.compressed.paged(step), topk_indices)
        queries = Queries(q, self.attn_sink, positions, self.cos_sin_cache)
        self.ops.sparse_mla(queries, Keys(self.window.paged(step), compressed), batch, out)
        if len(batch.spans) < len(out):
            out[len(batch.spans) :].zero_()

    def forward(self, x: torch.Tensor, positions: torch.Tensor, tokens: Tokens) -> torch.Tensor:
        q, index_query = self.write_caches(x, positions, tokens)
        out = torch.empty_like(q)
        self.attend(q, positions, out, *index_query)
        return tokens.reduce(self.wo_b(self.wo_a(out.flatten(1))))
