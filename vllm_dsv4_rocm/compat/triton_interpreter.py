"""Make Triton's interpreter exact on the narrow types that these kernels use.

Triton 3.8 truncates float32 to BF16, misrounds FP8, and takes BF16 bit patterns for integers in
`tl.dot`, arithmetic and comparisons. vLLM's own kernels compare BF16 logits. This module replaces
those steps through private names. Remove them when `tests/ops/test_number_formats.py` and
`tests/test_interpreter.py` pass without them.
"""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_TYPES = {
    tl.float32.name: torch.float32,
    tl.float16.name: torch.float16,
    tl.bfloat16.name: torch.bfloat16,
    tl.float8e4nv.name: torch.float8_e4m3fn,
    tl.float8e4b8.name: torch.float8_e4m3fnuz,
}


def _cast(handle: Any, dtype: Any) -> Any:
    raw = np.array(handle.data, order="C").reshape(-1).view(np.uint8)
    values = torch.from_numpy(raw).view(_TYPES[handle.dtype.scalar.name]).float()
    cast = values.to(_TYPES[dtype.name]).view(torch.uint8).numpy()
    data = cast.view(interpreter._get_np_dtype(dtype)).reshape(np.shape(handle.data))
    return interpreter.TensorHandle(data, dtype)


def _patch_once_a_launch() -> None:
    """Triton patches its language again on every device-function call, half of a run's time.

    Remove when it no longer does.
    """
    patch_lang, modules = interpreter._patch_lang, set[str]()

    def once(function: Any) -> Any:
        if function.__module__ in modules:
            return None
        scope = patch_lang(function)
        restore = scope.restore

        def end_of_launch() -> None:
            modules.clear()
            restore()

        scope.restore = end_of_launch
        modules.add(function.__module__)
        return scope

    interpreter._patch_lang = once


def _skip_unused_overflow_checks() -> None:
    """Each integer sum is repeated in 64 bits, for an assertion that only `debug` makes.

    That is a third of a run's time. Remove when Triton ties the two options together.
    """
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _in_float32(operation: Any) -> Any:
    """An elementwise method of the builder, whose last argument is a NumPy function."""

    def widened(self: Any, first: Any, *rest: Any) -> Any:
        if first.dtype.scalar.name != tl.bfloat16.name:
            return operation(self, first, *rest)
        *others, function = rest
        values = function(*(_cast(each, tl.float32).data for each in (first, *others)))
        if values.dtype == np.bool_:
            return interpreter.TensorHandle(values, tl.int1)
        return _cast(interpreter.TensorHandle(values, tl.float32), tl.bfloat16)

    return widened


@functools.cache
def supply_mm_out_dtype() -> torch.library.Library:
    """Give the CPU `torch.mm(out_dtype=)`, which PyTorch has only for GPUs.

    The kernel is registered for as long as the result lives, and the cache keeps that.
    Remove when PyTorch has it on the CPU.
    """

    def mm(left: torch.Tensor, right: torch.Tensor, out_dtype: torch.dtype) -> torch.Tensor:
        # A GPU refuses anything else.
        if left.dtype != right.dtype or out_dtype not in (left.dtype, torch.float32):
            raise RuntimeError(f"mm cannot make {out_dtype} of {left.dtype} and {right.dtype}")
        return (left.float() @ right.float()).to(out_dtype)

    library = torch.library.Library("aten", "IMPL")
    library.impl("mm.dtype", mm, "CPU")
    return library


@functools.cache
def patch() -> None:
    supply_mm_out_dtype()
    _patch_once_a_launch()
    _skip_unused_overflow_checks()
    builder = interpreter.InterpreterBuilder
    dot = builder.create_dot

    def exactly(original: Any) -> Any:
        def convert(self: Any, handle: Any, wanted: Any, *mode: Any) -> Any:
            known = handle.dtype.scalar.name in _TYPES and wanted.scalar.name in _TYPES
            if known and interpreter._ir.ROUNDING_MODE.RTZ not in mode:
                return _cast(handle, wanted.scalar)
            return original(self, handle, wanted, *mode)

        return convert

    def wide_dot(self: Any, left: Any, right: Any, *rest: Any) -> Any:
        if left.dtype.scalar.name in _TYPES:
            left, right = _cast(left, tl.float32), _cast(right, tl.float32)
        return dot(self, left, right, *rest)

    builder.cast_impl = exactly(builder.cast_impl)
    builder.create_fp_to_fp = exactly(builder.create_fp_to_fp)
    builder.create_dot = wide_dot
    builder.binary_op = _in_float32(builder.binary_op)
    builder.unary_op = _in_float32(builder.unary_op)
