"""The ways to lay a model over a machine's GPUs, each with its command and its budget."""

import math
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from dsv4_kernels import gpus
from vllm_dsv4_rocm.checkpoint.generations import parse
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.deployment import deepep, host_memory
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit import serving
from vllm_dsv4_rocm.toolkit.plan import engine
from vllm_dsv4_rocm.toolkit.plan.budget import Budget
from vllm_dsv4_rocm.toolkit.plan.load import Capacity, Load, capacity
from vllm_dsv4_rocm.toolkit.plan.remedies import splits
from vllm_dsv4_rocm.toolkit.recipes import checks, configs, deploy, secrets
from vllm_dsv4_rocm.toolkit.recipes.flags import Flags
from vllm_dsv4_rocm.toolkit.recipes.machine import Machine
from vllm_dsv4_rocm.toolkit.recipes.recipe import load_recipes

FIRST_NODE = "FIRST_NODE"
"""Stands for that node's address in a command."""

_PARALLEL_SETTINGS = (
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    *("enable_expert_parallel", "all2all_backend", "nnodes"),
)


def _name(recipe: str, dp_size: int, tp_size: int, pp_size: int) -> str:
    sizes = {"DP": dp_size, "TP": tp_size, "PP": pp_size}
    name = " ".join(f"{kind}{size}" for kind, size in sizes.items() if size > 1) or "TP1"
    return name if recipe == "tp" else f"{name}, {recipe}"


@dataclass(frozen=True)
class Layout:
    recipe: str
    words: list[str]
    """What follows `dsv4-rocm serve`."""
    deployment: deploy.Deployment
    budget: Budget
    serves: serving.Verdict

    @property
    def name(self) -> str:
        shape = self.budget.shape
        sizes = (shape.data_parallel_size, shape.tensor_parallel_size, shape.pipeline_parallel_size)
        return _name(self.recipe, *sizes)

    @property
    def fits(self) -> bool:
        return self.budget.fits(self.budget.shape)

    def capacity(self, length: int) -> Capacity:
        return capacity(self.budget, self.budget.shape, length)

    def command(self, *more: str) -> str:
        return shlex.join(["dsv4-rocm", "serve", *secrets.redacted(self.words), *more])


def budget(deployment: deploy.Deployment, machine: Machine) -> Budget:
    return Budget(engine.configured(deployment, machine), deployment, machine)


def _across_nodes(user: Flags, machine: Machine) -> list[str]:
    """The first node's flags, unless the user has placed the ranks."""
    nodes = user.args.nnodes if user.has("nnodes") else machine.nodes
    is_placed = user.has("data_parallel_address") or user.has("data_parallel_size_local")
    if nodes == 1 or is_placed:
        return []
    words = [] if user.has("nnodes") else ["--nnodes", str(nodes)]
    return words if user.has("master_addr") else [*words, "--master-addr", FIRST_NODE]


def one(
    model: str, words: list[str], machine: Machine, recipe: str, concurrency: int | None
) -> Layout:
    placement = _across_nodes(Flags([model, *words]), machine)
    user = Flags([model, *words, *placement])
    deployment = deploy.prepare(
        load_recipes()[recipe], model, user, os.environ, machine, concurrency
    )
    args = deployment.flags.args
    ranks = args.tensor_parallel_size * args.pipeline_parallel_size * args.data_parallel_size
    if "--nnodes" in placement and (nodes := math.ceil(ranks / machine.gpus)) < machine.nodes:
        # The flags leave whole nodes idle, and vLLM would spread the ranks over them all.
        return one(model, words, replace(machine, nodes=nodes), recipe, concurrency)
    # `serve` would otherwise spread the model over all the GPUs that it finds.
    sizes = {"tensor_parallel_size": args.tensor_parallel_size}
    sizes |= {"data_parallel_size": args.data_parallel_size} if args.data_parallel_size > 1 else {}
    unstated = [(name, size) for name, size in sizes.items() if not user.has(name)]
    stated = [
        word for name, size in unstated for word in (f"--{name.replace('_', '-')}", str(size))
    ]
    words = [*stated, *words, *placement]
    checks.hardware(deployment.flags, machine)
    if deployment.content is None:
        raise SetupError(deployment.unchecked or "Only vLLM's own class reads this checkpoint.")
    options = ["--recipe", recipe] * (recipe != "tp")
    options += ["--concurrency", str(concurrency)] * (concurrency is not None)
    config = engine.configured(deployment, machine)
    serves = serving.who_serves(deployment, machine.architecture, config)
    planned = Budget(config, deployment, machine)
    if machine.is_present and planned.host_cache_bytes:
        host_memory.check(config, planned.spec)
    return Layout(recipe, [model, *options, *words], deployment, planned, serves)


