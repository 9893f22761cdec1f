"""Facts about the released models, written out so that no code of the plugin implies them.

The tensors are those in the shard headers of a public DeepSeek-V4-Flash-0731 that was pruned to
160 experts. `write_hollow` gives such a checkpoint as sparse files, so every weight is zero.
"""

import json
import math
import struct

_EVERY_MODEL = {
    "architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4",
    "transformers_version": "4.57.1", "torch_dtype": "bfloat16", "use_cache": True,
    "initializer_range": 0.02, "rms_norm_eps": 1e-6, "num_nextn_predict_layers": 1,
    # Tokens.
    "vocab_size": 129280, "bos_token_id": 0, "eos_token_id": 1, "tie_word_embeddings": False,
    # Attention.
    "head_dim": 512, "qk_rope_head_dim": 64, "num_key_value_heads": 1, "o_lora_rank": 1024,
    "sliding_window": 128, "index_head_dim": 128, "index_n_heads": 64,
    "attention_bias": False, "attention_dropout": 0.0,
    # Positions.
    "max_position_embeddings": 1 << 20, "rope_theta": 10000, "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn", "factor": 16, "original_max_position_embeddings": 1 << 16,
        "beta_fast": 32, "beta_slow": 1,
    },
    # ExpertWeights.
    "num_experts_per_tok": 6, "n_shared_experts": 1, "num_hash_layers": 3, "norm_topk_prob": True,
    "scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "hidden_act": "silu",
    "swiglu_limit": 10.0,
    # Hyper-connections.
    "hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20,
    # Number formats.
    "expert_dtype": "fp4",
    "quantization_config": {
        "quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0",
        "activation_scheme": "dynamic", "weight_block_size": [128, 128],
    },
}  # fmt: skip
FLASH = _EVERY_MODEL | {
    "num_hidden_layers": 43, "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0], "hidden_size": 4096,
    "num_attention_heads": 64, "q_lora_rank": 1024, "o_groups": 8, "index_topk": 512,
    "n_routed_experts": 256, "moe_intermediate_size": 2048, "routed_scaling_factor": 1.5,
}  # fmt: skip
PRO = _EVERY_MODEL | {
    "num_hidden_layers": 61, "compress_ratios": [128, *[128, 4] * 30, 0], "hidden_size": 7168,
    "num_attention_heads": 128, "q_lora_rank": 1536, "o_groups": 16, "index_topk": 1024,
    "n_routed_experts": 384, "moe_intermediate_size": 3072, "routed_scaling_factor": 2.5,
}  # fmt: skip


def _with_dspark(config, layers, markov_rank):
    return config | {
        "compress_ratios": [*config["compress_ratios"], 0, 0],
        "dspark_target_layer_ids": layers,
        "dspark_markov_rank": markov_rank,
        "dspark_block_size": 5,
        "dspark_noise_token_id": 128799,
    }


FLASH_0731 = _with_dspark(FLASH, [40, 41, 42], 256)
PRO_0813 = _with_dspark(PRO, [58, 59, 60], 512)
PRUNED = FLASH_0731 | {"n_routed_experts": 160}
PRUNED_TOTALS = {"shards": 48, "tensors": 45_821, "bytes": 107_803_320_952}

_BYTES = {"I8": 1, "F8_E4M3": 1, "F8_E8M0": 1, "BF16": 2, "F32": 4, "I64": 8}


def _under(prefix, tensors):
    return {f"{prefix}.{name}": entry for name, entry in tensors.items()}


def _scaled(name, dtype, weight, scale):
    return {f"{name}.weight": (dtype, weight), f"{name}.scale": ("F8_E8M0", scale)}


def _compressor(ratio, projected, head):
    return {
        "ape": ("F32", [ratio, projected]),
        "wkv.weight": ("BF16", [projected, 4096]),
        "wgate.weight": ("BF16", [projected, 4096]),
        "norm.weight": ("BF16", [head]),
    }


