"""The real engine against transformers, with prompts from which the indexer discards rows."""

import functools

import pytest

from dsv4_kernels.registry import OPS, Op
from tests.agreement import assert_agrees, errors
from tests.harness import TWO_LAYERS, Engine, in_engine, prompt
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.toolkit.evaluation.oracle import MEAN_ERROR
from vllm_dsv4_rocm.toolkit.evaluation.scoring import score

REPLY = 8
# The replies cross the ends of a window, of a C128 row and of a block.
PROMPTS = [prompt(length, seed) for seed, length in enumerate((700, 252, 124, 3))]
# Not for BF16 checkpoints, whose random weights are larger: at these sizes, an FP8 cache put
# into transformers itself already moves them by 0.027.
ODD = {
    "hidden_size": 384,
    "num_attention_heads": 6,
    "index_n_heads": 5,
    "index_topk": 40,
    "compress_ratios": [128, 4, 4, 0],
    "n_routed_experts": 11,
    "moe_intermediate_size": 384,
    "sliding_window": 96,
}


def scores(llm, prompts=PROMPTS, reply=REPLY):
    return score(llm, prompts, reply)


def every_flag(backend):
    return {settings.variable(family): backend for family in settings.BACKEND_CHOICES}


@pytest.mark.parametrize(
    ("kind", "changes", "env"),
    [
        ("fp8", ODD, {"VLLM_DSV4_ROCM_WOA_BMM": "off"}),
        pytest.param("bf16", {}, {}, marks=pytest.mark.full),
    ],
    ids=["fp8 with odd sizes and the einsum", "bf16"],
)
def test_other_checkpoints(checkpoint, kind, changes, env):
    folder = checkpoint(kind, **changes)
    assert_agrees(folder, in_engine(scores, folder, env=env), REPLY)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("changes", "options"),
    [
        # An expert width of three blocks has to be padded to split in two.
        pytest.param(ODD | TWO_LAYERS, {"tensor_parallel_size": 2}, marks=pytest.mark.full),
        (TWO_LAYERS, {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ({"num_hash_layers": 3}, {"pipeline_parallel_size": 2}),
    ],
    ids=["TP2", "TP2 with expert parallelism", "PP2"],
)
def test_two_ranks(checkpoint, changes, options):
    folder = checkpoint(**changes)
    assert_agrees(folder, in_engine(scores, folder, [prompt(380), PROMPTS[3]], **options), REPLY)


def test_decoding_across_the_lengths_at_which_the_indexer_starts(checkpoint):
    folder = checkpoint(num_hidden_layers=1, compress_ratios=[4], index_topk=512)
    results = in_engine(
        score,
        folder,
        [prompt(2044), prompt(4092)],
        12,
        False,
        max_model_len=4200,
        max_num_batched_tokens=1100,
    )
    for scored in results:
        assert_agrees(folder, [scored], 12)


RAN = set()
ONLY_IN_V41 = {
    "pool_pairs",
    "store_latents",
    "block_maxima",
    "candidate_logits",
    "candidate_rows",
    "delayed_mhc_step",
    "mhc_input",
    "mhc_mixes",
    "engram_lookup",
    "engram_gate",
}


def record_ops():
    def recording(name, function):
        @functools.wraps(function)
        def recorded(*args, **kwargs):
            RAN.add(name)
            return function(*args, **kwargs)

        return recorded

    for name, op in OPS.items():
        OPS[name] = Op(op.family, recording(name, op.reference), recording(name, op.triton))


def _scale(model, suffix, factor):
    for name, parameter in model.named_parameters():
        if name.endswith(suffix):
            parameter.data.mul_(factor)


FAULTS = {
    "sinks": ("attn_sink", 0),
    "C4 compressor": ("layers.1.attn.compressor.ape", 0),
    "C128 compressor": ("layers.2.attn.compressor.norm.weight", -1),
    "indexer's compressor": ("indexer.compressor.norm.weight", -1),
    "indexer": ("weights_proj.weight", -1),
    "mHC": ("hc_ffn_fn", 0),
}


def healthy_then_broken(llm):
    (model,) = llm.apply_model(lambda model: model)
    RAN.clear()
    # A step of this size has a fused op of its own.
    healthy, ran = scores(llm) + scores(llm, [prompt(40)]), set(RAN)
    first, _, again = (score(llm, [PROMPTS[i]], REPLY, whole=False)[0] for i in (0, 1, 0))
    hits = llm.generate({"prompt_token_ids": PROMPTS[0]}, use_tqdm=False)[0].num_cached_tokens
    broken, saved = {}, {name: p.clone() for name, p in model.named_parameters()}
    for fault, change in FAULTS.items():
        _scale(model, *change)
        broken[fault] = scores(llm, PROMPTS[:1], 1)[0]
        for name, parameter in model.named_parameters():
            parameter.data.copy_(saved[name])
    return (type(model).__module__, ran), healthy, (first, again, hits), broken


@pytest.fixture(scope="module")
def fp4(checkpoint):
    engine = Engine(
        healthy_then_broken,
        checkpoint(),
        before=record_ops,
        trust_remote_code=True,
        env={"VLLM_DSV4_ROCM_MOE": ""},
    )
    return checkpoint(), *engine.result(), engine.log


@pytest.mark.xdist_group("fp4")
class TestFp4:
    def test_our_class_serves_and_logs_its_backends_once(self, fp4):
        _, (module, ran), *_, log = fp4
        assert module == "vllm_dsv4_rocm.models.v4.target"
        # The other two serve drafts, pipeline stages and DeepEP.
        assert set(OPS) - ran == {"mhc_post", "batched_experts"} | ONLY_IN_V41
        assert log.count("vllm-dsv4-rocm on ") == 1
        assert "detected: VLLM_DSV4_ROCM" not in log

    def test_agrees(self, fp4):
        folder, _, healthy, *_ = fp4
        assert_agrees(folder, healthy, REPLY)

    def test_prefix_hits_agree(self, fp4):
        folder, _, _, (first, again, hits), *_ = fp4
        assert hits == 512
        assert again.logprobs.equal(first.logprobs)
        assert_agrees(folder, [first], REPLY)

    @pytest.mark.parametrize("fault", FAULTS)
    def test_a_broken_part_is_noticed(self, fp4, fault):
        folder, *_, broken, _ = fp4
        assert errors(folder, broken[fault]).mean() > MEAN_ERROR
