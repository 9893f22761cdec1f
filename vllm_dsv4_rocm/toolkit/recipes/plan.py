"""Turn a recipe, a model and the user's own settings into one checked command."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsv4_kernels import dims
from dsv4_kernels.gpus import GPUS_PER_NODE
from dsv4_kernels.released import FLASH
from vllm_dsv4_rocm import cpu, settings
from vllm_dsv4_rocm.checkpoint import locate, spec
from vllm_dsv4_rocm.deployment import deepep, rules
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.recipes import secrets
from vllm_dsv4_rocm.toolkit.recipes.book import Recipe
from vllm_dsv4_rocm.toolkit.recipes.flags import Flags

IMAGE = "vllm-dsv4-rocm"
_RPC_PORT = "13345"
_SITE_VARIABLES = ("VLLM_NIXL_", "UCX_", "NVSHMEM_", "ROCSHMEM_", "VLLM_DEEPEP_", settings.PREFIX)


@dataclass(frozen=True)
class Machine:
    architecture: str | None = None
    """None if there is no GPU to ask and none was named."""
    gpus: int = GPUS_PER_NODE
    compute_units: int | None = None
    memory_bytes: int | None = None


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


def largest_tp_size(groups: int, gpus: int) -> int:
    """The most GPUs that can share a model with this many `o_groups`."""
    return max(n for n in range(1, max(1, gpus) + 1) if groups % n == 0)


def _blanks(
    recipe: Recipe, model: str, groups: int, user: Flags, machine: Machine, concurrency: int | None
) -> dict[str, str | bool | None]:
    """What stands for each $name in the recipe."""
    concurrency = concurrency or recipe.concurrency
    others = user.number("pipeline-parallel-size", 1) * user.number("data-parallel-size", 1)
    per_node = max(1, machine.gpus // user.number("tensor-parallel-size", 1))
    local = user.number("data-parallel-size-local", per_node, least=0)
    several_nodes = user.number("data-parallel-size", per_node) > local
    later_node = user.on("headless") or user.number("data-parallel-start-rank", 0, least=0) > 0
    return {
        # Twice the clients, as in the published runs, so that none waits for a slot.
        "$sequences": str(2 * concurrency) if concurrency else None,
        "$revision": None if user.text("revision") else recipe.revisions.get(model),
        "$gpus": str(largest_tp_size(groups, machine.gpus // others)),
        "$dp_size": str(per_node),
        "$local_ranks": str(local) if several_nodes else None,
        "$rpc_port": _RPC_PORT if several_nodes else None,
        "$api_servers": str(max(local, 1)) if several_nodes and not later_node else None,
        "$headless": (several_nodes and later_node) or None,
    }


def _config(model: str, flags: Flags, uses_deepep: bool) -> dict[str, Any] | None:
    """Only DeepEP's sizes are worth a download."""
    if not uses_deepep and not locate.folder(model):
        return None
    return locate.config(model, flags.text("revision") or None)


def _deployment(described: spec.ModelSpec, flags: Flags, machine: Machine) -> deepep.Deployment:
    if machine.architecture is None:
        raise SetupError("DeepEP needs an AMD GPU, and PyTorch sees none. Name one with --arch.")
    return deepep.Deployment(
        spec=described,
        backend=flags.text("all2all-backend"),
        expert_parallel=flags.on("enable-expert-parallel"),
        dp_size=flags.number("data-parallel-size", 1),
        tp_size=flags.number("tensor-parallel-size", 1),
        max_num_batched_tokens=flags.number("max-num-batched-tokens", 256),
        architecture=machine.architecture,
        compute_units=machine.compute_units,
        memory_bytes=machine.memory_bytes,
        moe_backend=flags.text("moe-backend", "auto"),
    )


