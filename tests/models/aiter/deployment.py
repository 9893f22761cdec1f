"""What a layer needs from a vLLM worker, without an engine: a config, one rank and a workspace."""

import functools
import json
import tempfile
from pathlib import Path

import torch

from dsv4_kernels import dims
from dsv4_kernels.device import detect
from dsv4_kernels.registry import Ops
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint import tiny
from vllm_dsv4_rocm.checkpoint.generations import parse
from vllm_dsv4_rocm.deployment import rules
from vllm_dsv4_rocm.runtime.state import Choice, Runtime
from vllm_dsv4_rocm.runtime.streams import Streams

CPU = torch.device("cpu")
MOST_TOKENS = 330


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


@functools.cache
def _start_rank():
    from vllm import distributed
    from vllm.v1.worker.workspace import init_workspace_manager

    distributed.init_distributed_environment(1, 0, f"file://{_scratch().name}/store", 0, "gloo")
    distributed.ensure_model_parallel_initialized(1, 1)
    init_workspace_manager(CPU)


def reference_runtime():
    flags = settings.load({})
    choices = dict.fromkeys(flags.backends, Choice("reference", "a test"))
    ops = Ops({})
    return Runtime(flags, CPU, detect(CPU), choices, ops, Streams(CPU, False))


def deployment(kind="fp4", options=None, **changes):
    """The arguments of a `layer_problem`, for the tiny model with some `changes`."""
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs

    content, folder = tiny.config(kind, **changes), tempfile.mkdtemp(dir=_scratch().name)
    Path(folder, "config.json").write_text(json.dumps(content))
    usual = {"max_model_len": 2048, "max_num_batched_tokens": MOST_TOKENS, "max_num_seqs": 8}
    config = EngineArgs(
        folder,
        skip_tokenizer_init=True,
        enforce_eager=True,
        block_size=dims.BLOCK_SIZE,
        kv_cache_dtype=rules.CACHE_DTYPE,
        **usual | (options or {}),
    ).create_engine_config()
    with set_current_vllm_config(config):
        _start_rank()
    return config, parse(content), reference_runtime()
