"""The shapes of the released models, under their names in config.json. It needs no torch."""

from typing import NamedTuple

INDEX_RATIO = 4
"""The tokens for each of V4's index keys."""


class Shapes(NamedTuple):
    hidden_size: int
    compress_ratios: tuple[int, ...]
    num_attention_heads: int
    q_lora_rank: int
    o_groups: int
    index_topk: int
    n_routed_experts: int
    moe_intermediate_size: int
    routed_scaling_factor: float
    vocab_size: int = 129280
    o_lora_rank: int = 1024
    index_n_heads: int = 64
    num_experts_per_tok: int = 6
    num_hash_layers: int = 3
    sliding_window: int = 128
    swiglu_limit: float = 10.0
    max_position_embeddings: int = 1 << 20


FLASH = Shapes(
    hidden_size=4096,
    compress_ratios=(0, 0, *[4, 128] * 20, 4),
    num_attention_heads=64,
    q_lora_rank=1024,
    o_groups=8,
    index_topk=512,
    n_routed_experts=256,
    moe_intermediate_size=2048,
    routed_scaling_factor=1.5,
)
PRO = Shapes(
    hidden_size=7168,
    compress_ratios=(128, 128, *[4, 128] * 29, 4),
    num_attention_heads=128,
    q_lora_rank=1536,
    o_groups=16,
    index_topk=1024,
    n_routed_experts=384,
    moe_intermediate_size=3072,
    routed_scaling_factor=2.5,
)
MODELS = {"flash": FLASH, "pro": PRO}

V41_FLASH = Shapes(
    hidden_size=5120,
    compress_ratios=(0, 0, *[2] * 18, *[1] * 20),
    num_attention_heads=64,
    q_lora_rank=1280,
    o_groups=8,
    index_topk=512,
    n_routed_experts=384,
    moe_intermediate_size=2304,
    routed_scaling_factor=1.5,
    index_n_heads=32,
    num_hash_layers=0,
)
