"""Seeded weights in the released format, scaled so that activations stay near 1."""

import math
import zlib
from collections.abc import Iterator

import torch

from vllm_dsv4_rocm.checkpoint import generations, schema
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec

_FP8_STD, _FP4_STD = 64.0, 2.93  # Of the stored codes.

# At ordinary sizes these parts barely move the output, and a test could not see them break.
_SINK, _C128_GAIN, _GATE_BIAS = 4.0, 2.5, 0.1
_UNSCALED = (".ape", "embed.weight")
_HUGE_ROWS, _PERIOD = 1 << 24, 1_000_003


def _scales(
    name: str, entries: schema.Schema, spec: ModelSpec, random: torch.Generator
) -> torch.Tensor:
    weight = entries[name.removesuffix("scale") + "weight"]
    packed = weight.dtypes == schema.FP4
    inputs = weight.shape[1] * (2 if packed else 1)
    middle = 127 + round(math.log2(inputs**-0.5 / (_FP4_STD if packed else _FP8_STD)))
    exponents = torch.empty(entries[name].shape, dtype=torch.uint8, device=random.device)
    scales = exponents.random_(middle - 1, middle + 1, generator=random).view(torch.float8_e8m0fnu)
    return scales.float() if spec.expert_format == "fp8" else scales


def _tensor(
    name: str, entries: schema.Schema, spec: ModelSpec, random: torch.Generator, plain: bool
) -> torch.Tensor:
    dtypes, shape = entries[name]
    if dtypes in (schema.FP8_SCALE, schema.FP4_SCALE):
        return _scales(name, entries, spec, random)
    if dtypes == schema.IDS:
        scores = torch.rand(shape[0], spec.n_routed_experts, generator=random, device=random.device)
        return scores.topk(shape[1]).indices
    if dtypes == schema.FP4:
        codes = torch.empty(shape, dtype=torch.int8, device=random.device)
        return codes.random_(-128, 128, generator=random)
    values = torch.randn(shape, generator=random, device=random.device)
    if dtypes == schema.FP8:
        return (values * _FP8_STD).clamp(-448, 448).to(torch.float8_e4m3fn)
    if "norm" in name or name.endswith("_scale"):
        bias = entries.get(name.removesuffix("norm.weight") + "ape")
        is_c128 = bias is not None and bias.shape[0] == 128
        values = (1 + values / 10) * (_C128_GAIN if is_c128 and not plain else 1)
    elif name.endswith("attn_sink"):
        values += 0 if plain else _SINK
    elif name.endswith(".gate.bias"):
        values *= 0 if plain else _GATE_BIAS
    elif len(shape) == 2 and not name.endswith(_UNSCALED):
        values *= shape[1] ** -0.5
    return values.bfloat16() if dtypes == schema.BF16 else values


def _huge_table(
    name: str, entries: schema.Schema, spec: ModelSpec, random: torch.Generator
) -> torch.Tensor:
    """A released Engram table, or its scales. Stored, one would take 98 GB in every rank.

    Here each row starts one byte after the last, in host memory, where a copy needs no buffer.
    """
    rows, width = entries[name].shape
    period = entries | {name: entries[name]._replace(shape=(_PERIOD, 1))}
    values = _tensor(name, period, spec, random, plain=True)
    repeated = values.view(torch.uint8).flatten().cpu().repeat((rows + width) // _PERIOD + 1)
    return repeated.as_strided((rows, width), (1, 1)).view(values.dtype)


def stream(
    spec: ModelSpec, seed: int, device: str | torch.device, plain: bool = False
) -> Iterator[tuple[str, torch.Tensor]]:
    """The target's tensors and its draft's. Each depends only on its name and the seed.

    `plain` enlarges no part for the tests' sake, and routes tokens evenly.
    """
    entries = generations.schema(spec, "target") | generations.schema(spec, spec.draft)
    random = torch.Generator(device)
    for name in entries:
        random.manual_seed(zlib.crc32(name.encode()) + seed)
        if ".engram.embed." in name and entries[name].shape[0] >= _HUGE_ROWS:
            yield name, _huge_table(name, entries, spec, random)
        else:
            yield name, _tensor(name, entries, spec, random, plain)


def generate(spec: ModelSpec, seed: int = 0, device: str = "cpu") -> dict[str, torch.Tensor]:
    """All of `stream`, as CPU tensors."""
    return {name: tensor.cpu() for name, tensor in stream(spec, seed, device)}
