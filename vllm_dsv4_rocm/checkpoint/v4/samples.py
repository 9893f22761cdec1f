"""V4 configs of our own making: a tiny one, and ones with the shapes of the releases."""

import functools
from typing import Any

from dsv4_kernels.released import FLASH, PRO, Shapes
from vllm_dsv4_rocm.checkpoint.spec import DSPARK_STAGES, Format
from vllm_dsv4_rocm.checkpoint.v4.config import MODEL_TYPE

_VOCABULARY = 384


def tiny(kind: Format = "fp4", draft: str | None = None, **changes: Any) -> dict[str, Any]:
    """The config of the tiny model, with an "mtp" or "dspark" draft if asked."""
    content: dict[str, Any] = {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": MODEL_TYPE,
        "torch_dtype": "bfloat16",
        "vocab_size": _VOCABULARY,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "hidden_size": 256,
        "num_hidden_layers": 4,
        "compress_ratios": [0, 4, 128, 4],
        "num_hash_layers": 2,
        "num_nextn_predict_layers": 1 if draft else 0,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 128,
        "o_groups": 2,
        "o_lora_rank": 128,
        "sliding_window": 128,
        "index_n_heads": 16,
        "index_head_dim": 128,
        # From 256 tokens on, the indexer discards rows.
        "index_topk": 64,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 256,
        "scoring_func": "sqrtsoftplus",
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
        "hidden_act": "silu",
        # Low enough that random activations reach it.
        "swiglu_limit": 1.5,
        "hc_mult": 4,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "max_position_embeddings": 8192,
        "rope_theta": 10000,
        "compress_rope_theta": 160000,
        "rope_scaling": {
            "type": "yarn",
            "factor": 16,
            "original_max_position_embeddings": 512,
            "beta_fast": 32,
            "beta_slow": 1,
        },
    }
    if kind != "bf16":
        content["expert_dtype"] = kind
        content["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "scale_fmt": "ue8m0",
            "weight_block_size": [128, 128],
        }
    content |= changes
    content["compress_ratios"] = content["compress_ratios"] + [0] * (
        DSPARK_STAGES if draft == "dspark" else content["num_nextn_predict_layers"]
    )
    if draft == "dspark":
        content |= {
            "dspark_block_size": 5,
            "dspark_noise_token_id": _VOCABULARY - 1,
            "dspark_target_layer_ids": list(range(content["num_hidden_layers"]))[-3:],
            "dspark_markov_rank": changes.get("dspark_markov_rank", 128),
        }
    return content


def _released(
    shapes: Shapes, layers: int | None, draft: str | None, kind: Format, **changes: Any
) -> dict[str, Any]:
    ratios = list(shapes.compress_ratios[:layers])
    depth = {"compress_ratios": ratios, "num_hidden_layers": len(ratios)}
    # The tiny config supplies what all V4 models share.
    content = tiny(kind, draft, **(shapes._asdict() | depth | changes))
    content["rope_scaling"]["original_max_position_embeddings"] = 1 << 16
    return content


RELEASES = {"flash": functools.partial(_released, FLASH), "pro": functools.partial(_released, PRO)}
HUB_IDS = {
    f"deepseek-ai/DeepSeek-V4-{name}": functools.partial(
        _released, shapes, None, draft, "fp4", **changes
    )
    for name, shapes, draft, changes in (
        ("Flash", FLASH, "mtp", {}),
        ("Flash-0731", FLASH, "dspark", {"dspark_markov_rank": 256}),
        ("Pro", PRO, "mtp", {}),
        ("Pro-0813", PRO, "dspark", {"dspark_markov_rank": 512}),
    )
}
