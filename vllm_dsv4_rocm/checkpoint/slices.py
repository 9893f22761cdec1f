"""The config of a checkpoint's first layers, for random weights."""

from typing import Any

from vllm_dsv4_rocm.checkpoint import generations
from vllm_dsv4_rocm.errors import SetupError

_BY_LAYER = ("compress_ratios", "layer_types", "mlp_layer_types")
"""Lists with an entry for each layer. The draft's may follow."""
_LAYER_IDS = ("kv_source_layer_ids", "index_source_layer_ids", "engram_layer_ids")


def text_config(content: dict[str, Any]) -> dict[str, Any]:
    """The part that has the layers' keys. V4.1 nests it."""
    return content.get("text_config") or content


def with_text(content: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    text = text_config(content) | changes
    return content | {"text_config": text} if content.get("text_config") else text


def first_layers(content: dict[str, Any], count: int) -> dict[str, Any]:
    """Its draft is whole, and reads the slice's last layers."""
    spec, text = generations.parse(content), text_config(content)
    least, most = max(1, len(spec.dspark_layers)), spec.num_layers
    if not least <= count <= most:
        raise SetupError(f"This model needs --layers from {least} to {most}.")
    changes: dict[str, Any] = {"num_hidden_layers": count}
    changes |= {key: text[key][:count] + text[key][most:] for key in _BY_LAYER if text.get(key)}
    changes |= {key: [i for i in text[key] if i < count] for key in _LAYER_IDS if text.get(key)}
    if spec.engram:
        tables = len(changes["engram_layer_ids"])
        changes["engram_num_embeddings"] = text["engram_num_embeddings"][:tables]
    if spec.dspark_layers:
        changes["dspark_target_layer_ids"] = list(range(count - least, count))
    return with_text(content, changes)
