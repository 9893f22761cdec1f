"""A checkpoint's config, checked, in one form whether DeepSeek or transformers wrote it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dsv4_kernels import dims
from dsv4_kernels.dims import FP8_BLOCK
from vllm_dsv4_rocm.errors import SetupError

Format = Literal["fp4", "fp8", "bf16"]
"""How the routed experts are stored. With "fp4" or "fp8", most other matrices are block FP8."""

DSPARK_STAGES = 3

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
    mtp_layers: int
    dspark_layers: tuple[int, ...]
    """The target layers that a DSpark draft reads. Empty when `mtp.*` holds no such draft."""
    markov_rank: int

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


def foreign_format(config: Mapping[str, Any]) -> str | None:
    """What this checkpoint has that we do not read, if anything."""
    if config.get("vision_n_layers"):
        return "a vision tower"
    scheme = config.get("quantization_config")
    if not scheme:
        return None
    if not isinstance(scheme, Mapping):
        return f"the quantization_config {scheme!r}"
    if (method := scheme.get("quant_method")) not in ("fp8", "deepseek_v4_fp8"):
        return f"{method} quantisation"
    if algorithm := scheme.get("moe_quant_algo"):
        return f"{algorithm} experts"
    if scheme.get("weight_block_size") not in ([FP8_BLOCK] * 2, (FP8_BLOCK,) * 2):
        return f"FP8 blocks of {scheme.get('weight_block_size')}"
    if scheme.get("ignored_layers") or scheme.get("modules_to_not_convert"):
        return "layers left out of its quantisation"
    if (experts := config.get("expert_dtype") or "fp4") not in ("fp4", "fp8"):
        return f"{experts} experts"
    return None


class _Reader:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config

    def get(self, key: str, default: Any = None) -> Any:
        value = self.config.get(key)
        if value is None and default is None:
            raise SetupError(f"The config lacks {key}. Restore the model's own config.json.")
        return default if value is None else value

    def count(self, key: str, default: int | None = None, step: int = 1, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < least or value % step:
            kind = f"a positive multiple of {step}" if step > 1 else f"an integer from {least} up"
            raise SetupError(f"The config's {key} is {value!r}; it must be {kind}.")
        return value

    def real(self, key: str, default: float) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not value > 0:
            raise SetupError(f"The config's {key} is {value!r}; it must be a positive number.")
        return float(value)

    def listed(self, key: str, allowed: Any, least: int) -> list[Any]:
        values = self.get(key, [])
        if not isinstance(values, list | tuple) or len(values) < least:
            raise SetupError(f"The config's {key} must be a list of {least} or more entries.")
        if wrong := [v for v in values if type(v) not in (int, str) or v not in allowed]:
            raise SetupError(f"The config's {key} holds {wrong[0]!r}, not one of {list(allowed)}.")
        return list(values)

    def ratios(self, layers: int) -> tuple[int, ...]:
        if self.config.get("layer_types") is None:
            ratios = self.listed("compress_ratios", _RATES.values(), layers)
        else:
            ratios = [_RATES[kind] for kind in self.listed("layer_types", _RATES, layers)]
        rates = self.get("compress_rates", {})
        if not isinstance(rates, Mapping) or _RATES | dict(rates) != _RATES:
            raise SetupError(f"The config's compress_rates are {rates}; V4's are 4 and 128.")
        return tuple(ratios[:layers])

    def hashed(self, layers: int) -> tuple[bool, ...]:
        if self.config.get("mlp_layer_types") is None:
            count = self.count("num_hash_layers", 3, least=0)
            return tuple(layer < count for layer in range(layers))
        kinds = self.listed("mlp_layer_types", ("hash_moe", "moe"), layers)
        return tuple(kind == "hash_moe" for kind in kinds[:layers])


def parse(config: Mapping[str, Any]) -> ModelSpec:
    if (kind := config.get("model_type")) != "deepseek_v4":
        raise SetupError(f"The config's model_type is {kind!r}. Name a 'deepseek_v4' checkpoint.")
    if foreign := foreign_format(config):
        raise SetupError(
            f"The checkpoint has {foreign}. The plugin reads V4's FP4, FP8 and BF16 checkpoints; "
            "plain `vllm serve` hands others to vLLM's own class."
        )
    for key, value in _FIXED.items():
        if config.get(key, value) != value:
            raise SetupError(f"The config's {key} is {config[key]!r}; V4's kernels need {value!r}.")
    read = _Reader(config)
    num_layers, groups = read.count("num_hidden_layers"), read.count("o_groups")
    top_k = read.count("num_experts_per_tok")
    is_quantized = bool(config.get("quantization_config"))
    return ModelSpec(
        expert_format=(config.get("expert_dtype") or "fp4") if is_quantized else "bf16",
        vocab_size=read.count("vocab_size"),
        hidden_size=read.count("hidden_size", step=FP8_BLOCK),
        layers=tuple(map(_v4_layer, read.ratios(num_layers), read.hashed(num_layers))),
        num_heads=read.count("num_attention_heads", step=groups),
        o_groups=groups,
        q_lora_rank=read.count("q_lora_rank", step=FP8_BLOCK),
        o_lora_rank=read.count("o_lora_rank", step=FP8_BLOCK),
        sliding_window=read.count("sliding_window", 128),
        index_n_heads=read.count("index_n_heads", 64),
        index_topk=read.count("index_topk"),
        n_routed_experts=read.count("n_routed_experts", least=top_k),
        num_experts_per_tok=top_k,
        moe_intermediate_size=read.count("moe_intermediate_size", step=FP8_BLOCK),
        n_shared_experts=read.count("n_shared_experts", 1, least=0),
        routed_scaling_factor=read.real("routed_scaling_factor", 1.5),
        norm_topk_prob=bool(read.get("norm_topk_prob", True)),
        swiglu_limit=read.real("swiglu_limit", 10.0),
        rms_norm_eps=read.real("rms_norm_eps", 1e-6),
        hc_eps=read.real("hc_eps", 1e-6),
        hc_sinkhorn_iters=read.count("hc_sinkhorn_iters", 20),
        mtp_layers=read.count("num_nextn_predict_layers", 0, least=0),
        dspark_layers=tuple(read.listed("dspark_target_layer_ids", range(1 << 16), 0)),
        markov_rank=read.count("dspark_markov_rank", 0, least=0),
    )


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object from a file, with or without a byte-order mark."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}. Download it again.") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} does not hold a JSON object. Download it again.")
    return content
