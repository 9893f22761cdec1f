"""Before graphs are captured: build and run every launch once, and time the streams."""

import functools

import torch

from dsv4_kernels.batch import Run
from dsv4_kernels.registry import OPS
from vllm_dsv4_rocm import compat, settings
from vllm_dsv4_rocm.compat import vllm_hooks
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.models.launches.dummy_run import DummyRun
from vllm_dsv4_rocm.runtime import self_check
from vllm_dsv4_rocm.runtime.state import Runtime

_TIMED_BATCHES = (1, 8, 64, 256)
# Enough layers that their weights do not stay in the GPU's cache between replays.
_TIMED_LAYERS = 6


def schedule(dummy_run: DummyRun) -> None:
    """Call this while the model is being built."""
    vllm_hooks.before_capture(functools.partial(_warm_up, dummy_run))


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
    return sorted(powers | {launch.batch for launch in dummy_run.runtime.launches})


def _decode_work(
    dummy_run: DummyRun, x: torch.Tensor, positions: torch.Tensor, ids: torch.Tensor
) -> None:
    for layer in dummy_run.layers[-_TIMED_LAYERS:]:
        layer.attn.write_caches(x, positions)
        if not layer.ffn.uses_modular_kernel:
            layer.ffn.forward_local(x, ids)


def _time_streams(dummy_run: DummyRun) -> None:
    streams = dummy_run.runtime.streams
    largest = dummy_run.config.compilation_config.max_cudagraph_capture_size or 0
    for num_tokens in (size for size in _TIMED_BATCHES if size <= largest):
        with dummy_run.step(Run(0, num_tokens, 0)):
            work = functools.partial(_decode_work, dummy_run, *dummy_run.inputs(num_tokens))
            serial, overlapped = streams.time_and_choose(num_tokens, work)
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
    _compile(dummy_run.runtime)
    for num_tokens in _batches(dummy_run):
        dummy_run.run(num_tokens)
    if dummy_run.runtime.streams.needs_timing:
        _time_streams(dummy_run)
