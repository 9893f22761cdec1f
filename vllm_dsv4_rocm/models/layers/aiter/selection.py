"""Check the parts of AITER that run only in a loaded layer, and fall back from those that fail."""

import dataclasses
import importlib

from vllm.config import VllmConfig

from vllm_dsv4_rocm import compat, settings
from vllm_dsv4_rocm.backends.aiter import AITER
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.errors import one_line
from vllm_dsv4_rocm.runtime import crash_note, selection
from vllm_dsv4_rocm.runtime.state import Choice, Runtime

_CHECKS = {"moe": "experts_check", "indexer": "mxfp4_indexer_check"}
_PARTS = {"moe": "AITER's experts", "indexer": "AITER's MXFP4 indexer"}
_WHOLE_LAYER = "aiter checked in a whole layer, at each power of two of rows"


def problem(family: str, config: VllmConfig, spec: ModelSpec, runtime: Runtime) -> str | None:
    """Why AITER's experts, or its MXFP4 indexer, cannot serve this deployment."""
    if why := AITER.unavailable(family, runtime.gpu):
        return why
    try:
        check = importlib.import_module(f"{__package__}.{_CHECKS[family]}")
        return check.layer_problem(config, spec, runtime)
    except Exception as error:  # A kernel can fail to build or launch in many ways.
        return f"AITER failed in a trial layer with {one_line(error)}"


def _guarded_problem(
    family: str, config: VllmConfig, spec: ModelSpec, runtime: Runtime
) -> str | None:
    with crash_note.checking(_PARTS[family], f"Avoid it with {settings.variable(family)}=triton."):
        return problem(family, config, spec, runtime)


def _experts(runtime: Runtime, why: str | None) -> Choice:
    choice = runtime.choices["moe"]
    if why is None:
        return choice._replace(check=f"{choice.check}; {_WHOLE_LAYER}")
    if runtime.flags.backends["moe"] == "aiter":
        raise selection.refusal("moe", "aiter", why)
    compat.logger().warning("%s: %s", settings.variable("moe"), why)
    return Choice("triton", why)


def _index_keys(why: str | None) -> Choice:
    if why is None:
        return Choice("mxfp4", "vLLM's choice with AITER on this GPU", "checked in a small layer")
    compat.logger().warning("The index keys stay FP8: %s", why)
    return Choice("fp8", why)


def choose_layer_swaps(
    config: VllmConfig, spec: ModelSpec, agree: selection.Agree, runtime: Runtime
) -> Runtime:
    if runtime.choices["moe"].backend == "aiter":
        experts = _experts(runtime, agree(_guarded_problem("moe", config, spec, runtime)))
        runtime = dataclasses.replace(runtime, choices=runtime.choices | {"moe": experts})
    # vLLM asks for MXFP4 index keys on gfx950 with AITER. No other backend reads them.
    allowed = runtime.flags.backends["indexer"] in ("auto", "aiter")
    # That indexer is V4's, with keys of its own.
    allowed &= all(layer.overlap for layer in spec.layers if layer.has_indexer)
    if allowed and config.attention_config.indexer_kv_dtype == "mxfp4":
        keys = _index_keys(agree(_guarded_problem("indexer", config, spec, runtime)))
        runtime = dataclasses.replace(runtime, index_keys=keys)
    return runtime
