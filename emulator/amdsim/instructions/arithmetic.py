"""Bind the operations in the table to their operands and modifiers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from amdsim.errors import Unsupported
from amdsim.instructions import dpp, floats, integers, scalars  # noqa: F401 (they fill the table)
from amdsim.instructions.table import OLD, OPERATIONS, SCC, Function, Operation
from amdsim.memory import Array
from amdsim.operands import HALVES, MASK, TYPES, Reader, Writer, destination, field, source
from amdsim.syntax import Line
from amdsim.waves import Step, Waves


def look_up(line: Line, name: str) -> Operation:
    if name in ("v_bitop3_b16", "v_bitop3_b32"):
        kind, table = name[-3:], line.number("bitop3")
        return Operation([kind], [kind] * 3, functools.partial(integers.truth_table, table))
    if name not in OPERATIONS:
        raise line.unknown()
    return OPERATIONS[name]


def _writers(
    line: Line, operation: Operation, operands: list[str], halves: Sequence[int]
) -> list[Writer]:
    part, unused = field(line.word("dst_sel", "DWORD")), line.word("dst_unused", "UNUSED_PAD")
    if unused not in ("UNUSED_PAD", "UNUSED_PRESERVE"):
        raise Unsupported(f"the modifier dst_unused:{unused}")
    keep = unused == "UNUSED_PRESERVE"
    # A 16-bit result leaves the other half alone, but for CDNA's older instructions.
    narrow = operation.results[0].endswith("16") and line.name.startswith("v_")
    if narrow and (not line.gpu.cdna or len(operation.sources) == 3):
        part, keep = HALVES[halves[-1]], True
    return [
        Waves.put_scc if kind == SCC else destination(operands.pop(0), kind, part, keep)
        for kind in operation.results
    ]


def _readers(
    line: Line, operation: Operation, operands: list[str], halves: Sequence[int]
) -> list[Reader]:
    readers: list[Reader] = []
    for i, kind in enumerate(operation.sources):
        if kind == SCC:
            readers.append(lambda w: w.scc)
        elif kind.startswith(OLD):
            readers.append(source(line.operands[0], kind.removeprefix(OLD)))
        else:
            part = HALVES[1] if halves[i] else field(line.word(f"src{i}_sel", "DWORD"))
            readers.append(source(operands.pop(0), kind, part))
    return readers


def _clamped(operation: Operation) -> Function:
    dtype = TYPES[operation.results[0]]
    low, high = (0, 1) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)

    def clamped(*sources: Array) -> Array:
        exact = operation.function(*(x.astype(np.float64) for x in sources))
        return np.nan_to_num(exact).clip(low, high)

    return clamped


def _applied(function: Function, readers: list[Reader]) -> Callable[[Waves], Any]:
    """Most steps come through here, and a list of sources would cost as much as a small sum."""
    match readers:
        case [a]:
            return lambda w: function(a(w))
        case [a, b]:
            return lambda w: function(a(w), b(w))
        case _:
            a, b, c = readers
            return lambda w: function(a(w), b(w), c(w))


def _bind(line: Line) -> tuple[Callable[[Waves], Any], list[Writer]]:
    """An instruction in two stages: compute its results, and write each."""
    name = line.name
    if name.startswith("v_cmpx") and not line.gpu.cdna:
        name = name.replace("cmpx", "cmp")
        line.operands.insert(0, "exec_lo")
    operation = look_up(line, name)
    kinds = operation.results + operation.sources
    operands = line.exactly(sum(kind != SCC and not kind.startswith(OLD) for kind in kinds))
    halves = line.numbers("op_sel", (0, 0, 0, 0))
    writers = _writers(line, operation, operands, halves)
    readers = _readers(line, operation, operands, halves)
    function = _clamped(operation) if line.flag("clamp") else operation.function
    if "row_mask" in line.modifiers:
        kind = operation.results[0]
        old = None if kind == MASK else source(line.operands[0], kind)
        readers[0], writers[0] = dpp.wrap(line, readers[0], writers[0], old)
    return _applied(function, readers), writers


def decode(line: Line) -> Step:
    compute, writers = _bind(line)
    write, write_flag = writers[0], writers[-1]
    if len(writers) == 1:
        return lambda w: write(w, compute(w))

    def step(w: Waves) -> None:
        result, flag = compute(w)
        write(w, result)
        write_flag(w, flag)

    return step


def decode_dual(first: Line, second: Line) -> Step:
    """RDNA's pair of instructions, both of which read before either writes."""
    for line in (first, second):
        if "cndmask" in line.name:
            line.operands.append("vcc_lo")
    compute, (write,) = _bind(first)
    run_second = decode(second)

    def step(w: Waves) -> None:
        held = compute(w).copy()
        run_second(w)
        write(w, held)

    return step


def decode_save_exec(line: Line) -> Step:
    name, kind = line.match(r"s_(\w+)_saveexec_(b32|b64)").groups()
    function, (saved, given) = look_up(line, f"s_{name}_{kind}").function, line.exactly(2)
    read, read_exec = source(given, kind), source("exec", kind)
    write, write_exec = destination(saved, kind), destination("exec", kind)

    def step(w: Waves) -> None:
        before = read_exec(w).copy()
        after, nonzero = function(read(w), before)
        write(w, before)
        write_exec(w, after)
        w.put_scc(nonzero)

    return step
