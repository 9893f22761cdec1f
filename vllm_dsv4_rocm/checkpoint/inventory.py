"""Judge stored tensors by name, type and shape, for the loader and for `doctor` alike."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from vllm_dsv4_rocm.checkpoint import generations, schema
from vllm_dsv4_rocm.checkpoint.spec import MAX_EXPERTS, MAX_EXPERTS_A_LAYER, ModelSpec

Described = tuple[str, str, Sequence[int]]
"""A stored tensor's name, safetensors type and shape."""

STACKS = {
    ".attn.fused_wqa_wkv.": (".attn.wq_a.", ".attn.wkv."),
    ".compressor.fused_wkv_wgate.": (".compressor.wkv.", ".compressor.wgate."),
    ".shared_experts.gate_up_proj.": (".shared_experts.w1.", ".shared_experts.w3."),
}
"""vLLM's stacked matrices, and their parts. A checkpoint may hold either."""
DSPARK_HEAD = re.compile(r"mtp\.\d+\.(?=main_|norm\.|hc_head_|markov_head\.|confidence_head\.)")
"""The start of the names that lie outside a DSpark draft's layers."""

# RoPE tables are computed, and vLLM gives a draft the target's embedding and head.
_UNUSED = re.compile(
    r"rotary_(pos_)?emb\.(inv_freq|cos_cached|sin_cached)|^mtp\.\d+\.(emb\.tok_emb|head)\.weight$"
)
_VISION = re.compile(r"^(vision\.|aligner\.|image_)|\.gate\.bias_vl$")
_BY_TRANSFORMERS = re.compile(r"hc_head\.hc_|\.attn\.norm\.|\.self_attn\.|\.mlp\.")
_LAYER = re.compile(r"layers\.(\d{1,4})\.")
_CONFIG_FOR = {
    "fp4": 'FP4 experts. Set "expert_dtype": "fp4" in config.json',
    "fp8": 'FP8 experts. Set "expert_dtype": "fp8" in config.json',
    "bf16": "no quantised weights. Remove quantization_config from config.json",
}


