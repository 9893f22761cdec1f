"""Every tensor that a V4 config implies, under its released name."""

from dsv4_kernels.dims import HEAD_DIM, INDEX_HEAD_DIM, state_dim
from vllm_dsv4_rocm.checkpoint.schema import (
    F32,
    Entries,
    Entry,
    Schema,
    linear,
    matrix,
    mhc,
    moe,
    norm,
)
from vllm_dsv4_rocm.checkpoint.spec import LayerSpec, ModelSpec


def _head(spec: ModelSpec, prefix: str) -> Entries:
    yield from mhc(spec, f"{prefix}hc_head", head=True)
    yield from norm(f"{prefix}norm", spec.hidden_size)


def _compressor(spec: ModelSpec, name: str, ratio: int, overlap: bool, head_dim: int) -> Entries:
    channels = state_dim(head_dim, overlap)
    yield from matrix(spec, f"{name}.wkv", "bf16", channels, spec.hidden_size)
    yield from matrix(spec, f"{name}.wgate", "bf16", channels, spec.hidden_size)
    yield f"{name}.ape", Entry(F32, (ratio, channels))
    yield from norm(f"{name}.norm", head_dim)


def _attention(spec: ModelSpec, name: str, layer: LayerSpec) -> Entries:
    yield from linear(spec, f"{name}.wq_a", spec.q_lora_rank, spec.hidden_size)
    yield from linear(spec, f"{name}.wkv", HEAD_DIM, spec.hidden_size)
    yield from linear(spec, f"{name}.wq_b", spec.num_heads * HEAD_DIM, spec.q_lora_rank)
    o_size = spec.o_groups * spec.o_lora_rank
    yield from linear(spec, f"{name}.wo_a", o_size, spec.num_heads * HEAD_DIM // spec.o_groups)
    yield from linear(spec, f"{name}.wo_b", spec.hidden_size, o_size)
    yield from norm(f"{name}.q_norm", spec.q_lora_rank)
    yield from norm(f"{name}.kv_norm", HEAD_DIM)
    yield f"{name}.attn_sink", Entry(F32, (spec.num_heads,))
    if (ratio := layer.compress_ratio) is None:
        return
    if layer.has_compressor:
        yield from _compressor(spec, f"{name}.compressor", ratio, layer.overlap, HEAD_DIM)
    if layer.has_indexer:
        yield from _compressor(
            spec, f"{name}.indexer.compressor", ratio, layer.overlap, INDEX_HEAD_DIM
        )
        yield from linear(
            spec, f"{name}.indexer.wq_b", spec.index_n_heads * INDEX_HEAD_DIM, spec.q_lora_rank
        )
        yield from matrix(
            spec, f"{name}.indexer.weights_proj", "bf16", spec.index_n_heads, spec.hidden_size
        )


def _layer(spec: ModelSpec, name: str, layer: int) -> Entries:
    yield from _attention(spec, f"{name}.attn", spec.layer(layer))
    yield from moe(spec, f"{name}.ffn", spec.layer(layer).hash_routed)
    for part in ("attn", "ffn"):
        yield from norm(f"{name}.{part}_norm", spec.hidden_size)
        yield from mhc(spec, f"{name}.hc_{part}", head=False)


def target(spec: ModelSpec) -> Schema:
    schema = dict(_head(spec, ""))
    for name in ("embed", "head"):
        schema.update(matrix(spec, name, "bf16", spec.vocab_size, spec.hidden_size))
    for layer in range(spec.num_layers):
        schema.update(_layer(spec, f"layers.{layer}", layer))
    return schema


def mtp(spec: ModelSpec) -> Schema:
    schema: Schema = {}
    for step in range(spec.mtp_layers):
        schema.update(_layer(spec, f"mtp.{step}", spec.num_layers + step))
        schema.update(_head(spec, f"mtp.{step}."))
        for source in "eh":
            schema.update(
                linear(spec, f"mtp.{step}.{source}_proj", spec.hidden_size, spec.hidden_size)
            )
            schema.update(norm(f"mtp.{step}.{source}norm", spec.hidden_size))
    return schema


def dspark(spec: ModelSpec) -> Schema:
    last = f"mtp.{spec.dspark_stages - 1}."
    schema = dict(_head(spec, last))
    for stage in range(spec.dspark_stages):
        schema.update(_layer(spec, f"mtp.{stage}", spec.num_layers + stage))
    schema.update(
        linear(
            spec, "mtp.0.main_proj", spec.hidden_size, len(spec.dspark_layers) * spec.hidden_size
        )
    )
    schema.update(norm("mtp.0.main_norm", spec.hidden_size))
    for name in ("markov_w1", "markov_w2"):
        name = f"{last}markov_head.{name}"
        schema.update(matrix(spec, name, "bf16", spec.vocab_size, spec.markov_rank))
    if spec.has_confidence_head:
        inputs = spec.hidden_size + spec.markov_rank
        schema.update(matrix(spec, f"{last}confidence_head.proj", "bf16", 1, inputs))
    return schema
