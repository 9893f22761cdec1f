"""One record for each model type. All that differs among them is reached through it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dsv4_kernels.dims import BLOCK_SIZE
from vllm_dsv4_rocm.checkpoint import shared_config
from vllm_dsv4_rocm.checkpoint.config_values import shown
from vllm_dsv4_rocm.checkpoint.schema import Schema
from vllm_dsv4_rocm.checkpoint.shared_config import Config
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.checkpoint.v4 import config as v4_config
from vllm_dsv4_rocm.checkpoint.v4 import samples as v4_samples
from vllm_dsv4_rocm.checkpoint.v4 import schema as v4_schema
from vllm_dsv4_rocm.checkpoint.v41 import config as v41_config
from vllm_dsv4_rocm.checkpoint.v41 import samples as v41_samples
from vllm_dsv4_rocm.checkpoint.v41 import schema as v41_schema
from vllm_dsv4_rocm.errors import SetupError


class Part(NamedTuple):
    """The target, or one kind of draft."""

    architecture: str
    """Its name in vLLM's registry, by which vLLM also picks a tokenizer and defaults."""
    model_class: str
    """As `module:Class`, so that it is imported only where it is built."""
    schema: Callable[[ModelSpec], Schema]


class Generation(NamedTuple):
    model_type: str
    """In config.json. vLLM's tokenizer mode and parsers have the same name."""
    title: str
    parts: Mapping[str, Part]
    """Under "target", and under each draft's method in --speculative-config."""
    block_size: int
    """vLLM's --block-size."""
    parse: Callable[[Config], ModelSpec]
    foreign_format: Callable[[Config], str | None]
    """What a checkpoint has that we do not read, if anything."""
    check_stated: Callable[[Config], object]
    """Refuses a file that leaves out what transformers would fill in wrongly."""
    with_draft: Callable[[ModelSpec, Config], ModelSpec]
    tiny_config: Callable[..., dict[str, Any]]
    releases: Mapping[str, Callable[..., dict[str, Any]]]
    """By a short name, what makes a config with that release's shapes."""
    hub_ids: Mapping[str, Callable[[], dict[str, Any]]]
    """The same for each published checkpoint, so that planning for it needs no network."""


GENERATIONS = {
    v4_config.MODEL_TYPE: Generation(
        model_type=v4_config.MODEL_TYPE,
        title="V4",
        parts={
            "target": Part(
                "DeepseekV4ForCausalLM",
                "vllm_dsv4_rocm.models.v4.target:DeepseekV4ForCausalLM",
                v4_schema.target,
            ),
            "mtp": Part(
                "DeepSeekV4MTPModel", "vllm_dsv4_rocm.models.v4.mtp:MtpDraft", v4_schema.mtp
            ),
            "dspark": Part(
                "DSparkDraftModel", "vllm_dsv4_rocm.models.v4.dspark:DSparkDraft", v4_schema.dspark
            ),
        },
        block_size=BLOCK_SIZE,
        parse=v4_config.parse,
        foreign_format=v4_config.foreign_format,
        check_stated=v4_config.check_stated,
        with_draft=shared_config.with_draft,
        tiny_config=v4_samples.tiny,
        releases=v4_samples.RELEASES,
        hub_ids=v4_samples.HUB_IDS,
    ),
    v41_config.MODEL_TYPE: Generation(
        model_type=v41_config.MODEL_TYPE,
        title="V4.1",
        parts={
            "target": Part(
                "DeepseekV41ForCausalLM",
                "vllm_dsv4_rocm.models.v41.target:DeepseekV41ForCausalLM",
                v41_schema.target,
            ),
            "dspark": Part(
                "DSparkV41DraftModel",
                "vllm_dsv4_rocm.models.v41.dspark:DSparkDraft",
                v41_schema.dspark,
            ),
        },
        block_size=v41_config.BLOCK_SIZE,
        parse=v41_config.parse,
        foreign_format=v41_config.foreign_format,
        check_stated=v41_config.check_stated,
        with_draft=v41_config.with_draft,
        tiny_config=v41_samples.tiny,
        releases=v41_samples.RELEASES,
        hub_ids=v41_samples.HUB_IDS,
    ),
}
DEFAULT = GENERATIONS[v4_config.MODEL_TYPE]
"""That of `tiny` and `demo`, and of a model whose config cannot be read."""
BY_TITLE = {each.title.lower(): each for each in GENERATIONS.values()}


def is_known(config: Config) -> bool:
    return any(config.get("model_type") == model_type for model_type in GENERATIONS)


def of(config: Config) -> Generation:
    if not is_known(config):
        kinds = " or ".join(map(repr, GENERATIONS))
        found = shown(config.get("model_type"))
        raise SetupError(f"The config's model_type is {found}. Name a {kinds} checkpoint.")
    return GENERATIONS[config["model_type"]]


def parse(config: Config) -> ModelSpec:
    return of(config).parse(config)


def foreign_format(config: Config) -> str | None:
    """Another model type is no format, and `parse` refuses it."""
    return of(config).foreign_format(config) if is_known(config) else None


def or_default(config: Config) -> Generation:
    """For what must go on before `parse` refuses another model type."""
    return of(config) if is_known(config) else DEFAULT


def model_classes() -> dict[str, str]:
    """By architecture."""
    parts = (part for generation in GENERATIONS.values() for part in generation.parts.values())
    return {part.architecture: part.model_class for part in parts}


def schema(spec: ModelSpec, part: str | None) -> Schema:
    """None stands for a draft that the checkpoint lacks."""
    return {} if part is None else GENERATIONS[spec.model_type].parts[part].schema(spec)