class Inventory:
    """The tensors that a model takes, under any name that vLLM's classes take for them."""

    def __init__(self, spec: ModelSpec, entries: schema.Schema) -> None:
        self.spec, self.entries = spec, entries

    def is_widened(self, name: str, dtype: str, shape: Sequence[int]) -> bool:
        """Whether it is an FP8 `wo_a` times its scales, as repacks for SGLang store it."""
        if dtype not in schema.BF16 or not name.endswith(".wo_a.weight"):
            return False
        return self.entries.get(schema.canonical_name(name)) == (schema.FP8, tuple(shape))

    def parts(self, stored_name: str, widened: bool = False) -> tuple[str, ...]:
        """The released tensors in a stored one, in the order of their rows. None if unused."""
        name = schema.canonical_name(stored_name)
        if widened:
            return name, name.removesuffix("weight") + "scale"
        if _UNUSED.search(name) or (self.spec.has_vision_tensors and _VISION.search(name)):
            return ()
        if self.spec.dspark_layers and (head := DSPARK_HEAD.match(name)):
            rest = name[head.end() :]
            if rest.startswith("confidence_head.") and not self.spec.has_confidence_head:
                return ()
            return (f"mtp.{0 if rest.startswith('main_') else self.spec.dspark_stages - 1}.{rest}",)
        for stack, parts in STACKS.items():
            if stack in name:
                return tuple(name.replace(stack, part) for part in parts)
        return (name,)

    def mismatch(self, name: str, dtype: str, shape: Sequence[int]) -> str | None:
        """A sentence on why a stored tensor does not belong, if it does not."""
        if not (parts := self.parts(name)) or self.is_widened(name, dtype, shape):
            return None
        if not all(part in self.entries for part in parts):
            return f"Tensor {name} is not implied by the config."
        if dtype == "F4" and shape:  # A header counts its nibbles.
            dtype, shape = "U8", (*shape[:-1], shape[-1] // 2)
        dtypes, (_, *columns) = self.entries[parts[0]]
        rows = sum(self.entries[part].shape[0] for part in parts)
        return schema.Entry(dtypes, (rows, *columns)).mismatch(name, dtype, shape)

    def is_optional(self, name: str) -> bool:
        if name.endswith(".gate.bias"):
            return not self.spec.needs_gate_bias
        return ".confidence_head." in name


def _is_drafts(tensor: Described) -> bool:
    return schema.canonical_name(tensor[0]).startswith("mtp.")


def _inventory_for(spec: ModelSpec, tensors: Sequence[Described]) -> Inventory:
    """A checkpoint may leave its draft out."""
    draft = generations.schema(spec, spec.draft if any(map(_is_drafts, tensors)) else None)
    return Inventory(spec, generations.schema(spec, "target") | draft)


def _other_configs(
    spec: ModelSpec, tensors: Sequence[Described]
) -> Iterator[tuple[ModelSpec, str]]:
    """Configs that differ in one key and that the tensors might fit, and what to say then."""
    gates = (shape for name, _, shape in tensors if name.endswith(".ffn.gate.weight"))
    if len(shape := next(gates, ())) == 2:
        experts, width = shape
        said = "{1} {0}, but the config says {2}. Restore the model's own config.json"
        most = min(MAX_EXPERTS_A_LAYER, MAX_EXPERTS // spec.num_layers)
        if experts != spec.n_routed_experts and experts <= most:
            other = dataclasses.replace(spec, n_routed_experts=experts)
            yield other, said.format(experts, "n_routed_experts", spec.n_routed_experts)
        if width != spec.hidden_size:
            other = dataclasses.replace(spec, hidden_size=width)
            yield other, said.format(width, "hidden_size", spec.hidden_size)
    for kind in ("fp4", "fp8", "bf16"):
        if kind != spec.expert_format:
            remedy = _CONFIG_FOR[kind]
            if spec.expert_format == "bf16":
                remedy = "quantised weights. Restore quantization_config in config.json"
            yield dataclasses.replace(spec, expert_format=kind), remedy


def _wrong(spec: ModelSpec, tensors: Sequence[Described]) -> dict[str, str]:
    """A sentence on each tensor that does not belong, by its name."""
    inventory = _inventory_for(spec, tensors)
    return {tensor[0]: problem for tensor in tensors if (problem := inventory.mismatch(*tensor))}


def _by_kind(problems: Mapping[str, str]) -> list[str]:
    """One line for tensors whose names differ only in their layer, expert or matrix."""
    kinds = collections.defaultdict(list)
    for name, problem in problems.items():
        kinds[re.sub(r"\d+", "", name)].append(problem)
    return [
        f"{first} The same holds for {len(more)} more like it." if more else first
        for first, *more in kinds.values()
    ]


def common_causes(spec: ModelSpec, tensors: Sequence[Described]) -> list[str]:
    """If the config or the names explain most mismatches among `tensors`, a line for each cause."""
    if not (wrong := list(_wrong(spec, tensors))):
        return []
    if renamed := next(filter(_BY_TRANSFORMERS.search, wrong), None):
        return [
            f"The checkpoint has transformers' own tensor names, such as {renamed}, which vLLM "
            "does not read. Rename them as in DeepSeek's release; docs/weights.md lists how."
        ]
    layers = [_LAYER.match(schema.canonical_name(name)) for name in wrong]
    if len(wrong) > 1 and all(layer and int(layer[1]) >= spec.num_layers for layer in layers):
        return [
            f"The checkpoint has more than the config's {spec.num_layers} layers, such as "
            f"{wrong[0]}. Restore the model's own config.json."
        ]
    # A draft's format may be a cause of its own.
    own = [tensor for tensor in tensors if not _is_drafts(tensor)]
    for other, finding in _other_configs(spec, own) if len(wrong) > 1 else ():
        left = _wrong(other, own)
        if 2 * len(left) < len(_wrong(spec, own)) - 1:
            drafts = draft_mismatches(other, [*filter(_is_drafts, tensors)])
            return [f"The checkpoint has {finding}.", *_by_kind(left), *drafts]
    return []


def draft_mismatches(spec: ModelSpec, tensors: Sequence[Described]) -> list[str]:
    """A line for each way in which a draft's tensors differ from what its target implies."""
    # The loader passes over layers that the config does not list.
    inventory = Inventory(spec, generations.schema(spec, spec.draft))
    known = [each for each in tensors if {*inventory.parts(each[0])} <= inventory.entries.keys()]
    if len(wrong := _wrong(spec, known)) > 1:
        for kind in ("fp4", "fp8", "bf16"):
            if not _wrong(dataclasses.replace(spec, expert_format=kind), known):
                return [
                    f"The draft has {kind.upper()} experts, and its target "
                    f"{spec.expert_format.upper()} ones. The plugin needs one format for both, "
                    "so serve without --speculative-config, or name another draft."
                ]
    return _by_kind(wrong)


def scaled_twice(name: str) -> str:
    return (
        f"Tensor {name} belongs to a matrix that is not FP8. Store that as FP8, or drop the scale."
    )


def arrived_twice(name: str) -> str:
    return (
        f"The checkpoint holds the tensor {name} twice. "
        "Move any .safetensors file of another checkpoint out of the folder."
    )


def problems(spec: ModelSpec, tensors: Iterable[Described], is_whole: bool = True) -> list[str]:
    """What is wrong with a checkpoint's tensors. Only a whole list can lack any."""
    stored = list(tensors)
    inventory = _inventory_for(spec, stored)
    wrong = _wrong(spec, stored)
    if wrong and (causes := common_causes(spec, stored)):
        return causes
    drafts = [tensor for tensor in stored if _is_drafts(tensor)]
    if any(name in wrong for name, _, _ in drafts) and (causes := draft_mismatches(spec, drafts)):
        return problems(spec, itertools.filterfalse(_is_drafts, stored), is_whole) + causes
    seen: dict[str, bool] = {}
    """For each released tensor, whether it was stored widened."""
    twice = []
    for tensor in stored:
        widened = inventory.is_widened(*tensor)
        for part in inventory.parts(tensor[0], widened):
            if part in seen:
                is_mixed = seen[part] != widened and part.endswith(".scale")
                twice.append(scaled_twice(part) if is_mixed else arrived_twice(tensor[0]))
            seen[part] = widened
    absent = (name for name in inventory.entries if is_whole and name not in seen)
    missing = {
        name: f"Tensor {name} is missing." for name in absent if not inventory.is_optional(name)
    }
    return twice[:1] + _by_kind(wrong) + _by_kind(missing)
