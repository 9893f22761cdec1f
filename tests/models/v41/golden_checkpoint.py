"""Write a tiny DeepSeek-V4.1 checkpoint, in the released format, for one case.

A change to what it writes voids the golden values.
Every value comes from SHAKE-256 of the seed and the tensor's name, so no library's random
generator can change it. Head sizes are the real ones. Gains are set so that each part moves the
output, and most norms get inputs so small that an epsilon of 1e-6 would show.
"""

import hashlib
import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

VOCABULARY, CLASSES = 384, 284
"""The tokenizer's size, and how many of its tokens Engram can tell apart."""
BLOCK = 32
SMALL = 2.0**-11

Tensor = tuple[str, str, np.ndarray]
"""A name, a safetensors dtype, and the stored bits."""

# A draw is the sum of four bytes. These are the 1,021 values that it stands for.
_NORMAL = (np.arange(1021) - 510) / 147.8
_FP8 = np.array([c / 512 if c < 8 else math.ldexp(8 + c % 8, c // 8 - 10) for c in range(127)])
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# A heavy diagonal keeps mHC's four streams apart, so that it matters how they are collapsed.
_MIX_BASE = np.r_[np.full(4, -1.5), np.full(4, -0.5), 5 * np.eye(4).ravel()]


class Source:
    def __init__(self, seed: int) -> None:
        self.seed = seed

    def bytes(self, name: str, *shape: int) -> np.ndarray:
        digest = hashlib.shake_256(f"{self.seed}/{name}".encode()).digest(math.prod(shape))
        return np.frombuffer(digest, np.uint8).reshape(shape)

    def integers(self, name: str, limit: int, *shape: int) -> np.ndarray:
        return self.bytes(name, *shape, 4).view("<u4")[..., 0].astype(np.int64) % limit

    def _draws(self, name: str, *shape: int) -> np.ndarray:
        return self.bytes(name, 4, *shape).sum(0, dtype=np.int16)

    def normal(self, name: str, *shape: int) -> np.ndarray:
        return _NORMAL[self._draws(name, *shape)]

    def f32(self, name: str, size: int, mean: Any, std: float) -> Tensor:
        return name, "F32", (mean + std * self.normal(name, size)).astype("<f4")

    def bf16(
        self, name: str, *shape: int, mean: float = 0, std: float = 1, gain: Any = 1
    ) -> Tensor:
        values = ((mean + std * self.normal(name, *shape)) * gain).astype("<f4")
        return name, "BF16", (values.view("<u4") >> 16).astype("<u2")

    def norm(self, name: str, size: int, rotary: bool = False, mean: float = 1) -> Tensor:
        """`rotary` enlarges the rotated channels, and most of all those that turn fastest."""
        gain = np.full(size, float(mean))
        if rotary:
            gain[-64:] *= 1.5
            gain[-64:-56] *= 2
        return self.bf16(f"{name}.weight", size, mean=1, std=0.25, gain=gain)

    def plain(self, name: str, rows: int, columns: int, gain: float = 1) -> Tensor:
        return self.bf16(f"{name}.weight", rows, columns, std=gain / math.sqrt(columns))

    def _quantised(
        self, name: str, rows: int, columns: int, gain: float, block_rows: int, grid: np.ndarray
    ) -> tuple[np.ndarray, Tensor]:
        """Codes and scales. A block's scale is half, once or twice its matrix's middle one."""
        std = gain / math.sqrt(columns) / 1.32
        middle = math.frexp(std / grid[-1] * 2.5)[1]
        wanted = _NORMAL * math.ldexp(std, -middle)
        nearest = np.abs(np.abs(wanted)[:, None] - grid).argmin(1)
        # Zero is stored as -0, which in FP8 is gfx942's NaN.
        codes = (nearest + (0x80 if grid is _FP8 else 8) * (wanted <= 0)).astype(np.uint8)
        steps = self.integers(f"{name}.scale", 3, rows // block_rows, columns // BLOCK)
        scales = f"{name}.scale", "F8_E8M0", (126 + middle + steps).astype(np.uint8)
        return codes[self._draws(name, rows, columns)], scales

    def fp8(
        self, name: str, rows: int, columns: int, gain: float = 1, block_rows: int = BLOCK
    ) -> tuple[Tensor, Tensor]:
        codes, scales = self._quantised(name, rows, columns, gain, block_rows, _FP8)
        return (f"{name}.weight", "F8_E4M3", codes), scales

    def fp4(self, name: str, rows: int, columns: int, gain: float = 1) -> tuple[Tensor, Tensor]:
        codes, scales = self._quantised(name, rows, columns, gain, 1, _FP4)
        return (f"{name}.weight", "I8", codes[:, 0::2] | codes[:, 1::2] << 4), scales


def _table_rows(text: dict[str, Any]) -> list[int]:
    """Each hash head of each table takes the next prime. Start above 61, which vLLM skips."""
    heads = (text["engram_max_ngram_size"] - 1) * text["engram_n_heads"]
    numbers = range(text["engram_vocab_size"], 1 << 20)
    primes = (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return [sum(next(primes) for _ in range(heads)) for _ in text["engram_layer_ids"]]


def config(changes: dict[str, Any]) -> dict[str, Any]:
    """The released config's keys. `changes` gives the layers, and may alter any text key."""
    layers = len(changes["compress_ratios"])
    text = {
        "model_type": "deepseek_v41_text",
        "vocab_size": VOCABULARY,
        "hidden_size": 256,
        "moe_intermediate_size": 256,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 128,
        "o_lora_rank": 128,
        "o_groups": 2,
        "hidden_act": "silu",
        "swiglu_limit": 2.0,
        "rms_norm_eps": 1e-20,
        "attention_bias": False,
        "attention_dropout": 0.0,
        "initializer_range": 0.02,
        "use_cache": True,
        "tie_word_embeddings": False,
        "max_position_embeddings": 4096,
        "rope_theta": 10000,
        "compress_rope_theta": 160000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 16,
            "beta_fast": 32,
            "beta_slow": 1,
            "original_max_position_embeddings": 256,
        },
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "num_experts_per_tok": 6,
        "scoring_func": "sqrtsoftplus",
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
        "sliding_window": 128,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 64,
        "candidate_topk_blocks": 16,
        "candidate_block_size": 8,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
        "engram_max_ngram_size": 4,
        "engram_vocab_size": 70,
        "engram_n_heads": 8,
        "engram_head_dim": 256,
        "engram_pad_token_id": 2,
        "engram_compressed_vocab_size": CLASSES,
        "num_nextn_predict_layers": 3,
        "dspark_block_size": 5,
        "dspark_noise_token_id": VOCABULARY - 1,
        "dspark_target_layer_ids": list(range(layers))[-3:],
        "dspark_markov_rank": 256,
        "dspark_n_routed_experts": 4,
        "dspark_num_experts_per_tok": 3,
    } | changes
    text["compress_ratios"] = text["compress_ratios"] + [0] * text["num_nextn_predict_layers"]
    text["candidate_source_layer_id"] = text["kv_source_layer_ids"][-1]
    text["engram_num_embeddings"] = _table_rows(text)
    return {
        "architectures": ["DeepseekV41ForCausalLM"],
        "model_type": "deepseek_v41",
        "dtype": "bfloat16",
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 2,
        "image_token_id": 129264,
        "quantization_config": {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "scale_fmt": "ue8m0",
            "expert_dtype": "fp4",
        },
        "text_config": text,
        "vision_config": {
            "model_type": "deepseek_v41_vision",
            "num_hidden_layers": 1,
            "hidden_size": 128,
            "num_attention_heads": 2,
            "intermediate_size": 128,
            "patch_size": 14,
            "rope_theta": 10000,
            "downsample_ratio": 3,
            "max_image_tokens": 1024,
            "min_pixels": 295936,
            "max_wh_ratio": None,
        },
    }


def _attention(source: Source, text: dict[str, Any], name: str, layer: int) -> Iterator[Tensor]:
    hidden, heads, rank = text["hidden_size"], text["num_attention_heads"], text["q_lora_rank"]
    groups, index_heads = text["o_groups"], text["index_n_heads"]
    choosers = text["index_source_layer_ids"]
    yield source.f32(f"{name}.attn_sink", heads, 4, 1)
    yield from source.fp8(f"{name}.wq_a", rank, hidden, SMALL)
    yield source.norm(f"{name}.q_norm", rank)
    yield from source.fp8(f"{name}.wq_b", heads * 512, rank, 0.5)
    yield from source.fp8(f"{name}.wkv", 512, hidden, SMALL)
    yield source.norm(f"{name}.kv_norm", 512, rotary=True)
    yield from source.fp8(f"{name}.wo_a", groups * text["o_lora_rank"], heads * 512 // groups)
    # Only the layers that choose among candidates can show a fault in them, so they are louder.
    chooses = any(text["candidate_source_layer_id"] < i <= layer for i in choosers)
    gain = 12 if chooses and layer < text["num_hidden_layers"] else 3
    yield from source.fp8(f"{name}.wo_b", hidden, groups * text["o_lora_rank"], gain * SMALL)
    if layer in text["kv_source_layer_ids"]:
        yield source.plain(f"{name}.compressor.wkv", 512, hidden, SMALL)
        if text["compress_ratios"][layer] == 2:
            yield source.plain(f"{name}.compressor.wgate", 512, hidden, 1.5)
        yield source.norm(f"{name}.compressor.norm", 512, rotary=True, mean=1.2)
        yield source.plain(f"{name}.indexer.wk", 128, 512, SMALL)
        yield source.norm(f"{name}.indexer.k_norm", 128, rotary=True)
    if layer in choosers:
        yield from source.fp8(f"{name}.indexer.wq_b", index_heads * 128, rank)
        yield source.plain(f"{name}.indexer.weights_proj", index_heads, hidden)


def _moe(source: Source, text: dict[str, Any], name: str, layer: int) -> Iterator[Tensor]:
    hidden, width = text["hidden_size"], text["moe_intermediate_size"]
    last = text["num_hidden_layers"] - 1
    experts = text["dspark_n_routed_experts" if layer > last else "n_routed_experts"]
    yield source.plain(f"{name}.gate", experts, hidden, 2)
    # Rounding can flip a close choice. So the bias alone decides, except in the last layer.
    order = np.argsort(source.integers(f"{name}.order", 1 << 32, experts), kind="stable")
    step = 0.1 if layer == last else 10
    yield source.f32(f"{name}.gate.bias", experts, step * order, 0.01)
    yield source.f32(f"{name}.gate.bias_vl", experts, -step * order, 0.01)
    gain = SMALL * (2 if layer > last else 0.5)
    shapes = (("w1", width, hidden, 1), ("w2", hidden, width, gain), ("w3", width, hidden, 1))
    for part, *shape in shapes:
        yield from source.fp8(f"{name}.shared_experts.{part}", *shape)
        for expert in range(experts):
            yield from source.fp4(f"{name}.experts.{expert}.{part}", *shape)


def _block(source: Source, text: dict[str, Any], name: str, layer: int) -> Iterator[Tensor]:
    columns = 4 * text["hidden_size"]
    # The draft has few layers in which to part its streams, so its mixes are more uneven.
    unevenness = 0.7 if layer < text["num_hidden_layers"] else 3
    for part in ("attn", "ffn"):
        mix = f"{name}.hc_{part}"
        yield (
            f"{mix}_fn",
            "F32",
            (source.normal(mix, 24, columns) / math.sqrt(columns)).astype("<f4"),
        )
        yield source.f32(f"{mix}_base", 24, _MIX_BASE, unevenness)
        yield source.f32(f"{mix}_scale", 3, np.array([1.0, 0.7, 0.4]), 0.1)
        yield source.norm(f"{name}.{part}_norm", text["hidden_size"])
    yield from _attention(source, text, f"{name}.attn", layer)
    yield from _moe(source, text, f"{name}.ffn", layer)


def _model(source: Source, text: dict[str, Any]) -> Iterator[Tensor]:
    hidden = text["hidden_size"]
    yield source.bf16("embed.weight", VOCABULARY, hidden, std=1.5 * SMALL)
    for layer in range(text["num_hidden_layers"]):
        yield from _block(source, text, f"layers.{layer}", layer)
    yield source.norm("norm", hidden)
    yield source.plain("head", VOCABULARY, hidden)


def _engram(source: Source, text: dict[str, Any]) -> Iterator[Tensor]:
    hidden, width = text["hidden_size"], text["engram_head_dim"]
    inputs = (text["engram_max_ngram_size"] - 1) * text["engram_n_heads"] * width
    for layer, rows in zip(text["engram_layer_ids"], text["engram_num_embeddings"], strict=True):
        name = f"layers.{layer}.engram"
        yield from source.fp8(f"{name}.embed", rows, width, math.sqrt(width), block_rows=1)
        yield from source.fp8(f"{name}.wkv", 5 * hidden, inputs, 2 * SMALL)
        yield source.bf16(f"{name}.q_weight", 4, hidden, mean=1.5, std=0.75)
        yield source.bf16(f"{name}.k_weight", 4, hidden, mean=1.5, std=0.75)


def _draft(source: Source, text: dict[str, Any]) -> Iterator[Tensor]:
    hidden, rank = text["hidden_size"], text["dspark_markov_rank"]
    stages = text["num_nextn_predict_layers"]
    for stage in range(stages):
        yield from _block(source, text, f"mtp.{stage}", text["num_hidden_layers"] + stage)
    yield from source.fp8("mtp.0.main_proj", hidden, hidden * len(text["dspark_target_layer_ids"]))
    yield source.norm("mtp.0.main_norm", hidden)
    last = f"mtp.{stages - 1}"
    yield source.norm(f"{last}.norm", hidden)
    yield source.bf16(f"{last}.markov_head.embed.weight", VOCABULARY, rank)
    yield source.plain(f"{last}.markov_head.head", VOCABULARY, rank, 0.5)
    yield source.plain(f"{last}.confidence_head.proj", 1, hidden + rank)


def _vision(source: Source, vision: dict[str, Any], hidden: int) -> Iterator[Tensor]:
    """No case has an image. These are here because a text-only loader must pass over them."""
    size, width, block = vision["hidden_size"], vision["intermediate_size"], "vision.blocks.0"
    for name, rows, columns in (
        ("vision.patch_embed.proj", size, 3 * vision["patch_size"] ** 2),
        (f"{block}.attn.wqkv", 3 * size, size),
        (f"{block}.attn.wo", size, size),
        ("aligner.w1", hidden, size * vision["downsample_ratio"] ** 2),
        ("aligner.w2", hidden, hidden),
    ):
        yield source.plain(name, rows, columns)
        yield source.bf16(f"{name}.bias", rows, std=0.1)
    yield source.plain(f"{block}.mlp.w1", 2 * width, size)
    yield source.plain(f"{block}.mlp.w2", size, width)
    for name in (f"{block}.norm1", f"{block}.norm2", "vision.norm"):
        yield source.norm(name, size)
    for name in ("image_start", "image_newline", "image_end"):
        yield source.bf16(name, hidden)


def _tokenizer() -> tuple[dict[str, Any], dict[str, Any]]:
    """Bytes, and words in several spellings that Engram must treat as one."""
    markers = [
        name.replace("|", "\uff5c").replace("_", "\u2581")
        for name in (
            "<|begin_of_sentence|>",
            "<|end_of_sentence|>",
            "<|_pad_|>",
            "<|User|>",
            "<|Assistant|>",
            "<think>",
            "</think>",
            "|DSML|",
        )
    ]
    hidden = [b for b in range(256) if not (32 < b < 127 or (b > 160 and b != 173))]
    letters = [chr(256 + hidden.index(b) if b in hidden else b) for b in range(256)]
    words = [first + second for first in "aeou" for second in "lnrst"]
    words += [form for word in words for form in (" " + word, word.upper(), word.title())]
    words += [first + second for first in "bcdf" for second in "aeiouyh"]
    words += [*"\u00e9\u00c9\u00e0\u00f1\uff21\uff42\ufb01\u4e2d", " fi", "\n\n", "  ", " \t"]
    pieces = markers + letters + ["".join(letters[b] for b in word.encode()) for word in words]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = {
        "version": "1.0",
        "pre_tokenizer": level,
        "decoder": level,
        "added_tokens": [
            dict(id=i, content=m, special=i < 3, **flags) for i, m in enumerate(markers)
        ],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "ignore_merges": True},
    }
    roles = dict(zip(("bos_token", "eos_token", "pad_token"), markers, strict=False))
    return tokenizer, dict(tokenizer_class="PreTrainedTokenizerFast", **roles)


def _shard(tensors: list[Tensor]) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    tensors, offset = sorted(tensors, key=lambda tensor: (-tensor[2].itemsize, tensor[0])), 0
    for name, dtype, bits in tensors:
        header[name] = {
            "dtype": dtype,
            "shape": bits.shape,
            "data_offsets": [offset, offset + bits.nbytes],
        }
        offset += bits.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return b"".join((struct.pack("<Q", len(text)), text, *(bits.tobytes() for *_, bits in tensors)))


def write(case: dict[str, Any], folder: Path) -> str:
    """Fill a new or empty folder, and return the SHA-256 of all that was written."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise SystemExit(f"{folder} is not empty.")
    source, content = Source(case["seed"]), config(case["config"])
    text = content["text_config"]
    parts = (
        _vision(source, content["vision_config"], text["hidden_size"]),
        _model(source, text),
        _draft(source, text),
        _engram(source, text),
    )
    files, places, size = {}, {}, 0
    for number, tensors in enumerate(map(list, parts), 1):
        name = f"model-{number:05}-of-{len(parts):05}.safetensors"
        files[name] = _shard(tensors)
        places |= {tensor[0]: name for tensor in tensors}
        size += sum(tensor[2].nbytes for tensor in tensors)
    index = {"metadata": {"total_size": size}, "weight_map": places}
    names = ("config", "model.safetensors.index", "tokenizer", "tokenizer_config")
    for name, value in zip(names, (content, index, *_tokenizer()), strict=True):
        files[f"{name}.json"] = json.dumps(value, indent=1).encode()
    digest = hashlib.sha256()
    for name, data in files.items():
        (folder / name).write_bytes(data)
        digest.update(data)
    return digest.hexdigest()
