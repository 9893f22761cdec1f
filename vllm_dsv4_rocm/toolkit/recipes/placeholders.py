"""What stands for each $name in a recipe: the sizes of the layout, and this node's part in it."""

import json
from typing import Any

from dsv4_kernels.released import FLASH
from vllm_dsv4_rocm.checkpoint import speculation
from vllm_dsv4_rocm.checkpoint.generations import Generation
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.recipes.flags import Flags
from vllm_dsv4_rocm.toolkit.recipes.machine import Machine, default_batched_tokens
from vllm_dsv4_rocm.toolkit.recipes.recipe import Recipe

_RPC_PORT = "13345"
_DRAFTS: dict[str, dict[str, Any]] = {
    # As InferenceX publishes it for agentic traffic.
    "dspark": {"num_speculative_tokens": 6, "draft_sample_method": "probabilistic"},
    # As in vLLM's own recipe for Flash.
    "mtp": {"num_speculative_tokens": 2},
}

Placeholders = dict[str, str | bool | None]


def largest_tp_size(groups: int, gpus: int) -> int:
    """The most GPUs that can share a model with this many `o_groups`."""
    return max(n for n in range(1, max(1, min(gpus, groups)) + 1) if groups % n == 0)


def uses_ray(args: Any) -> bool:
    """Ray finds its own GPUs, on any number of nodes."""
    return "ray" in (args.distributed_executor_backend, args.data_parallel_backend)


def _check_sizes(args: Any) -> None:
    least = dict.fromkeys(
        ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "nnodes"), 1
    ) | {"data_parallel_size_local": 0, "max_num_batched_tokens": 1}
    for name, bound in least.items():
        if (value := getattr(args, name)) is not None and not bound <= value < 1 << 31:
            flag = name.replace("_", "-")
            raise SetupError(f"--{flag} needs a whole number from {bound} up, not {value}.")


def _sequences(
    recipe: Recipe, user: Flags, machine: Machine, concurrency: int | None
) -> str | None:
    """Twice the clients, as in the published runs, so that none waits for a slot.

    vLLM refuses more sequences than one batch has tokens.
    """
    if not (concurrency := concurrency or recipe.concurrency):
        return None
    default = recipe.flags.get("max-num-batched-tokens", default_batched_tokens(machine))
    return str(min(2 * concurrency, user.args.max_num_batched_tokens or int(default)))


def _sizes(recipe: Recipe, user: Flags, groups: int, machine: Machine) -> tuple[int, int]:
    """Tensor and data parallel. The recipe says which of them takes the GPUs that are left."""
    args = user.args
    gpus, tp_size = machine.gpus * args.nnodes, args.tensor_parallel_size
    dp_size = args.data_parallel_size
    if recipe.flags.get("data-parallel-size") == "$dp_size" and not user.has("data_parallel_size"):
        dp_size = max(1, gpus // (tp_size * args.pipeline_parallel_size))
    if recipe.flags.get("tensor-parallel-size") == "$gpus" and not user.has("tensor_parallel_size"):
        sharing = args.data_parallel_size_local or dp_size
        if args.nnodes > 1:
            sharing = dp_size
        elif _balanced_outside(args):
            sharing = 1
        tp_size = largest_tp_size(groups, gpus // (args.pipeline_parallel_size * sharing))
    return tp_size, dp_size


def _balanced_outside(args: Any) -> bool:
    """Whether each data-parallel rank is a server of its own."""
    return args.data_parallel_external_lb or args.data_parallel_rank is not None


def _node(args: Any, tp_size: int, dp_size: int, machine: Machine) -> Placeholders:
    local = args.data_parallel_size_local
    if local is None:
        local = min(dp_size, max(1, machine.gpus // (tp_size * args.pipeline_parallel_size)))
    # With --nnodes or Ray, vLLM places the ranks itself.
    by_hand = dp_size > local and args.nnodes == 1 and not uses_ray(args)
    has_own_port = (
        args.data_parallel_hybrid_lb
        or args.data_parallel_multi_port_external_lb
        or _balanced_outside(args)
        or bool(args.api_server_count)
    )
    is_later = args.headless or args.node_rank > 0 or bool(args.data_parallel_start_rank)
    shares_a_port = by_hand and not has_own_port
    return {
        "$local_ranks": str(local) if by_hand and not _balanced_outside(args) else None,
        "$rpc_port": _RPC_PORT if by_hand else None,
        "$api_servers": str(max(local, 1)) if shares_a_port and not is_later else None,
        "$headless": (is_later and not has_own_port and (by_hand or args.nnodes > 1)) or None,
    }


def _draft(spec: ModelSpec | None, user: Flags) -> str | None:
    """The checkpoint's own, unless the user names another kind."""
    method = speculation.held_method(spec) if spec else None
    if method is None or user.value("spec_method") not in (None, method):
        return None
    return json.dumps({"method": method, **_DRAFTS[method]})


def fill(
    recipe: Recipe,
    model: str,
    generation: Generation,
    spec: ModelSpec | None,
    user: Flags,
    machine: Machine,
    concurrency: int | None,
) -> dict[str, str | bool]:
    """The recipe's flags, without those that have nothing to fill in."""
    _check_sizes(user.args)
    tp_size, dp_size = _sizes(recipe, user, (spec or FLASH).o_groups, machine)
    placeholders = _node(user.args, tp_size, dp_size, machine) | {
        "$sequences": _sequences(recipe, user, machine, concurrency),
        "$revision": None if user.args.revision else recipe.revisions.get(model),
        "$draft": _draft(spec, user),
        "$block_size": str(generation.block_size),
        "$model_type": generation.model_type,
        "$gpus": str(tp_size),
        "$dp_size": str(dp_size),
    }
    filled = {name: placeholders.get(str(value), value) for name, value in recipe.flags.items()}
    return {name: value for name, value in filled.items() if value is not None}
