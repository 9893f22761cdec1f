"""The keys of config.json that every generation has, and the values that no generation serves."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from dsv4_kernels import dims
from vllm_dsv4_rocm.checkpoint.config_values import (
    MAX_COUNT,
    Decimal,
    Real,
    Section,
    count,
    refusal,
    shown,
    validated,
)
from vllm_dsv4_rocm.checkpoint.spec import (
    DSPARK_STAGES,
    MAX_EXPERTS,
    MAX_EXPERTS_A_LAYER,
    ModelSpec,
    expert_format,
)
from vllm_dsv4_rocm.errors import SetupError

Config = Mapping[str, Any]
"""The content of a config.json."""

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
MAX_LAYERS = 512
_MAX_POSITIONS = 1 << 26
_MAX_SWIGLU_LIMIT = 255
"""A SwiGLU gives up to its limit's square, which our experts hold in FP16."""
_IN_BLOCKS = dict.fromkeys(("hidden_size", "q_lora_rank", "o_lora_rank"), dims.GEMM_BLOCK)

LayerId = Annotated[int, Field(ge=0, le=MAX_LAYERS - 1)]


class _Yarn(Section):
    factor: Real
    original_max_position_embeddings: int = count(most=_MAX_POSITIONS)
    beta_fast: Real | None = None
    beta_slow: Real | None = None


class _Scheme(Section):
    activation_scheme: Literal["dynamic"]


class Stated(Section):
    """No tensor shows these. transformers would give them Flash's values, or no release's."""

    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    routed_scaling_factor: Decimal
    index_topk: int = count()


class Target(Stated):
    vocab_size: int = count(most=1 << 22)
    hidden_size: int = count()
    num_hidden_layers: int = count(most=MAX_LAYERS)
    num_attention_heads: int = count()
    o_groups: int = count(most=1024)
    q_lora_rank: int = count()
    o_lora_rank: int = count()
    sliding_window: int = count(128)
    index_n_heads: int = count(64)
    n_routed_experts: int = count(most=MAX_EXPERTS_A_LAYER)
    num_experts_per_tok: int = count()
    moe_intermediate_size: int = count()
    n_shared_experts: int = count(1, least=0, most=64)
    norm_topk_prob: bool = True
    swiglu_limit: Decimal = 10.0
    rms_norm_eps: Decimal = 1e-6
    hc_eps: Decimal = 1e-6
    hc_sinkhorn_iters: int = count(20, most=1024)
    # vLLM reads the rest, or else `foreign_format` has compared them.
    max_position_embeddings: int = count(1 << 20, most=_MAX_POSITIONS)
    rope_theta: Real = 1
    compress_rope_theta: Real = 1
    qk_rope_head_dim: Literal[64] | None = None
    num_key_value_heads: int = 1
    head_dim: int = dims.HEAD_DIM
    index_head_dim: int = dims.INDEX_HEAD_DIM
    hc_mult: int = dims.HC_MULT
    tie_word_embeddings: bool = False
    scoring_func: str = ""
    hidden_act: str = ""


class _Draft(Section):
    num_nextn_predict_layers: int = count(0, least=0, most=16)
    n_mtp_layers: int | None = count(None, least=0, most=16)
    dspark_target_layer_ids: list[LayerId] | None = None
    dspark_markov_rank: int | None = count(None, least=0)


def foreign_model(config: Config, name: str, expert_block: int) -> str | None:
    """A value of the wrong type is no other model, and `parse` refuses it."""
    for key, ours in _FIXED.items():
        if type(value := config.get(key)) is type(ours) and value != ours:
            return f"{key} {shown(value)}, where {name} has {ours!r}"
    for key, block in (_IN_BLOCKS | {"moe_intermediate_size": expert_block}).items():
        size = config.get(key)
        if type(size) is int and 0 < size <= MAX_COUNT and size % block:
            return f"{key} {size}, not a positive multiple of {block}"
    limit = config.get("swiglu_limit")
    if type(limit) is float and (limit == 0 or _MAX_SWIGLU_LIMIT < limit < math.inf):
        return f"a swiglu_limit of {limit:g}"
    return None


def foreign_quantization(config: Config, scale_block: int) -> str | None:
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
    if scheme.get("weight_block_size") not in ([scale_block] * 2, (scale_block,) * 2):
        return f"FP8 blocks of {shown(scheme.get('weight_block_size'))}"
    if scheme.get("ignored_layers") or scheme.get("modules_to_not_convert"):
        return "layers left out of its quantisation"
    if (experts := config.get("expert_dtype") or "fp4") not in ("fp4", "fp8"):
        return f"{word(experts)} experts"
    return None


def check_rope(read: Stated) -> None:
    """vLLM builds the tables, and without YaRN it would build other ones without a word."""
    if (rope := read.rope_parameters or read.rope_scaling) is None:
        raise refusal("rope_scaling", None, "")
    if not isinstance(rope := rope.get("compress", rope), Mapping):
        raise refusal("compress", rope, "an object")
    if rope.get("rope_type", rope.get("type")) not in ("yarn", "deepseek_yarn"):
        raise SetupError(
            "The config lacks rope_scaling of the type 'yarn', without which the model answers "
            "wrongly. Restore the model's own config.json."
        )
    validated(_Yarn, rope)


def with_draft(target: ModelSpec, config: Config) -> ModelSpec:
    """The target with the draft that `config` describes. vLLM gives it the target's shapes."""
    read = validated(_Draft, config)
    return replace(
        target,
        mtp_layers=read.num_nextn_predict_layers,
        dspark_layers=tuple(read.dspark_target_layer_ids or ()),
        dspark_stages=read.n_mtp_layers or DSPARK_STAGES,
        markov_rank=read.dspark_markov_rank or 0,
        has_confidence_head=bool(config.get("enable_confidence_head", True)),
    )


def _check_sizes(read: Target) -> None:
    if (heads := read.num_attention_heads) % read.o_groups:
        raise refusal("num_attention_heads", heads, f"a positive multiple of {read.o_groups}")
    if read.n_routed_experts < read.num_experts_per_tok:
        raise refusal("n_routed_experts", read.n_routed_experts, "at least num_experts_per_tok")
    if (experts := read.num_hidden_layers * read.n_routed_experts) > MAX_EXPERTS:
        raise SetupError(
            f"The config's num_hidden_layers and n_routed_experts make {experts:,} experts, "
            f"and the plugin's limit is {MAX_EXPERTS:,}."
        )


def check_lengths(read: Target, keys: Iterable[str]) -> None:
    """For lists with an entry for each layer."""
    for key in keys:
        if (entries := getattr(read, key)) is not None and len(entries) < read.num_hidden_layers:
            raise refusal(key, entries, f"a list of {read.num_hidden_layers} or more entries")


def model_spec(read: Target, config: Config, **own: Any) -> ModelSpec:
    """`own` has the fields that `read` does not have under the same name."""
    _check_sizes(read)
    if scheme := config.get("quantization_config"):
        validated(_Scheme, scheme)
    return ModelSpec(
        expert_format=expert_format(config),
        num_heads=read.num_attention_heads,
        needs_gate_bias=config.get("topk_method") == "noaux_tc",
        **read.model_dump(include=set(ModelSpec.__dataclass_fields__)),
        **own,
    )
