"""A seeded set of deployments in which every two of vLLM's features meet at least once."""

import itertools
import random

Case = frozenset[str]

LAYOUTS = ("tp", "pp", "dp")
ALTERNATIVES = (("mtp", "dspark"), ("transfer", "offload"), ("dummy", "sharded"))
"""An engine has at most one of each."""
EVERYWHERE = ("prefix caching", "chunked prefill", "async", "prompt logprobs", "prompt embeds")
"""They cost no further process, so every case has them all."""
FEATURES = (*LAYOUTS, *itertools.chain(*ALTERNATIVES), *EVERYWHERE)
TITLES = {
    "tp": "tensor parallelism",
    "pp": "pipeline parallelism",
    "dp": "data and expert parallelism",
    "mtp": "the MTP draft",
    "dspark": "the DSpark draft",
    "ngram": "ngram drafts",
    "transfer": "KV transfer",
    "offload": "KV offload",
    "dummy": "--load-format dummy",
    "sharded": "--load-format sharded_state",
    "prefix caching": "prefix caching",
    "chunked prefill": "chunked prefill",
    "async": "async scheduling",
    "prompt logprobs": "prompt log-probabilities",
    "prompt embeds": "prompt embeddings",
}
"""Their rows in docs/features.md."""

NEVER_TOGETHER = {
    *map(frozenset, ALTERNATIVES),
    # NixlConnector refuses pipeline stages with several kinds of MLA cache.
    frozenset({"pp", "transfer"}),
    # vLLM offloads only from a GPU, and these would take several.
    *(frozenset({layout, "offload"}) for layout in LAYOUTS),
}

QUICK = frozenset({"ngram", "dummy", *EVERYWHERE})
"""One rank. Its 63 drafts a step make a decode as long as a prefill."""


def pairs(features):
    return set(map(frozenset, itertools.combinations(features, 2)))


def ranks(case):
    return 2 ** len(case.intersection(LAYOUTS))


def _candidates():
    groups = [*((layout,) for layout in LAYOUTS), *ALTERNATIVES]
    for choice in itertools.product(*((None, *group) for group in groups)):
        case = frozenset(filter(None, choice)).union(EVERYWHERE)
        if ranks(case) <= 4 and not pairs(case) & NEVER_TOGETHER:
            yield case


def _greedy_cover(covers, rng):
    left, chosen = pairs(FEATURES) - NEVER_TOGETHER - pairs(QUICK), []
    while left:
        case = max(covers, key=lambda case: (len(covers[case] & left), rng.random()))
        left -= covers[case]
        chosen.append(case)
    return chosen


def covering_set(seed=0):
    """The cheapest of some greedy searches. `QUICK` comes first."""
    rng, covers = random.Random(seed), {case: pairs(case) for case in _candidates()}
    found = [_greedy_cover(covers, rng) for _ in range(30)]
    return [QUICK, *min(found, key=lambda cases: (len(cases), sum(map(ranks, cases))))]


def name(case):
    return "+".join(feature for feature in (*FEATURES, "ngram") if feature in case - {*EVERYWHERE})
