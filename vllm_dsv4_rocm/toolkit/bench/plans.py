"""The work that `bench` gives one rank of a deployment."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from dsv4_kernels.dims import cdiv
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.bench.deployments import DEPLOYMENTS

TIMED_STEPS, SETTLING_STEPS = 48, 6
AGREEMENT_REPLY = 64
REPEATS = 5

_CHUNK = 8192
# It holds 256 requests of 4,096 tokens, in our class and in vLLM's.
_CACHE_BYTES_A_LAYER, _CACHE_TOKENS = 600 << 20, 1 << 20
_SPARE_TOKENS = 64
"""For the steps that are in flight or profiled."""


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


def _text(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("text_config", config)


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
    replays: bool = False

    @property
    def layers(self) -> int:
        return _text(self.config)["num_hidden_layers"]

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
    is_agentic: bool, contexts: Sequence[int] | None, batches: Sequence[int] | None
) -> tuple[Requests, ...]:
    if is_agentic and not (contexts or batches):
        return _AGENTIC_DECODES
    usual = {batch: _USUAL for batch, _ in _AGENTIC_DECODES} if is_agentic else dict(_DECODES)
    decodes = {
        Requests(batch, context)
        for batch in batches or usual
        for context in contexts or [usual.get(batch, usual[1])]
    }
    return tuple(sorted(decodes, key=lambda requests: requests[::-1] if contexts else requests))


def _agentic(plan: Plan) -> Plan:
    """Cold prompts and further turns at each long context."""
    lengths = {length for _, length in plan.decodes}
    contexts = sorted(lengths - {_SHORT} or lengths)
    return dataclasses.replace(
        plan,
        prefills=tuple(Requests(1, context) for context in contexts),
        turns=tuple(Turn(context, new) for context in contexts for new in _TURN_TOKENS),
        max_model_len=_text(plan.config)["max_position_embeddings"],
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
    deployment = DEPLOYMENTS[name]
    decodes = _decodes(deployment.is_agentic, contexts, batches)
    drafted = drafted or _AGENTIC_DRAFTS * deployment.is_agentic
    config = deployment.config(layers or deployment.layers, "dspark" if drafted else None)
    if (rows := max(decodes).number * (1 + drafted)) > _CHUNK // 2:
        raise SetupError(f"A step of {rows} rows leaves prefills no room. Lower --batch.")
    tokens = max(_CACHE_TOKENS, *(number * length for number, length in decodes))
    depth = len(_text(config)["compress_ratios"])
    cache_bytes = depth * _CACHE_BYTES_A_LAYER * tokens // _CACHE_TOKENS
    plan = Plan(name, config, decodes, _PREFILLS, _MAX_MODEL_LEN, cache_bytes, drafted)
    plan = _agentic(plan) if deployment.is_agentic else plan
    needed = max(
        *(requests.length + plan.reply_tokens(requests) for requests in decodes),
        *(requests.length + 1 for requests in plan.prefills),
        *(turn.cached + (1 + REPEATS) * turn.new + 1 for turn in plan.turns),
    )
    if max_model_len is not None and max_model_len < needed:
        raise SetupError(f"{name} needs a --max-model-len of at least {needed}.")
    return dataclasses.replace(
        plan,
        max_model_len=max_model_len or max(needed, plan.max_model_len),
        replays=deployment.replays,
    )
