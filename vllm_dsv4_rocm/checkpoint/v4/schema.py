"""Every tensor that a V4 config implies, under its released name."""

from dsv4_kernels.dims import HEAD_DIM, INDEX_HEAD_DIM, state_dim
from vllm_dsv4_rocm.checkpoint import schema
from vllm_dsv4_rocm.checkpoint.schema import F32, Entries, Entry, Schema, linear, matrix, mhc, norm
from vllm_dsv4_rocm.checkpoint.spec import LayerSpec, ModelSpec


def _compressor(spec: ModelSpec, name: str, layer: LayerSpec, head_dim: int) -> Entries:
    channels = state_dim(head_dim, layer.overlap)
    yield from matrix(spec, f"{name}.wkv", "bf16", channels, spec.hidden_size)
    yield from matrix(spec, f"{name}.wgate", "bf16", channels, spec.hidden_size)
    yield f"{name}.ape", Entry(F32, (layer.compress_ratio or 1, channels))
    yield from norm(f"{name}.norm", head_dim)


def target(spec: ModelSpec) -> Schema:
    entries = dict(mhc(spec, "hc_head", head=True)) | dict(schema.target(spec))
    for layer in spec.layers:
        name = f"layers.{layer.index}.attn"
        if layer.has_compressor:
            entries.update(_compressor(spec, f"{name}.compressor", layer, HEAD_DIM))
        if layer.stores_indexer:
            entries.update(_compressor(spec, f"{name}.indexer.compressor", layer, INDEX_HEAD_DIM))
    return entries


def mtp(spec: ModelSpec) -> Schema:
    entries: Schema = {}
    for step in range(spec.mtp_layers):
        name, width = f"mtp.{step}", spec.hidden_size
        entries.update(schema.layer(spec, name, spec.num_layers + step))
        entries.update(mhc(spec, f"{name}.hc_head", head=True))
        entries.update(norm(f"{name}.norm", width))
        for source in "eh":
            entries.update(linear(spec, f"{name}.{source}_proj", width, width))
            entries.update(norm(f"{name}.{source}norm", width))
    return entries


def dspark(spec: ModelSpec) -> Schema:
    head = mhc(spec, f"mtp.{spec.dspark_stages - 1}.hc_head", head=True)
    return dict(head) | dict(schema.dspark(spec, ("markov_w1", "markov_w2")))
