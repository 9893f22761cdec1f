"""Load balancing on two emulated GPUs: experts move while requests run, and no score changes."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from dsv4_kernels.weights import fp4_scale_range
from tests.agreement import errors
from tests.amd import spread
from tests.amd.served import SHORT
from tests.emulated import WITH_AITER
from tests.harness import prompt, wait_until
from vllm_dsv4_rocm.deployment.deepep import HIGH_THROUGHPUT, LOW_LATENCY
from vllm_dsv4_rocm.toolkit.evaluation.oracle import MEAN_ERROR
from vllm_dsv4_rocm.toolkit.evaluation.scoring import score

pytestmark = [pytest.mark.cpu, pytest.mark.full]

REPLY, FORCED, INTERVAL, PLACEMENTS = 3, 77, 6, 4
PROBES = [[prompt(23), prompt(4, 1)], [prompt(9, 2), prompt(5, 3)]]


def balancer(worker):
    (state,) = worker.model_runner.eplb_state.model_states.values()
    return state


def placement(worker):
    return balancer(worker).physical_to_logical_map.tolist()


def misplaced(worker, folder):
    """The slots that lack their expert's scales, or what is derived from its weights."""
    (shard,), found = folder.glob("*.safetensors"), []
    stored, layers = load_file(shard), worker.get_model().moe_layers
    for index, (layer, logical) in enumerate(zip(layers, placement(worker), strict=True)):
        if hasattr(method := layer.routed_experts.quant_method, "unshuffle"):
            continue  # AITER's are rearranged, and nothing is derived from them.
        weights = method.expert_weights(layer.routed_experts)
        _, values, scales, max_scales = weights.w2
        for slot, expert in enumerate(logical[weights.first_expert :][: len(scales)]):
            expected = stored[f"layers.{index}.ffn.experts.{expert}.w2.scale"].view(scales.dtype)
            is_right = torch.equal(scales[slot, : len(expected)], expected)
            if max_scales is not None:
                is_right &= torch.equal(max_scales[slot], fp4_scale_range(values, scales)[1][slot])
            found += [(index, slot)] * (not is_right)
    return found


def count_rows(worker):
    """Until the next call, add up the rows that this rank sends to each, outside graphs."""
    model, counted = worker.get_model(), getattr(worker, "rows", None)
    worker.rows = rows = torch.zeros(model.num_moe_layers, 2, dtype=torch.int64)
    for layer, counts in zip(model.moe_layers, rows, strict=True):

        def counting(*args, router=layer.router, counts=counts, **kwargs):
            weights, ids = type(router).select_experts(router, *args, **kwargs)
            counts += (ids[ids >= 0] // model.num_local_physical_experts).bincount(minlength=2)
            return weights, ids

        layer.router.select_experts = counting
    return counted


def is_under_way(worker):
    """If so, it returns once a layer's experts have arrived and wait to be put in place."""
    state = balancer(worker)
    wait_until(lambda: not state.rebalanced or state.pending_result is not None)
    return state.rebalanced


def forced(llm, prompts, reply=REPLY, token=FORCED):
    return score(llm, prompts, reply, allowed_token_ids=[token])


def rows_sent(llm, token):
    llm.collective_rpc(count_rows)
    forced(llm, [[token] * 8], 1)
    return llm.collective_rpc(count_rows)[0]


def skew(llm, token):
    """Requests of one token over and over, for two of the balancer's intervals."""
    speculation = llm.llm_engine.vllm_config.speculative_config
    # In decode, five of six rows would be DSpark's random drafts.
    reply = 1 if speculation and speculation.method == "dspark" else 2 * INTERVAL
    for _ in range(2 * INTERVAL // reply):
        forced(llm, [[token] * 8] * 2, reply, token)


def under_load(llm, rank, folder, update):
    """Each round favours other experts."""

    def here(function, *args):
        return llm.collective_rpc(function, args=args)[0]

    seen = SimpleNamespace(placements=[here(placement)], probes=[], loads=[], misplaced=[])
    seen.first = forced(llm, PROBES[rank])
    for token in range(100, 100 + 4 * PLACEMENTS):
        before = rows_sent(llm, token)
        skew(llm, token)
        seen.loads.append((before, rows_sent(llm, token)))
        seen.probes.append(forced(llm, PROBES[rank]))
        seen.misplaced += here(misplaced, folder)
        if (now := here(placement)) not in seen.placements:
            seen.placements.append(now)
        if len(seen.placements) == PLACEMENTS:
            break
    if update:
        while here(lambda worker: worker.model_runner.eplb_state.is_async) and not (
            here(is_under_way)
        ):
            forced(llm, [[FORCED] * 8], 1)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(update)})
        seen.updated = [forced(llm, PROBES[rank]) for _ in range(3)]
        seen.misplaced += here(misplaced, update)
    return seen


