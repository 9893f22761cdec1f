"""What each layer hands its ops in a real engine, against config.json and the checkpoint.

A window one short or a scale 3% low moves the scores less than the FP8 cache's own noise does,
so no comparison of scores can catch it. These comparisons are exact, and read the files directly.
"""

import dataclasses
import functools
import inspect
import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from dsv4_kernels.dims import SPAN_END, SPAN_FIRST
from dsv4_kernels.kv_cache import PagedCache
from dsv4_kernels.registry import OPS
from tests.harness import in_engine, prompt
from vllm_dsv4_rocm.toolkit.evaluation.scoring import score

pytestmark = pytest.mark.xdist_group("wiring")

# No two are alike and none is a default, so a value from the wrong place shows.
CHANGES = {
    "index_topk": 48,
    "n_routed_experts": 16,
    "num_experts_per_tok": 5,
    "routed_scaling_factor": 2.5,
    "hc_sinkhorn_iters": 23,
    "hc_eps": 3e-6,
    "rms_norm_eps": 2e-6,
}
# Two chunks and a decode step, far enough for the window to slide and the indexer to discard.
PROMPT, REPLY = prompt(379), 2
WATCHED = (
    "mhc_step",
    "rms_norm",
    "normed_linears",
    "linears_and_norm",
    "kv_insert",
    "compress",
    "write_caches",
    "sparse_mla",
    "route",
    "experts",
    "combine",
    "route_up",
    "down_combine",
)
CALLS = {}
"""By op, in the engine's process. It is empty until the start-up is over."""


def copied(value):
    """A value as it is now, but for the caches' tensors, which are large."""
    if isinstance(value, PagedCache):
        return value._replace(data=None, block_table=None, slot_mapping=None)
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(copied, value))
    return value


def as_the_separate_ops(name, call):
    """A short step's ops do the work of several, and must be wired as those are."""
    if name == "write_caches":
        CALLS["kv_insert"].append(SimpleNamespace(positions=call.positions, eps=call.window.eps))
        CALLS["compress"] += [call.rows, call.indexer.keys] if call.indexer else [call.rows]
    elif name == "route_up":
        routed = call.result
        CALLS["route"].append(SimpleNamespace(gate=call.gate, result=routed[1:]))
        CALLS["experts"].append(
            SimpleNamespace(
                x=call.x, topk_ids=routed.topk_ids, weights=call.weights, result=routed.hidden
            )
        )
    elif name == "down_combine":
        CALLS["combine"].append(
            SimpleNamespace(
                **call.routed._asdict(), expert_outputs=call.routed.hidden, result=call.result
            )
        )


def recorded(name, function):
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args, **kwargs):
        if name not in CALLS:
            return function(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = {key: copied(value) for key, value in bound.arguments.items()}
        result = function(*args, **kwargs)
        # Attention's norms are an op of their own only in long batches.
        if name in ("normed_linears", "linears_and_norm"):
            CALLS["rms_norm"].append(SimpleNamespace(weights=given["norms"], eps=given["eps"]))
        record = SimpleNamespace(**given, result=copied(result))
        CALLS[name].append(record)
        as_the_separate_ops(name, record)
        return result

    return call


def watch_ops():
    for name in WATCHED:
        op = OPS[name]
        OPS[name] = dataclasses.replace(
            op, reference=recorded(name, op.reference), triton=recorded(name, op.triton)
        )


def serve(llm):
    CALLS.update({name: [] for name in WATCHED})
    score(llm, [PROMPT], REPLY, whole=False)
    caches = llm.llm_engine.vllm_config.compilation_config.static_forward_context
    kept = [cache.window_size for name, cache in caches.items() if name.endswith(".swa_cache")]
    return SimpleNamespace(calls=CALLS, kept_windows=kept)


@pytest.fixture(scope="module")
def config(checkpoint):
    return json.loads((checkpoint(**CHANGES) / "config.json").read_text())


@pytest.fixture(scope="module")
def stored(checkpoint):
    return load_file(checkpoint(**CHANGES) / "model.safetensors")


@pytest.fixture(scope="module")
def served(checkpoint):
    return in_engine(serve, checkpoint(**CHANGES), before=watch_ops)


@pytest.fixture(scope="module")
def layers(served, config):
    """Each layer in each step, with its call of every op that it calls once."""
    calls, depth = served.calls, config["num_hidden_layers"]
    once = ("rms_norm", "kv_insert", "sparse_mla", "route", "experts", "combine")
    found = []
    for count, own in enumerate(zip(*(calls[name] for name in once), strict=True)):
        step, index = divmod(count, depth)
        # Two hyper-connections a layer, and one for the head.
        first = step * (2 * depth + 1) + 2 * index
        attn_hc, ffn_hc, following = calls["mhc_step"][first : first + 3]
        found.append(
            SimpleNamespace(
                index=index,
                name=f"layers.{index}",
                ratio=config["compress_ratios"][index],
                attn_hc=attn_hc,
                ffn_hc=ffn_hc,
                following=following,
                **dict(zip(once, own, strict=True)),
            )
        )
    for index in range(depth):
        positions = torch.cat([layer.kv_insert.positions for layer in found[index::depth]])
        assert positions.tolist() == list(range(len(PROMPT) + REPLY - 1))
    return found


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, check_dtype=False)


