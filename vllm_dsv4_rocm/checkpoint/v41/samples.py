"""V4.1 configs of our own making: a tiny one, and one with the shapes of the release."""

import functools
from typing import Any

from dsv4_kernels.released import V41_FLASH
from vllm_dsv4_rocm.checkpoint import shared_samples
from vllm_dsv4_rocm.checkpoint.spec import DSPARK_STAGES, Format
from vllm_dsv4_rocm.checkpoint.v41.config import MODEL_TYPE, SCALE_BLOCK, table_primes
from vllm_dsv4_rocm.errors import SetupError

_LAYER_LISTS = ("kv_source_layer_ids", "index_source_layer_ids", "engram_layer_ids")


def tiny(kind: Format = "fp4", draft: str | None = None, **changes: Any) -> dict[str, Any]:
    """The config of the tiny model, with a "dspark" draft if asked. `changes` are text keys."""
    if kind != "fp4" or draft == "mtp":
        raise SetupError("V4.1 has FP4 experts, and no draft but DSpark.")
    text: dict[str, Any] = shared_samples.tiny() | {
        "model_type": f"{MODEL_TYPE}_text",
        "num_hidden_layers": 5,
        "compress_ratios": [0, 2, 2, 1, 1],
        "kv_source_layer_ids": [1, 3],
        "index_source_layer_ids": [1, 3, 4],
        "index_n_heads": 32,
        "candidate_source_layer_id": 3,
        "candidate_topk_blocks": 16,
        "candidate_block_size": 8,
        "rms_norm_eps": 1e-20,
        "engram_layer_ids": [1],
        "engram_max_ngram_size": 4,
        # vLLM's own class takes 61 for no prime.
        "engram_vocab_size": 70,
        "engram_n_heads": 2,
        "engram_head_dim": 256,
        "engram_pad_token_id": 2,
        "num_nextn_predict_layers": DSPARK_STAGES if draft else 0,
    }
    text |= changes
    classes = shared_samples.token_classes(text["vocab_size"])
    text.setdefault("engram_compressed_vocab_size", classes)
    depth = text["num_hidden_layers"]
    text |= {key: [index for index in text[key] if index < depth] for key in _LAYER_LISTS}
    text["compress_ratios"] = text["compress_ratios"] + [0] * text["num_nextn_predict_layers"]
    num_heads = (text["engram_max_ngram_size"] - 1) * text["engram_n_heads"]
    primes = table_primes(text["engram_vocab_size"], len(text["engram_layer_ids"]), num_heads)
    text["engram_num_embeddings"] = [sum(table) for table in primes]
    if draft:
        experts = {"dspark_n_routed_experts": 4, "dspark_num_experts_per_tok": 3}
        text = shared_samples.dspark(depth) | experts | text
    return {
        "architectures": ["DeepseekV41ForCausalLM"],
        "model_type": MODEL_TYPE,
        **{key: text.pop(key) for key in ("torch_dtype", "bos_token_id", "eos_token_id")},
        "quantization_config": shared_samples.fp8(SCALE_BLOCK) | {"expert_dtype": kind},
        "text_config": text,
    }


def _flash(layers: int | None, draft: str | None, kind: Format, **changes: Any) -> dict[str, Any]:
    own = {
        "kv_source_layer_ids": [2, 8, 14, 20],
        "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
        "candidate_source_layer_id": 20,
        "candidate_topk_blocks": 2048,
        "engram_layer_ids": [1, 14],
        "engram_vocab_size": 16_000_000,
        "engram_n_heads": 8,
        "engram_compressed_vocab_size": 99092,
        "dspark_markov_rank": 256,
        "dspark_n_routed_experts": 128,
    }
    return tiny(kind, draft, **shared_samples.released(V41_FLASH, layers) | own | changes)


RELEASES = {"v41-flash": _flash}
HUB_IDS = {
    f"deepseek-ai/DeepSeek-V4.1-{name}": functools.partial(_flash, None, "dspark", "fp4")
    for name in ("Flash", "Flash-1017")
}
