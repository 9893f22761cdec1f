"""The spec of a target together with its draft, which may come from another folder."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vllm_dsv4_rocm.checkpoint.generations import GENERATIONS, parse
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec, expert_format
from vllm_dsv4_rocm.errors import SetupError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# vLLM writes these into a draft's config. Other drafts have classes of their own.
_METHODS = {
    part.architecture: method
    for generation in GENERATIONS.values()
    for method, part in generation.parts.items()
    if method != "target"
}
_TITLES = {"mtp": "MTP", "dspark": "DSpark"}


def held_method(spec: ModelSpec) -> str | None:
    """That of the draft in the checkpoint. DSpark checkpoints still declare one MTP layer."""
    return "dspark" if spec.dspark_layers else "mtp" if spec.mtp_layers else None


def _require_method(method: str, held: str | None) -> None:
    if held != method:
        remedy = f'Use "method": "{held}"' if held else "Drop --speculative-config"
        raise SetupError(f"This checkpoint has no {_TITLES[method]} draft. {remedy}.")


def speculating(target: ModelSpec, method: str, draft_config: Mapping[str, Any]) -> ModelSpec:
    """The target with an "mtp" or "dspark" draft, which its config must describe."""
    spec = GENERATIONS[target.model_type].with_draft(target, draft_config)
    _require_method(method, held_method(spec))
    if (last := max(spec.dspark_layers, default=0)) >= spec.num_layers:
        raise SetupError(
            f"The draft reads layer {last} of a target with {spec.num_layers} layers. "
            "Name the draft that was trained for this model."
        )
    return spec


def _draft(config: "VllmConfig") -> tuple[str, Mapping[str, Any]] | None:
    """The method and the config of the engine's draft, if it is one of V4's own."""
    if draft := config.speculative_config and config.speculative_config.draft_model_config:
        for architecture in draft.hf_config.architectures or ():
            if architecture in _METHODS:
                return _METHODS[architecture], draft.hf_config.to_dict()
    return None


def check_format(target: ModelSpec, draft_config: Mapping[str, Any]) -> None:
    """For a draft from another checkpoint."""
    if (found := GENERATIONS[target.model_type].foreign_format(draft_config)) is None:
        if (kind := expert_format(draft_config)) == target.expert_format:
            return
        found = f"{kind.upper()} experts"
    raise SetupError(
        f"The draft has {found}, and its target {target.expert_format.upper()} experts. "
        "Name a draft in the target's format, or drop --speculative-config."
    )


def draft_model(config: "VllmConfig") -> str | None:
    """The folder or hub id of the engine's draft, if it is one of V4's own."""
    return config.speculative_config.draft_model_config.model if _draft(config) else None


def method(config: "VllmConfig") -> str | None:
    """That of the engine's draft, if it is one of ours."""
    return draft[0] if (draft := _draft(config)) else None


def check_method(config: "VllmConfig") -> None:
    """For the moment when vLLM builds its config: its speculator fails before any model exists."""
    draft = _draft(config)
    if draft and draft[0] == "dspark" and not draft[1].get("dspark_target_layer_ids"):
        _require_method("dspark", "mtp" if draft[1].get("num_nextn_predict_layers") else None)


def engine_spec(config: "VllmConfig") -> ModelSpec:
    """What an engine serves. The target asks too, so a wrong draft stops before any loading."""
    spec, draft = parse(config.model_config.hf_config.to_dict()), _draft(config)
    if draft is None:
        return spec
    if draft_model(config) != config.model_config.model:
        check_format(spec, draft[1])
    return speculating(spec, *draft)
