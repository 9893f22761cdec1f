"""vLLM's method for AITER's experts, with a way back from AITER's order of bytes.

An update of one expert has to land among the others, so the layer is unshuffled first.
"""

from typing import Any

import torch
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod
from vllm.model_executor.utils import is_weights_pre_processed

NAMES = ("w13_weight", "w2_weight", "w13_weight_scale", "w2_weight_scale")
Orders = list[torch.Tensor]
"""For each of `NAMES`, where each byte of an expert lies once it is shuffled."""


class ShuffledMethod(Mxfp4MoEMethod):
    _shapes: tuple[torch.Size, ...] = ()
    """Of the bytes, as they were loaded."""
    _served: tuple[torch.Tensor, ...] = ()
    """While the layer is unshuffled: the same storage, as AITER and captured graphs see it."""

    def _shuffled(self, layer: Any, plain: list[torch.Tensor]) -> list[torch.Tensor]:
        prepared = self.experts_cls.prepare_mxfp4_weights(layer, *plain, None, None, None)
        return [tensor.data.view(torch.uint8) for tensor in prepared[: len(NAMES)]]

    def _orders(self, layer: Any) -> Orders:
        """Shuffle each byte's own number, a digit at a time, so that any order can be undone."""
        device, shapes = layer.w13_weight.device, [(1, *shape[1:]) for shape in self._shapes]
        numbers = [
            torch.arange(torch.Size(shape).numel(), dtype=torch.int32, device=device).view(shape)
            for shape in shapes
        ]
        found: list[Any] = [0] * len(NAMES)
        is_real: list[Any] = [True] * len(NAMES)
        for shift in (0, 8, 16, 24):
            digits = [(each >> shift).to(torch.uint8) for each in numbers]
            moved, inverted = (
                self._shuffled(layer, d) for d in (digits, [~each for each in digits])
            )
            for i in range(len(NAMES)):
                found[i] += moved[i].flatten().int() << shift
                # AITER pads the scales, and padding does not follow the input.
                is_real[i] &= (moved[i] == ~inverted[i]).flatten()
        return [
            real.nonzero()[:, 0][number[real].argsort()].int()
            for number, real in zip(found, is_real, strict=True)
        ]

    def unshuffle(self, layer: Any, known: dict[Any, Orders]) -> None:
        """In place. `known` keeps the orders for the next layer of these shapes."""
        if self._served or not self._shapes:
            return
        if self._shapes not in known:
            known[self._shapes] = self._orders(layer)
        self._served = tuple(getattr(layer, name).data for name in NAMES)
        for name, served, shape, order in zip(
            NAMES, self._served, self._shapes, known[self._shapes], strict=True
        ):
            shuffled = served.view(torch.uint8).view(shape[0], -1)
            plain = shuffled.flatten()[: shape.numel()].view(shape)
            # Without its padding, an expert only moves towards the start.
            for expert, held in enumerate(shuffled):
                plain[expert] = held.index_select(0, order).view(shape[1:])
            getattr(layer, name).data = plain

    def process_weights_after_loading(self, layer: Any) -> None:
        if not self._shapes:
            shapes = tuple(getattr(layer, name).shape for name in NAMES)
            super().process_weights_after_loading(layer)
            self._shapes = shapes
        elif self._served:
            assert not is_weights_pre_processed(), "an unfinished update left the layer unshuffled"
            shuffled = self._shuffled(layer, [getattr(layer, name).data for name in NAMES])
            for name, served, new in zip(NAMES, self._served, shuffled, strict=True):
                served.view(torch.uint8).copy_(new.view(served.shape))
                getattr(layer, name).data = served
            self._served = ()
