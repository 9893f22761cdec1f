"""The deployment that is tuned: the calls in its steps, and the launches of its self-check."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from vllm.config import VllmConfig

from dsv4_kernels.cases.served import Launch, case_for
from dsv4_kernels.gpus import Gpu
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec, parse
from vllm_dsv4_rocm.models.launches import steps, unstarted
from vllm_dsv4_rocm.toolkit.tune.work import Work

_MIN_LAYERS = 0.1
"""A call that a smaller part of the layers makes, such as routing by hash, is not timed."""
_OF_THE_CHECK = r" to \d+|, over 2 GiB"
"""These parts of a case's name describe the self-check's inputs alone."""


def _joining(gpu: Gpu) -> Gpu:
    """With tiles that join the products of every decode step, so that both ways can be timed."""
    table = gpu.tiles.linear_joined
    some = next(filter(None, (*table.values(), *gpu.tiles.linear_narrow.values())), None)
    longer = {bound: tile for bound, tile in table.items() if bound > steps.MAX_DECODE_TOKENS}
    joined = {steps.MAX_DECODE_TOKENS: some} | longer
    return replace(gpu, tiles=replace(gpu.tiles, linear_joined=joined))


@dataclass(frozen=True)
class Deployment:
    content: dict[str, Any]
    """Of the model's config.json."""
    options: dict[str, Any]
    """Of `vllm serve`."""
    memory: int
    """The GPU's, in bytes."""

    def __getstate__(self) -> dict[str, Any]:
        """Another process makes its own `config`."""
        return {"content": self.content, "options": self.options, "memory": self.memory}

    @functools.cached_property
    def config(self) -> VllmConfig:
        return unstarted.engine_config(self.content, **self.options)

    @property
    def spec(self) -> ModelSpec:
        return parse(self.content)

    @property
    def flags(self) -> settings.Settings:
        """The user's, with Triton for every op."""
        flags = settings.load()
        return replace(flags, backends=dict.fromkeys(flags.backends, "triton"))

    def works(self, gpu: Gpu, batches: Sequence[int], context: int) -> list[Work]:
        context = min(context, self.config.model_config.max_model_len)
        calls = steps.calls(self.config, self.flags, _joining(gpu), self.memory, batches, context)
        works, seen = [], Counter[str]()
        for launch, count in calls:
            if count >= _MIN_LAYERS * self.spec.num_layers:
                name = re.sub(_OF_THE_CHECK, "", str(case_for(launch)))
                seen[name] += 1
                name += f" ({seen[name]})" if seen[name] > 1 else ""
                works.append(Work(name, launch, count, context))
        return works

    def launches(self, gpu: Gpu) -> list[Launch]:
        """What a server's self-check would run with these tiles."""
        listed = unstarted.launches(self.config, self.flags, gpu, self.memory)
        return [launch._replace(args=steps.without_layers(launch.args)) for launch in listed]