def test_each_token_sees_the_whole_window(layers, config):
    window = config["sliding_window"]
    for layer in layers:
        batch, end = layer.sparse_mla.batch, layer.kv_insert.positions + 1
        assert batch.window == window
        assert_same(batch.spans[:, SPAN_END], end)
        assert_same(batch.spans[:, SPAN_FIRST], (end - window).clamp(min=0))


def test_each_cache_keeps_the_whole_window(served, config):
    """vLLM frees the blocks that lie before it."""
    assert served.kept_windows == [config["sliding_window"]] * config["num_hidden_layers"]


def test_each_token_sees_its_compressed_rows(layers, config):
    for layer in layers:
        keys = layer.sparse_mla.keys
        assert keys.compress_ratio == (layer.ratio or None)
        assert (keys.topk_indices is not None) == (layer.ratio == 4)
        if keys.topk_indices is not None:
            rows = ((layer.kv_insert.positions + 1) // 4).tolist()
            for indices, visible in zip(keys.topk_indices.tolist(), rows, strict=True):
                assert len(set(indices) & set(range(visible))) == min(visible, config["index_topk"])


def test_attention_gets_its_own_norms_and_sinks(layers, config, stored):
    for layer in layers:
        norms = [stored[f"{layer.name}.attn.{name}_norm.weight"] for name in ("q", "kv")]
        assert_same(layer.rms_norm.weights, norms)
        assert layer.rms_norm.eps == layer.kv_insert.eps == config["rms_norm_eps"]
        assert_same(layer.sparse_mla.queries.sinks, stored[f"{layer.name}.attn.attn_sink"])


def test_compressors_get_their_own_weights(served, layers, config, stored):
    owners = {0: [], 4: ["attn", "attn.indexer"], 128: ["attn"]}
    names = [
        f"{layer.name}.{owner}.compressor" for layer in layers for owner in owners[layer.ratio]
    ]
    for name, call in zip(names, served.calls["compress"], strict=True):
        assert_same(call.weights.ape, stored[f"{name}.ape"])
        assert_same(call.weights.norm, stored[f"{name}.norm.weight"])
        assert call.weights.eps == config["rms_norm_eps"]


def test_hyper_connections_get_their_own_weights_and_every_iteration(layers, config, stored):
    for layer in layers:
        connections = [
            (layer.attn_hc, f"{layer.name}.hc_attn", f"{layer.name}.attn_norm"),
            (layer.ffn_hc, f"{layer.name}.hc_ffn", f"{layer.name}.ffn_norm"),
        ]
        if layer.index == config["num_hidden_layers"] - 1:
            connections.append((layer.following, "hc_head", "norm"))
        for call, name, norm in connections:
            weights = call.weights
            assert weights.sinkhorn_iters == config["hc_sinkhorn_iters"]
            assert (weights.eps, weights.norm_eps) == (config["hc_eps"], config["rms_norm_eps"])
            assert_same(weights.fn, stored[f"{name}_fn"])
            assert_same(weights.scale, stored[f"{name}_scale"])
            assert_same(weights.base, stored[f"{name}_base"])
            assert_same(weights.norm, stored[f"{norm}.weight"])


def test_the_router_gets_its_count_and_scale(layers, config):
    for layer in layers:
        gate = layer.route.gate
        assert gate.top_k == config["num_experts_per_tok"]
        assert gate.routed_scaling_factor == config["routed_scaling_factor"]
        assert gate.renormalize == config["norm_topk_prob"]


def test_the_router_gets_its_bias_or_its_table(layers, config, stored):
    for layer in layers:
        gate, name = layer.route.gate, f"{layer.name}.ffn.gate"
        if layer.index < config["num_hash_layers"]:
            assert_same(gate.tid2eid, stored[f"{name}.tid2eid"])
        else:
            assert gate.tid2eid is None and gate.bias is not None and gate.bias.any()
            assert_same(gate.bias, stored[f"{name}.bias"])


def test_nothing_changes_between_the_router_and_the_residual(layers, config):
    for layer in layers:
        (x, residual), (weights, ids) = layer.ffn_hc.result, layer.route.result
        assert layer.experts.weights.swiglu_limit == config["swiglu_limit"]
        assert_same((layer.experts.x, layer.experts.topk_ids), (x, ids))
        assert_same((layer.combine.topk_weights, layer.combine.topk_ids), (weights, ids))
        assert_same(layer.combine.expert_outputs, layer.experts.result)
        assert_same(layer.following.y, layer.combine.result)
        assert_same(layer.following.residual, residual)
