"""The names, types and shapes of stored tensors, and the parts that all generations have."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dsv4_kernels.dims import FP4_BLOCK, HC_MULT, HEAD_DIM, INDEX_HEAD_DIM
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec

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
Entries = Iterator[tuple[str, Entry]]


def matrix(spec: ModelSpec, name: str, kind: str, outputs: int, inputs: int) -> Entries:
    if kind == "bf16":
        yield f"{name}.weight", Entry(BF16, (outputs, inputs))
    elif kind == "fp8":
        yield f"{name}.weight", Entry(FP8, (outputs, inputs))
        blocks = (outputs // spec.scale_block, inputs // spec.scale_block)
        yield f"{name}.scale", Entry(FP8_SCALE, blocks)
    else:
        yield f"{name}.weight", Entry(FP4, (outputs, inputs // 2))
        yield f"{name}.scale", Entry(FP4_SCALE, (outputs, inputs // FP4_BLOCK))


def linear(spec: ModelSpec, name: str, outputs: int, inputs: int) -> Entries:
    return matrix(spec, name, spec.dense_format, outputs, inputs)


def norm(name: str, width: int) -> Entries:
    yield f"{name}.weight", Entry(BF16, (width,))


def mhc_shapes(spec: ModelSpec, head: bool) -> dict[str, tuple[int, ...]]:
    """The model's head has only the pre mix. A layer also has the post and the residual mix."""
    num_logits, num_kinds = (HC_MULT, 1) if head else ((2 + HC_MULT) * HC_MULT, 3)
    return {
        "fn": (num_logits, HC_MULT * spec.hidden_size),
        "scale": (num_kinds,),
        "base": (num_logits,),
    }


def mhc(spec: ModelSpec, name: str, head: bool) -> Entries:
    for part, shape in mhc_shapes(spec, head).items():
        yield f"{name}_{part}", Entry(F32, shape)


def _expert(spec: ModelSpec, name: str, format: str, intermediate_size: int) -> Entries:
    yield from matrix(spec, f"{name}.w1", format, intermediate_size, spec.hidden_size)
    yield from matrix(spec, f"{name}.w2", format, spec.hidden_size, intermediate_size)
    yield from matrix(spec, f"{name}.w3", format, intermediate_size, spec.hidden_size)


def moe(spec: ModelSpec, name: str, hash_routed: bool) -> Entries:
    yield from matrix(spec, f"{name}.gate", "bf16", spec.n_routed_experts, spec.hidden_size)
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


def _attention(spec: ModelSpec, name: str) -> Entries:
    yield from linear(spec, f"{name}.wq_a", spec.q_lora_rank, spec.hidden_size)
    yield from linear(spec, f"{name}.wkv", HEAD_DIM, spec.hidden_size)
    yield from linear(spec, f"{name}.wq_b", spec.num_heads * HEAD_DIM, spec.q_lora_rank)
    o_size = spec.o_groups * spec.o_lora_rank
    yield from linear(spec, f"{name}.wo_a", o_size, spec.num_heads * HEAD_DIM // spec.o_groups)
    yield from linear(spec, f"{name}.wo_b", spec.hidden_size, o_size)
    yield from norm(f"{name}.q_norm", spec.q_lora_rank)
    yield from norm(f"{name}.kv_norm", HEAD_DIM)
    yield f"{name}.attn_sink", Entry(F32, (spec.num_heads,))


def _index_queries(spec: ModelSpec, name: str) -> Entries:
    yield from linear(spec, f"{name}.wq_b", spec.index_n_heads * INDEX_HEAD_DIM, spec.q_lora_rank)
    yield from matrix(spec, f"{name}.weights_proj", "bf16", spec.index_n_heads, spec.hidden_size)


def layer(spec: ModelSpec, name: str, index: int) -> Entries:
    """All but what makes its compressed rows and index keys."""
    yield from _attention(spec, f"{name}.attn")
    if spec.layer(index).stores_indexer:
        yield from _index_queries(spec, f"{name}.attn.indexer")
    yield from moe(spec, f"{name}.ffn", spec.layer(index).hash_routed)
    for part in ("attn", "ffn"):
        yield from norm(f"{name}.{part}_norm", spec.hidden_size)
        yield from mhc(spec, f"{name}.hc_{part}", head=False)


def target(spec: ModelSpec) -> Entries:
    """What every generation's has."""
    yield from norm("norm", spec.hidden_size)
    for name in ("embed", "head"):
        yield from matrix(spec, name, "bf16", spec.vocab_size, spec.hidden_size)
    for index in range(spec.num_layers):
        yield from layer(spec, f"layers.{index}", index)


def dspark(spec: ModelSpec, markov_names: Sequence[str]) -> Entries:
    """What every generation's has, with its own names for the two Markov matrices."""
    last, width = f"mtp.{spec.dspark_stages - 1}", spec.hidden_size
    yield from norm(f"{last}.norm", width)
    for stage in range(spec.dspark_stages):
        yield from layer(spec.of_dspark, f"mtp.{stage}", spec.num_layers + stage)
    yield from linear(spec, "mtp.0.main_proj", width, len(spec.dspark_layers) * width)
    yield from norm("mtp.0.main_norm", width)
    for name in markov_names:
        name = f"{last}.markov_head.{name}"
        yield from matrix(spec, name, "bf16", spec.vocab_size, spec.markov_rank)
    if spec.has_confidence_head:
        yield from matrix(spec, f"{last}.confidence_head.proj", "bf16", 1, width + spec.markov_rank)
