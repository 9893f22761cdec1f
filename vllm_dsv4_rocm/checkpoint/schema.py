"""Every tensor that a config implies, under its released name."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vllm_dsv4_rocm.checkpoint.spec import (
    BLOCK,
    DSPARK_STAGES,
    HEAD,
    INDEX_HEAD,
    STREAMS,
    ModelSpec,
)

# The safetensors types that hold each kind of tensor, the released one first.
BF16 = ("BF16", "F32", "F16")
F32 = ("F32", "BF16", "F16")
FP8 = ("F8_E4M3",)
FP8_SCALE = ("F8_E8M0", "F32")
FP4 = ("I8", "U8")
FP4_SCALE = ("F8_E8M0", "U8")
IDS = ("I64", "I32")

ITEM_BYTES = {
    **dict.fromkeys(("F8_E4M3", "F8_E8M0", "I8", "U8"), 1),
    **{"BF16": 2, "F16": 2, "F32": 4, "I32": 4, "I64": 8},
}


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
        yield f"{name}.scale", Entry(FP8_SCALE, (outputs // BLOCK, inputs // BLOCK))
    else:
        yield f"{name}.weight", Entry(FP4, (outputs, inputs // 2))
        yield f"{name}.scale", Entry(FP4_SCALE, (outputs, inputs // 32))


def _linear(spec: ModelSpec, name: str, outputs: int, inputs: int) -> _Entries:
    return _matrix(name, "bf16" if spec.format == "bf16" else "fp8", outputs, inputs)


def _norm(name: str, width: int) -> _Entries:
    yield f"{name}.weight", Entry(BF16, (width,))


def _mhc(spec: ModelSpec, name: str, outputs: int, scales: int) -> _Entries:
    yield f"{name}_fn", Entry(F32, (outputs, STREAMS * spec.width))
    yield f"{name}_base", Entry(F32, (outputs,))
    yield f"{name}_scale", Entry(F32, (scales,))


def _head(spec: ModelSpec, prefix: str) -> _Entries:
    yield from _mhc(spec, f"{prefix}hc_head", STREAMS, 1)
    yield from _norm(f"{prefix}norm", spec.width)


def _compressor(spec: ModelSpec, name: str, ratio: int, width: int) -> _Entries:
    channels = width * (2 if ratio == 4 else 1)
    yield from _matrix(f"{name}.wkv", "bf16", channels, spec.width)
    yield from _matrix(f"{name}.wgate", "bf16", channels, spec.width)
    yield f"{name}.ape", Entry(F32, (ratio, channels))
    yield from _norm(f"{name}.norm", width)


def _attention(spec: ModelSpec, name: str, ratio: int) -> _Entries:
    yield from _linear(spec, f"{name}.wq_a", spec.q_rank, spec.width)
    yield from _linear(spec, f"{name}.wkv", HEAD, spec.width)
    yield from _linear(spec, f"{name}.wq_b", spec.heads * HEAD, spec.q_rank)
    ranks = spec.groups * spec.o_rank
    yield from _linear(spec, f"{name}.wo_a", ranks, spec.heads * HEAD // spec.groups)
    yield from _linear(spec, f"{name}.wo_b", spec.width, ranks)
    yield from _norm(f"{name}.q_norm", spec.q_rank)
    yield from _norm(f"{name}.kv_norm", HEAD)
    yield f"{name}.attn_sink", Entry(F32, (spec.heads,))
    if ratio > 1:
        yield from _compressor(spec, f"{name}.compressor", ratio, HEAD)
    if ratio == 4:
        yield from _compressor(spec, f"{name}.indexer.compressor", ratio, INDEX_HEAD)
        yield from _linear(spec, f"{name}.indexer.wq_b", spec.index_heads * INDEX_HEAD, spec.q_rank)
        yield from _matrix(f"{name}.indexer.weights_proj", "bf16", spec.index_heads, spec.width)


def _moe(spec: ModelSpec, name: str, hashed: bool) -> _Entries:
    yield from _matrix(f"{name}.gate", "bf16", spec.experts, spec.width)
    if hashed:
        yield f"{name}.gate.tid2eid", Entry(IDS, (spec.vocabulary, spec.picks))
    else:
        yield f"{name}.gate.bias", Entry(F32, (spec.experts,))
    for matrix, turn in (("w1", 1), ("w2", -1), ("w3", 1)):
        if spec.shared_experts:
            shape = (spec.inner * spec.shared_experts, spec.width)[::turn]
            yield from _linear(spec, f"{name}.shared_experts.{matrix}", *shape)
        for expert in range(spec.experts):
            shape = (spec.inner, spec.width)[::turn]
            yield from _matrix(f"{name}.experts.{expert}.{matrix}", spec.format, *shape)


def _layer(spec: ModelSpec, name: str, layer: int) -> _Entries:
    yield from _attention(spec, f"{name}.attn", spec.ratio(layer))
    yield from _moe(spec, f"{name}.ffn", spec.is_hashed(layer))
    for part in ("attn", "ffn"):
        yield from _norm(f"{name}.{part}_norm", spec.width)
        yield from _mhc(spec, f"{name}.hc_{part}", (2 + STREAMS) * STREAMS, 3)


def target(spec: ModelSpec) -> Schema:
    schema = dict(_head(spec, ""))
    for name in ("embed", "head"):
        schema.update(_matrix(name, "bf16", spec.vocabulary, spec.width))
    for layer in range(spec.layers):
        schema.update(_layer(spec, f"layers.{layer}", layer))
    return schema


def mtp(spec: ModelSpec) -> Schema:
    schema: Schema = {}
    for step in range(spec.mtp_layers):
        schema.update(_layer(spec, f"mtp.{step}", spec.layers + step))
        schema.update(_head(spec, f"mtp.{step}."))
        for source in "eh":
            schema.update(_linear(spec, f"mtp.{step}.{source}_proj", spec.width, spec.width))
            schema.update(_norm(f"mtp.{step}.{source}norm", spec.width))
    return schema


def dspark(spec: ModelSpec) -> Schema:
    last = f"mtp.{DSPARK_STAGES - 1}."
    schema = dict(_head(spec, last))
    for stage in range(DSPARK_STAGES):
        schema.update(_layer(spec, f"mtp.{stage}", spec.layers + stage))
    schema.update(
        _linear(spec, "mtp.0.main_proj", spec.width, len(spec.dspark_layers) * spec.width)
    )
    schema.update(_norm("mtp.0.main_norm", spec.width))
    for name in ("markov_w1", "markov_w2"):
        name = f"{last}markov_head.{name}"
        schema.update(_matrix(name, "bf16", spec.vocabulary, spec.markov_rank))
    schema.update(_matrix(f"{last}confidence_head.proj", "bf16", 1, spec.width + spec.markov_rank))
    return schema


def draft(spec: ModelSpec) -> Schema:
    """What `mtp.*` holds. DSpark checkpoints still declare one MTP layer."""
    return dspark(spec) if spec.dspark_layers else mtp(spec)
