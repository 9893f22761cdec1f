"""V4's config.json as a `ModelSpec`, whether DeepSeek or transformers wrote it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from dsv4_kernels.dims import BLOCK_SIZE, GEMM_BLOCK
from vllm_dsv4_rocm.checkpoint import shared_config
from vllm_dsv4_rocm.checkpoint.config_values import count, refusal, shown, validated
from vllm_dsv4_rocm.checkpoint.shared_config import MAX_LAYERS, Config, with_draft
from vllm_dsv4_rocm.checkpoint.spec import LayerSpec, ModelSpec
from vllm_dsv4_rocm.errors import SetupError

MODEL_TYPE = "deepseek_v4"

_SCALE_BLOCK = 128
_RATES = {
    "sliding_attention": 0,
    "compressed_sparse_attention": 4,
    "heavily_compressed_attention": 128,
}


class _Stated(shared_config.Stated):
    layer_types: list[Literal[*_RATES]] | None = None  # type: ignore[valid-type]
    compress_ratios: list[Literal[0, 4, 128]] | None = None


class _Target(_Stated, shared_config.Target):
    num_hash_layers: int | None = count(None, least=0, most=MAX_LAYERS)
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    compress_rates: dict[str, Any] | None = None
    # IndexCache: some C4 layers reuse the rows that the last one chose.
    use_index_cache: bool = True
    index_topk_freq: int = count(1, most=MAX_LAYERS)
    index_skip_topk_offset: int = count(1, most=MAX_LAYERS)
    index_topk_pattern: str | None = None


def foreign_format(config: Config) -> str | None:
    if config.get("vision_n_layers"):
        return "a vision tower"
    if model := shared_config.foreign_model(config, "V4", GEMM_BLOCK):
        return model
    rates = config.get("compress_rates")
    if isinstance(rates, Mapping) and _RATES | dict(rates) != _RATES:
        return f"compress_rates {shown(rates)}, where V4 has 4 and 128"
    return shared_config.foreign_quantization(config, _SCALE_BLOCK)


def _layer(index: int, compress_ratio: int, hash_routed: bool) -> LayerSpec:
    """No layer of V4 shares its keys. In the config, a ratio of 0 means none."""
    is_c4 = compress_ratio == 4
    return LayerSpec(
        index,
        compress_ratio or None,
        overlap=is_c4,
        kv_source=index if compress_ratio else None,
        index_source=index if is_c4 else None,
        hash_routed=hash_routed,
    )


def _index_pattern(read: _Target, indexed: list[LayerSpec]) -> str:
    """For each C4 layer, F if it runs its indexer, and S if it shares the last one's choice."""
    given, places = read.index_topk_pattern, range(len(indexed))
    if not read.use_index_cache:
        return "F" * len(indexed)
    if given is None:
        since = (max(place - read.index_skip_topk_offset + 1, 0) for place in places)
        return "".join("S" if count % read.index_topk_freq else "F" for count in since)
    pattern = given
    if len(given) == read.num_hidden_layers:
        pattern = "".join(given[layer.index] for layer in indexed)
    if len(pattern) != len(indexed) or set(given) - set("FS") or pattern.startswith("S"):
        wanted = f"an F or S for each of the {len(indexed)} C4 layers, starting with F"
        raise refusal("index_topk_pattern", given, wanted)
    return pattern


def _layers(read: _Target) -> tuple[LayerSpec, ...]:
    size = read.num_hidden_layers
    ratio_key = "compress_ratios" if read.layer_types is None else "layer_types"
    shared_config.check_lengths(read, (ratio_key, "mlp_layer_types"))
    ratios = [_RATES.get(entry, entry) for entry in getattr(read, ratio_key)]
    num_hashed = 3 if read.num_hash_layers is None else read.num_hash_layers
    routers = read.mlp_layer_types or ["hash_moe"] * num_hashed + ["moe"] * size
    layers = [_layer(i, ratios[i], routers[i] == "hash_moe") for i in range(size)]
    indexed, source = [layer for layer in layers if layer.has_indexer], 0
    for layer, letter in zip(indexed, _index_pattern(read, indexed), strict=True):
        source = layer.index if letter == "F" else source
        layers[layer.index] = replace(layer, index_source=source)
    return tuple(layers)


def check_stated(config: Config) -> None:
    shared_config.check_rope(read := validated(_Stated, config))
    if read.layer_types is None and read.compress_ratios is None:
        raise refusal("compress_ratios", None, "")


def parse(config: Config) -> ModelSpec:
    if foreign := foreign_format(config):
        raise SetupError(
            f"The checkpoint has {foreign}. The plugin reads V4's FP4, FP8 and BF16 checkpoints; "
            "plain `vllm serve` hands others to vLLM's own class."
        )
    check_stated(config)
    read = validated(_Target, config)
    target = shared_config.model_spec(
        read,
        config,
        model_type=MODEL_TYPE,
        scale_block=_SCALE_BLOCK,
        block_size=BLOCK_SIZE,
        layers=_layers(read),
    )
    return with_draft(target, config)
