"""The config.json of whatever `vllm serve` takes as a model."""

from pathlib import Path
from typing import Any

from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint import files, locate, spec
from vllm_dsv4_rocm.errors import SetupError

# The shapes, draft and Markov rank of each release, so that planning for it needs no network.
RELEASES = {
    "deepseek-ai/DeepSeek-V4-Flash": ("flash", "mtp", None),
    "deepseek-ai/DeepSeek-V4-Flash-0731": ("flash", "dspark", 256),
    "deepseek-ai/DeepSeek-V4-Pro": ("pro", "mtp", None),
    "deepseek-ai/DeepSeek-V4-Pro-0813": ("pro", "dspark", 512),
}


class Unavailable(SetupError):
    """The name may be right, and vLLM may be able to read what we cannot."""


def _release(model: str) -> dict[str, Any]:
    from vllm_dsv4_rocm.checkpoint import released

    name, draft, markov_rank = RELEASES[model]
    content = released.config(name, draft=draft)
    return content | {"dspark_markov_rank": markov_rank} if markov_rank else content


def find(
    model: str, revision: str | None = None, token: str | bool | None = None
) -> dict[str, Any]:
    """From a folder, the hub's cache, what we know of a release, or the hub, in that order."""
    if locate.folder(model):
        return locate.config(model)
    if locate.is_object_storage(model):
        raise Unavailable(f"{model} is in object storage, which only vLLM reads.")
    from huggingface_hub import try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(model, "config.json", revision=revision), str):
        return files.read_json(Path(cached))
    if model in RELEASES:
        return _release(model)
    try:
        return locate.config(model, revision, token)
    except SetupError as error:
        raise Unavailable(str(error)) from None


def describe(content: dict[str, Any]) -> spec.ModelSpec | None:
    """None where only vLLM's own class could read the checkpoint, and gets it."""
    if content.get("model_type") == "deepseek_v4" and spec.foreign_format(content):
        return None
    try:
        return spec.parse(content)
    except SetupError:
        if settings.load().enable:
            raise
        return None