class _Candidate(NamedTuple):
    recipe: str
    dp_size: int
    tp_size: int
    pp_size: int = 1

    @property
    def words(self) -> list[str]:
        words = ["--tensor-parallel-size", str(self.tp_size)]
        if self.pp_size > 1:
            words += ["--pipeline-parallel-size", str(self.pp_size)]
        if self.dp_size > 1:
            words += ["--data-parallel-size", str(self.dp_size), "--enable-expert-parallel"]
        return words


def _candidates(
    spec: ModelSpec, machine: Machine, recipe: str | None, with_replicas: bool
) -> Iterator[_Candidate]:
    """In the order of preference. The widest tensor parallelism gives a user most of the GPUs.

    At one width, data parallelism has no idle stages, and a pipeline sends less between nodes.
    DeepEP comes last, since vLLM's image lacks it.
    """
    count, base = machine.gpus * machine.nodes, recipe or "tp"
    for tp_size, rest in splits(spec, machine, count):
        stages, replicas = _Candidate(base, 1, tp_size, rest), _Candidate(base, rest, tp_size)
        if rest == 1 or not with_replicas:
            yield stages
        else:
            yield from (replicas, stages) if machine.nodes == 1 else (stages, replicas)
    if recipe is None and count > 1 and gpus.find(str(machine.architecture)).has_deepep:
        yield from (_Candidate(name, count, 1) for name in ("deepep-ll", "deepep-ht"))


@dataclass(frozen=True)
class Comparison:
    load: Load
    layouts: list[Layout]
    """Those that would start, memory aside, in the order of preference."""
    refused: dict[str, str]
    """Why each of the others would not."""

    @property
    def best(self) -> Layout:
        """The first that holds the load, on its GPUs if any does. Else the one that holds most."""
        fitting = [layout for layout in self.layouts if layout.fits] or self.layouts
        wanted, length = self.load
        if wanted is None or length is None:
            return fitting[0]

        def served(layout: Layout) -> tuple[int, bool]:
            found = layout.capacity(length)
            return min(found.held, wanted), found.on_gpus >= wanted

        return max(fitting, key=served)

    @property
    def is_enough(self) -> bool:
        budget = self.best.budget
        return self.load.is_held(budget, budget.shape)


def compare(
    model: str, user: Flags, machine: Machine, recipe: str | None, load: Load
) -> Comparison:
    """A parallel flag leaves only one layout, and so does a recipe that has its own."""
    is_open = load_recipes()[recipe or "tp"].flags.get("tensor-parallel-size") == "$gpus"
    if not is_open or any(map(user.has, _PARALLEL_SETTINGS)):
        only = one(model, user.words, machine, recipe or "tp", load.concurrency)
        return Comparison(load, [only], {})
    content = configs.find(
        user.args.hf_config_path or model, user.args.revision, user.args.hf_token
    )
    spec, found, refused = parse(content | user.keys("hf_overrides")), [], {}
    wants_replicas = load.length is not None or user.args.enable_eplb
    for each in _candidates(spec, machine, recipe, wants_replicas):
        try:
            layout = one(model, [*each.words, *user.words], machine, each.recipe, load.concurrency)
            if machine.is_present:
                deepep.check_library(layout.deployment.flags.args.all2all_backend)
            found.append(layout)
        except SetupError as refusal:
            refused[_name(*each)] = str(refusal)
    if not found:  # What is left is the recipe's own layout, which may leave GPUs idle.
        found.append(one(model, user.words, machine, recipe or "tp", load.concurrency))
    return Comparison(load, found, refused)
