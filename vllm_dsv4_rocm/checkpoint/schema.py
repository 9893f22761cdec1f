"""Every tensor that a config implies, under its released name."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dsv4_kernels.dims import FP4_BLOCK, FP8_BLOCK, HC_MULT, HEAD_DIM, INDEX_HEAD_DIM, state_dim
from vllm_dsv4_rocm.checkpoint.spec import LayerSpec, ModelSpec

# The safetensors types that hold each kind of tensor, the released one first.
BF16 = ("BF16", "F32", "F16", "F64")
F32 = ("F32", "BF16", "F16", "F64")
FP8 = ("F8_E4M3",)
FP8_SCALE = ("F8_E8M0", "F32", "BF16", "F16", "U8")
FP4 = ("I8", "U8")
FP4_SCALE = ("F8_E8M0", "U8", "I8", "F32", "BF16", "F16")
IDS = ("I64", "I32", "I16", "U32", "U16", "U8", "F32")

ITEM_BYTES = {
    **dict.fromkeys(("F8_E4M3", "F8_E8M0", "I8", "U8"), 1),
    **dict.fromkeys(("BF16", "F16", "I16", "U16"), 2),
    **dict.fromkeys(("F32", "I32", "U32"), 4),
    **dict.fromkeys(("F64", "I64"), 8),
}

# Other spellings of the released names, in the order in which they are tried.
_SPELLINGS = tuple(
    (re.compile(pattern), released)
    for pattern, released in (
        (r"^model\.", ""),
        (r"^embed_tokens\.", "embed."),
        (r"^lm_head\.", "head."),
        (r"^(mtp\.\d+)\.embed_tokens\.", r"\1.emb.tok_emb."),
        (r"\.weight_scale(_inv)?$", ".scale"),
        (r"\.gate\.e_score_correction_bias$", ".gate.bias"),
        (r"\.shared_experts\.down_proj\.", ".shared_experts.w2."),
    )
)


def canonical_name(name: str) -> str:
    """The released spelling of a tensor's name. One that we do not know stays unknown."""
    for pattern, released in _SPELLINGS:
        name = pattern.sub(released, name)
    return name


class Entry(NamedTuple):
    dtypes: tuple[str, ...]
    shape: tuple[int, ...]

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtypes[0]]

    def mismatch(self, name: str, dtype: str, shape: Sequence[int]) -> str | None:
        """A sentence on how a stored tensor differs from this entry, if it does."""
        if dtype in self.dtypes and tuple(shape) == self.shape:
            return None
        return (
            f"Tensor {name} is {dtype} {list(shape)}, "
            f"but the config implies {self.dtypes[0]} {list(self.shape)}."
        )


Schema = dict[str, Entry]
_Entries = Iterator[tuple[str, Entry]]


