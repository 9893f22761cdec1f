"""What the configs of our own making have in every generation."""

from typing import Any

from dsv4_kernels.released import Shapes

VOCABULARY = 384
_TOKEN_CLASSES = 355


def token_classes(vocab_size: int) -> int:
    """How many tokens Engram can tell apart, in our tokenizer of this size."""
    return _TOKEN_CLASSES + vocab_size - VOCABULARY


def _yarn(original_length: int) -> dict[str, Any]:
    lengths = {"factor": 16, "original_max_position_embeddings": original_length}
    return {"type": "yarn", **lengths, "beta_fast": 32, "beta_slow": 1}


def tiny() -> dict[str, Any]:
    return {
        "torch_dtype": "bfloat16",
        "vocab_size": VOCABULARY,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "hidden_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 128,
        "o_groups": 2,
        "o_lora_rank": 128,
        "sliding_window": 128,
        "index_head_dim": 128,
        # From 256 tokens on at the latest, the indexer discards rows.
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
        "tie_word_embeddings": False,
        "max_position_embeddings": 8192,
        "rope_theta": 10000,
        "compress_rope_theta": 160000,
        "rope_scaling": _yarn(512),
    }


def fp8(scale_block: int) -> dict[str, Any]:
    """A `quantization_config`."""
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "weight_block_size": [scale_block] * 2,
    }


def dspark(num_layers: int) -> dict[str, Any]:
    return {
        "dspark_block_size": 5,
        "dspark_noise_token_id": VOCABULARY - 1,
        "dspark_target_layer_ids": list(range(num_layers))[-3:],
        "dspark_markov_rank": 128,
    }


def released(shapes: Shapes, layers: int | None) -> dict[str, Any]:
    """What turns a tiny config into one of a release's first `layers`, or of all."""
    ratios = list(shapes.compress_ratios[:layers])
    depth = {"compress_ratios": ratios, "num_hidden_layers": len(ratios)}
    return shapes._asdict() | depth | {"rope_scaling": _yarn(1 << 16)}
