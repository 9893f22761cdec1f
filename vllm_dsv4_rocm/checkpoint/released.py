"""Configs with the shapes of the released models, for benchmarks and compile checks."""

from typing import Any

from vllm_dsv4_rocm.checkpoint import tiny
from vllm_dsv4_rocm.checkpoint.spec import Format

_COMMON = {
    "vocab_size": 129280,
    "o_lora_rank": 1024,
    "index_n_heads": 64,
    "num_hash_layers": 3,
    "swiglu_limit": 10.0,
    "max_position_embeddings": 1 << 20,
}
_MODELS: dict[str, dict[str, Any]] = {
    "flash": {
        "hidden_size": 4096,
        "compress_ratios": [0, 0, *[4, 128] * 20, 4],
        "num_attention_heads": 64,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "index_topk": 512,
        "n_routed_experts": 256,
        "moe_intermediate_size": 2048,
        "routed_scaling_factor": 1.5,
    },
    "pro": {
        "hidden_size": 7168,
        "compress_ratios": [128, 128, *[4, 128] * 29, 4],
        "num_attention_heads": 128,
        "q_lora_rank": 1536,
        "o_groups": 16,
        "index_topk": 1024,
        "n_routed_experts": 384,
        "moe_intermediate_size": 3072,
        "routed_scaling_factor": 2.5,
    },
}
NAMES = tuple(_MODELS)


def config(
    name: str,
    layers: int | None = None,
    draft: str | None = None,
    kind: Format = "fp4",
    **changes: Any,
) -> dict[str, Any]:
    """The config of "flash" or "pro", cut to its first `layers` if given."""
    ratios = _MODELS[name]["compress_ratios"][:layers]
    depth = {"compress_ratios": ratios, "num_hidden_layers": len(ratios)}
    content = tiny.config(kind, draft, **(_COMMON | _MODELS[name] | depth | changes))
    content["rope_scaling"]["original_max_position_embeddings"] = 1 << 16
    return content
