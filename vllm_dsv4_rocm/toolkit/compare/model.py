"""What both servers load: MODEL's own weights, or its config with seeded ones."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from vllm_dsv4_rocm.checkpoint import generations, shared_samples, slices, tiny
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec

LOAD_FORMAT = "dsv4_rocm_seeded"
_EXTENSION = f"{__package__}.weights.WorkerExtension"


class Model(NamedTuple):
    name: str
    """As `vllm serve` takes it."""
    content: dict[str, Any]
    """Its config.json."""
    flags: tuple[str, ...] = ()
    """Those with which it loads."""

    @property
    def spec(self) -> ModelSpec:
        return generations.parse(self.content)

    @property
    def max_length(self) -> int:
        return slices.text_config(self.content)["max_position_embeddings"]


def seeded(content: dict[str, Any], layers: int | None, folder: Path) -> Model:
    """`folder` gets a config and a made-up tokenizer, so that replies are still detokenised."""
    if layers is not None:
        content = slices.first_layers(content, layers)
    if (spec := generations.parse(content)).engram:
        classes = shared_samples.token_classes(spec.vocab_size)
        content = slices.with_text(content, {"engram_compressed_vocab_size": classes})
    (folder / "config.json").write_text(json.dumps(content))
    tiny.write_tokenizer(folder, spec.vocab_size)
    flags = ("--load-format", LOAD_FORMAT, "--worker-extension-cls", _EXTENSION)
    return Model(str(folder), content, flags)
