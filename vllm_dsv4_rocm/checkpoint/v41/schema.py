"""Every tensor of the text model that a V4.1 config implies, under its released name."""

from dsv4_kernels.dims import FP4_BLOCK, HC_MULT, HEAD_DIM, INDEX_HEAD_DIM
from vllm_dsv4_rocm.checkpoint import schema
from vllm_dsv4_rocm.checkpoint.schema import Entries, Entry, Schema, linear, matrix, norm
from vllm_dsv4_rocm.checkpoint.spec import LayerSpec, ModelSpec


def _compressor(spec: ModelSpec, name: str, layer: LayerSpec) -> Entries:
    for part in ("wkv", "wgate") if layer.compress_ratio == 2 else ("wkv",):
        yield from matrix(spec, f"{name}.compressor.{part}", "bf16", HEAD_DIM, spec.hidden_size)
    yield from norm(f"{name}.compressor.norm", HEAD_DIM)
    yield from matrix(spec, f"{name}.indexer.wk", "bf16", INDEX_HEAD_DIM, HEAD_DIM)
    yield from norm(f"{name}.indexer.k_norm", INDEX_HEAD_DIM)


def _engram(spec: ModelSpec, name: str, layer: LayerSpec) -> Entries:
    assert spec.engram is not None
    rows, width = spec.engram.num_embeddings[layer.index], spec.engram.head_dim
    yield f"{name}.embed.weight", Entry(schema.FP8, (rows, width))
    # As with FP4, each row has a power of two for each 32 columns.
    yield f"{name}.embed.scale", Entry(schema.FP4_SCALE, (rows, width // FP4_BLOCK))
    outputs = (HC_MULT + 1) * spec.hidden_size
    yield from linear(spec, f"{name}.wkv", outputs, spec.engram.num_heads * width)
    for part in ("q_weight", "k_weight"):
        yield f"{name}.{part}", Entry(schema.BF16, (HC_MULT, spec.hidden_size))


def target(spec: ModelSpec) -> Schema:
    entries = dict(schema.target(spec))
    for layer in spec.layers:
        if layer.has_compressor:
            entries.update(_compressor(spec, f"layers.{layer.index}.attn", layer))
        if layer.has_engram:
            entries.update(_engram(spec, f"layers.{layer.index}.engram", layer))
    return entries


def dspark(spec: ModelSpec) -> Schema:
    return dict(schema.dspark(spec, ("embed", "head")))
