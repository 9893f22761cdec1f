"""The cards that can be planned for, and the machine that a command is for."""

import argparse
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from dsv4_kernels import gpus
from dsv4_kernels.gpus import GPUS_PER_NODE
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.errors import SetupError

GIB = 1 << 30
_DEFAULT_TOKENS = {160: 16384, 70: 8192, 0: 2048}
"""What vLLM batches, unless told otherwise, on a GPU of at least so many GiB."""


class Card(NamedTuple):
    """One GPU as ROCm lists it. An MI250 or MI250X has two dies, and each is a GPU."""

    title: str
    architecture: str
    memory_gib: int
    max_per_node: int = GPUS_PER_NODE
    shares_host_memory: bool = False
    compute_units: int | None = None
    """If they are not those of its architecture's row in `AMD_GPUS`."""


_USUAL_CARDS = {
    "mi250": Card("MI250", "gfx90a", 64),
    "mi250x": Card("MI250X", "gfx90a", 64),
    "mi300x": Card("MI300X", "gfx942", 192),
    "mi325x": Card("MI325X", "gfx942", 256),
    "mi355x": Card("MI355X", "gfx950", 288),
    "7900xtx": Card("RX 7900 XTX", "gfx1100", 24),
    "r9700": Card("R9700", "gfx1201", 32),
    # What the firmware can set aside of 128 GB.
    "strix-halo": Card("Strix Halo", "gfx1151", 96, max_per_node=1, shares_host_memory=True),
}
"""Those that an architecture's name alone stands for."""
CARDS = _USUAL_CARDS | {
    "mi210": Card("MI210", "gfx90a", 64),
    # The host's programs take their memory from the same 128 GiB.
    "mi300a": Card("MI300A", "gfx942", 128, 4, shares_host_memory=True, compute_units=228),
    "mi308x": Card("MI308X", "gfx942", 192, compute_units=80),
    "mi350x": Card("MI350X", "gfx950", 288),
    "w7800": Card("W7800", "gfx1100", 32),
    "w7900": Card("W7900", "gfx1100", 48),
    "9070xt": Card("RX 9070 XT", "gfx1201", 16),
}
CARD_HELP = f"{', '.join(sorted(CARDS))}, or ARCH:GIB as in gfx942:128"


@dataclass(frozen=True)
class Machine:
    architecture: str | None = None
    """None if there is no GPU to ask and none was named."""
    gpus: int = GPUS_PER_NODE
    """On each node."""
    compute_units: int | None = None
    memory_bytes: int | None = None
    title: str = "GPU"
    nodes: int = 1
    max_per_node: int = GPUS_PER_NODE
    shares_host_memory: bool = False
    is_present: bool = False
    """Whether this process runs on it."""


def spread(machine: Machine, count: int) -> Machine:
    """`count` of its GPUs, on as few nodes as hold them."""
    per_node = min(count, machine.max_per_node)
    if count % per_node:
        raise SetupError(
            f"{count} GPUs do not make equal nodes of {per_node}. Give --gpus a multiple of that."
        )
    return replace(machine, gpus=per_node, nodes=count // per_node)


def _card(name: str) -> Card | None:
    if not (match := re.fullmatch(r"(gfx[0-9a-f]{3,4}):([1-9][0-9]{0,3})", name)):
        return CARDS.get(name)
    return Card(f"{match[1]} of {match[2]} GiB", match[1], int(match[2]))


def card_name(text: str) -> str:
    """The argument type of --gpu."""
    if _card(text.lower()) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {CARD_HELP}")
    return text.lower()


def of_cards(name: str, count: int | None = None) -> Machine:
    """By default, one full node. `name` has passed `card_name`."""
    card = _card(name)
    assert card is not None, name
    node = Machine(
        card.architecture,
        compute_units=card.compute_units or gpus.find(card.architecture).compute_units,
        memory_bytes=card.memory_gib * GIB,
        title=card.title,
        max_per_node=card.max_per_node,
        shares_host_memory=card.shares_host_memory,
    )
    return spread(node, count or card.max_per_node)


def cards_of(architecture: str) -> list[str]:
    """The names of the usual ones, from the least memory up."""
    names = [name for name, card in _USUAL_CARDS.items() if card.architecture == architecture]
    return sorted(names, key=lambda name: CARDS[name].memory_gib)


def assumed(machine: Machine) -> Machine:
    """If only its architecture is known, a node of the card of that kind with the least memory."""
    cards = [] if machine.memory_bytes else cards_of(machine.architecture or "")
    return of_cards(cards[0]) if cards else machine


def default_batched_tokens(machine: Machine) -> int:
    memory = assumed(machine).memory_bytes or 0
    return next(tokens for gib, tokens in _DEFAULT_TOKENS.items() if memory >= gib * GIB)


def present() -> Machine | None:
    """The GPUs that PyTorch sees here."""
    import torch

    if settings.load().cpu or not torch.cuda.is_available():
        return None
    from dsv4_kernels.device import detect

    gpu, card = detect(torch.device("cuda", 0)), torch.cuda.get_device_properties(0)
    count, kin = torch.cuda.device_count(), [e for e in CARDS.values() if e.title in card.name]
    kin = kin or [CARDS[name] for name in cards_of(gpu.name)]
    return Machine(
        gpu.name,
        count,
        gpu.compute_units,
        card.total_memory,
        card.name,
        max_per_node=max(count, kin[0].max_per_node if kin else GPUS_PER_NODE),
        shares_host_memory=any(each.shares_host_memory for each in kin),
        is_present=True,
    )
