"""An expert-parallel deployment as DeepEP and MoRI see it, and the limits that both have.

This module imports neither torch nor vLLM.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dsv4_kernels.gpus import GPUS_PER_NODE
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec


class Routing(NamedTuple):
    experts: int
    """Physical ones."""
    top_k: int


@dataclass(frozen=True, kw_only=True)
class Setup:
    spec: ModelSpec
    backend: str
    expert_parallel: bool
    dp_size: int
    tp_size: int
    max_num_batched_tokens: int
    architecture: str
    pp_size: int = 1
    compute_units: int | None = None
    memory_bytes: int | None = None
    moe_backend: str = "auto"
    redundant_experts: int | None = 0
    """EPLB's. None is vLLM's default for it: the fewest that make the ranks divide the experts."""
    draft: str | None = None
    """The method of speculative decoding."""
    ranks_on_this_node: int | None = None
    """Of those that share the experts. None if nobody can tell yet, as under Ray."""
    mori_ep_v2: bool | None = None
    """None until vLLM has chosen."""

    @property
    def ranks(self) -> int:
        return self.dp_size * self.tp_size

    @property
    def dispatches(self) -> bool:
        """Whether vLLM moves tokens through `backend` at all."""
        return self.expert_parallel and self.dp_size > 1

    @property
    def experts(self) -> int:
        """The physical ones, which are all that a transport knows."""
        logical, redundant = self.spec.n_routed_experts, self.redundant_experts
        return logical + (-logical % self.ranks if redundant is None else redundant)

    @property
    def most_experts(self) -> int:
        return max(routing.experts for routing in self.routings)

    @property
    def routings(self) -> list[Routing]:
        """The target's, and its draft's if that differs. A draft has no redundant experts."""
        spec = self.spec
        found = [Routing(self.experts, spec.num_experts_per_tok)]
        if self.draft in ("dspark", "mtp"):
            own = spec.of_dspark if self.draft == "dspark" else spec
            found.append(Routing(own.n_routed_experts, own.num_experts_per_tok))
        return list(dict.fromkeys(found))


def _uneven(setup: Setup) -> Iterator[str]:
    ranks, logical = setup.ranks, setup.spec.n_routed_experts
    if setup.redundant_experts and setup.experts % ranks:
        yield (
            f"{ranks} ranks cannot share {logical} experts and {setup.redundant_experts} redundant "
            f"ones evenly. Set num_redundant_experts to "
            f"{setup.redundant_experts + -setup.experts % ranks} in --eplb-config."
        )
    for routing, whose in zip(setup.routings, ("", "the draft's "), strict=False):
        if routing.experts % ranks:
            yield (
                f"{ranks} ranks cannot share {whose}{routing.experts} experts evenly. "
                "Choose a --data-parallel-size that divides them."
            )


def problems(setup: Setup, library: str) -> Iterator[str]:
    yield from _uneven(setup)
    ranks, here = setup.ranks, setup.ranks_on_this_node
    if here is None or here == min(ranks, GPUS_PER_NODE):
        return
    # Both open their peers' memory by IPC, which reaches no further than the node.
    remedy = (
        "Put them all on one node"
        if ranks <= GPUS_PER_NODE
        else f"Give each node {GPUS_PER_NODE} of them"
    )
    yield (
        f"{library} takes every {GPUS_PER_NODE} ranks for one node, and this node has {here} of "
        f"the {ranks} that share the experts. {remedy}, or use --all2all-backend "
        "allgather_reducescatter."
    )
