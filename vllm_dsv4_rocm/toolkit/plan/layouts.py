"""The ways to lay a model over a machine's GPUs, each with its command and its budget."""

import math
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dsv4_kernels import gpus
from vllm_dsv4_rocm.checkpoint.generations import parse
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.plan import engine
from vllm_dsv4_rocm.toolkit.plan.budget import Budget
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


@dataclass(frozen=True)
class Layout:
    recipe: str
    words: list[str]
    """What follows `dsv4-rocm serve`."""
    deployment: deploy.Deployment
    budget: Budget

    @property
    def name(self) -> str:
        shape = self.budget.shape
        sizes = {
            "DP": shape.data_parallel_size,
            "TP": shape.tensor_parallel_size,
            "PP": shape.pipeline_parallel_size,
        }
        name = " ".join(f"{kind}{size}" for kind, size in sizes.items() if size > 1) or "TP1"
        return name if self.recipe == "tp" else f"{name}, {self.recipe}"

    @property
    def fits(self) -> bool:
        return self.budget.fits(self.budget.shape)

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
    words = [*words, *placement]
    checks.hardware(deployment.flags, machine)
    if deployment.content is None:
        raise SetupError(deployment.unchecked or "Only vLLM's own class reads this checkpoint.")
    options = ["--recipe", recipe] * (recipe != "tp")
    options += ["--concurrency", str(concurrency)] * (concurrency is not None)
    return Layout(recipe, [model, *options, *words], deployment, budget(deployment, machine))


def _candidates(spec: ModelSpec, machine: Machine) -> Iterator[tuple[str, list[str]]]:
    """In the order of preference: tensor parallelism needs no DeepEP and has no idle stages."""
    count = machine.gpus * machine.nodes
    for tp_size, pp_size in splits(spec, machine, count):
        stages = ["--pipeline-parallel-size", str(pp_size)] * (pp_size > 1)
        yield "tp", ["--tensor-parallel-size", str(tp_size), *stages]
    if count > 1 and gpus.find(str(machine.architecture)).has_deepep:
        for recipe in ("deepep-ll", "deepep-ht"):
            yield recipe, ["--data-parallel-size", str(count)]


def compare(
    model: str, user: Flags, machine: Machine, recipe: str | None, concurrency: int | None
) -> list[Layout]:
    """The layouts that would start, memory aside. A recipe or a parallel flag leaves only one."""
    if recipe or any(map(user.has, _PARALLEL_SETTINGS)):
        return [one(model, user.words, machine, recipe or "tp", concurrency)]
    content = configs.find(
        user.args.hf_config_path or model, user.args.revision, user.args.hf_token
    )
    found, refusals = [], []
    for name, words in _candidates(parse(content | user.keys("hf_overrides")), machine):
        try:
            found.append(one(model, [*words, *user.words], machine, name, concurrency))
        except SetupError as refusal:
            refusals.append(refusal)
    if not found:
        raise (
            refusals[0]
            if refusals
            else SetupError("The model has too few layers for so many GPUs.")
        )
    return found


def best(layouts: list[Layout]) -> Layout:
    """The first that fits, or else the first."""
    return next((layout for layout in layouts if layout.fits), layouts[0])
