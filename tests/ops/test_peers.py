"""The indexer's picks when ranks share its rows. Here one process plays each rank in turn."""

import collections

import pytest
import torch

from dsv4_kernels import indexer as selection
from dsv4_kernels.cases import RandomBatch, Rng, indexer
from dsv4_kernels.device import detect
from dsv4_kernels.indexer import Peers, select_rows
from dsv4_kernels.registry import OPS, Ops, triton_ops

TOP_K = 24
STEPS = {
    "fewer tokens than ranks": [(400, 1), (90, 1)],
    "drafts that a share cuts": [(300, 7), (700, 7), (40, 7)],
    "decodes, and prefills that a share cuts": [(300, 7), (250, 67), (130, 70), (900, 1)],
}


def arguments(device, requests):
    step = RandomBatch(Rng(device), requests, padding=1)
    query, keys, *_ = indexer.index_logits(step, 16).args
    runs = tuple(run._replace(query_len=7) for run in step.batch.runs)
    return query, keys, step.batch._replace(runs=runs), TOP_K


@pytest.mark.parametrize("requests", STEPS.values(), ids=STEPS)
def test_three_ranks_pick_what_one_does(device, requests):
    ops, args, size = triton_ops(detect(device)), arguments(device, requests), 3
    sent = collections.defaultdict(list)

    def play(rank):
        """What it gathers is whole only for the last rank."""
        numbers = iter(range(len(args[2].runs)))

        def all_gather(picks):
            parts = sent[next(numbers)]
            parts.append(picks.clone())
            return torch.cat(parts + [picks] * (size - len(parts)))

        return select_rows(ops, *args, Peers(rank, size, all_gather, lambda *_: True))

    *_, shared = map(play, range(size))
    assert sent and shared.equal(select_rows(ops, *args))


def test_a_prefill_gathers_its_keys_once_for_all_chunks_of_logits(device, monkeypatch):
    calls, args = collections.Counter(), arguments(device, [(600, 70)])
    whole = select_rows(Ops({}), *args)

    def counted(name):
        return lambda *args: calls.update([name]) or OPS[name].reference(*args)

    monkeypatch.setattr(selection, "max_logits_bytes", lambda _: 16 * 4 * 670 // 4)
    assert select_rows(Ops({name: counted(name) for name in OPS}), *args).equal(whole)
    assert (calls["gather_index_keys"], calls["prefill_logits"]) == (1, 5)