def _options(flags: Flags, foreign_format: str | None) -> rules.Options:
    return rules.Options(
        foreign_format=foreign_format,
        monokernel=flags.on("monokernel"),
        moe_backend=flags.text("moe-backend", "auto"),
        all2all_backend=flags.text("all2all-backend"),
        block_size=flags.number("block-size", dims.BLOCK_SIZE),
        kv_cache_dtype=flags.text("kv-cache-dtype", "auto"),
        dtype=flags.text("dtype", "auto"),
        enable_eplb=flags.on("enable-eplb"),
        enable_dbo=flags.on("enable-dbo") or flags.number("ubatch-size", 0, least=0) > 1,
        decode_context_parallel_size=flags.number("decode-context-parallel-size", 1),
        prefill_context_parallel_size=flags.number("prefill-context-parallel-size", 1),
        expert_placement_strategy=flags.text("expert-placement-strategy", "linear"),
    )


def plan(
    recipe: Recipe,
    model: str,
    user: Flags,
    environment: Mapping[str, str],
    machine: Machine,
    concurrency: int | None = None,
) -> Command:
    """The user's flags and variables win over the recipe's."""
    all2all_backend = user.text("all2all-backend", str(recipe.flags.get("all2all-backend")))
    uses_deepep = all2all_backend.startswith("deepep")
    config, described, foreign_format = _config(model, user, uses_deepep), None, None
    if config is not None and config.get("model_type") == "deepseek_v4" and not uses_deepep:
        foreign_format = spec.foreign_format(config)
    if config is not None and foreign_format is None:
        described = spec.parse(config)
    groups = FLASH.o_groups if described is None else described.o_groups
    blanks = _blanks(recipe, model, groups, user, machine, concurrency)
    filled = {name: blanks.get(str(value), value) for name, value in recipe.flags.items()}
    flags = user.over({name: value for name, value in filled.items() if value is not None})
    rules.decide(_options(flags, foreign_format))
    if described is not None:
        described.check_tensor_parallel(flags.number("tensor-parallel-size", 1))
    env = recipe.variables(machine.architecture)
    if recipe.on_cpu:
        env |= cpu.LOCAL_ENVIRONMENT
    deployment = _deployment(described, flags, machine) if described and uses_deepep else None
    if deployment is not None:
        env |= deepep.variables(deployment, environment)
    env = {name: environment.get(name, value) for name, value in env.items()}
    if recipe.on_cpu:
        env |= cpu.ENVIRONMENT  # Not a preference: the platform starts with no other values.
    if deployment is not None:
        deepep.check(deployment, {**environment, **env})
        if filled.get("data-parallel-rpc-port") and not flags.text("data-parallel-address"):
            raise SetupError(
                f"{deployment.ranks} ranks span several nodes. "
                "Give the first node's address with --data-parallel-address."
            )
    return Command(env, ["vllm", "serve", model, *flags.words])


def in_container(command: Command, recipe: Recipe, environment: Mapping[str, str]) -> Command:
    """The same command for the image that our Dockerfile builds."""
    model, *words = command.argv[2:]
    flags, hub = Flags(words), ".cache/huggingface"
    options = [] if recipe.on_cpu else ["--device=/dev/kfd", "--device=/dev/dri"]
    options += ["--security-opt", "seccomp=unconfined", "--group-add", "video", "--ipc=host"]
    if recipe.host_network or flags.text("data-parallel-address"):
        options += ["--network=host", "--device=/dev/infiniband", "--cap-add=IPC_LOCK"]
    elif flags.text("host"):
        options += ["--network=host"]  # The address is one of the host's own.
    else:
        options += ["-p", "{0}:{0}".format(flags.number("port", 8000))]
    options += ["-v", f"{Path.home() / hub}:/root/{hub}"]
    if folder := locate.folder(model):
        model = str(folder.resolve())
        # Docker reads this option as CSV.
        ends = (f'"{end}={model.replace(chr(34), 2 * chr(34))}"' for end in ("src", "dst"))
        options += ["--mount", ",".join(("type=bind", *ends, "readonly"))]
    site = {name: value for name, value in environment.items() if name.startswith(_SITE_VARIABLES)}
    for name, value in (site | command.env).items():
        options += ["-e", f"{name}={value}"]
    for name in secrets.VARIABLES:
        if name in environment:
            # Given only a name, Docker copies the value from its own environment.
            options += ["-e", name]
    return Command({}, ["docker", "run", *options, IMAGE, model, *words])
