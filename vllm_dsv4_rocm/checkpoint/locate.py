"""Find the config of a model that is named by folder or by hub id."""

import contextlib
import re
from pathlib import Path
from typing import Any

from vllm_dsv4_rocm.checkpoint.spec import read_json
from vllm_dsv4_rocm.errors import SetupError, one_line

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def folder(model: str) -> Path | None:
    """The folder that `model` names, or None for a hub id."""
    path = Path(model)
    try:
        if model and path.is_dir():
            return path
        if _HUB_ID.fullmatch(model) and not path.exists():
            return None
    except OSError as error:
        raise SetupError(f"Cannot read {model}: {error.strerror}. Check the path.") from None
    raise SetupError(f"{model!r} is neither a folder nor a hub id. Name the checkpoint's folder.")


def config(model: str, revision: str | None = None) -> dict[str, Any]:
    """For a hub id, this downloads config.json alone."""
    if local := folder(model):
        return read_json(local / "config.json")
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(model, "config.json", revision=revision)
    except Exception as error:  # The hub client raises its transport's errors as they come.
        raise SetupError(
            f"{model} is no folder here, and its config is not to be had from the hub "
            f"({one_line(error)}). Check the name, or name a local folder."
        ) from None
    return read_json(Path(path))


def downloaded(model: str) -> Path:
    """The folder in which the hub's cache holds a model."""
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):
        if isinstance(path := try_to_load_from_cache(model, "config.json"), str):
            return Path(path).parent
    raise SetupError(f"{model} is neither a folder nor a downloaded hub model. Check the path.")
