"""Checkpoints in memory, and the state that a loaded model computes from."""

import functools
import json

import torch

from tests.harness import TWO_LAYERS
from vllm_dsv4_rocm.checkpoint import generations, random_weights, tiny

SPECULATION = {
    "target": None,
    "mtp": {"method": "mtp", "num_speculative_tokens": 1},
    "dspark": {"method": "dspark", "num_speculative_tokens": 5},
}


def config_of(role="target", kind="fp4", **changes):
    return tiny.config(kind, "mtp" if role == "target" else role, **TWO_LAYERS | changes)


def folder_with(folder, content):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(content))
    return folder


@functools.lru_cache(8)
def _generate(described, seed):
    return dict(sorted(random_weights.generate(described, seed).items()))


def tensors_of(content, seed=0):
    """In the order of a safetensors file. Replace a tensor, and never change one."""
    return dict(_generate(generations.parse(content), seed))


def held_tensors(model):
    """Parameters, buffers, and whatever else a layer or its method keeps."""
    held = dict([*model.named_parameters(), *model.named_buffers()])
    for path, module in model.named_modules():
        for owner in filter(None, (module, vars(module).get("quant_method"))):
            for name, value in vars(owner).items():
                if isinstance(value, torch.Tensor) and value.numel() and name != "final_states":
                    held[f"{path}.{name}"] = value
    return held


def state(model):
    return {
        name: tensor.detach().flatten().view(torch.uint8).numpy().tobytes()
        for name, tensor in held_tensors(model).items()
    }


def differences(first, second):
    return sorted(
        name for name in first.keys() | second.keys() if first.get(name) != second.get(name)
    )


def discard_parameters(model):
    """As after sleep at level 2. These bytes are NaN in every float type."""
    for parameter in model.parameters():
        parameter.data.view(torch.uint8).fill_(255)
