"""V4's attention: a window, plus compressed rows in C4 and C128 layers."""

import functools
from typing import Any

import torch
from torch import nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_world_size, tensor_model_parallel_all_reduce
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader
from vllm.model_executor.utils import set_weight_attrs
from vllm.models.deepseek_v4.common.rope import build_deepseek_v4_rope

from dsv4_kernels import rope
from dsv4_kernels.scratch import scratch_bytes
from dsv4_kernels.sparse_mla import Keys, Queries
from vllm_dsv4_rocm.checkpoint.spec import HEAD, ModelSpec
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.layers import indexer, linear
from vllm_dsv4_rocm.layers.caches import CompressedCache, WindowCache, step_metadata
from vllm_dsv4_rocm.layers.compressor import Compressor
from vllm_dsv4_rocm.layers.parameters import NormWeight, parameter
from vllm_dsv4_rocm.runtime import Runtime


def _rotary_embedding(config: VllmConfig, ratio: int) -> Any:
    """vLLM's table, shared among layers, so that cached rows equal vLLM's bit for bit."""
    model = config.model_config
    embedding = build_deepseek_v4_rope(
        model.hf_config,
        head_dim=HEAD,
        rope_head_dim=rope.ROTARY.value,
        max_position_embeddings=model.hf_config.max_position_embeddings,
        compress_ratio=ratio,
    )
    if model.max_model_len > (positions := len(embedding.cos_sin_cache)):
        raise SetupError(
            f"The model's RoPE covers {positions} positions. Set --max-model-len to at most that."
        )
    return embedding


class Attention(nn.Module):
    def __init__(
        self, config: VllmConfig, spec: ModelSpec, runtime: Runtime, ratio: int, prefix: str
    ) -> None:
        super().__init__()
        self.ops, self.streams, self.spec, self.ratio = runtime.ops, runtime.streams, spec, ratio
        self.context_limit = config.model_config.max_model_len
        self.ranks = ranks = get_tensor_model_parallel_world_size()
        method = functools.partial(linear.method, spec, runtime)

        self.fused_wqa_wkv = linear.by_outputs(
            spec.width, [spec.q_rank, HEAD], method(), f"{prefix}.fused_wqa_wkv"
        )
        self.q_norm, self.kv_norm = NormWeight(spec.q_rank), NormWeight(HEAD)
        self.wq_b = linear.by_outputs(
            spec.q_rank, [spec.heads * HEAD], method(), f"{prefix}.wq_b", sharded=True
        )
        self.attn_sink = parameter(spec.heads // ranks)
        set_weight_attrs(self.attn_sink, {"weight_loader": sharded_weight_loader(0)})
        grouped = linear.Dsv4LinearMethod if runtime.flags.woa_bmm else linear.Dsv4EinsumMethod
        self.wo_a = linear.by_outputs(
            spec.heads * HEAD // spec.groups,
            [spec.groups * spec.o_rank],
            grouped(runtime, spec.format != "bf16", spec.groups // ranks),
            f"{prefix}.wo_a",
            sharded=True,
        )
        self.wo_b = linear.by_inputs(
            spec.groups * spec.o_rank, spec.width, method(), f"{prefix}.wo_b", sharded=True
        )
        self.rotary_emb = _rotary_embedding(config, ratio)

        # vLLM groups caches in the order of their creation, which is therefore its own.
        self.indexer = self.compressed = self.compressor = None
        if ratio == indexer.RATIO:
            self.indexer = indexer.build(config, spec, runtime, f"{prefix}.indexer")
        self.window = WindowCache(config, runtime, spec.window, f"{prefix}.swa_cache")
        if ratio > 1:
            self.compressed = CompressedCache(config, ratio, prefix)
            self.compressor = Compressor(spec, runtime, ratio, HEAD, f"{prefix}.compressor")

    @property
    def angles(self) -> torch.Tensor:
        return self.rotary_emb.cos_sin_cache

    def project(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The normalised low-rank query and KV row."""
        norms = (self.q_norm.weight, self.kv_norm.weight)
        return self.ops["rms_norm"](self.fused_wqa_wkv(x), norms, self.spec.norm_eps)

    def prepare(
        self, x: torch.Tensor, positions: torch.Tensor
    ) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
        """Write this step's tokens to every cache, and give both kinds of query."""
        step, angles, rotary = step_metadata(), self.angles, self.rotary_emb
        index_query: tuple[torch.Tensor, ...] = ()
        spans = None if step is None else step[self.window.prefix].batch.spans
        with self.streams.fork(len(x)) as fork:
            if self.compressor is not None:
                with fork.side(0):
                    self.compressor(x, angles, self.compressed, spans, step)
            if self.indexer is not None:
                with fork.side(1):
                    self.indexer.write_keys(x, positions, rotary, spans, step)
                with fork.side(2):
                    head_weights = self.indexer.head_weights(x)
            qr, kv = self.project(x)
            if self.indexer is not None:
                with fork.side(2):
                    index_query = self.indexer.query(head_weights, qr, positions, rotary)
            q = self.wq_b(qr).unflatten(1, (-1, HEAD))
            if step is not None:
                window = self.window.pages(step)
                self.ops["kv_insert"](q, kv, positions, angles, window, self.spec.norm_eps)
        return q, index_query

    @eager_break_during_capture
    def attend(
        self, q: torch.Tensor, positions: torch.Tensor, out: torch.Tensor, *index: torch.Tensor
    ) -> None:
        """The part whose launches follow the batch's requests. Piecewise graphs leave it out."""
        step = step_metadata()
        if step is None:
            # vLLM is measuring peak memory, so touch what a real step may need.
            spec = self.spec
            size = scratch_bytes(len(q), self.context_limit, spec.window, spec.index_topk)
            q.new_empty(size, dtype=torch.uint8)
            if self.indexer is not None:
                self.indexer.reserve(index)
            out.zero_()
            return
        batch = step[self.window.prefix].batch
        keys = Keys(
            self.window.pages(step),
            None if self.compressed is None else self.compressed.pages(step),
            self.ratio,
            None if self.indexer is None else self.indexer.choose(index, batch, step),
        )
        self.ops["sparse_mla"](Queries(q, self.attn_sink, positions, self.angles), keys, batch, out)
        if len(batch.spans) < len(out):
            out[len(batch.spans) :].zero_()

    def output(self, attended: torch.Tensor) -> torch.Tensor:
        return self.wo_b(self.wo_a(attended.flatten(1)))

    def on_this_rank(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """This rank's share of the sum over heads, with no communication."""
        q, index_query = self.prepare(x, positions)
        out = torch.empty_like(q)
        self.attend(q, positions, out, *index_query)
        return self.output(out)

    def forward(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        y = self.on_this_rank(x, positions)
        return y if self.ranks == 1 else tensor_model_parallel_all_reduce(y)
