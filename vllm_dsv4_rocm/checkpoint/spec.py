"""A checkpoint's config, checked, in one form whether DeepSeek or transformers wrote it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from dsv4_kernels import dims
from dsv4_kernels.dims import FP8_BLOCK
from vllm_dsv4_rocm.checkpoint.config_values import MAX_COUNTS, MAX_OTHER_COUNT, Values, shown
from vllm_dsv4_rocm.errors import SetupError

Format = Literal["fp4", "fp8", "bf16"]
"""How the routed experts are stored. With "fp4" or "fp8", most other matrices are block FP8."""

DSPARK_STAGES = 3
"""Unless the config has n_mtp_layers."""
MAX_EXPERTS = 1 << 17
"""In all layers together, since each has six tensors to list. Pro has 23,424."""

_FIXED = {
    "head_dim": dims.HEAD_DIM,
    "index_head_dim": dims.INDEX_HEAD_DIM,
    "qk_rope_head_dim": dims.ROPE_DIM,
    "hc_mult": dims.HC_MULT,
    "num_key_value_heads": 1,
    "scoring_func": "sqrtsoftplus",
    "hidden_act": "silu",
    "tie_word_embeddings": False,
}
_MAX_LAYERS = MAX_COUNTS["num_hidden_layers"]
_MAX_SWIGLU_LIMIT = 255
"""A SwiGLU gives up to its limit's square, which our experts hold in FP16."""
_IN_BLOCKS = ("hidden_size", "q_lora_rank", "o_lora_rank", "moe_intermediate_size")
_RATES = {
    "sliding_attention": 0,
    "compressed_sparse_attention": 4,
    "heavily_compressed_attention": 128,
}


@dataclass(frozen=True)
class LayerSpec:
    """What kind of layer it is. The default is a draft's: a window, and a learned router."""

    compress_ratio: int | None = None
    """The tokens in a compressed row, or None where there is only the window."""
    overlap: bool = False
    """Whether a compressed row also pools the tokens of the row before."""
    has_indexer: bool = False
    hash_routed: bool = False
    """Whether token ids choose the experts."""


def _v4_layer(compress_ratio: int, hash_routed: bool) -> LayerSpec:
    """From an entry of the config's compress_ratios, in which 0 means none."""
    is_c4 = compress_ratio == dims.INDEX_RATIO
    return LayerSpec(
        compress_ratio or None, overlap=is_c4, has_indexer=is_c4, hash_routed=hash_routed
    )


@dataclass(frozen=True)
class ModelSpec:
    """The fields keep their names in config.json, where they have one."""

    expert_format: Format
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
    mtp_layers: int = 0
    dspark_layers: tuple[int, ...] = ()
    """The target layers that a DSpark draft reads. Empty when `mtp.*` holds no such draft."""
    dspark_stages: int = DSPARK_STAGES
    markov_rank: int = 0
    has_confidence_head: bool = True

    @property
    def dense_format(self) -> Format:
        """That of most matrices outside the routed experts."""
        return "bf16" if self.expert_format == "bf16" else "fp8"

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    def layer(self, index: int) -> LayerSpec:
        """A draft's layers are numbered after the target's."""
        return self.layers[index] if index < self.num_layers else LayerSpec()

    def check_tensor_parallel(self, size: int) -> None:
        groups = self.o_groups
        if size < 1 or groups % size:
            sizes = ", ".join(str(n) for n in range(1, groups + 1) if groups % n == 0)
            raise SetupError(
                f"--tensor-parallel-size {size} does not divide the model's {groups} "
                f"attention groups. Choose {sizes}."
            )


def _foreign_model(config: Mapping[str, Any]) -> str | None:
    """A value of the wrong type is no other model, and `parse` refuses it."""
    if config.get("vision_n_layers"):
        return "a vision tower"
    for key, ours in _FIXED.items():
        if type(value := config.get(key)) is type(ours) and value != ours:
            return f"{key} {shown(value)}, where V4 has {ours!r}"
    for key in _IN_BLOCKS:
        size = config.get(key)
        if type(size) is int and 0 < size <= MAX_OTHER_COUNT and size % FP8_BLOCK:
            return f"{key} {size}, not a positive multiple of {FP8_BLOCK}"
    rates = config.get("compress_rates")
    if isinstance(rates, Mapping) and _RATES | dict(rates) != _RATES:
        return f"compress_rates {shown(rates)}, where V4 has 4 and 128"
    limit = config.get("swiglu_limit")
    if type(limit) is float and (limit == 0 or _MAX_SWIGLU_LIMIT < limit < math.inf):
        return f"a swiglu_limit of {limit:g}"
    return None


def _foreign_quantization(config: Mapping[str, Any]) -> str | None:
    def word(value: Any) -> str:
        return shown(value).strip("'")

    scheme = config.get("quantization_config")
    if not scheme:
        return None
    if not isinstance(scheme, Mapping):
        return f"the quantization_config {shown(scheme)}"
    if (method := scheme.get("quant_method")) not in ("fp8", "deepseek_v4_fp8"):
        return f"{word(method)} quantisation"
    if algorithm := scheme.get("moe_quant_algo"):
        return f"{word(algorithm)} experts"
    if scheme.get("weight_block_size") not in ([FP8_BLOCK] * 2, (FP8_BLOCK,) * 2):
        return f"FP8 blocks of {shown(scheme.get('weight_block_size'))}"
    if scheme.get("ignored_layers") or scheme.get("modules_to_not_convert"):
        return "layers left out of its quantisation"
    if (experts := config.get("expert_dtype") or "fp4") not in ("fp4", "fp8"):
        return f"{word(experts)} experts"
    return None


