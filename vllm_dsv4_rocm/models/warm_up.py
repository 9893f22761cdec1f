"""Before graphs are captured: build and run every launch once, and time the links and streams."""

import functools

import torch
from vllm.config import VllmConfig

from dsv4_kernels.registry import OPS
from vllm_dsv4_rocm import compat, settings
from vllm_dsv4_rocm.compat import vllm_hooks
from vllm_dsv4_rocm.deployment import graphs
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.models import link_timing
from vllm_dsv4_rocm.models.launches.dummy_run import DummyRun
from vllm_dsv4_rocm.models.layers.base import Model
from vllm_dsv4_rocm.runtime import self_check
from vllm_dsv4_rocm.runtime.state import Runtime

_TIMED_REQUESTS, _TIMED_DRAFTING_REQUESTS = (1, 8, 64, 256), (1, 4, 16, 64)
# Enough layers that their weights do not stay in the GPU's cache between replays.
_TIMED_LAYERS = 6


def schedule(config: VllmConfig, model: Model) -> None:
    """Call this while the model is being built."""
    vllm_hooks.before_capture(functools.partial(_warm_up, DummyRun(config, model)))


def _compile(runtime: Runtime) -> None:
    """Side by side. After a self-check there is nothing left to build."""
    backends = {name: runtime.choices[op.family].backend for name, op in OPS.items()}
    wanted = [launch for launch in runtime.launches if backends[launch.op] != "reference"]
    if race := self_check.first_race(self_check.compile_launches(wanted, runtime.gpu).values()):
        flag = settings.variable("self_check")
        raise SetupError(f"{race}. Set {flag}=1, so that such a tuned tile is left out.")


def _batches(dummy_run: DummyRun) -> list[int]:
    """Those that bring a new binary. BLAS and AITER choose theirs by powers of two."""
    max_tokens = dummy_run.config.scheduler_config.max_num_batched_tokens
    powers = {min(1 << shift, max_tokens) for shift in range(max_tokens.bit_length() + 1)}
    return sorted(powers | {launch.batch for launch in dummy_run.model.runtime.launches})


def _time_streams(dummy_run: DummyRun) -> None:
    """Attention and the MoE's transport are left out: no stream forks there."""
    streams = dummy_run.model.runtime.streams
    largest = dummy_run.config.compilation_config.max_cudagraph_capture_size or 0
    layers = dummy_run.model.spec.with_sources(list(dummy_run.layers)[-_TIMED_LAYERS:])
    query_len = dummy_run.config.uniform_decode_query_len
    requests = _TIMED_REQUESTS if query_len == 1 else _TIMED_DRAFTING_REQUESTS
    sizes = {count * query_len for count in requests} | {graphs.MAX_GRAPH_TOKENS}
    for num_tokens in sorted(size for size in sizes if size <= largest):
        metadata = dummy_run.metadata(num_tokens)
        with dummy_run.step(num_tokens, metadata, layers, mode="skipped") as forward:
            serial, overlapped = streams.time_and_choose(num_tokens, forward)
        compat.logger().info(
            "Streams at batch %d: serial %.0f us, overlapped %.0f us; keeping %s.",
            num_tokens,
            serial,
            overlapped,
            "overlapped" if overlapped < serial else "serial",
        )
    streams.needs_timing = False


@torch.inference_mode()
def _warm_up(dummy_run: DummyRun) -> None:
    _compile(dummy_run.model.runtime)
    for num_tokens in _batches(dummy_run):
        dummy_run.run(num_tokens)
    link_timing.choose(dummy_run.config, dummy_run.model.spec, dummy_run.model.runtime)
    if dummy_run.model.runtime.streams.needs_timing:
        _time_streams(dummy_run)