def rescaled(folder, target, shift):
    """A copy whose experts differ in their scales, as random ones do not."""
    shutil.copytree(folder, target)
    for shard in target.glob("*.safetensors"):
        tensors = load_file(shard)
        for name, scales in tensors.items():
            if ".experts." in name and name.endswith(".w2.scale"):
                expert = int(name.split(".")[-3])
                tensors[name] = (scales.float() * 2.0 ** ((expert + shift) % 3 - 1)).to(
                    scales.dtype
                )
        save_file(tensors, shard, metadata={"format": "pt"})
    return target


def worst_difference(runs, expected):
    pairs = (pair for run in runs for pair in zip(run, expected, strict=True))
    return max((a.logprobs - b.logprobs).abs().max() for a, b in pairs)


def typical_error(folder, results):
    """Against transformers. With so few picks a token, one flipped pick would rule a mean."""
    return torch.cat([errors(folder, scored) for scored in results]).median()


def busiest(ranks, moment):
    """The rows of each layer's busier rank, over the mean. `moment` is before a round or after."""
    rows = sum(torch.stack([loads[moment] for loads in seen.loads]) for seen in ranks).float()
    return (rows.amax(2) / rows.mean(2)).mean()


TWO_PICKS = SHORT | {"num_experts_per_tok": 2}
# High throughput rounds each rank's part of a token's sum, which moves with the experts.
ONE_PICK = SHORT | {"num_experts_per_tok": 1}
V41 = {"model": "v4.1", "num_hidden_layers": 2, "compress_ratios": [0, 2], "num_experts_per_tok": 2}
V41 |= {"candidate_source_layer_id": None}
AITER = WITH_AITER | spread.on_references("moe")
CASES = {
    "FP4, high throughput": (ONE_PICK, HIGH_THROUGHPUT, {}),
    "FP4, low latency, assembly": (
        TWO_PICKS,
        LOW_LATENCY,
        {"env": spread.on_references("moe"), "updates": True},
    ),
    "FP8, asynchronous, MTP": (
        TWO_PICKS | {"kind": "fp8", "draft": "mtp"},
        LOW_LATENCY,
        {"is_async": True, "updates": True},
    ),
    "V4.1, DSpark, overlap": (
        V41 | {"draft": "dspark"},
        LOW_LATENCY,
        {"enable_dbo": True, "dbo_decode_token_threshold": 2, "dbo_prefill_token_threshold": 2},
    ),
    "AITER": (ONE_PICK, HIGH_THROUGHPUT, {"gpu": "gfx950", "env": AITER, "updates": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_scores_stay_as_experts_move(checkpoint, tmp_path, case):
    changes, backend, options = CASES[case]
    options, draft = {"env": spread.on_references()} | options, changes.get("draft")
    folder = rescaled(checkpoint(**changes), tmp_path / "first", 0)
    update = options.pop("updates", None) and rescaled(checkpoint(**changes), tmp_path / "new", 1)
    eplb = {
        "num_redundant_experts": 2,
        "step_interval": INTERVAL,
        "window_size": INTERVAL,
        "use_async": options.pop("is_async", False),
        "communicator": "torch_gloo",
    }
    drafted = {None: 0, "mtp": 1, "dspark": 5}[draft]
    ranks = spread.two_ranks(
        under_load, folder, folder, update, backend=backend, enable_eplb=True, eplb_config=eplb,
        speculative_config=draft and {"method": draft, "num_speculative_tokens": drafted},
        compilation_config=spread.decode_graphs(2 * (1 + drafted)), async_scheduling=None,
        enable_prefix_caching=False, **options,
    )  # fmt: skip
    before, after = busiest(ranks, 0), busiest(ranks, 1)
    worst = max(worst_difference(seen.probes, seen.first) for seen in ranks)
    print(f"busiest rank: {before:.2f}, then {after:.2f} of the mean")
    assert len(ranks[0].placements) == PLACEMENTS and ranks[0].placements == ranks[1].placements
    assert worst == 0 and after < before
    assert not ranks[0].misplaced + ranks[1].misplaced
    if "model" not in changes:
        assert typical_error(folder, ranks[0].first + ranks[1].first) < MEAN_ERROR
    if update:
        assert typical_error(update, ranks[0].updated[0] + ranks[1].updated[0]) < MEAN_ERROR
        assert max(worst_difference(seen.updated, seen.updated[0]) for seen in ranks) == 0
        assert worst_difference(ranks[0].updated, ranks[0].first) > MEAN_ERROR
