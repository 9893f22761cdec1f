"""Find the config of a model that is named by folder or by hub id."""

import logging
import re
from pathlib import Path
from typing import Any

from vllm_dsv4_rocm.checkpoint.files import read_json
from vllm_dsv4_rocm.errors import SetupError, one_line

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_OBJECT_STORES = ("s3://", "gs://", "az://")
logger = logging.getLogger(__name__)


def is_object_storage(model: str) -> bool:
    """Whether only vLLM's streamer can read it, so that nothing can be checked beforehand."""
    return model.lower().startswith(_OBJECT_STORES)


def folder(model: str) -> Path | None:
    """The folder that `model` names, or None for a hub id or object storage."""
    if is_object_storage(model):
        return None
    path = Path(model)
    try:
        if model and path.is_dir():
            return path
        if _HUB_ID.fullmatch(model) and not path.exists():
            return None
    except OSError as error:
        raise SetupError(f"Cannot read {model}: {error.strerror}. Check the path.") from None
    raise SetupError(f"{model!r} is neither a folder nor a hub id. Name the checkpoint's folder.")


def _refuse_object_storage(model: str) -> None:
    if is_object_storage(model):
        raise SetupError(
            f"{model} is in object storage, which only vLLM reads. "
            "Name a local copy, or the hub id that it came from."
        )


def config(
    model: str, revision: str | None = None, token: str | bool | None = None
) -> dict[str, Any]:
    """For a hub id, this downloads config.json alone."""
    if local := folder(model):
        return read_json(local / "config.json")
    _refuse_object_storage(model)
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(model, "config.json", revision=revision, token=token)
    except Exception as error:  # The hub client raises its transport's errors as they come.
        raise SetupError(
            f"{model} is no folder here, and its config is not to be had from the hub "
            f"({one_line(error)}). Check the name, or name a local folder."
        ) from None
    return read_json(Path(path))


def downloaded(model: str) -> Path:
    """The folder in which the hub's cache holds a model: that of `main`, or else the only one.

    A download by commit leaves no `main`, and `config` leaves a snapshot with no weights.
    """
    _refuse_object_storage(model)
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
    snapshots = sorted(path.parent for path in cache.glob("snapshots/*/config.json"))
    if not snapshots:
        raise SetupError(f"{model} is neither a folder nor a downloaded hub model. Check the path.")
    snapshots = [path for path in snapshots if any(path.glob("*.safetensors"))] or snapshots
    ref = cache / "refs/main"
    if ref.is_file() and (main := cache / "snapshots" / ref.read_text().strip()) in snapshots:
        return main
    if len(snapshots) > 1:
        raise SetupError(
            f"{model} is downloaded at {len(snapshots)} commits, and none is its main branch. "
            f"Name one of these folders: {', '.join(map(str, snapshots))}"
        )
    logger.warning("%s is downloaded only at commit %s, so that is read.", model, snapshots[0].name)
    return snapshots[0]
