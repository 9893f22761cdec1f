"""The config.json of whatever `vllm serve` takes as a model."""

from pathlib import Path
from typing import Any

from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint import files, generations, locate, released, spec
from vllm_dsv4_rocm.errors import SetupError


class Unavailable(SetupError):
    """The name may be right, and vLLM may be able to read what we cannot."""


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
    if model in released.HUB_IDS:
        return released.HUB_IDS[model]()
    try:
        return locate.config(model, revision, token)
    except SetupError as error:
        raise Unavailable(str(error)) from None


def describe(content: dict[str, Any]) -> spec.ModelSpec | None:
    """None where only vLLM's own class could read the checkpoint, and gets it."""
    if generations.foreign_format(content):
        return None
    try:
        return generations.parse(content)
    except SetupError:
        if settings.load().enable:
            raise
        return None
