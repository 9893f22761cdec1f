"""Turn a recipe, a model and the user's own settings into one checked command."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from vllm_dsv4_rocm import cpu, limits, settings
from vllm_dsv4_rocm.checkpoint import locate, spec
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.expert_parallel import preflight
from vllm_dsv4_rocm.recipes import secrets
from vllm_dsv4_rocm.recipes.book import Recipe
from vllm_dsv4_rocm.recipes.flags import Flags

IMAGE = "vllm-dsv4-rocm"
_FLASH_GROUPS = 8
_RPC_PORT = "13345"
_SITE_VARIABLES = ("VLLM_NIXL_", "UCX_", "NVSHMEM_", "ROCSHMEM_", "VLLM_DEEPEP_", settings.PREFIX)


@dataclass(frozen=True)
class Machine:
    architecture: str | None = None
    """None if there is no GPU to ask and none was named."""
    gpus: int = preflight.NODE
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


def tensor_ranks(groups: int, gpus: int) -> int:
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
        "$gpus": str(tensor_ranks(groups, machine.gpus // others)),
        "$data_ranks": str(per_node),
        "$local_ranks": str(local) if several_nodes else None,
        "$rpc_port": _RPC_PORT if several_nodes else None,
        "$api_servers": str(max(local, 1)) if several_nodes and not later_node else None,
        "$headless": (several_nodes and later_node) or None,
    }


def _described(model: str, flags: Flags, deepep: bool) -> spec.ModelSpec | None:
    """Only DeepEP's sizes are worth a download. A format that vLLM's class serves gives None."""
    if not deepep and not locate.folder(model):
        return None
    config = locate.config(model, flags.text("revision") or None)
    if not deepep and config.get("model_type") == "deepseek_v4" and spec.foreign_format(config):
        return None
    return spec.parse(config)


def _deployment(described: spec.ModelSpec, flags: Flags, machine: Machine) -> preflight.Deployment:
    if machine.architecture is None:
        raise SetupError("DeepEP needs an AMD GPU, and PyTorch sees none. Name one with --arch.")
    return preflight.Deployment(
        described, flags.text("all2all-backend"), flags.on("enable-expert-parallel"),
        flags.number("data-parallel-size", 1), flags.number("tensor-parallel-size", 1),
        flags.number("max-num-batched-tokens", 256),
        machine.architecture, machine.compute_units, machine.memory_bytes,
        flags.on("monokernel"), flags.text("moe-backend", "auto"),
    )  # fmt: skip


def _check_flags(flags: Flags) -> None:
    limits.check(
        limits.Options(
            block_size=flags.number("block-size", limits.BLOCK_SIZE),
            cache_dtype=flags.text("kv-cache-dtype", "auto"),
            dtype=flags.text("dtype", "auto"),
            eplb=flags.on("enable-eplb"),
            dual_batch=flags.on("enable-dbo") or flags.number("ubatch-size", 0, least=0) > 1,
        )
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
    deepep = user.text("all2all-backend", str(recipe.flags.get("all2all-backend"))).startswith(
        "deepep"
    )
    described = _described(model, user, deepep)
    groups = _FLASH_GROUPS if described is None else described.groups
    blanks = _blanks(recipe, model, groups, user, machine, concurrency)
    filled = {name: blanks.get(str(value), value) for name, value in recipe.flags.items()}
    flags = user.over({name: value for name, value in filled.items() if value is not None})
    if not flags.on("monokernel") and flags.text("kv-cache-dtype") != "fp8_e4m3":
        _check_flags(flags)
    if described is not None:
        described.check_tensor_parallel(flags.number("tensor-parallel-size", 1))
    env = recipe.variables(machine.architecture)
    if recipe.on_cpu:
        env |= cpu.LOCAL_ENVIRONMENT
    deployment = _deployment(described, flags, machine) if described and deepep else None
    if deployment is not None:
        env |= preflight.variables(deployment, environment)
    env = {name: environment.get(name, value) for name, value in env.items()}
    if recipe.on_cpu:
        env |= cpu.ENVIRONMENT  # Not a preference: the platform starts with no other values.
    if deployment is not None:
        preflight.check(deployment, {**environment, **env})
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
