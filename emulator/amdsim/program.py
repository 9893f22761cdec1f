"""Read a kernel's assembly file: its code in basic blocks, and how it is to be started."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from amdsim import gpus
from amdsim.errors import Unsupported
from amdsim.instructions import decode
from amdsim.waves import AGPRS, Step

_ENDING = re.compile(
    r"s_(branch|cbranch_(scc[01]|vccn?z|execn?z)|endpgm|barrier|barrier_wait)",
)
_CODE = re.compile(r"^[ \t]*(?:(\.LBB\w+):|([a-z]\w+(?=\s)[^;\n]*))", re.MULTILINE)
_SLOT = re.compile(r"\.offset:\s+(\d+)\s+\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)")
_KEEPS_SUBNORMALS = 3


class Block(NamedTuple):
    """Instructions that a wave runs from the first to the last."""

    steps: list[tuple[Step, str]]
    """Each with its text."""
    lines: list[str]
    """Every instruction, with those that take no step."""
    ending: str = ""
    """The instruction that ends it. Without one, it runs on into the next block."""
    label: str = ""
    """Where a branch leads."""


class Slot(NamedTuple):
    """The place of one argument in the kernarg segment."""

    offset: int
    size: int
    kind: str


class Program(NamedTuple):
    gpu: gpus.Gpu
    blocks: list[Block]
    labels: dict[str, int]
    settings: dict[str, int]
    """The kernel descriptor: the `.amdhsa_` directives, without that prefix."""
    registers: int
    slots: list[Slot]

    def kernarg(self, arguments: Sequence[bytes], hidden: dict[str, int]) -> bytearray:
        """Lay out the arguments, and those that the runtime adds. Unnamed hidden ones are 0."""
        segment = bytearray(self.settings["kernarg_size"])
        explicit = []
        for offset, size, kind in self.slots:
            if kind.startswith("hidden_"):
                value = hidden.get(kind.removeprefix("hidden_"), 0)
                segment[offset : offset + size] = value.to_bytes(size, "little")
            else:
                explicit.append((offset, size))
        wanted, given = [size for _, size in explicit], [len(data) for data in arguments]
        if given != wanted:
            raise ValueError(f"the kernel takes arguments of {wanted} bytes, not {given}")
        for (offset, size), data in zip(explicit, arguments, strict=True):
            segment[offset : offset + size] = data
        return segment


def _blocks(code: str, gpu: gpus.Gpu) -> tuple[list[Block], dict[str, int]]:
    blocks: list[Block] = []
    labels: dict[str, int] = {}
    steps: list[tuple[Step, str]] = []
    lines: list[str] = []
    for label, text in _CODE.findall(code):
        text = text.rstrip()
        name, _, operand = text.partition(" ")
        if label:
            blocks.append(Block(steps, lines))
            labels[label], steps, lines = len(blocks), [], []
        elif _ENDING.fullmatch(name):
            blocks.append(Block(steps, [*lines, text], name, operand))
            steps, lines = [], []
        else:
            lines.append(text)
            if step := decode(text, gpu):
                steps.append((step, text))
    return blocks, labels


@functools.cache
def load(assembly: str) -> Program:
    """Decode every instruction of a file with one kernel, whether a launch reaches it or not."""
    target = re.search(r"\.amdgcn_target .*(gfx\w+)", assembly)
    if not target:
        raise ValueError("the assembly has no .amdgcn_target")
    gpu = gpus.find(target[1])
    code, _, description = assembly.partition(".amdhsa_kernel ")
    settings = {
        name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)\n", description)
    }
    for mode in ("float_denorm_mode_32", "float_denorm_mode_16_64"):
        if settings[mode] != _KEEPS_SUBNORMALS:
            raise Unsupported(f"a kernel that flushes subnormals: {mode} {settings[mode]}")
    agprs = re.search(r"\.agpr_count:\s+([1-9]\d*)", description)
    registers = AGPRS + int(agprs[1]) if agprs else settings["next_free_vgpr"]
    slots = [Slot(int(at), int(size), kind) for at, size, kind in _SLOT.findall(description)]
    return Program(gpu, *_blocks(code, gpu), settings, registers, slots)
