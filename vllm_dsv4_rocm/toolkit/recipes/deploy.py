"""Turn a recipe, a model and the user's own settings into one checked command."""

import itertools
import json
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_dsv4_rocm import cpu, settings
from vllm_dsv4_rocm.checkpoint import generations, locate, speculation
from vllm_dsv4_rocm.deployment import offloading, rules, transport
from vllm_dsv4_rocm.deployment.all2all import Setup
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.recipes import access, all2all, checks, configs, placeholders, secrets
from vllm_dsv4_rocm.toolkit.recipes.flags import Flags, check_files
from vllm_dsv4_rocm.toolkit.recipes.machine import Machine
from vllm_dsv4_rocm.toolkit.recipes.placeholders import largest_tp_size as largest_tp_size
from vllm_dsv4_rocm.toolkit.recipes.recipe import Recipe

IMAGE = "vllm-dsv4-rocm"
OWN_DRAFTS = ("mtp", "dspark")
_OTHER_CONFIGS = ("--hf-c", "--hf_c", "--hf-o", "--hf_o", "--config")
"""The starts of the flags that may replace a folder's config.json."""


@dataclass(frozen=True)
class Command:
    env: dict[str, str]
    argv: list[str]

    def as_json(self) -> str:
        return json.dumps({"env": self.env, "argv": self.argv}, indent=2)

    def as_shell(self) -> str:
        pairs = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " ".join([*pairs, shlex.join(self.argv)])

    def as_log(self) -> str:
        return Command(self.env, secrets.redacted(self.argv)).as_shell()


@dataclass(frozen=True)
class Deployment:
    """A recipe's deployment of one model."""

    model: str
    flags: Flags
    """The recipe's and the user's."""
    env: dict[str, str]
    content: dict[str, Any] | None
    """The model's config.json, if our model can read the checkpoint."""
    draft_content: dict[str, Any] | None
    """The same for a draft from another checkpoint."""
    unchecked: str | None
    """Why a config was not to be had."""
    checkpoint: dict[str, Any]
    """The model's config.json after --hf-overrides, in any format, or empty."""
    environment: dict[str, str] = field(repr=False)
    """All that the server would have: the user's variables, and `env`."""

    @property
    def words(self) -> list[str]:
        """What follows MODEL, but for the address of a server that stays local."""
        return [*self.flags.words, *access.guard(self.flags)]

    @property
    def command(self) -> Command:
        address = ["--host", access.LOOPBACK] * access.stays_local(self.flags)
        return Command(self.env, ["vllm", "serve", self.model, *self.words, *address])


def _has_config(word: str) -> bool:
    """`Path.exists` would raise on a long JSON value."""
    return os.path.exists(f"{word}/config.json")  # noqa: PTH110


def check_inputs(words: list[str]) -> None:
    """Refuse a bad file or path at once, since vLLM's parser takes seconds to import."""
    check_files(words)
    if not words:
        return
    if not words[0].startswith("-"):
        folders = [words[0]] if locate.folder(words[0]) else []
    else:  # Only vLLM knows for sure which word is MODEL. This one is no flag's only value.
        folders = [
            word
            for before, word in itertools.pairwise(words)
            if (before == "--model" or not before.startswith("-")) and _has_config(word)
        ]
    has_other_config = any(word.startswith(_OTHER_CONFIGS) for word in words)
    if len(folders) == 1 and not has_other_config:
        configs.describe(configs.find(folders[0]))


def read(words: list[str]) -> tuple[str, Flags]:
    """MODEL and the flags, from what would follow `vllm serve`."""
    user = Flags(words) if words else None
    if user is None or user.model is None:
        raise SetupError("Name a MODEL: a folder or a hub id.")
    return user.model, user


def _draft_content(flags: Flags) -> dict[str, Any] | None:
    """vLLM also takes the name of a method, such as ngram, for the draft's model."""
    name = flags.value("spec_model")
    if not isinstance(name, str) or not ("/" in name or Path(name).is_dir()):
        return None
    return configs.find(name, flags.keys("speculative_config").get("revision"), flags.args.hf_token)


def _variables(
    recipe: Recipe,
    machine: Machine,
    setup: Setup | None,
    environment: Mapping[str, str],
) -> dict[str, str]:
    env = recipe.variables(machine.architecture)
    if recipe.on_cpu:
        env |= cpu.LOCAL_ENVIRONMENT
    if setup is not None:
        env |= transport.variables(setup, environment)
    env = {name: environment.get(name, value) for name, value in env.items()}
    if recipe.on_cpu:
        env |= cpu.ENVIRONMENT  # Not a preference: the platform starts with no other values.
    if setup is not None:
        transport.check(setup, {**environment, **env})
    return env


def prepare(
    recipe: Recipe,
    model: str,
    user: Flags,
    environment: Mapping[str, str],
    machine: Machine,
    concurrency: int | None = None,
) -> Deployment:
    """The user's flags and variables win over the recipe's."""
    args, backend = user.args, recipe.flags.get("all2all-backend")
    backend = args.all2all_backend if user.has("all2all_backend") else backend
    uses_deepep = str(backend).startswith("deepep")
    content = draft_content = described = unchecked = None
    try:
        revision = args.revision or recipe.revisions.get(model)
        draft_content = _draft_content(user)
        content = configs.find(args.hf_config_path or model, revision, args.hf_token)
    except configs.Unavailable as error:
        if uses_deepep:
            raise SetupError(
                f"{error} DeepEP's sizes need the config: add --hf-config-path FOLDER."
            ) from None
        unchecked = str(error)
    overridden = (content or {}) | user.keys("hf_overrides")
    if content is not None:
        described = generations.parse(overridden) if uses_deepep else configs.describe(overridden)
    generation = generations.or_default(overridden)
    own = placeholders.fill(recipe, model, generation, described, user, machine, concurrency)
    flags = user.over(own, model)
    connector = flags.keys("kv_transfer_config").get("kv_connector")
    offloading.check_connector(args.kv_offloading_size, args.kv_offloading_backend, connector)
    if described is not None:
        described.check_tensor_parallel(flags.args.tensor_parallel_size)
    has_limits = transport.has_limits(str(backend))
    setup = all2all.setup(described, flags, machine) if described and has_limits else None
    env = _variables(recipe, machine, setup, environment)
    checkpoint, environment = overridden if content else {}, {**environment, **env}
    if settings.load().enable:
        rules.decide(checks.options(flags, checkpoint, machine.architecture, environment))
    drafting, method = draft_content or overridden, flags.value("spec_method")
    if described and method in OWN_DRAFTS and generations.is_known(drafting):
        if draft_content is not None and flags.value("spec_model") != model:
            speculation.check_format(described, draft_content)
        speculation.speculating(described, method, drafting)
    content = content if described else None
    return Deployment(model, flags, env, content, draft_content, unchecked, checkpoint, environment)
