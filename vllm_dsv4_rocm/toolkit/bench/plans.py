"""The deployments of which `bench` times one rank, and the work that it gives that rank."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from dsv4_kernels.dims import cdiv
from dsv4_kernels.released import MODELS
from vllm_dsv4_rocm.errors import SetupError

TIMED_STEPS, SETTLING_STEPS = 48, 6
AGREEMENT_REPLY = 64
REPEATS = 5

_CHUNK = 8192
# It holds 256 requests of 4,096 tokens, in our class and in vLLM's.
_CACHE_BYTES_A_LAYER, _CACHE_TOKENS = 600 << 20, 1 << 20
_SPARE_TOKENS = 64
"""For the steps that are in flight or profiled."""


class Layout(NamedTuple):
    model: str
    tensor_parallel: int
    expert_parallel: int
    layers: int
    """How many are timed by default."""

    def config(self, layers: int, draft: str | None) -> dict[str, Any]:
        """A model whose matrices have the sizes of one rank's."""
        from vllm_dsv4_rocm.checkpoint import released

        shapes = MODELS[self.model]._asdict()
        sharded = ("num_attention_heads", "o_groups", "moe_intermediate_size", "vocab_size")
        sizes = {key: shapes[key] // self.tensor_parallel for key in sharded}
        sizes["n_routed_experts"] = shapes["n_routed_experts"] // self.expert_parallel
        return released.config(self.model, layers, draft, **sizes)


DEPLOYMENTS = {
    "pro-tp8": Layout("pro", 8, 1, layers=12),
    "agentic": Layout("pro", 8, 1, layers=8),
    "pro-ep8": Layout("pro", 1, 8, layers=8),
    "flash-tp4": Layout("flash", 4, 1, layers=12),
    "flash-tp8": Layout("flash", 8, 1, layers=12),
    "flash-ep8": Layout("flash", 1, 8, layers=8),
}
DEFAULT = "flash-ep8"
"""The one that `bench` times when none is named."""


class Requests(NamedTuple):
    number: int
    length: int
    """The tokens in each prompt."""


class Turn(NamedTuple):
    """One more prompt of a conversation."""

    cached: int
    new: int


_SHORT, _USUAL, _LONG = 1 << 13, 1 << 17, 1 << 19
_AGENTIC_DECODES = (
    *(Requests(batch, context) for context in (_SHORT, _USUAL) for batch in (1, 4, 16)),
    Requests(1, _LONG),
)
_AGENTIC_DRAFTS, _TURN_TOKENS = 6, (256, 2048)
_DECODES = (Requests(1, 8192), Requests(8, 8192), Requests(64, 8192), Requests(256, 4096))
_PREFILLS = (Requests(4, 8192), Requests(1, 1024), Requests(1, 200), Requests(32, 200))
_MAX_MODEL_LEN = 16384


@dataclasses.dataclass(frozen=True)
class Plan:
    """One model, and everything that is timed on it."""

    name: str
    config: dict[str, Any]
    decodes: tuple[Requests, ...]
    prefills: tuple[Requests, ...]
    max_model_len: int
    cache_bytes: int
    drafted: int = 0
    """Tokens that a DSpark draft proposes in each step. Random weights get none accepted."""
    chunk: int = _CHUNK
    """vLLM's --max-num-batched-tokens."""
    turns: tuple[Turn, ...] = ()
    """With any, the engine caches prefixes and captures the graphs of its own choice."""

    @property
    def layers(self) -> int:
        return self.config["num_hidden_layers"]

    @property
    def compares_steps(self) -> bool:
        """Whole steps on so few layers wait for vLLM's scheduler, but only they hold the draft."""
        return self.drafted > 0

    def reply_tokens(self, requests: Requests) -> int:
        """Enough that the first request still decodes when the last has been timed."""
        room = self.chunk - requests.number * (1 + self.drafted)
        waiting = cdiv((requests.number - 1) * requests.length, room)
        return waiting + SETTLING_STEPS + TIMED_STEPS + _SPARE_TOKENS


def _decodes(
    name: str, contexts: Sequence[int] | None, batches: Sequence[int] | None
) -> tuple[Requests, ...]:
    if name == "agentic" and not (contexts or batches):
        return _AGENTIC_DECODES
    usual = (
        {batch: _USUAL for batch, _ in _AGENTIC_DECODES} if name == "agentic" else dict(_DECODES)
    )
    decodes = {
        Requests(batch, context)
        for batch in batches or usual
        for context in contexts or [usual.get(batch, usual[1])]
    }
    return tuple(sorted(decodes, key=lambda requests: requests[::-1] if contexts else requests))


def _agentic(plan: Plan) -> Plan:
    """Cold prompts and further turns at each long context, with the whole model's share of C4."""
    ratios = [(128, 4)[index % 2] for index in range(plan.layers)]
    ratios += plan.config["compress_ratios"][plan.layers :]
    lengths = {length for _, length in plan.decodes}
    contexts = sorted(lengths - {_SHORT} or lengths)
    return dataclasses.replace(
        plan,
        config=plan.config | {"compress_ratios": ratios},
        prefills=tuple(Requests(1, context) for context in contexts),
        turns=tuple(Turn(context, new) for context in contexts for new in _TURN_TOKENS),
        max_model_len=plan.config["max_position_embeddings"],
    )


def make(
    name: str,
    layers: int | None = None,
    contexts: Sequence[int] | None = None,
    batches: Sequence[int] | None = None,
    max_model_len: int | None = None,
    drafted: int = 0,
) -> Plan:
    """The plan of a deployment. None leaves a choice to its default."""
    deployment, decodes = DEPLOYMENTS[name], _decodes(name, contexts, batches)
    drafted = drafted or _AGENTIC_DRAFTS * (name == "agentic")
    config = deployment.config(layers or deployment.layers, "dspark" if drafted else None)
    if (rows := max(decodes).number * (1 + drafted)) > _CHUNK // 2:
        raise SetupError(f"A step of {rows} rows leaves prefills no room. Lower --batch.")
    tokens = max(_CACHE_TOKENS, *(number * length for number, length in decodes))
    cache_bytes = len(config["compress_ratios"]) * _CACHE_BYTES_A_LAYER * tokens // _CACHE_TOKENS
    plan = Plan(name, config, decodes, _PREFILLS, _MAX_MODEL_LEN, cache_bytes, drafted)
    plan = _agentic(plan) if name == "agentic" else plan
    needed = max(
        *(requests.length + plan.reply_tokens(requests) for requests in decodes),
        *(requests.length + 1 for requests in plan.prefills),
        *(turn.cached + (1 + REPEATS) * turn.new + 1 for turn in plan.turns),
    )
    if max_model_len is not None and max_model_len < needed:
        raise SetupError(f"{name} needs a --max-model-len of at least {needed}.")
    return dataclasses.replace(plan, max_model_len=max_model_len or max(needed, plan.max_model_len))
