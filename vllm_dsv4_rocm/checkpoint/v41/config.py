"""V4.1's config.json as a `ModelSpec`, whether nested as DeepSeek wrote it, or flat as vLLM's."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

from vllm_dsv4_rocm.checkpoint import shared_config
from vllm_dsv4_rocm.checkpoint.config_values import Decimal, Section, count, refusal, validated
from vllm_dsv4_rocm.checkpoint.shared_config import MAX_LAYERS, Config, LayerId
from vllm_dsv4_rocm.checkpoint.spec import MAX_EXPERTS_A_LAYER, EngramSpec, LayerSpec, ModelSpec
from vllm_dsv4_rocm.errors import SetupError

MODEL_TYPE = "deepseek_v41"
BLOCK_SIZE = 128
SCALE_BLOCK = 32


class _Stated(shared_config.Stated):
    rms_norm_eps: Decimal
    compress_ratios: list[Literal[0, 1, 2]]
    kv_source_layer_ids: list[LayerId]
    index_source_layer_ids: list[LayerId]


class _Target(_Stated, shared_config.Target):
    candidate_source_layer_id: int | None = count(None, least=-1, most=MAX_LAYERS)
    candidate_topk_blocks: int = count(0, least=0, most=1 << 12)
    candidate_block_size: int = count(0, least=0, most=BLOCK_SIZE)
    engram_layer_ids: list[LayerId] | None = None


class _Engram(Section):
    engram_num_embeddings: list[int]
    engram_max_ngram_size: int = count(least=2, most=16)
    engram_vocab_size: int = count(least=2, most=1 << 28)
    engram_n_heads: int = count(most=64)
    engram_head_dim: Literal[32, 64, 128, 256, 512]
    engram_pad_token_id: int = count(least=0, most=1 << 22)
    engram_compressed_vocab_size: int = count(most=1 << 22)


class _Draft(Section):
    dspark_n_routed_experts: int | None = count(None, least=0, most=MAX_EXPERTS_A_LAYER)
    dspark_num_experts_per_tok: int | None = count(None, least=0)


def flattened(config: Config) -> dict[str, Any]:
    """The keys as vLLM reads them. Those at the top win, as overrides are written there."""
    text, scheme = config.get("text_config"), config.get("quantization_config")
    experts = scheme.get("expert_dtype") if isinstance(scheme, Mapping) else None
    return {"expert_dtype": experts, **(text if isinstance(text, Mapping) else {}), **config}


def foreign_format(config: Config) -> str | None:
    config = flattened(config)
    if model := shared_config.foreign_model(config, "V4.1", SCALE_BLOCK):
        return model
    if not (scheme := config.get("quantization_config")):
        return "no quantisation"
    if quantization := shared_config.foreign_quantization(config, SCALE_BLOCK):
        return quantization
    if (config.get("expert_dtype") or "fp4") != "fp4":
        return "FP8 experts"
    return None if scheme.get("engram_embed_quant", "fp8") == "fp8" else "MXFP4 Engram tables"


def check_stated(config: Config) -> None:
    shared_config.check_rope(validated(_Stated, flattened(config)))


def _latest(read: _Target, key: str, index: int) -> int:
    """Of the layers under `key`, the last up to this one. It must have the same ratio."""
    ratios, listed = read.compress_ratios, getattr(read, key)
    source = max((each for each in listed if each <= index), default=None)
    if source is None or ratios[source] != ratios[index]:
        raise refusal(
            key, listed, f"a list with a layer of ratio {ratios[index]} for layer {index}"
        )
    return source


def _candidate_source(read: _Target) -> int | None:
    source, size = read.candidate_source_layer_id, read.candidate_block_size
    later = [i for i in read.index_source_layer_ids if i < read.num_hidden_layers]
    if source is None or not 0 <= source < max(later, default=0):
        return None
    if source not in later or any(source < i <= max(later) for i in read.kv_source_layer_ids):
        wanted = "an index source whose keys every later one reads"
        raise refusal("candidate_source_layer_id", source, wanted)
    if size.bit_count() != 1:
        raise refusal("candidate_block_size", size, "a power of two")
    if read.candidate_topk_blocks * size < read.index_topk:
        wanted = f"enough blocks for the {read.index_topk} rows of index_topk"
        raise refusal("candidate_topk_blocks", read.candidate_topk_blocks, wanted)
    return source


def _layers(read: _Target) -> Iterator[LayerSpec]:
    shared_config.check_lengths(read, ["compress_ratios"])
    candidates = _candidate_source(read)
    for index, ratio in enumerate(read.compress_ratios[: read.num_hidden_layers]):
        layer = LayerSpec(index, has_engram=index in (read.engram_layer_ids or ()))
        if not ratio:
            yield layer
            continue
        index_source = _latest(read, "index_source_layer_ids", index)
        has_candidates = candidates is not None and candidates <= index == index_source
        yield replace(
            layer,
            compress_ratio=ratio,
            kv_source=_latest(read, "kv_source_layer_ids", index),
            index_source=index_source,
            candidate_source=candidates if has_candidates else None,
        )


def table_primes(start: int, num_tables: int, num_heads: int) -> list[tuple[int, ...]]:
    """Each head of each table takes the next prime."""
    numbers = itertools.count(start)
    primes = (n for n in numbers if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
    return [tuple(itertools.islice(primes, num_heads)) for _ in range(num_tables)]


def _engram(config: Config, layers: list[int]) -> EngramSpec:
    read = validated(_Engram, config)
    num_heads, rows = (
        (read.engram_max_ngram_size - 1) * read.engram_n_heads,
        read.engram_num_embeddings,
    )
    primes = table_primes(read.engram_vocab_size, len(layers), num_heads)
    needed = [sum(table) for table in primes]
    if len(rows) != len(needed) or any(map(int.__lt__, rows, needed)):
        raise refusal("engram_num_embeddings", rows, f"at least {needed}, as its heads need")
    return EngramSpec(
        max_ngram_size=read.engram_max_ngram_size,
        n_heads=read.engram_n_heads,
        head_dim=read.engram_head_dim,
        pad_token_id=read.engram_pad_token_id,
        compressed_vocab_size=read.engram_compressed_vocab_size,
        primes=dict(zip(layers, primes, strict=True)),
        num_embeddings=dict(zip(layers, rows, strict=True)),
    )


def with_draft(target: ModelSpec, config: Config) -> ModelSpec:
    """V4.1 has no MTP, and counts its DSpark stages where V4 counts that."""
    read = validated(_Draft, config := flattened(config))
    spec = shared_config.with_draft(target, config)
    return replace(
        spec,
        mtp_layers=0,
        dspark_stages=spec.mtp_layers or spec.dspark_stages,
        dspark_experts=(
            read.dspark_n_routed_experts or target.n_routed_experts,
            read.dspark_num_experts_per_tok or target.num_experts_per_tok,
        ),
    )


def parse(config: Config) -> ModelSpec:
    if foreign := foreign_format(config):
        raise SetupError(
            f"The checkpoint has {foreign}. The plugin reads V4.1 as DeepSeek released it; "
            "plain `vllm serve` hands others to vLLM's own class."
        )
    check_stated(config := flattened(config))
    read = validated(_Target, config)
    target = shared_config.model_spec(
        read,
        config,
        model_type=MODEL_TYPE,
        scale_block=SCALE_BLOCK,
        block_size=BLOCK_SIZE,
        norms_queries=False,
        has_bounded_replay=True,
        has_vision_tensors=True,
        layers=tuple(_layers(read)),
        engram=_engram(config, read.engram_layer_ids) if read.engram_layer_ids else None,
    )
    return with_draft(target, config)
