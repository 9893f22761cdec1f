"""What would stop vLLM from serving a checkpoint, found without reading a weight."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_dsv4_rocm.checkpoint import files, generations, headers, locate
from vllm_dsv4_rocm.errors import SetupError, one_line
from vllm_dsv4_rocm.toolkit.plan import summary
from vllm_dsv4_rocm.toolkit.recipes import session
from vllm_dsv4_rocm.toolkit.recipes.deploy import Deployment

_RESTORE = "Restore the model's own config.json."
_FORMAT_KEYS = ("quantization_config", "expert_dtype", "vision_n_layers")


def folder_of(model: str) -> Path:
    return locate.folder(model) or locate.downloaded(model)


def _handed_over(content: Mapping[str, Any]) -> str | None:
    """A format that we do not read and vLLM's class does, in words."""
    scheme = content.get("quantization_config")
    scheme = scheme if isinstance(scheme, Mapping) else {}
    is_known = scheme.get("quant_method") == "quark" or scheme.get("moe_quant_algo")
    return (
        generations.foreign_format(content) if is_known or content.get("vision_n_layers") else None
    )


def _tokenizer_problems(folder: Path) -> list[str]:
    from tokenizers import Tokenizer

    main, options = folder / "tokenizer.json", folder / "tokenizer_config.json"
    if not main.exists():
        return [
            f"{folder} has no tokenizer.json. Download it, or add --skip-tokenizer-init here "
            "if vLLM is to use another tokenizer or none."
        ]
    try:
        for path in filter(Path.exists, (main, options)):
            files.read_json(path)
        Tokenizer.from_file(str(main))
    except SetupError as error:
        return [str(error)]
    except Exception as error:  # The library raises a bare Exception.
        return [f"{main} is not a tokenizer ({one_line(error)}). Download it again."]
    return []


def _config_problem(content: Mapping[str, Any]) -> str | None:
    """Ask the class through which vLLM reads the config, which knows every key's type."""
    from vllm_dsv4_rocm.compat.vllm_planning import config_class

    try:
        config_class(content["model_type"]).from_dict(copy.deepcopy(content))
    except Exception as error:  # It raises its validators' errors as they come.
        return f"vLLM rejects the config ({one_line(error.__cause__ or error)}). {_RESTORE}"
    return None


def _ask_vllm(found: dict[str, Any], folder: Path, content: Mapping[str, Any]) -> None:
    """Add what it holds against the config, or else the figures of `plan`."""
    try:
        with session.with_vllm():
            problem = _config_problem(content)
        if problem:
            found["problems"].append(problem)
        else:
            found |= summary.figures(folder)
    except SetupError as error:
        found["notes"].append(f"Its memory was not estimated. {error}")


def report(
    model: str, needs_tokenizer: bool = True, config: dict[str, Any] | None = None
) -> dict[str, Any]:
    """`problems` stop the model or spoil its answers. `notes` say what was not checked.

    `config` takes the place of its config.json.
    """
    try:
        folder = folder_of(model)
        content = config or files.read_json(folder / "config.json")
        foreign = _handed_over(content)
        kept = {k: v for k, v in content.items() if not foreign or k not in _FORMAT_KEYS}
        described = generations.parse(kept)
        problems, notes = headers.check(folder, None if foreign else described)
    except SetupError as error:
        return {"problems": [str(error)], "notes": []}
    problems += _tokenizer_problems(folder) if needs_tokenizer else []
    found: dict[str, Any] = {"problems": problems, "notes": notes}
    if foreign:
        notes.append(
            f"The checkpoint has {foreign}, so vLLM's own class serves it, "
            "and its tensors were not compared with the config."
        )
    else:
        found |= {"format": described.expert_format, "layers": described.num_layers}
        # vLLM takes many seconds to import, and damage should be told at once.
        if not problems or not any(folder.rglob("*.safetensors")):
            _ask_vllm(found, folder, content)
    return found


def _why_absent(model: str) -> str | None:
    from huggingface_hub import constants

    if locate.is_object_storage(model):
        return "only vLLM reads object storage"
    try:
        if locate.folder(model):
            return None
    except SetupError:
        return None  # `report` names it.
    cache = Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
    return None if any(cache.glob("snapshots/*/*.safetensors")) else "it is not downloaded yet"


def report_as_served(
    model: str, needs_tokenizer: bool, deployment: Deployment | None
) -> dict[str, Any]:
    """Of those files that a server would read from this machine. vLLM downloads the rest."""
    why, config = _why_absent(model), None
    if deployment is not None:
        args, config = deployment.flags.args, deployment.checkpoint
        needs_tokenizer &= not args.tokenizer
        why = "--load-format dummy reads no weights" if args.load_format == "dummy" else why
    if why:
        return {"problems": [], "notes": [f"Its files were not checked, as {why}."]}
    return report(model, needs_tokenizer, config)
