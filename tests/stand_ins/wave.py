"""Run a one-wave AMD kernel's LLVM IR on the CPU, with a thread for each of its 64 lanes.

It checks the kernel's addresses and arithmetic. The hardware's part in it is played from the
ISA manual's description: lane exchanges and the FP8 conversion.
"""

import ctypes
import itertools
import re
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from llvmlite import binding

LANES = 64
_TYPES = {
    "i64": ctypes.c_int64,
    "i32": ctypes.c_int32,
    "float": ctypes.c_float,
    "i1": ctypes.c_bool,
}
# x86 would call a library for this.
_ROUND = """
define bfloat @round_to_bfloat(float %x) {
  %bits = bitcast float %x to i32
  %top = lshr i32 %bits, 16
  %odd = and i32 %top, 1
  %half = add i32 %odd, 32767
  %sum = add i32 %bits, %half
  %kept = lshr i32 %sum, 16
  %short = trunc i32 %kept to i16
  %result = bitcast i16 %short to bfloat
  ret bfloat %result
}
"""


# gfx950's exchange, for equal operands: each lane gets its own value and its partner's.
_SWAP = r"""
declare i32 @wave.partner\1(i32)
define { i32, i32 } @wave.permlane\1.swap(i32 %own, i32 %same, i1 %a, i1 %b) {
  %other = call i32 @wave.partner\1(i32 %own)
  %first = insertvalue { i32, i32 } poison, i32 %own, 0
  %both = insertvalue { i32, i32 } %first, i32 %other, 1
  ret { i32, i32 } %both
}
"""


def _as_double(literal):
    (value,) = struct.unpack(">f", bytes.fromhex(literal[1]))
    return "0x" + struct.pack(">d", value).hex()


def _for_host(ir):
    ir = re.sub(r"f0x(\w{8})", _as_double, ir)
    ir = re.sub(r"declare .*permlane(\d+)\.swap.*", _SWAP, ir)
    ir = re.sub(r"^(target |attributes |!).*", "", ir, flags=re.MULTILINE)
    ir = re.sub(r"amdgpu_kernel | addrspace\(1\)| #\d+| immarg|,? !\w+ !\d+|range\(.*?\)", "", ir)
    ir = re.sub(r"fptrunc (float %\w+) to bfloat", r"call bfloat @round_to_bfloat(\1)", ir)
    # One BF16 and one i16 are the same to memory, and x86 moves the second without converting.
    ir = re.sub(
        r"(%\w+) = fpext <8 x bfloat> (%\w+) to <8 x float>",
        r"%wide = zext <8 x i16> \2 to <8 x i32>\n%high = shl <8 x i32> %wide, splat (i32 16)\n"
        r"\1 = bitcast <8 x i32> %high to <8 x float>",
        ir,
    )
    ir = re.sub(
        r"%(\w+) = fpext bfloat (%\w+) to float",
        r"%wide\1 = zext i16 \2 to i32\n%high\1 = shl i32 %wide\1, 16\n"
        r"%\1 = bitcast i32 %high\1 to float",
        ir,
    )
    return re.sub(r"\bbfloat\b", "i16", ir + _ROUND).replace("llvm.amdgcn.", "wave.")


class Kernel:
    def __init__(self, ir, fp8):
        self._fp8, self._thread, self._block = fp8, threading.local(), (0, 0)
        self._barrier, self._values = threading.Barrier(LANES, timeout=60), [0] * LANES
        intrinsics = {
            "workgroup.id.x": lambda: self._block[0],
            "workgroup.id.y": lambda: self._block[1],
            "workitem.id.x": lambda: self._thread.lane,
            "mbcnt.lo": lambda _, count: count + min(self._thread.lane, 32),
            "mbcnt.hi": lambda _, count: count + max(self._thread.lane - 32, 0),
            "ds.bpermute": lambda address, value: self._exchange(value, address // 4 % LANES),
            "partner16": lambda value: self._exchange(value, self._thread.lane ^ 16),
            "partner32": lambda value: self._exchange(value, self._thread.lane ^ 32),
            "ds.swizzle": self._swizzle,
            "cvt.pk.fp8.f32": self._convert,
        }
        ir, self._callbacks = _for_host(ir), []
        for name, types in re.findall(r"declare .*@wave\.([\w.]+)\((.*)\)", ir):
            arguments = [_TYPES[kind] for kind in re.findall(r"\w+", types)]
            self._callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int32, *arguments)(intrinsics[name]))
            address = ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value
            binding.add_symbol(f"wave.{name}", address)
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_default_triple().create_target_machine()
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(ir), machine)
        self._engine.finalize_object()
        name, types = re.search(r"define void @(\w+)\((.*)\)", ir).groups()
        signature = ctypes.CFUNCTYPE(
            None, *(_TYPES[kind] for kind in re.findall(r"(\w+) %", types))
        )
        self._function = signature(self._engine.get_function_address(name))

    def _exchange(self, value, source):
        self._values[self._thread.lane] = value
        self._barrier.wait()
        value = self._values[source]
        self._barrier.wait()
        return value

    def _swizzle(self, value, pattern):
        """The bit mode: an and, an or and an exclusive or, within each half of the wave."""
        lane = self._thread.lane
        source = (lane & pattern & 31 | pattern >> 5 & 31) ^ pattern >> 10 & 31
        return self._exchange(value, lane & 32 | source)

    def _convert(self, first, second, old, upper):
        halves = list(struct.unpack("<hh", struct.pack("<i", old)))
        halves[upper] = torch.tensor([first, second]).to(self._fp8).view(torch.int16).item()
        return struct.unpack("<i", struct.pack("<hh", *halves))[0]

    def launch(self, grid, *args):
        def run(lane):
            self._thread.lane = lane
            self._barrier.wait()
            self._function(*args)

        with ThreadPoolExecutor(LANES) as pool:
            for self._block in itertools.product(*map(range, grid)):
                list(pool.map(run, range(LANES)))
