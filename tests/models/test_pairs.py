"""Real engines with many of vLLM's features at once, each against transformers."""

import importlib.util
import pickle
import shutil
from types import SimpleNamespace

import pytest
import torch

from tests.agreement import assert_agrees, oracle
from tests.harness import TIMEOUT, TWO_LAYERS, Engine, prompt, results, wait_until
from tests.models import pairs
from tests.models.outputs import generate, scored
from vllm_dsv4_rocm.cpu import KEEP_ASYNC_SCHEDULING
from vllm_dsv4_rocm.toolkit.evaluation.oracle import MEAN_ERROR
from vllm_dsv4_rocm.toolkit.servers import free_port

CASES = pairs.covering_set()
REPLY, CHUNK = 10, 330
# Two blocks, since a draft gives the last block of a hit back. It repeats, so ngrams match.
LONG, SHORT, MOVED = prompt(175) * 3, prompt(3, 1), prompt(379, 2)
EMBEDS = torch.randn(70, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
DRAFTED = {"mtp": 2, "dspark": 5, "ngram": 63}
LOAD_FORMATS = {"dummy": "dummy", "sharded": "sharded_state"}


def transfer(params):
    return {"extra_args": {"kv_transfer_params": params}}


def produce(llm, mailbox, consumers):
    for rank in range(consumers):
        ask = transfer({"do_remote_decode": True, "do_remote_prefill": False})
        (output,) = generate(llm, [MOVED], 1, **ask)
        (mailbox / "draft").write_bytes(pickle.dumps(output.kv_transfer_params))
        (mailbox / "draft").rename(mailbox / f"offer {rank}")
    for rank in range(consumers):
        wait_until((mailbox / f"done {rank}").exists, TIMEOUT)


def counted(llm, name, **labels):
    metrics = (each for each in llm.get_metrics() if each.name == f"vllm:{name}")
    return sum(each.value for each in metrics if labels.items() <= each.labels.items())


def consume(llm, mailbox, rank):
    """The tokens that arrived, and the scores. `num_cached_tokens` would be the producer's hit."""
    wait_until((mailbox / f"offer {rank}").exists, TIMEOUT)
    offer = pickle.loads((mailbox / f"offer {rank}").read_bytes())
    (output,) = generate(llm, [MOVED], REPLY, **transfer(offer))
    (mailbox / f"done {rank}").touch()
    arrived = counted(llm, "prompt_tokens_by_source", source="external_kv_transfer")
    return arrived, scored(output, MOVED)


def save(llm, target):
    llm.collective_rpc("save_sharded_state", kwargs={"path": str(target)})


def reset_prefix_cache(llm):
    """With KV offload, a finished request's blocks are freed only by a later step."""

    def reset_or_step():
        if llm.reset_prefix_cache():
            return True
        llm.llm_engine.step()
        return False

    wait_until(reset_or_step, 30)


def replace_dummy_weights(llm, folder):
    """As RL does. Gives the dummy weights' scores."""
    (output,) = generate(llm, [SHORT], 2)
    llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
    reset_prefix_cache(llm)
    return scored(output, SHORT)


def exercise(llm, case, folder, mailbox, rank):
    seen = SimpleNamespace(is_async=llm.llm_engine.vllm_config.scheduler_config.async_scheduling)
    if "dummy" in case:
        seen.dummy = replace_dummy_weights(llm, folder)
    long, short = generate(llm, [LONG, SHORT], REPLY, prompt_logprobs=0)
    seen.whole = [scored(long, LONG), scored(short, SHORT)]
    seen.ranks = [
        row[id_].rank for row, id_ in zip(long.prompt_logprobs[1:], LONG[1:], strict=True)
    ]
    hits = generate(llm, [LONG], REPLY)
    if "offload" in case:
        reset_prefix_cache(llm)
        hits += generate(llm, [LONG], REPLY)
    seen.hits = [(output.num_cached_tokens, scored(output, LONG)) for output in hits]
    if "transfer" in case:
        seen.hits.append(consume(llm, mailbox, rank))
    # vLLM gives the hash layers token 0 for each embedding.
    (embedded,) = generate(llm, [{"prompt_embeds": EMBEDS}], REPLY)
    seen.embedded = scored(embedded, [0] * len(EMBEDS))
    seen.drafted = counted(llm, "spec_decode_num_draft_tokens")
    return seen


def layout(case):
    return {
        "tensor_parallel_size": 1 + ("tp" in case),
        "pipeline_parallel_size": 1 + ("pp" in case),
        "enable_expert_parallel": "dp" in case,
    }


def data_parallel_ranks(case):
    """Each one's variables. Only an engine in a process of its own keeps an idle rank in step."""
    if "dp" not in case:
        return [{}]
    shared = {
        "VLLM_DP_SIZE": "2",
        "VLLM_DP_MASTER_PORT": str(free_port()),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
    }
    return [shared | {"VLLM_DP_RANK": rank, "VLLM_DP_RANK_LOCAL": rank} for rank in "01"]


def speculation(case, folder):
    if not (methods := case.intersection(DRAFTED)):
        return None
    (method,) = methods
    count = DRAFTED[method]
    config = {"method": method, "num_speculative_tokens": count}
    if method == "ngram":
        return config | {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
    if "sharded" in case:
        # A sharded save holds only the target.
        config |= {"model": str(folder), "draft_load_config": {"load_format": "auto"}}
    # Random drafts would never be accepted.
    rates = [(count - i) / (count + 1) for i in range(count)]
    return config | {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": rates}


def nixl(role, case):
    """Options, and variables that keep it on this machine."""
    config = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    config["kv_connector_extra_config"] = {
        # Each would spin on a core.
        "num_threads": 0,
        # The offer waits while the consumer runs its other requests.
        "kv_lease_duration": TIMEOUT,
        # The handshake compares the models' folders.
        "enforce_handshake_compat": "sharded" not in case,
    }
    return {"kv_transfer_config": config}, {
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        "UCX_TLS": "tcp,self",
        "UCX_NET_DEVICES": "lo",
    }


def sharded_saves(case, folder, scratch):
    """A folder for each data-parallel rank, since their files have the same names."""
    saves, engines = [], []
    for rank, env in enumerate(data_parallel_ranks(case)):
        saves.append(scratch / f"save {rank}")
        shutil.copytree(folder, saves[-1], ignore=shutil.ignore_patterns("*.safetensors"))
        # With DSpark, the last stage of a pipeline holds an embedding too.
        draft = speculation(case - {"sharded"}, folder) if {"pp", "dspark"} <= case else None
        options = layout(case) | {"speculative_config": draft}
        engines.append(Engine(save, folder, saves[-1], env=env, **options))
    results(engines)
    return saves


def run(case, folder, scratch):
    ranks, engines = data_parallel_ranks(case), []
    models = sharded_saves(case, folder, scratch) if "sharded" in case else [folder] * len(ranks)
    options = layout(case) | {
        "load_format": next((LOAD_FORMATS[each] for each in case & {*LOAD_FORMATS}), "auto"),
        "enable_prefix_caching": True,
        "max_num_batched_tokens": CHUNK,
        "max_num_seqs": 2,
        "async_scheduling": True,
        "additional_config": {KEEP_ASYNC_SCHEDULING: True},
        "enable_prompt_embeds": True,
        "kv_offloading_size": 0.25 if "offload" in case else None,
        "disable_log_stats": False,
    }
    for rank, (model, env) in enumerate(zip(models, ranks, strict=True)):
        connector, local = nixl("kv_consumer", case) if "transfer" in case else ({}, {})
        own = options | connector | {"speculative_config": speculation(case, folder)}
        engines.append(Engine(exercise, model, case, folder, scratch, rank, env=env | local, **own))
    if "transfer" in case:
        connector, local = nixl("kv_producer", case)
        own = connector | {"speculative_config": speculation(case, folder)}
        engines.append(Engine(produce, folder, scratch, len(ranks), env=local, **own))
    return results(engines)[: len(ranks)]


def embedded_errors(folder, result):
    def overlay(_module, _inputs, output):
        output[0, : len(EMBEDS)] = EMBEDS

    judge = oracle(folder)
    with judge.model.get_input_embeddings().register_forward_hook(overlay):
        return (judge.logprobs(result.tokens)[-REPLY:] - result.logprobs).abs()


def true_ranks(folder, tokens):
    with torch.inference_mode():
        logits = oracle(folder).model(torch.tensor([tokens]), use_cache=False).logits[0, :-1]
    return (logits >= logits.gather(1, torch.tensor(tokens)[1:, None])).sum(1)


def marked(case):
    marks = [] if case == pairs.QUICK else [pytest.mark.full]
    if "offload" in case:
        marks.append(pytest.mark.gpu)
    if pairs.ranks(case) > 1 or "transfer" in case:
        marks.append(pytest.mark.cpu)
    if "transfer" in case:
        marks.append(pytest.mark.skipif(not importlib.util.find_spec("nixl"), reason="needs nixl"))
    return pytest.param(case, marks=marks, id=pairs.name(case))


def test_the_set_covers_every_pair_that_can_run():
    covered = set().union(*map(pairs.pairs, CASES))
    assert pairs.pairs(pairs.FEATURES) - covered == pairs.NEVER_TOGETHER
    assert len(CASES) <= 7


@pytest.mark.parametrize("case", [marked(case) for case in CASES])
def test_features_together(case, checkpoint, tmp_path):
    (draft,) = case.intersection(("mtp", "dspark")) or (None,)
    folder = checkpoint(draft=draft, **TWO_LAYERS)
    assert len(LONG) > CHUNK
    for seen in run(case, folder, tmp_path):
        assert seen.is_async and (seen.drafted > 0) == bool(case.intersection(DRAFTED))
        assert "dummy" not in case or seen.dummy.logprobs.isfinite().all()
        assert_agrees(folder, seen.whole, REPLY)
        assert min(cached for cached, _ in seen.hits) >= 256
        assert_agrees(folder, [result for _, result in seen.hits], REPLY)
        assert embedded_errors(folder, seen.embedded).mean() < MEAN_ERROR
        assert 1 <= min(seen.ranks) <= max(seen.ranks) <= 384
        # Of 384 logits with a spread of 1, one or two lie within the usual error of any other.
        assert (torch.tensor(seen.ranks) - true_ranks(folder, LONG)).abs().median() <= 2
