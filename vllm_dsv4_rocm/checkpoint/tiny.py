"""A checkpoint with every kind of layer and random weights, small enough for a CPU."""

import json
import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from vllm_dsv4_rocm.checkpoint import generations, random_weights
from vllm_dsv4_rocm.checkpoint.files import read_json
from vllm_dsv4_rocm.checkpoint.spec import Format
from vllm_dsv4_rocm.errors import SetupError

_MARK = "dsv4_rocm_random_weights"
# The config comes first, since it marks the folder as ours.
_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
_UNFINISHED = ".dsv4-rocm-unfinished"
# DeepSeek's markers, with full-width bars. The first three are special tokens.
_MARKERS = [
    name.replace("|", "\uff5c").replace("_", "\u2581")
    for name in (
        "<|begin_of_sentence|>", "<|end_of_sentence|>", "<|_pad_|>",
        "<|User|>", "<|Assistant|>", "<think>", "</think>", "|DSML|",
    )
]  # fmt: skip


def config(
    kind: Format = "fp4", draft: str | None = None, model: str = "v4", **changes: Any
) -> dict[str, Any]:
    """The config of a generation's tiny model, with an "mtp" or "dspark" draft if asked."""
    return {_MARK: True} | generations.BY_TITLE[model].tiny_config(kind, draft, **changes)


def write_tokenizer(folder: Path, size: int = 0) -> None:
    """One token for each byte, and for some pairs of letters. No text gives the rest of `size`."""
    pairs = [(first, second) for first in "aeiou" for second in "abcdefghijklmnopqrstuvwx"]
    pieces = [*_MARKERS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, pairs)]
    pieces += [f"spare{token}" for token in range(len(pieces), size)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_MARKERS[:3])
    tokenizer.add_tokens(_MARKERS[3:])
    (folder / "tokenizer.json").write_text(tokenizer.to_str(pretty=True), encoding="utf-8")
    roles = dict(zip(("bos_token", "eos_token", "pad_token"), _MARKERS, strict=False))
    options = {"tokenizer_class": "PreTrainedTokenizerFast", **roles}
    (folder / "tokenizer_config.json").write_text(json.dumps(options, indent=2))


def _is_replaceable(folder: Path) -> bool:
    names = {path.name for path in folder.iterdir()} - {_UNFINISHED}
    try:
        return not names or (names <= {*_FILES} and _MARK in read_json(folder / "config.json"))
    except SetupError:
        return False


def write(folder: Path, content: dict[str, Any], seed: int = 0, device: str = "cpu") -> None:
    """Write a checkpoint for a `config`. Only an earlier one of these is replaced.

    That happens when the new one is whole.
    """
    spec, staged = generations.parse(content), folder / _UNFINISHED
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not _is_replaceable(folder):
            raise SetupError(f"{folder} holds other files. Name a new or empty folder.")
        staged.mkdir(exist_ok=True)
        (staged / "config.json").write_text(json.dumps({_MARK: True} | content, indent=2))
        save_file(random_weights.generate(spec, seed, device), staged / "model.safetensors")
        write_tokenizer(staged, spec.vocab_size if spec.engram else 0)
        for name in _FILES:
            (staged / name).replace(folder / name)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", error)
        raise SetupError(f"Cannot write {folder}: {cause}. Name another folder.") from None
    finally:
        shutil.rmtree(staged, ignore_errors=True)
