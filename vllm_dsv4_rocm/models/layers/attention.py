"""Attention in any generation: a sliding window, and in most layers compressed rows too."""

from collections.abc import Callable, Sequence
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
from dsv4_kernels.scratch import scratch_bytes
from vllm_dsv4_rocm.checkpoint.spec import LayerSpec, ModelSpec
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
from vllm_dsv4_rocm.runtime.state import Runtime

IndexQueryParts = tuple[torch.Tensor, ...]
"""The indexer's query as loose tensors, since a break in a graph keeps only those alive."""


class Projected(NamedTuple):
    """The projections of x."""

    low_rank: Callable[[], tuple[list[linear.Output], torch.Tensor]]
    """Gives attention's query and the indexer's, and the normalised KV."""
    others: dict[nn.Module, linear.Output]


def rotary_embedding(build: Callable[..., Any], config: VllmConfig, compress_ratio: int) -> Any:
    """vLLM's table, shared among layers, so that cached rows equal vLLM's bit for bit."""
    model = config.model_config
    embedding = build(
        model.hf_config,
        head_dim=HEAD_DIM,
        rope_head_dim=ROPE_DIM,
        max_position_embeddings=model.hf_config.max_position_embeddings,
        compress_ratio=compress_ratio,
    )
    if model.max_model_len > (positions := len(embedding.cos_sin_cache)):
        raise SetupError(
            f"The model's RoPE covers {positions} positions. Set --max-model-len to at most that."
        )
    return embedding


class Attention(nn.Module):
    """A generation adds these three, and writes its caches in its own way."""

    rotary_emb: Any
    window: WindowCache
    compressed: CompressedCache | None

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

    @property
    def cos_sin_cache(self) -> torch.Tensor:
        return self.rotary_emb.cos_sin_cache

    @property
    def _norms(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.q_norm.weight, self.kv_norm.weight

    def project_kv(self, x: torch.Tensor) -> torch.Tensor:
        """The normalised KV row alone."""
        return self.ops.rms_norm(self.fused_wqa_wkv(x), self._norms, self.spec.rms_norm_eps)[1]

    def project(
        self,
        x: torch.Tensor,
        tokens: Tokens,
        of_x: Sequence[nn.Module],
        index_wq_b: nn.Module | None,
    ) -> Projected:
        """Attention's own projections, fused with a generation's others as far as that pays."""
        fused, norms, eps = self.fused, self._norms, self.spec.rms_norm_eps
        linears, of_qr = [self.fused_wqa_wkv, *of_x], [self.wq_b, *filter(None, [index_wq_b])]
        if fused.norms_results(x):
            qr, kv, *others = tokens.gather_outputs(fused.project_and_norm(x, norms, eps, *linears))
            return Projected(
                lambda: (fused.project(qr(), *of_qr), kv()), dict(zip(of_x, others, strict=True))
            )
        qr_kv, *others = tokens.gather_outputs(fused.project(x, *linears))
        return Projected(
            lambda: fused.norm_and_project(qr_kv(), norms, eps, *of_qr),
            dict(zip(of_x, others, strict=True)),
        )

    @property
    def query_eps(self) -> float | None:
        return self.spec.rms_norm_eps if self.spec.norms_queries else None

    def insert(
        self, q: torch.Tensor, kv: torch.Tensor, positions: torch.Tensor, step: Step | None
    ) -> None:
        if step is not None:
            window = self.window.paged(step)
            self.ops.kv_insert(q, kv, positions, self.cos_sin_cache, window, self.query_eps)

    def write_caches(
        self, x: torch.Tensor, positions: torch.Tensor, tokens: Tokens
    ) -> tuple[torch.Tensor, IndexQueryParts]:
        """Write this step's tokens to every cache, and give attention's query and the indexer's."""
        raise NotImplementedError

    def select_rows(self, index_query: IndexQueryParts, batch: Batch, step: Step) -> torch.Tensor:
        """For a layer with an indexer."""
        raise NotImplementedError

    def reserve_for_indexer(self, index_query: IndexQueryParts) -> None:
        """Whatever `scratch_bytes` does not cover."""

    def _reserve_scratch(self, q: torch.Tensor, index_query: IndexQueryParts) -> None:
        """vLLM is measuring peak memory, so allocate what a real step may need."""
        spec, longest = self.spec, self.model_config.max_model_len
        size = scratch_bytes(
            len(q), longest, spec.sliding_window, spec.index_topk, spec.finest_ratio
        )
        q.new_empty(size, dtype=torch.uint8)
        self.reserve_for_indexer(index_query)

    def _top_k(self, index_query: IndexQueryParts, batch: Batch, step: Step) -> torch.Tensor | None:
        picks = self.shared.picks
        if not self.layer_spec.has_indexer:
            return None if self.layer_spec.index_source is None else picks.topk_indices
        topk_indices = self.select_rows(index_query, batch, step)
        if self._lends_top_k:
            picks.topk_indices = topk_indices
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
        low_rank = linear.multiply(self.wo_a, out.flatten(1))
        return tokens.reduce(linear.multiply(self.wo_b, low_rank))
