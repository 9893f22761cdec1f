"""Seeded traffic through the real scheduler, and the bytes that each request leaves in the caches.

A layer's input differs in its last bits from one batch to another. So here attention gets small
integers that depend only on the token, and its projections have weights whose sums are exact.
"""

import collections
import itertools
import random
from typing import NamedTuple

import torch

from dsv4_kernels.dims import BLOCK_SIZE, INDEX_HEAD_DIM, KV_DATA_BYTES
from dsv4_kernels.kv_cache import CacheFormat
from tests.harness import prompt

REPLY = 7
_WRITING = ("fused_wqa_wkv", "fused_wkv_wgate")


class Arrival(NamedTuple):
    step: int
    tokens: list[int]
    n: int


class Outcome(NamedTuple):
    differences: list[str]
    seen: collections.Counter
    """What the traffic led to."""


def make_exact(model):
    random = torch.Generator().manual_seed(0)

    def small_integers(like, *shape):
        return torch.randint(-2, 3, shape, generator=random).to(like)

    for name, weight in model.named_parameters():
        if name.split(".")[-2] in _WRITING:
            weight.data.copy_(small_integers(weight, *weight.shape) / 32)
    embedding = model.model.embed_tokens.weight
    for layer in model.model.layers:
        _feed(layer, small_integers(embedding, *embedding.shape))


def _feed(layer, table):
    step = {}
    layer.register_forward_pre_hook(lambda _, args: step.update(token_ids=args[3]))
    layer.attn.register_forward_pre_hook(lambda _, args: (table[step["token_ids"]], *args[1:]))


def traffic(seed, shared_blocks):
    """Requests that share a new prefix, one that does not, and the step that preempts them all."""
    rng = random.Random(seed)
    prefix = prompt(shared_blocks * BLOCK_SIZE, seed)

    def arrival(step, n=1):
        return Arrival(step, prefix + prompt(rng.randint(4, 24), rng.randrange(1 << 30)), n)

    arrivals = [arrival(0, n=2), arrival(rng.randint(0, 2))]
    rng.shuffle(arrivals)
    # It comes first, so that what is left of the step cuts the prefix.
    arrivals.insert(0, Arrival(0, prompt(rng.randint(30, 60), seed + 1), 1))
    return arrivals, rng.randint(3, 5)


def _row(cache, block, index):
    """A page holds its rows' values, and then their scales."""
    page = cache.kv_cache[block]
    if cache.format is CacheFormat.STATE:
        return page[index].view(torch.uint8).to("cpu", copy=True)
    (rows, width), flat = page.shape, page.flatten()
    values = INDEX_HEAD_DIM if cache.format is CacheFormat.INDEX_KEYS else KV_DATA_BYTES
    scales = flat[rows * values : rows * width].view(rows, -1)
    return torch.cat((flat[: rows * values].view(rows, -1)[index], scales[index])).cpu()


class Watched:
    """An engine that keeps a request's rows whenever its blocks are about to be freed."""

    def __init__(self, llm):
        self.engine = llm.llm_engine
        self.scheduler = self.engine.engine_core.engine_core.scheduler
        config = self.engine.vllm_config
        self._caches = config.compilation_config.static_forward_context
        # A draft's caches follow from the target's outputs, which are not exact.
        layers = range(config.model_config.hf_config.num_hidden_layers)
        self._own = tuple(f"model.layers.{index}." for index in layers)
        self._kept, self._seen = collections.defaultdict(list), collections.Counter()
        self._solo, self._ids = {}, itertools.count()
        manager = self.scheduler.kv_cache_manager
        free = manager.free

        def keep_and_free(request, *args, **options):
            self._kept[request].append(self._rows_of(request))
            free(request, *args, **options)

        manager.free = keep_and_free

    def _rows_of(self, request):
        length, rows = min(request.num_computed_tokens, request.num_tokens - 1), {}
        tables = self.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        groups = self.scheduler.kv_cache_config.kv_cache_groups
        for group, table in zip(groups, tables, strict=True):
            for name in (name for name in group.layer_names if name.startswith(self._own)):
                cache = self._caches[name]
                ratio, page_size = getattr(cache, "compress_ratio", 1), cache.kv_cache.shape[1]
                reach = getattr(cache, "window_size", getattr(cache, "sliding_window", None))
                first = 0 if reach is None else max(0, length + 1 - reach)
                for index in range(first, length // ratio):
                    rows[name, index] = _row(cache, table[index // page_size], index % page_size)
        return rows

    def _add(self, tokens, **sampling):
        from vllm import SamplingParams

        params = SamplingParams(ignore_eos=True, detokenize=False, **sampling)
        self.engine.add_request(str(next(self._ids)), {"prompt_token_ids": tokens}, params)

    def _step(self):
        before = {r: len(r.output_token_ids) for r in self.scheduler.running}
        drafts = {r: len(r.spec_token_ids) for r in before}
        outputs = self.engine.step()
        self._seen["hits"] += sum(bool(output.num_cached_tokens) for output in outputs)
        self._seen["cuts"] += sum(not r.output_token_ids for r in self.scheduler.running)
        for request in (r for r in before if drafts[r] and not r.is_finished()):
            accepted = len(request.output_token_ids) - before[request] - 1
            self._seen["accepted drafts"] += accepted > 0
            self._seen["rejected drafts"] += 0 <= accepted < drafts[request]

    def _together(self, arrivals, preempt_at):
        step = 0
        assert self.engine.reset_prefix_cache()
        while step <= max(each.step for each in arrivals) or self.engine.has_unfinished_requests():
            for index, arrival in enumerate(arrivals):
                if arrival.step == step:
                    self._add(arrival.tokens, n=arrival.n, max_tokens=REPLY, seed=index, top_p=0.9)
            if step == preempt_at:
                self._seen["preemptions"] += len(self.scheduler.running)
                assert self.engine.reset_prefix_cache(reset_running_requests=True)
            self._step()
            step += 1
        assert len(self._kept) == sum(arrival.n for arrival in arrivals)
        return [self._kept.popitem() for _ in range(len(self._kept))]

    def _alone(self, tokens):
        if tokens not in self._solo:
            assert self.engine.reset_prefix_cache()
            self._add(list(tokens), max_tokens=1)
            while self.engine.has_unfinished_requests():
                self.engine.step()
            _, (self._solo[tokens],) = self._kept.popitem()
        return self._solo[tokens]

    def compare(self, arrivals, preempt_at):
        self._seen, differences = collections.Counter(), []
        for request, kept in self._together(arrivals, preempt_at):
            solo = self._alone(tuple(request.all_token_ids)[:-1])
            assert kept[-1].keys() == solo.keys() and all(row.any() for row in solo.values())
            # At a preemption, the windows reach further back than they do in the end.
            for (name, index), row in (x for rows in kept for x in rows.items() if x[0] in solo):
                self._seen[name.rpartition(".")[2]] += 1
                if count := int((row != solo[name, index]).sum()):
                    differences.append(f"{name}, row {index}: {count} of {len(row)} bytes")
        return Outcome(differences, self._seen)
