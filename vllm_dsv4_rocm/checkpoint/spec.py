"""A checkpoint's config, checked, in one form whether DeepSeek or transformers wrote it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from vllm_dsv4_rocm.errors import SetupError

Format = Literal["fp4", "fp8", "bf16"]
"""How the routed experts are stored. With "fp4" or "fp8", most other matrices are block FP8."""

HEAD, INDEX_HEAD, STREAMS, BLOCK = 512, 128, 4, 128
DSPARK_STAGES = 3

_FIXED = {
    "head_dim": HEAD,
    "index_head_dim": INDEX_HEAD,
    "qk_rope_head_dim": 64,
    "hc_mult": STREAMS,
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
class ModelSpec:
    format: Format
    vocabulary: int
    width: int
    ratios: tuple[int, ...]
    """For each layer, the tokens in a compressed row; 1 where there is only the window."""
    hashed: tuple[bool, ...]
    """For each layer, whether token ids choose the experts."""
    heads: int
    groups: int
    q_rank: int
    o_rank: int
    window: int
    index_heads: int
    index_topk: int
    experts: int
    picks: int
    inner: int
    shared_experts: int
    routed_scale: float
    normalize: bool
    swiglu_limit: float
    norm_eps: float
    mhc_eps: float
    sinkhorn_iterations: int
    mtp_layers: int
    dspark_layers: tuple[int, ...]
    """The target layers that a DSpark draft reads. Empty when `mtp.*` holds no such draft."""
    markov_rank: int

    @property
    def layers(self) -> int:
        return len(self.ratios)

    def ratio(self, layer: int) -> int:
        """Draft layers, which are numbered after the target's, have only a window."""
        return self.ratios[layer] if layer < self.layers else 1

    def is_hashed(self, layer: int) -> bool:
        return layer < self.layers and self.hashed[layer]

    def check_tensor_parallel(self, size: int) -> None:
        if size < 1 or self.groups % size:
            sizes = ", ".join(str(n) for n in range(1, self.groups + 1) if self.groups % n == 0)
            raise SetupError(
                f"--tensor-parallel-size {size} does not divide the model's {self.groups} "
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
    if scheme.get("weight_block_size") not in ([BLOCK, BLOCK], (BLOCK, BLOCK)):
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
        return tuple(max(ratio, 1) for ratio in ratios[:layers])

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
    layers, groups = read.count("num_hidden_layers"), read.count("o_groups")
    picks = read.count("num_experts_per_tok")
    return ModelSpec(
        format=(config.get("expert_dtype") or "fp4")
        if config.get("quantization_config")
        else "bf16",
        vocabulary=read.count("vocab_size"),
        width=read.count("hidden_size", step=BLOCK),
        ratios=read.ratios(layers),
        hashed=read.hashed(layers),
        heads=read.count("num_attention_heads", step=groups),
        groups=groups,
        q_rank=read.count("q_lora_rank", step=BLOCK),
        o_rank=read.count("o_lora_rank", step=BLOCK),
        window=read.count("sliding_window", 128),
        index_heads=read.count("index_n_heads", 64),
        index_topk=read.count("index_topk"),
        experts=read.count("n_routed_experts", least=picks),
        picks=picks,
        inner=read.count("moe_intermediate_size", step=BLOCK),
        shared_experts=read.count("n_shared_experts", 1, least=0),
        routed_scale=read.real("routed_scaling_factor", 1.5),
        normalize=bool(read.get("norm_topk_prob", True)),
        swiglu_limit=read.real("swiglu_limit", 10.0),
        norm_eps=read.real("rms_norm_eps", 1e-6),
        mhc_eps=read.real("hc_eps", 1e-6),
        sinkhorn_iterations=read.count("hc_sinkhorn_iters", 20),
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
