"""A model's shapes and the kinds of its layers, in one form for every generation."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from dsv4_kernels.dims import BLOCK_SIZE
from vllm_dsv4_rocm.errors import SetupError

Format = Literal["fp4", "fp8", "bf16"]
"""How the routed experts are stored. With "fp4" or "fp8", most other matrices are block FP8."""

DSPARK_STAGES = 3
"""Unless the config has n_mtp_layers."""
MAX_EXPERTS_A_LAYER = 4096
MAX_EXPERTS = 1 << 17
"""In all layers together, since each has six tensors to list. Pro has 23,424."""


def expert_format(config: Mapping[str, Any]) -> Format:
    """For a config with no foreign format."""
    return (config.get("expert_dtype") or "fp4") if config.get("quantization_config") else "bf16"


@dataclass(frozen=True)
class LayerSpec:
    """The defaults are a draft's: a window, and a learned router."""

    index: int
    compress_ratio: int | None = None
    """The tokens in a compressed row, or None where there is only the window."""
    overlap: bool = False
    """Whether a compressed row also pools the tokens of the row before."""
    kv_source: int | None = None
    """The layer whose compressed rows it reads: itself, or an earlier one."""
    index_source: int | None = None
    """The layer whose indexer chooses among those rows. With None it reads them all."""
    hash_routed: bool = False
    """Whether token ids choose the experts."""
    candidate_source: int | None = None
    """The layer whose indexer keeps the blocks among which this one's chooses, or itself."""
    has_engram: bool = False

    @property
    def has_compressor(self) -> bool:
        return self.kv_source == self.index

    @property
    def has_indexer(self) -> bool:
        return self.index_source == self.index

    @property
    def stores_indexer(self) -> bool:
        """A C4 layer's checkpoint has one even if IndexCache leaves it unused."""
        return self.has_indexer or self.overlap

    @property
    def sources(self) -> dict[str, int | None]:
        return {name: index for name, index in vars(self).items() if name.endswith("_source")}

    @property
    def kind(self) -> Hashable:
        """Layers of one kind hold the same tensors, and make the same launches."""
        is_own = {name: None if i is None else i == self.index for name, i in self.sources.items()}
        return tuple((vars(self) | is_own | {"index": None}).values())


@dataclass(frozen=True)
class EngramSpec:
    """The fields are those of config.json, without their prefix."""

    max_ngram_size: int
    n_heads: int
    """For each length of n-gram."""
    head_dim: int
    pad_token_id: int
    compressed_vocab_size: int
    primes: Mapping[int, tuple[int, ...]]
    """By layer, the rows of each head. Those of the shortest n-grams come first."""
    num_embeddings: Mapping[int, int]
    """By layer, the rows of its table."""

    @property
    def num_heads(self) -> int:
        return (self.max_ngram_size - 1) * self.n_heads

    def __hash__(self) -> int:
        return hash(tuple(self.primes.items()))


@dataclass(frozen=True)
class ModelSpec:
    """The fields keep their names in config.json, where they have one."""

    model_type: str
    expert_format: Format
    scale_block: int
    """The rows and columns of an FP8 matrix that share one scale."""
    layers: tuple[LayerSpec, ...]
    vocab_size: int
    hidden_size: int
    num_heads: int
    o_groups: int
    q_lora_rank: int
    o_lora_rank: int
    sliding_window: int
    index_n_heads: int
    index_topk: int
    n_routed_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    n_shared_experts: int
    routed_scaling_factor: float
    norm_topk_prob: bool
    swiglu_limit: float
    rms_norm_eps: float
    hc_eps: float
    hc_sinkhorn_iters: int
    needs_gate_bias: bool
    """Otherwise the checkpoint may leave the routers' biases out."""
    block_size: int = BLOCK_SIZE
    """vLLM's --block-size."""
    norms_queries: bool = True
    has_bounded_replay: bool = False
    has_vision_tensors: bool = False
    """Whether the checkpoint may hold a vision tower, which the loader passes over."""
    candidate_topk_blocks: int = 0
    candidate_block_size: int = 0
    engram: EngramSpec | None = None
    mtp_layers: int = 0
    dspark_layers: tuple[int, ...] = ()
    """The target layers that a DSpark draft reads. Empty when `mtp.*` holds no such draft."""
    dspark_stages: int = DSPARK_STAGES
    markov_rank: int = 0
    has_confidence_head: bool = True
    dspark_experts: tuple[int, int] | None = None
    """The draft's routed experts and those of a token, where they are not the target's."""

    @property
    def dense_format(self) -> Format:
        """That of most matrices outside the routed experts."""
        return "bf16" if self.expert_format == "bf16" else "fp8"

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    def layer(self, index: int) -> LayerSpec:
        """A draft's layers are numbered after the target's."""
        return self.layers[index] if index < self.num_layers else LayerSpec(index)

    @property
    def draft(self) -> str | None:
        """The method of the draft in `mtp.*`. DSpark checkpoints still declare one MTP layer."""
        return "dspark" if self.dspark_layers else "mtp" if self.mtp_layers else None

    @property
    def of_dspark(self) -> "ModelSpec":
        """The same, with the sizes of the draft's layers."""
        count, top_k = self.dspark_experts or (self.n_routed_experts, self.num_experts_per_tok)
        return replace(self, n_routed_experts=count, num_experts_per_tok=top_k)

    @property
    def index_ratios(self) -> set[int]:
        """The tokens for each index key, in the layers that have an indexer."""
        return {layer.compress_ratio or 1 for layer in self.layers if layer.has_indexer}

    @property
    def finest_ratio(self) -> int:
        """That of the layers with the most compressed rows. With none, a page stands for it."""
        return min(filter(None, (each.compress_ratio for each in self.layers)), default=BLOCK_SIZE)

    def with_sources(self, indices: Iterable[int]) -> list[int]:
        """These layers in order, with all those that must run before them."""
        wanted = set(indices)
        for layer in reversed(self.layers):
            if layer.index in wanted:
                wanted |= {i for i in layer.sources.values() if i is not None}
        return sorted(wanted)

    def one_of_each_kind(self, indices: Iterable[int]) -> list[int]:
        """The fewest of these layers that make every launch of them all."""
        first = {self.layer(index).kind: index for index in sorted(indices, reverse=True)}
        return self.with_sources(first.values())

    def lends_top_k(self, layer: LayerSpec) -> bool:
        return any(other.index_source == layer.index != other.index for other in self.layers)

    def check_tensor_parallel(self, size: int) -> None:
        groups = self.o_groups
        if size < 1 or groups % size:
            sizes = ", ".join(str(n) for n in range(1, groups + 1) if groups % n == 0)
            raise SetupError(
                f"--tensor-parallel-size {size} does not divide the model's {groups} "
                f"attention groups. Choose {sizes}."
            )
        if self.engram and self.engram.num_heads % size:
            raise SetupError(
                f"--tensor-parallel-size {size} does not divide the {self.engram.num_heads} heads "
                "of the model's Engram tables. Choose one that does."
            )

    def check_stage(self, start: int, end: int) -> None:
        """For the layers of one stage of a pipeline."""
        for layer in self.layers[start:end]:
            if (first := self.with_sources([layer.index])[0]) < start:
                raise SetupError(
                    f"Layer {layer.index} reads the keys or picks of layer {first}, which is on an "
                    "earlier stage. Set VLLM_PP_LAYER_PARTITION so that they share one."
                )