_EXPERT = {
    **_scaled("w1", "I8", [2048, 2048], [2048, 128]),
    **_scaled("w2", "I8", [4096, 1024], [4096, 64]),
    **_scaled("w3", "I8", [2048, 2048], [2048, 128]),
}
_EVERY_LAYER = {
    "attn_norm.weight": ("BF16", [4096]),
    "attn.attn_sink": ("F32", [64]),
    "attn.q_norm.weight": ("BF16", [1024]),
    "attn.kv_norm.weight": ("BF16", [512]),
    **_scaled("attn.wq_a", "F8_E4M3", [1024, 4096], [8, 32]),
    **_scaled("attn.wq_b", "F8_E4M3", [32768, 1024], [256, 8]),
    **_scaled("attn.wkv", "F8_E4M3", [512, 4096], [4, 32]),
    **_scaled("attn.wo_a", "F8_E4M3", [8192, 4096], [64, 32]),
    **_scaled("attn.wo_b", "F8_E4M3", [4096, 8192], [32, 64]),
    "ffn_norm.weight": ("BF16", [4096]),
    "ffn.gate.weight": ("BF16", [160, 4096]),
    **_scaled("ffn.shared_experts.w1", "F8_E4M3", [2048, 4096], [16, 32]),
    **_scaled("ffn.shared_experts.w2", "F8_E4M3", [4096, 2048], [32, 16]),
    **_scaled("ffn.shared_experts.w3", "F8_E4M3", [2048, 4096], [16, 32]),
    **{f"ffn.experts.{e}.{name}": entry for e in range(160) for name, entry in _EXPERT.items()},
    **{f"hc_{part}_fn": ("F32", [24, 16384]) for part in ("attn", "ffn")},
    **{f"hc_{part}_base": ("F32", [24]) for part in ("attn", "ffn")},
    **{f"hc_{part}_scale": ("F32", [3]) for part in ("attn", "ffn")},
}
_HASHED = {"ffn.gate.tid2eid": ("I64", [129280, 6])}
_LEARNED = {"ffn.gate.bias": ("F32", [160])}
_BY_RATIO = {
    0: {},
    4: {
        **_under("attn.compressor", _compressor(4, 1024, 512)),
        **_under("attn.indexer.compressor", _compressor(4, 256, 128)),
        **_scaled("attn.indexer.wq_b", "F8_E4M3", [8192, 1024], [64, 8]),
        "attn.indexer.weights_proj.weight": ("BF16", [64, 4096]),
    },
    128: _under("attn.compressor", _compressor(128, 512, 512)),
}
_EXIT = {
    "norm.weight": ("BF16", [4096]),
    "hc_head_fn": ("F32", [4, 16384]),
    "hc_head_base": ("F32", [4]),
    "hc_head_scale": ("F32", [1]),
}
_DRAFT_STAGES = [
    {
        "main_norm.weight": ("BF16", [4096]),
        **_scaled("main_proj", "F8_E4M3", [4096, 12288], [32, 96]),
    },
    {},
    {
        **_EXIT,
        "confidence_head.proj.weight": ("BF16", [1, 4352]),
        "markov_head.markov_w1.weight": ("BF16", [129280, 256]),
        "markov_head.markov_w2.weight": ("BF16", [129280, 256]),
    },
]


def _write_shard(path, tensors):
    header, end = {}, 0
    # The widest types go first, so that every tensor is aligned.
    for name in sorted(tensors, key=lambda name: -_BYTES[tensors[name][0]]):
        dtype, shape = tensors[name]
        start, end = end, end + _BYTES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    return end


def write_hollow(folder, layers=None):
    """Returns totals like `PRUNED_TOTALS`. `layers` keeps only the first so many, and no draft."""
    config = PRUNED
    ratios = config["compress_ratios"][: layers or 43]
    shards = [{"embed.weight": ("BF16", [129280, 4096])}]
    for layer, ratio in enumerate(ratios):
        router = _HASHED if layer < 3 else _LEARNED
        shards.append(_under(f"layers.{layer}", _EVERY_LAYER | router | _BY_RATIO[ratio]))
    shards.append(_EXIT | {"head.weight": ("BF16", [129280, 4096])})
    if layers:
        config = {key: value for key, value in config.items() if not key.startswith("dspark_")}
        config.update(num_hidden_layers=layers, compress_ratios=ratios, num_nextn_predict_layers=0)
    else:
        for stage, own in enumerate(_DRAFT_STAGES):
            shards.append(_under(f"mtp.{stage}", _EVERY_LAYER | _LEARNED | own))

    places, size = {}, 0
    for number, tensors in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        size += _write_shard(folder / name, tensors)
        places |= dict.fromkeys(tensors, name)
    index = {"metadata": {"total_size": size}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
    return {"shards": len(shards), "tensors": len(places), "bytes": size}
