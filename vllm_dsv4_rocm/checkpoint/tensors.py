"""A checkpoint's tensors in memory: their stored types, and the values that mean damage."""

import torch

from dsv4_kernels.dims import GEMM_BLOCK
from vllm_dsv4_rocm.checkpoint import schema
from vllm_dsv4_rocm.checkpoint.inventory import Described
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.errors import SetupError

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()} | {torch.float4_e2m1fn_x2: "U8"}
_SCALES = (schema.FP8_SCALE, schema.FP4_SCALE)
_NAN_BYTE = 255


def describe(name: str, tensor: torch.Tensor) -> Described:
    return name, _NAMES.get(tensor.dtype, str(tensor.dtype)), tensor.shape


def typed(tensor: torch.Tensor, entry: schema.Entry) -> torch.Tensor:
    """Scales that were stored as plain bytes are exponents, and FP4's become exponents."""
    if entry.dtypes in _SCALES and not tensor.is_floating_point():
        return tensor.view(torch.float8_e8m0fnu)
    return tensor.to(torch.float8_e8m0fnu) if entry.dtypes == schema.FP4_SCALE else tensor


def to_fp8(name: str, matrix: torch.Tensor, block: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and block scales of a matrix that was widened from them. No value changes."""
    blocks = matrix.float().unflatten(0, (-1, block)).unflatten(2, (-1, block))
    largest = blocks.abs().amax((1, 3), keepdim=True)
    fraction, exponent = torch.frexp(largest / torch.finfo(torch.float8_e4m3fn).max)
    # The least power of two that fits. It is no larger than the one that the block once had.
    scales = torch.ldexp(torch.ones_like(largest), exponent - (fraction == 0.5).int())
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    if not matrix.is_meta and not torch.equal(codes.float() * scales, blocks):
        raise SetupError(
            f"Tensor {name} is {describe(name, matrix)[1]}, with values that FP8 cannot hold, "
            "in a checkpoint whose other matrices are FP8. Quantise it as they are."
        )
    return codes.view(matrix.shape), scales[:, 0, :, 0]


def _are_powers_of_two(scales: torch.Tensor) -> bool:
    """Zero stands for the smallest."""
    mantissas = scales.float().frexp().mantissa
    return bool(((mantissas == 0.5) | (mantissas == 0)).all())


def _damage(tensor: torch.Tensor, entry: schema.Entry, spec: ModelSpec) -> str | None:
    if entry.dtypes == schema.IDS:
        ids, count = tensor.long(), spec.n_routed_experts
        if not 0 <= ids.min() <= ids.max() < count:
            return f"names experts outside the config's {count}"
    elif entry.dtypes in _SCALES and tensor.itemsize == 1:
        if tensor.view(torch.uint8).max() == _NAN_BYTE:
            return f"holds a scale byte of {_NAN_BYTE}, which means NaN"
    elif entry.dtypes in _SCALES:
        if not tensor.isfinite().all():
            return "holds a scale that is not finite"
        are_exponents = entry.dtypes == schema.FP4_SCALE or spec.scale_block < GEMM_BLOCK
        if are_exponents and not _are_powers_of_two(tensor):
            return "holds a scale that is no power of two"
    elif (entry.dtypes == schema.F32 or tensor.ndim == 1) and tensor.isnan().any():
        return "holds NaN"
    return None


def check_values(name: str, tensor: torch.Tensor, entry: schema.Entry, spec: ModelSpec) -> None:
    """Reads the scales, tables and vectors. A pass over the matrices would double the load."""
    # vLLM plans its updates on tensors that have no values.
    if tensor.is_meta:
        return
    if damage := _damage(tensor, entry, spec):
        raise SetupError(f"Tensor {name} {damage}. Download or export the checkpoint again.")
    if name.endswith(".ffn_norm.weight") and spec.expert_format != "bf16":
        # One channel of a normalised row can reach the root of their number.
        limit = torch.finfo(torch.float16).max / spec.hidden_size**0.5
        if tensor.abs().max() > limit:
            raise SetupError(
                f"Tensor {name} holds a weight over {limit:.0f}, which could overflow the FP16 in "
                "which our experts multiply. Serve this checkpoint with VLLM_DSV4_ROCM_ENABLE=0."
            )
