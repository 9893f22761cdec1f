"""Ways to store the same model. Run as a module, this tries each on vLLM's ROCm classes."""

import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from tests.models.weights.common import (
    SPECULATION,
    config_of,
    discard_parameters,
    folder_with,
    tensors_of,
)

E8M0 = torch.float8_e8m0fnu
ROLES, KINDS = tuple(SPECULATION), ("fp4", "fp8", "bf16")
LINEAR_SCALE, EXPERT_SCALE = r"(?<!\d\.w\d)\.scale$", r"(?<=\d\.w\d)\.scale$"


def renamed(pattern, new):
    return lambda tensors: {re.sub(pattern, new, name): t for name, t in tensors.items()}


def converted(pattern, convert):
    return lambda tensors: {
        name: convert(t) if re.search(pattern, name) else t for name, t in tensors.items()
    }


def without(pattern):
    return lambda tensors: {n: t for n, t in tensors.items() if not re.search(pattern, n)}


def with_copies(sources):
    return lambda tensors: tensors | {name: tensors[source] for name, source in sources.items()}


def stacked(stack, first, second):
    def change(tensors):
        result = dict(tensors)
        for name in (name for name in tensors if first in name):
            parts = [result.pop(name), result.pop(name.replace(first, second))]
            joined = torch.cat([part.view(torch.uint8) for part in parts])
            result[name.replace(first, stack)] = joined.view(parts[0].dtype)
        return result

    return change


def widened(tensors):
    wider = {torch.bfloat16: torch.float32, torch.float32: torch.float64}
    return {name: t.to(wider.get(t.dtype, t.dtype)) for name, t in tensors.items()}


def as_bytes(tensor):
    return tensor.view(torch.uint8)


class Variant(NamedTuple):
    change: Callable
    roles: tuple[str, ...] = ROLES
    """Those whose class in vLLM loads it."""
    kind: str = "fp4"
    config: tuple = ()
    """Changed keys and their values. The clean checkpoint has them too."""
    clean: Callable = dict
    """Makes the released form of the same model."""


TARGET, MTP, DSPARK = ("target",), ("mtp",), ("dspark",)
VARIANTS = {
    "model. prefix": Variant(renamed(r"^(?=layers|embed|norm|hc_head)", "model.")),
    "embed_tokens": Variant(renamed(r"^embed\.", "model.embed_tokens.")),
    "weight_scale_inv": Variant(renamed(LINEAR_SCALE, ".weight_scale_inv")),
    "weight_scale": Variant(renamed(r"\.scale$", ".weight_scale"), TARGET + MTP),
    "FP4 weight_scale": Variant(renamed(EXPERT_SCALE, ".weight_scale")),
    "FP8 weight_scale_inv": Variant(renamed(r"\.scale$", ".weight_scale_inv"), kind="fp8"),
    "correction bias": Variant(renamed(r"gate\.bias", "gate.e_score_correction_bias")),
    "down_proj": Variant(renamed(r"shared_experts\.w2", "shared_experts.down_proj")),
    "gate_up_proj": Variant(
        stacked("shared_experts.gate_up_proj", "shared_experts.w1", "shared_experts.w3")
    ),
    "fused_wqa_wkv": Variant(stacked("attn.fused_wqa_wkv", "attn.wq_a", "attn.wkv")),
    "fused_wkv_wgate": Variant(
        stacked("compressor.fused_wkv_wgate", "compressor.wkv", "compressor.wgate"), TARGET
    ),
    "RoPE tables": Variant(with_copies({"layers.0.attn.rotary_emb.inv_freq": "norm.weight"})),
    "no draft": Variant(without(r"^mtp\."), TARGET),
    "only a draft": Variant(without(r"^(?!mtp\.)"), MTP + DSPARK),
    "draft's copies": Variant(
        with_copies(
            {"mtp.0.emb.tok_emb.weight": "embed.weight", "mtp.0.head.weight": "head.weight"}
        ),
        TARGET + MTP,
    ),
    "draft's embed_tokens": Variant(
        with_copies({"mtp.0.embed_tokens.weight": "embed.weight"}), TARGET + MTP
    ),
    "a further MTP layer": Variant(
        with_copies({"mtp.1.enorm.weight": "norm.weight"}), TARGET + MTP
    ),
    "numbered after the target": Variant(renamed(r"^mtp\.0\.", "model.layers.2."), MTP),
    "head on the first stage": Variant(renamed(r"^mtp\.2\.(?=norm|markov)", "mtp.0."), DSPARK),
    "wider floats": Variant(widened),
    "wider floats, unquantised": Variant(widened, kind="bf16"),
    "float32 scales": Variant(converted(r"\.scale$", torch.Tensor.float)),
    "bfloat16 scales": Variant(converted(r"\.scale$", torch.Tensor.bfloat16), kind="fp8"),
    "E8M0 scales": Variant(converted(LINEAR_SCALE, lambda t: t.to(E8M0)), kind="fp8"),
    "scales as bytes": Variant(converted(r"\.scale$", as_bytes)),
    "FP4 as bytes": Variant(converted(r"experts\.\d+\.w\d\.weight", as_bytes)),
    "FP4 as its own type": Variant(
        converted(r"experts\.\d+\.w\d\.weight", lambda t: t.view(torch.float4_e2m1fn_x2))
    ),
    "short hash tables": Variant(converted("tid2eid", torch.Tensor.short), TARGET),
    "no router bias": Variant(
        without(r"gate\.bias"),
        config=(("topk_method", "greedy"),),
        clean=converted(r"gate\.bias", torch.zeros_like),
    ),
    "two stages": Variant(dict, DSPARK, config=(("n_mtp_layers", 2),)),
    "confidence head turned off": Variant(
        with_copies({"mtp.2.confidence_head.proj.weight": "norm.weight"}),
        DSPARK,
        config=(("enable_confidence_head", False),),
    ),
}
CASES = [(name, role) for name, variant in VARIANTS.items() for role in variant.roles]
NOT_LOADED = {
    "transformers' names": Variant(renamed(r"\.attn\.kv_norm\.", ".attn.norm.")),
    "no scales": Variant(without(EXPERT_SCALE)),
}
"""These show that the trial can tell."""


