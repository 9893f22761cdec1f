"""The matrix units: MFMA on CDNA and WMMA on RDNA. They ignore EXEC.

Lane l holds part of row l % size of each factor, and of column l % size of the result.
"""

import numpy as np

from amdsim import formats
from amdsim.errors import Fault, Unsupported
from amdsim.gpus import Gpu
from amdsim.memory import Array
from amdsim.operands import Reader, find_register, register, source
from amdsim.syntax import Line
from amdsim.waves import Step, Waves

_NAME = r"v_(?:mfma|wmma)(?:_scale)?_f32_(16|32)x\1x\d+_?(bf16|f16|fp8_fp8|f8f6f4)(?:_1k)?"
_FP8, _FP4 = 0, 4
"""The formats of a scaled product's factors, as its `cbsz` and `blgp` name them."""
_SCALE_GROUP = 32


def _result_rows(gpu: Gpu, size: int, registers: int) -> Array:
    """[registers, groups of `size` lanes]: the row of the result that each holds."""
    groups = gpu.lanes // size
    index, group = np.arange(registers)[:, None], np.arange(groups)
    if gpu.cdna:
        return index // 4 * 4 * groups + 4 * group + index % 4
    return 2 * index + group if gpu.architecture.startswith("gfx11") else index + 8 * group


def _widened(words: Array, kind: str, gpu: Gpu) -> Array:
    if kind == "bf16":
        x = (words.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    elif kind == "f16":
        x = words.view(np.float16).astype(np.float32)
    elif kind == "fp4":
        pairs = words.view(np.uint8)
        x = formats.FP4.take(np.stack((pairs & 15, pairs >> 4), -1)).reshape(*pairs.shape[:-1], -1)
    else:
        x = formats.native_fp8(gpu).values.take(words.view(np.uint8))
    if gpu.architecture == "gfx90a":  # Its matrix unit flushes subnormal inputs.
        return np.where(abs(x) < (2.0**-14 if kind == "f16" else 2.0**-126), 0, x)
    return x


def _factor(text: str, kind: str, size: int, gpu: Gpu) -> Reader:
    """A reader of float32 [waves, size, depth]."""
    _, first, count = register(text)
    doubled = gpu.architecture.startswith("gfx11")

    def read(w: Waves) -> Array:
        words = w.words(first, count)
        if doubled:
            if ((words[:, :16] != words[:, 16:]).any((1, 2))[:, None] & w.running).any():
                raise Fault("the halves of a WMMA operand differ")
            words = words[:, :16]
        waves = len(words)
        rows = words.reshape(waves, -1, size, count).swapaxes(1, 2).reshape(waves, size, -1)
        return _widened(np.ascontiguousarray(rows), kind, gpu)

    return read


def _scaled_factor(text: str, format: int, scale: str, byte: int, size: int, gpu: Gpu) -> Reader:
    """`_factor`, where each group of lanes brings the UE8M0 scale of 32 depths."""
    if format not in (_FP8, _FP4):
        raise Unsupported(f"the matrix format {format}")
    read_values = _factor(text, "fp4" if format == _FP4 else "fp8", size, gpu)
    read_scale, groups = source(scale), gpu.lanes // size

    def read(w: Waves) -> Array:
        values = read_values(w)
        if format == _FP8:  # A lane has 16 depths from each half of the row.
            values = values.reshape(len(values), size, groups, 2, -1).swapaxes(2, 3)
        codes = np.broadcast_to(read_scale(w), (len(values), gpu.lanes)) >> 8 * byte & 0xFF
        scales = np.where(codes == 0xFF, np.nan, 2.0 ** (codes - 127.0)).astype(np.float32)
        scales = scales.reshape(-1, groups, size, 1).swapaxes(1, 2)
        values = values.reshape(-1, size, groups, _SCALE_GROUP) * scales
        return values.reshape(len(values), size, -1)

    return read


def _addend(text: str) -> Reader:
    if found := find_register(text):
        return lambda w: w.files["vf"][found.span]
    return source(text, "f32")


def decode(line: Line) -> Step:
    found, gpu = line.match(_NAME), line.gpu
    size, kind = int(found[1]), found[2]
    is_scaled = "_scale_" in line.name
    out, left, right, addend, *scales = line.exactly(6 if is_scaled else 4)
    result = register(out)
    if result.length * gpu.lanes != size * size:  # It multiplies several blocks at once.
        raise line.unknown()
    if is_scaled:
        low, high = (line.numbers(name, (0, 0)) for name in ("op_sel", "op_sel_hi"))
        read_left, read_right = (
            _scaled_factor(text, line.number(format), scales[i], low[i] + 2 * high[i], size, gpu)
            for i, (text, format) in enumerate(((left, "cbsz"), (right, "blgp")))
        )
    else:
        read_left, read_right = _factor(left, kind, size, gpu), _factor(right, kind, size, gpu)
    rows, read_addend = _result_rows(gpu, size, result.length), _addend(addend)

    def step(w: Waves) -> None:
        product = read_left(w) @ read_right(w).swapaxes(1, 2)
        spread = product[:, rows].reshape(-1, result.length, gpu.lanes).swapaxes(0, 1)
        running = True if w.all_running else w.running
        np.add(spread, read_addend(w), out=w.files["vf"][result.span], where=running)

    return step
