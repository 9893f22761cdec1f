"""The bytes that one rank's layers hold: their parameters and buffers, as they are loaded."""

import math
from typing import NamedTuple

from dsv4_kernels.dims import (
    FP4_BLOCK,
    FP8_BLOCK,
    HEAD_DIM,
    INDEX_HEAD_DIM,
    ROPE_DIM,
    cdiv,
    state_dim,
)
from vllm_dsv4_rocm.checkpoint.schema import mhc_shapes
from vllm_dsv4_rocm.checkpoint.spec import LayerSpec, ModelSpec

_VOCABULARY_STEP = 64
"""vLLM pads a vocabulary to a multiple of this."""


class Sharding(NamedTuple):
    """How the ranks of one pipeline stage share its layers."""

    tp_size: int = 1
    dp_size: int = 1
    expert_parallel: bool = False
    copies_wo_a: bool = False
    """Whether `wo_a` is also kept in BF16."""

    @property
    def ranks(self) -> int:
        return self.tp_size * self.dp_size

    def num_experts(self, spec: ModelSpec) -> int:
        """On the first rank, which has the most."""
        return cdiv(spec.n_routed_experts, self.ranks if self.expert_parallel else 1)

    def expert_size(self, spec: ModelSpec) -> int:
        """A rank's part of one routed expert's intermediate size."""
        return _share(spec.moe_intermediate_size, 1 if self.expert_parallel else self.ranks)

    def shared_size(self, spec: ModelSpec) -> int:
        """Tensor-parallel peers that each dispatch their own tokens hold it whole."""
        peers = 1 if self.expert_parallel and self.dp_size > 1 else self.tp_size
        return _share(spec.moe_intermediate_size * spec.n_shared_experts, peers)


def _share(size: int, ranks: int) -> int:
    """No rank gets part of an FP8 block."""
    return cdiv(size, FP8_BLOCK * ranks) * FP8_BLOCK


def _matrix(format: str, n: int, k: int) -> int:
    if format == "fp4":
        return n * (k // 2 + k // FP4_BLOCK + 1)  # Each row also keeps its largest scale.
    if format == "fp8":
        return n * k + 4 * (n // FP8_BLOCK) * (k // FP8_BLOCK)
    return 2 * n * k


def _mhc(spec: ModelSpec, head: bool = False) -> int:
    """With the norm that follows it."""
    return 4 * sum(map(math.prod, mhc_shapes(spec, head).values())) + 2 * spec.hidden_size


def _compressor(spec: ModelSpec, layer: LayerSpec, head_dim: int) -> int:
    channels, ratio = state_dim(head_dim, layer.overlap), layer.compress_ratio or 0
    return _matrix("bf16", 2 * channels, spec.hidden_size) + 4 * ratio * channels + 2 * head_dim


def _attention(spec: ModelSpec, layer: LayerSpec, sharding: Sharding) -> int:
    dense, heads = spec.dense_format, spec.num_heads // sharding.tp_size
    o_size = spec.o_groups * spec.o_lora_rank // sharding.tp_size
    group_size = spec.num_heads * HEAD_DIM // spec.o_groups
    total = (
        _matrix(dense, spec.q_lora_rank + HEAD_DIM, spec.hidden_size)
        + 2 * (spec.q_lora_rank + HEAD_DIM)
        + _matrix(dense, heads * HEAD_DIM, spec.q_lora_rank)
        + 4 * heads
        + _matrix(dense, o_size, group_size)
        + _matrix(dense, spec.hidden_size, o_size)
    )
    if sharding.copies_wo_a and dense != "bf16":
        total += _matrix("bf16", o_size, group_size)
    if layer.compress_ratio is not None:
        total += _compressor(spec, layer, HEAD_DIM)
    if layer.has_indexer:
        total += _compressor(spec, layer, INDEX_HEAD_DIM)
        total += _matrix(dense, spec.index_n_heads * INDEX_HEAD_DIM, spec.q_lora_rank)
        total += _matrix("bf16", spec.index_n_heads, spec.hidden_size)
    return total


def _expert(spec: ModelSpec, format: str, size: int) -> int:
    return _matrix(format, 2 * size, spec.hidden_size) + _matrix(format, spec.hidden_size, size)


def _moe(spec: ModelSpec, layer: LayerSpec, sharding: Sharding) -> int:
    choices = spec.vocab_size * spec.num_experts_per_tok
    return (
        _matrix("bf16", spec.n_routed_experts, spec.hidden_size)
        + 4 * (choices if layer.hash_routed else spec.n_routed_experts)
        + _expert(spec, spec.dense_format, sharding.shared_size(spec))
        + sharding.num_experts(spec) * _expert(spec, spec.expert_format, sharding.expert_size(spec))
    )


def layer_bytes(spec: ModelSpec, layer: LayerSpec, sharding: Sharding) -> int:
    return _attention(spec, layer, sharding) + _moe(spec, layer, sharding) + 2 * _mhc(spec)


def _padded_vocabulary(spec: ModelSpec) -> int:
    return cdiv(spec.vocab_size, _VOCABULARY_STEP) * _VOCABULARY_STEP


def embedding_bytes(spec: ModelSpec, sharding: Sharding) -> int:
    """The language head has as many."""
    return _matrix("bf16", _padded_vocabulary(spec) // sharding.tp_size, spec.hidden_size)


def stage_bytes(spec: ModelSpec, sharding: Sharding, layers: range) -> int:
    """The target's, on a rank of the pipeline stage that has these layers."""
    ends = (layers.start == 0) + (layers.stop == spec.num_layers)
    own = sum(layer_bytes(spec, spec.layers[index], sharding) for index in layers)
    return own + _mhc(spec, head=True) + ends * embedding_bytes(spec, sharding)


def draft_layers(spec: ModelSpec) -> int:
    return spec.dspark_stages if spec.dspark_layers else spec.mtp_layers


def draft_bytes(spec: ModelSpec, sharding: Sharding) -> int:
    """The checkpoint's draft, which borrows the target's embedding and head."""
    hidden, dense = spec.hidden_size, spec.dense_format
    total = draft_layers(spec) * layer_bytes(spec, LayerSpec(), sharding)
    if not spec.dspark_layers:
        inputs = 2 * (_matrix(dense, hidden, hidden) + 2 * hidden)
        return total + spec.mtp_layers * (inputs + _mhc(spec, head=True))
    context = _matrix(dense, hidden, len(spec.dspark_layers) * hidden) + 2 * hidden
    markov = _matrix("bf16", spec.vocab_size + _padded_vocabulary(spec), spec.markov_rank)
    confidence = 4 * (hidden + spec.markov_rank) * spec.has_confidence_head
    return total + context + markov + confidence + _mhc(spec, head=True)


def rope_bytes(layers: list[LayerSpec], num_positions: int) -> int:
    """Layers that compress share one table, and the others another."""
    return len({layer.compress_ratio is None for layer in layers}) * 4 * ROPE_DIM * num_positions


def weight_bytes(spec: ModelSpec, tp_size: int, dp_size: int = 1) -> int:
    """All of the target's layers. With data parallelism, the experts are parallel too."""
    return stage_bytes(spec, Sharding(tp_size, dp_size, dp_size > 1), range(spec.num_layers))
