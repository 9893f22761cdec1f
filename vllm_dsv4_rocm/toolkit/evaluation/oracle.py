"""transformers' DeepSeek-V4 in float32, as an independent judge of a small checkpoint.

It reads a dequantised twin, and quantises neither its cache nor its indexer.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from dsv4_kernels.weights import Weight
from vllm_dsv4_rocm.checkpoint.files import read_json

MEAN_ERROR = 0.025
"""The most that the tiny model's log-probabilities may differ on average. Their spread is 1,
and BF16 activations with FP8 caches give about 0.01."""


def plain_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """A one-file checkpoint's tensors with every matrix dequantised, and no scales."""
    stored = load_file(folder / "model.safetensors")
    tensors = {}
    for name, tensor in stored.items():
        scales = stored.get(name.removesuffix("weight") + "scale")
        if name.endswith(".weight") and scales is not None:
            if tensor.dtype == torch.int8:
                weight = Weight("fp4", tensor.view(torch.uint8), scales.view(torch.uint8))
            else:
                weight = Weight("fp8", tensor.view(torch.uint8), scales.float())
            tensors[name] = weight.dequantize()
        elif not name.endswith(".scale"):
            tensors[name] = tensor.float() if tensor.is_floating_point() else tensor
    return tensors


class Oracle:
    def __init__(self, folder: Path) -> None:
        config = read_json(folder / "config.json")
        config.pop("quantization_config", None)
        tensors = {
            name: tensor
            for name, tensor in plain_tensors(folder).items()
            if not name.startswith("mtp.")
        }
        with tempfile.TemporaryDirectory() as twin:
            Path(twin, "config.json").write_text(json.dumps(config))
            save_file(tensors, Path(twin, "model.safetensors"))
            self.model, report = transformers.DeepseekV4ForCausalLM.from_pretrained(
                twin, dtype=torch.float32, output_loading_info=True
            )
        if any(report.values()):
            raise RuntimeError(f"transformers did not load the whole checkpoint: {report}")

    @torch.inference_mode()
    def logprobs(self, tokens: list[int]) -> torch.Tensor:
        """The log-probability of each token after the first, given those before it."""
        ids = torch.tensor(tokens)
        logits = self.model(ids[None], use_cache=False).logits[0, :-1]
        return logits.log_softmax(1).gather(1, ids[1:, None])[:, 0]
