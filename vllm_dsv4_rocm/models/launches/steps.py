"""Every call of an op in whole steps of a model, and how often a step makes it, for the tuner."""

import functools
import inspect
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from vllm.config import VllmConfig

from dsv4_kernels.batch import Request, Run, prefill_run
from dsv4_kernels.cases.served import Launch
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.registry import OPS, Ops
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint.spec import parse
from vllm_dsv4_rocm.compat import triton_launches, vllm_hooks
from vllm_dsv4_rocm.models.launches.record import cache_sizes, skeleton_on

MAX_DECODE_TOKENS = 512
"""vLLM's usual largest graph. A longer step is taken for a prefill."""
_MAX_GRAPH_LENGTH = 1 << 17
"""A graph is captured for the longest context. Past this length its launches hardly change."""


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    plain = torch.empty(0, dtype=tensor.dtype, device="meta")
    return plain.set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def without_layers(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Fit for another process: vLLM's parameters are subclasses that refer to their loaders."""
    return pytree.tree_map_only(torch.Tensor, _plain, args)


class _Tally:
    def __init__(self, gpu: Gpu) -> None:
        self.launches: dict[str, Launch] = {}
        self.counts: Counter[str] = Counter()
        self.batch = self.num_layers = 0
        """Set these before each layer."""
        self.ops = Ops({name: functools.partial(self._call, name) for name in OPS})
        self._gpu = gpu

    def _call(self, name: str, *args: Any, **options: Any) -> Any:
        call = inspect.signature(OPS[name].reference).bind(*args, **options)
        call.apply_defaults()
        key = f"{self.batch} {name} {triton_launches.described(call.args)}"
        if key not in self.launches:
            self.launches[key] = Launch(name, without_layers(call.args), frozenset(), self.batch)
        self.counts[key] += self.num_layers
        with triton_launches.held_back():
            return OPS[name].triton(self._gpu, *call.args)


def _run(num_tokens: int, context: int, longest: int) -> Run:
    if num_tokens <= MAX_DECODE_TOKENS:
        return Run(0, num_tokens, min(longest, max(context, _MAX_GRAPH_LENGTH)))
    request = Request(0, 0, num_tokens, max(num_tokens, context))
    return prefill_run([request], torch.device("meta"))


@torch.inference_mode()
def calls(
    config: VllmConfig,
    flags: settings.Settings,
    gpu: Gpu,
    memory: int,
    batches: Sequence[int],
    context: int,
) -> list[tuple[Launch, int]]:
    """The first rank's, in a step of each size whose requests have `context` tokens."""
    spec, tally = parse(config.model_config.hf_config.to_dict()), _Tally(gpu)
    with vllm_hooks.as_first_rank(config.parallel_config):
        skeleton = skeleton_on(tally.ops, config, spec, flags, gpu)
        skeleton.bind_caches(cache_sizes(gpu, memory)[-1])
        target = skeleton.dummy_runs[0]
        for num_tokens in batches:
            run = _run(num_tokens, context, config.model_config.max_model_len)
            for layer in target.layers:
                tally.batch, tally.num_layers = num_tokens, spec.layers.count(layer.layer_spec)
                target.run_layer(layer, run)
    return [(launch, tally.counts[key]) for key, launch in tally.launches.items()]
