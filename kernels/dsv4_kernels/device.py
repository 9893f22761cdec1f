"""Which row of `gpus` describes a PyTorch device."""

import functools
from dataclasses import replace

import torch

from dsv4_kernels import gpus
from dsv4_kernels.gpus import Gpu


@functools.cache
def detect(device: torch.device) -> Gpu:
    if device.type == "cpu":
        return gpus.INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        name = properties.gcnArchName.partition(":")[0]
    else:
        name = f"sm_{properties.major}{properties.minor}"
    return replace(gpus.find(name), compute_units=properties.multi_processor_count)


def adapt(gpu: Gpu, device: torch.device) -> Gpu:
    """`gpu`, such that its code paths, tiles and FP8 formats run on another device.

    Only what the device cannot execute changes: its waves, and FP8 paths that it lacks.
    """
    actual = detect(device)
    if actual.interpreted:
        # The interpreter runs programs one by one, so work is not split to fill a GPU.
        return replace(gpu, compute_units=actual.compute_units)
    return replace(
        gpu,
        wave_size=actual.wave_size,
        amd_compiler=actual.amd_compiler,
        fp8_gemm=gpu.fp8_gemm and actual.fp8_gemm,
        fp8_dot=gpu.fp8_dot if gpu.fp8_dot == actual.fp8_dot else None,
        fp8_casts=gpu.fp8_casts and actual.fp8_casts,
    )
