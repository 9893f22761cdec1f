"""A checkpoint with every kind of layer and random weights, small enough for a CPU."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from vllm_dsv4_rocm.checkpoint import random_weights
from vllm_dsv4_rocm.checkpoint.files import read_json
from vllm_dsv4_rocm.checkpoint.spec import DSPARK_STAGES, Format, parse
from vllm_dsv4_rocm.errors import SetupError

_MARK = "dsv4_rocm_random_weights"
_FILES = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
_VOCABULARY = 384
# DeepSeek's markers, with full-width bars. The first three are special tokens.
_MARKERS = [
    name.replace("|", "\uff5c").replace("_", "\u2581")
    for name in (
        "<|begin_of_sentence|>", "<|end_of_sentence|>", "<|_pad_|>",
        "<|User|>", "<|Assistant|>", "<think>", "</think>", "|DSML|",
    )
]  # fmt: skip


def config(kind: Format = "fp4", draft: str | None = None, **changes: Any) -> dict[str, Any]:
    """The config of the tiny model, with an "mtp" or "dspark" draft if asked."""
    content: dict[str, Any] = {
        _MARK: True,
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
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
            "dspark_markov_rank": 128,
        }
    return content


def _write_tokenizer(folder: Path) -> None:
    """One token for each byte, and for some pairs of letters."""
    pairs = [(first, second) for first in "aeiou" for second in "abcdefghijklmnopqrstuvwx"]
    pieces = [*_MARKERS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, pairs)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_MARKERS[:3])
    tokenizer.add_tokens(_MARKERS[3:])
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = dict(zip(("bos_token", "eos_token", "pad_token"), _MARKERS, strict=False))
    options = {"tokenizer_class": "PreTrainedTokenizerFast", **roles}
    (folder / "tokenizer_config.json").write_text(json.dumps(options, indent=2))


def _is_replaceable(folder: Path) -> bool:
    names = {path.name for path in folder.iterdir()}
    try:
        return not names or (names <= _FILES and _MARK in read_json(folder / "config.json"))
    except SetupError:
        return False


def write(folder: Path, content: dict[str, Any], seed: int = 0, device: str = "cpu") -> None:
    """Write a checkpoint for a `config`. Only an earlier one of these is ever overwritten."""
    spec = parse(content)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not _is_replaceable(folder):
            raise SetupError(f"{folder} holds other files. Name a new or empty folder.")
        (folder / "config.json").write_text(json.dumps(content, indent=2))
        save_file(random_weights.generate(spec, seed, device), folder / "model.safetensors")
        _write_tokenizer(folder)
    except OSError as error:
        raise SetupError(f"Cannot write {folder}: {error.strerror}. Name another folder.") from None