def checkpoints(variant, role):
    """The config, the clean tensors and the variant's."""
    content = config_of(role, variant.kind, **dict(variant.config))
    tensors = tensors_of(content)
    return content, variant.clean(tensors), variant.change(tensors)


def _parameters(model, tensors):
    """vLLM replaces a draft's embedding and head after loading, so those do not count."""
    discard_parameters(model)
    model.load_weights(tensors.items())
    is_draft = type(model).__name__ != "DeepseekV4ForCausalLM"
    return {
        name: as_bytes(parameter.data).numpy().tobytes()
        for name, parameter in model.named_parameters()
        if not (is_draft and re.search(r"embed_tokens|shared_head\.head", name))
    }


def _stock_model(folder, role):
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.models import deepseek_v4

    from tests.models.test_construction import build, configure

    names = ("DeepseekV4ForCausalLM", "DeepSeekV4MTP", "DSparkDeepseekV4ForCausalLM")
    cls = getattr(deepseek_v4, names[ROLES.index(role)])
    assert ".amd." in cls.__module__
    speculation = SPECULATION[role] and dict(SPECULATION[role])
    config = configure(folder, kv_cache_dtype="fp8", block_size=256, speculative_config=speculation)
    if not distributed.model_parallel_is_initialized():
        with set_current_vllm_config(config):
            distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            distributed.initialize_model_parallel()
    return build(cls, config)


def _save_sharded(model, folder, kind):
    from vllm.model_executor.model_loader import ShardedStateLoader

    content = config_of(kind=kind)
    model.load_weights(tensors_of(content).items())
    ShardedStateLoader.save_model(model, str(folder_with(folder, content)))


def _main(scratch):
    """Writes why each case failed, or None if it gave the clean checkpoint's parameters.

    Also writes a `sharded_state` save of vLLM's class for each of `KINDS`.
    """
    # The class looks this compiled op up while it is built. Nothing here runs it.
    torch.library.define("_C::silu_and_mul_with_clamp", "(Tensor(a!) out, Tensor x) -> ()")
    models, verdicts = {}, []
    for name, role in CASES + [(name, "target") for name in NOT_LOADED]:
        variant = (VARIANTS | NOT_LOADED)[name]
        content, clean, changed = checkpoints(variant, role)
        if (key := (role, variant.kind, variant.config)) not in models:
            model = _stock_model(folder_with(scratch / str(len(models)), content), role)
            # Such a config gives vLLM's class no parameter for a bias of zero.
            models[key] = model, _parameters(model, changed if variant.config else clean)
        model, expected = models[key]
        try:
            actual = _parameters(model, changed)
            wrong = [n for n, raw in actual.items() if raw != expected[n] or not raw.strip(b"\xff")]
            verdict = f"{wrong[0]} is wrong" if wrong else None
        except (KeyError, ValueError, AssertionError, RuntimeError) as error:
            verdict = repr(error)[:200]
        verdicts.append((name, role, verdict))
    for kind in KINDS:
        _save_sharded(models["target", kind, ()][0], scratch / kind, kind)
    (scratch / "verdicts.json").write_text(json.dumps(verdicts))
    os._exit(0)  # An orderly exit takes seconds.


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