def _matrix(name: str, kind: str, outputs: int, inputs: int) -> _Entries:
    if kind == "bf16":
        yield f"{name}.weight", Entry(BF16, (outputs, inputs))
    elif kind == "fp8":
        yield f"{name}.weight", Entry(FP8, (outputs, inputs))
        yield f"{name}.scale", Entry(FP8_SCALE, (outputs // FP8_BLOCK, inputs // FP8_BLOCK))
    else:
        yield f"{name}.weight", Entry(FP4, (outputs, inputs // 2))
        yield f"{name}.scale", Entry(FP4_SCALE, (outputs, inputs // FP4_BLOCK))


def _linear(spec: ModelSpec, name: str, outputs: int, inputs: int) -> _Entries:
    return _matrix(name, spec.dense_format, outputs, inputs)


def _norm(name: str, width: int) -> _Entries:
    yield f"{name}.weight", Entry(BF16, (width,))


def mhc_shapes(spec: ModelSpec, head: bool) -> dict[str, tuple[int, ...]]:
    """The model's head has only the pre mix. A layer also has the post and the residual mix."""
    num_logits, num_kinds = (HC_MULT, 1) if head else ((2 + HC_MULT) * HC_MULT, 3)
    return {
        "fn": (num_logits, HC_MULT * spec.hidden_size),
        "scale": (num_kinds,),
        "base": (num_logits,),
    }


def _mhc(spec: ModelSpec, name: str, head: bool) -> _Entries:
    for part, shape in mhc_shapes(spec, head).items():
        yield f"{name}_{part}", Entry(F32, shape)


def _head(spec: ModelSpec, prefix: str) -> _Entries:
    yield from _mhc(spec, f"{prefix}hc_head", head=True)
    yield from _norm(f"{prefix}norm", spec.hidden_size)


def _compressor(spec: ModelSpec, name: str, ratio: int, overlap: bool, head_dim: int) -> _Entries:
    channels = state_dim(head_dim, overlap)
    yield from _matrix(f"{name}.wkv", "bf16", channels, spec.hidden_size)
    yield from _matrix(f"{name}.wgate", "bf16", channels, spec.hidden_size)
    yield f"{name}.ape", Entry(F32, (ratio, channels))
    yield from _norm(f"{name}.norm", head_dim)


def _attention(spec: ModelSpec, name: str, layer: LayerSpec) -> _Entries:
    yield from _linear(spec, f"{name}.wq_a", spec.q_lora_rank, spec.hidden_size)
    yield from _linear(spec, f"{name}.wkv", HEAD_DIM, spec.hidden_size)
    yield from _linear(spec, f"{name}.wq_b", spec.num_heads * HEAD_DIM, spec.q_lora_rank)
    o_size = spec.o_groups * spec.o_lora_rank
    yield from _linear(spec, f"{name}.wo_a", o_size, spec.num_heads * HEAD_DIM // spec.o_groups)
    yield from _linear(spec, f"{name}.wo_b", spec.hidden_size, o_size)
    yield from _norm(f"{name}.q_norm", spec.q_lora_rank)
    yield from _norm(f"{name}.kv_norm", HEAD_DIM)
    yield f"{name}.attn_sink", Entry(F32, (spec.num_heads,))
    if (ratio := layer.compress_ratio) is None:
        return
    yield from _compressor(spec, f"{name}.compressor", ratio, layer.overlap, HEAD_DIM)
    if layer.has_indexer:
        yield from _compressor(
            spec, f"{name}.indexer.compressor", ratio, layer.overlap, INDEX_HEAD_DIM
        )
        yield from _linear(
            spec, f"{name}.indexer.wq_b", spec.index_n_heads * INDEX_HEAD_DIM, spec.q_lora_rank
        )
        yield from _matrix(
            f"{name}.indexer.weights_proj", "bf16", spec.index_n_heads, spec.hidden_size
        )


def _expert(spec: ModelSpec, name: str, format: str, intermediate_size: int) -> _Entries:
    yield from _matrix(f"{name}.w1", format, intermediate_size, spec.hidden_size)
    yield from _matrix(f"{name}.w2", format, spec.hidden_size, intermediate_size)
    yield from _matrix(f"{name}.w3", format, intermediate_size, spec.hidden_size)


def _moe(spec: ModelSpec, name: str, hash_routed: bool) -> _Entries:
    yield from _matrix(f"{name}.gate", "bf16", spec.n_routed_experts, spec.hidden_size)
    if hash_routed:
        yield f"{name}.gate.tid2eid", Entry(IDS, (spec.vocab_size, spec.num_experts_per_tok))
    else:
        yield f"{name}.gate.bias", Entry(F32, (spec.n_routed_experts,))
    if spec.n_shared_experts:
        size = spec.moe_intermediate_size * spec.n_shared_experts
        yield from _expert(spec, f"{name}.shared_experts", spec.dense_format, size)
    for expert in range(spec.n_routed_experts):
        yield from _expert(
            spec, f"{name}.experts.{expert}", spec.expert_format, spec.moe_intermediate_size
        )


def _layer(spec: ModelSpec, name: str, layer: int) -> _Entries:
    yield from _attention(spec, f"{name}.attn", spec.layer(layer))
    yield from _moe(spec, f"{name}.ffn", spec.layer(layer).hash_routed)
    for part in ("attn", "ffn"):
        yield from _norm(f"{name}.{part}_norm", spec.hidden_size)
        yield from _mhc(spec, f"{name}.hc_{part}", head=False)


def target(spec: ModelSpec) -> Schema:
    schema = dict(_head(spec, ""))
    for name in ("embed", "head"):
        schema.update(_matrix(name, "bf16", spec.vocab_size, spec.hidden_size))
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
                _linear(spec, f"mtp.{step}.{source}_proj", spec.hidden_size, spec.hidden_size)
            )
            schema.update(_norm(f"mtp.{step}.{source}norm", spec.hidden_size))
    return schema


def dspark(spec: ModelSpec) -> Schema:
    last = f"mtp.{spec.dspark_stages - 1}."
    schema = dict(_head(spec, last))
    for stage in range(spec.dspark_stages):
        schema.update(_layer(spec, f"mtp.{stage}", spec.num_layers + stage))
    schema.update(
        _linear(
            spec, "mtp.0.main_proj", spec.hidden_size, len(spec.dspark_layers) * spec.hidden_size
        )
    )
    schema.update(_norm("mtp.0.main_norm", spec.hidden_size))
    for name in ("markov_w1", "markov_w2"):
        name = f"{last}markov_head.{name}"
        schema.update(_matrix(name, "bf16", spec.vocab_size, spec.markov_rank))
    if spec.has_confidence_head:
        inputs = spec.hidden_size + spec.markov_rank
        schema.update(_matrix(f"{last}confidence_head.proj", "bf16", 1, inputs))
    return schema


def draft(spec: ModelSpec) -> Schema:
    """What `mtp.*` holds. DSpark checkpoints still declare one MTP layer."""
    return dspark(spec) if spec.dspark_layers else mtp(spec)
