"""Before graphs are captured: build and run every launch once, and time the streams."""

import functools

import torch

from dsv4_kernels import offline, recording
from dsv4_kernels.batch import Run
from dsv4_kernels.ops import OPS
from vllm_dsv4_rocm import compat
from vllm_dsv4_rocm.launches.rehearsal import Rehearsal
from vllm_dsv4_rocm.runtime import Runtime

_RACED_BATCHES = (1, 8, 64, 256)
# Enough layers that their weights do not stay in the GPU's cache between replays.
_RACED_LAYERS = 6


def schedule(rehearsal: Rehearsal) -> None:
    """Call this while the model is being built."""
    compat.before_capture(functools.partial(_warm_up, rehearsal))


def _compile(runtime: Runtime) -> None:
    """Side by side. After a self-check there is nothing left to build."""
    backends = {name: runtime.choices[op.family].backend for name, op in OPS.items()}
    wanted = [launch for launch in runtime.launches if backends[launch.op] != "reference"]
    with offline.compiling_only():
        recording.replay(wanted, runtime.target)


def _batches(rehearsal: Rehearsal) -> list[int]:
    """Those that bring a new binary. BLAS and AITER choose theirs by powers of two."""
    most = rehearsal.config.scheduler_config.max_num_batched_tokens
    powers = {min(1 << shift, most) for shift in range(most.bit_length() + 1)}
    return sorted(powers | {launch.batch for launch in rehearsal.runtime.launches})


def _decode_work(
    rehearsal: Rehearsal, x: torch.Tensor, positions: torch.Tensor, ids: torch.Tensor
) -> None:
    for layer in rehearsal.layers[-_RACED_LAYERS:]:
        layer.attn.prepare(x, positions)
        if not layer.ffn.dispatches:
            layer.ffn.on_this_rank(x, ids, None)


def _race_streams(rehearsal: Rehearsal) -> None:
    streams = rehearsal.runtime.streams
    largest = rehearsal.config.compilation_config.max_cudagraph_capture_size or 0
    for tokens in (size for size in _RACED_BATCHES if size <= largest):
        with rehearsal.step(Run(0, tokens, 0)):
            work = functools.partial(_decode_work, rehearsal, *rehearsal.inputs(tokens))
            serial, overlapped = streams.race(tokens, work)
        compat.logger().info(
            "Streams at batch %d: serial %.0f us, overlapped %.0f us; keeping %s.",
            tokens, serial, overlapped, "overlapped" if overlapped < serial else "serial",
        )  # fmt: skip
    streams.wants_race = False


@torch.inference_mode()
def _warm_up(rehearsal: Rehearsal) -> None:
    _compile(rehearsal.runtime)
    for tokens in _batches(rehearsal):
        rehearsal.play(tokens)
    if rehearsal.runtime.streams.wants_race:
        _race_streams(rehearsal)
