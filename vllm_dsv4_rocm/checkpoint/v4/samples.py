"""V4 configs of our own making: a tiny one, and ones with the shapes of the releases."""

import functools
from typing import Any

from dsv4_kernels.released import FLASH, PRO, Shapes
from vllm_dsv4_rocm.checkpoint import shared_samples
from vllm_dsv4_rocm.checkpoint.spec import DSPARK_STAGES, Format
from vllm_dsv4_rocm.checkpoint.v4.config import MODEL_TYPE


def tiny(kind: Format = "fp4", draft: str | None = None, **changes: Any) -> dict[str, Any]:
    """The config of the tiny model, with an "mtp" or "dspark" draft if asked."""
    content: dict[str, Any] = {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": MODEL_TYPE,
        **shared_samples.tiny(),
        "num_hidden_layers": 4,
        "compress_ratios": [0, 4, 128, 4],
        "num_hash_layers": 2,
        "num_nextn_predict_layers": 1 if draft else 0,
        "index_n_heads": 16,
        "rms_norm_eps": 1e-6,
    }
    if kind != "bf16":
        content |= {"expert_dtype": kind, "quantization_config": shared_samples.fp8(128)}
    content |= changes
    content["compress_ratios"] = content["compress_ratios"] + [0] * (
        DSPARK_STAGES if draft == "dspark" else content["num_nextn_predict_layers"]
    )
    if draft == "dspark":
        return shared_samples.dspark(content["num_hidden_layers"]) | content
    return content


def _released(
    shapes: Shapes, layers: int | None, draft: str | None, kind: Format, **changes: Any
) -> dict[str, Any]:
    return tiny(kind, draft, **shared_samples.released(shapes, layers) | changes)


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
