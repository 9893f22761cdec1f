"""Why PyTorch sees no GPU."""

import os
from pathlib import Path

from vllm_dsv4_rocm import settings

_MASKS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_PASS_DEVICES = "Give a container --device=/dev/kfd --device=/dev/dri."


def _driver_problem(devices: Path) -> str | None:
    kfd, cards = devices / "kfd", sorted(devices.glob("dri/renderD*"))
    if not kfd.exists():
        return f"There is no {kfd}. {_PASS_DEVICES} On a host, load the amdgpu driver."
    if not cards:
        return f"{devices / 'dri'} holds no GPU. {_PASS_DEVICES}"
    for needed in ([kfd], cards):
        if not any(os.access(path, os.R_OK | os.W_OK) for path in needed):
            group = needed[0].stat().st_gid
            return (
                f"This user may not open {needed[0]}. Join its group, "
                f"or give a container --group-add {group}."
            )
    return None


def cause(devices: Path = Path("/dev")) -> str:
    """With its remedy."""
    import torch

    if settings.load().cpu:
        return f"{settings.variable('cpu')}=1 hides them. Unset it."
    if torch.version.hip and (problem := _driver_problem(devices)):
        return problem
    if not torch.version.hip and (not torch.version.cuda or (devices / "kfd").exists()):
        return f"PyTorch {torch.__version__} is not built for ROCm. Use vLLM's ROCm image."
    if masks := [f"{name}={os.environ[name]!r}" for name in _MASKS if name in os.environ]:
        return f"{' with '.join(masks)} may hide them all."
    if torch.version.hip:
        return "The driver is there, and lists none that this ROCm supports. Run `rocminfo`."
    return f"PyTorch {torch.__version__} is built for CUDA, which finds none. Run `nvidia-smi`."