def foreign_format(config: Mapping[str, Any]) -> str | None:
    """What this checkpoint has that we do not read, if anything."""
    return _foreign_model(config) or _foreign_quantization(config)


def _layers(read: Values) -> tuple[LayerSpec, ...]:
    count = read.count("num_hidden_layers")
    if read.config.get("compress_rates") is not None:
        read.section("compress_rates")
    if read.config.get("layer_types") is None:
        ratios = read.listed("compress_ratios", _RATES.values(), count)
    else:
        ratios = [_RATES[kind] for kind in read.listed("layer_types", _RATES, count)]
    if read.config.get("mlp_layer_types") is None:
        hashed = [True] * read.count("num_hash_layers", 3, least=0) + [False] * count
    else:
        kinds = read.listed("mlp_layer_types", ("hash_moe", "moe"), count)
        hashed = [kind == "hash_moe" for kind in kinds]
    return tuple(map(_v4_layer, ratios[:count], hashed))


def expert_format(config: Mapping[str, Any]) -> Format:
    read = Values(config)
    if not read.config.get("quantization_config"):
        return "bf16"
    scheme = read.section("quantization_config")
    if scheme.get("activation_scheme") != "dynamic":
        raise scheme.refusal("activation_scheme", "'dynamic'")
    return read.config.get("expert_dtype") or "fp4"


def _check_rope(read: Values) -> None:
    """vLLM builds the tables, and without YaRN it would build other ones without a word."""
    read.count("max_position_embeddings", 1 << 20)
    for key in ("rope_theta", "compress_rope_theta"):
        if key in read.config:
            read.real(key)
    key = "rope_parameters" if read.config.get("rope_parameters") else "rope_scaling"
    rope = read.section(key)
    if "compress" in rope.config:
        rope = rope.section("compress")
    kind = rope.config.get("rope_type", rope.config.get("type"))
    if kind not in ("yarn", "deepseek_yarn"):
        raise SetupError(
            "The config lacks rope_scaling of the type 'yarn', without which V4 answers wrongly. "
            "Restore the model's own config.json."
        )
    rope.real("factor")
    rope.count("original_max_position_embeddings")
    for key in ("beta_fast", "beta_slow"):
        rope.real(key, 1.0)


def check_stated(config: Mapping[str, Any]) -> None:
    """Refuse a config.json that leaves out what no tensor shows and no default gets right.

    transformers would fill these in, with Flash's values or with ones that no release has.
    """
    read = Values(config)
    _check_rope(read)
    for key in ("routed_scaling_factor", "index_topk"):
        read.get(key)
    if config.get("layer_types") is None:
        read.get("compress_ratios")


def with_draft(target: ModelSpec, config: Mapping[str, Any]) -> ModelSpec:
    """The target with the draft that `config` describes. vLLM gives it the target's shapes."""
    read = Values(config)
    return replace(
        target,
        mtp_layers=read.count("num_nextn_predict_layers", 0, least=0),
        dspark_layers=tuple(read.listed("dspark_target_layer_ids", range(_MAX_LAYERS), 0)),
        dspark_stages=read.count("n_mtp_layers", 0, least=0) or DSPARK_STAGES,
        markov_rank=read.count("dspark_markov_rank", 0, least=0),
        has_confidence_head=bool(config.get("enable_confidence_head", True)),
    )


def parse(config: Mapping[str, Any]) -> ModelSpec:
    if (kind := config.get("model_type")) != "deepseek_v4":
        raise SetupError(
            f"The config's model_type is {shown(kind)}. Name a 'deepseek_v4' checkpoint."
        )
    read = Values(config)
    read.check_types()
    if foreign := foreign_format(config):
        raise SetupError(
            f"The checkpoint has {foreign}. The plugin reads V4's FP4, FP8 and BF16 checkpoints; "
            "plain `vllm serve` hands others to vLLM's own class."
        )
    if read.get("qk_rope_head_dim", dims.ROPE_DIM) != dims.ROPE_DIM:
        raise read.refusal("qk_rope_head_dim", str(dims.ROPE_DIM))
    check_stated(config)
    groups, top_k = read.count("o_groups"), read.count("num_experts_per_tok")
    target = ModelSpec(
        expert_format=expert_format(config),
        vocab_size=read.count("vocab_size"),
        hidden_size=read.count("hidden_size"),
        layers=_layers(read),
        num_heads=read.count("num_attention_heads", step=groups),
        o_groups=groups,
        q_lora_rank=read.count("q_lora_rank"),
        o_lora_rank=read.count("o_lora_rank"),
        sliding_window=read.count("sliding_window", 128),
        index_n_heads=read.count("index_n_heads", 64),
        index_topk=read.count("index_topk"),
        n_routed_experts=read.count("n_routed_experts", least=top_k),
        num_experts_per_tok=top_k,
        moe_intermediate_size=read.count("moe_intermediate_size"),
        n_shared_experts=read.count("n_shared_experts", 1, least=0),
        routed_scaling_factor=read.real("routed_scaling_factor"),
        norm_topk_prob=read.get("norm_topk_prob", True),
        swiglu_limit=read.real("swiglu_limit", 10.0),
        rms_norm_eps=read.real("rms_norm_eps", 1e-6),
        hc_eps=read.real("hc_eps", 1e-6),
        hc_sinkhorn_iters=read.count("hc_sinkhorn_iters", 20),
        needs_gate_bias=config.get("topk_method") == "noaux_tc",
    )
    if (experts := target.num_layers * target.n_routed_experts) > MAX_EXPERTS:
        raise SetupError(
            f"The config's num_hidden_layers and n_routed_experts make {experts:,} experts, "
            f"and the plugin's limit is {MAX_EXPERTS:,}."
        )
    return with_draft(target, config)
