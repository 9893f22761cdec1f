"""Configs with the shapes of the released models, for benchmarks and compile checks."""

from typing import Any

from dsv4_kernels.released import MODELS
from vllm_dsv4_rocm.checkpoint import tiny
from vllm_dsv4_rocm.checkpoint.spec import Format

NAMES = tuple(MODELS)


def config(
    name: str,
    layers: int | None = None,
    draft: str | None = None,
    kind: Format = "fp4",
    **changes: Any,
) -> dict[str, Any]:
    """The config of "flash" or "pro", cut to its first `layers` if given."""
    shapes = MODELS[name]._asdict()
    ratios = list(shapes["compress_ratios"][:layers])
    depth = {"compress_ratios": ratios, "num_hidden_layers": len(ratios)}
    # The tiny config supplies what all V4 models share.
    content = tiny.config(kind, draft, **(shapes | depth | changes))
    content["rope_scaling"]["original_max_position_embeddings"] = 1 << 16
    return content
