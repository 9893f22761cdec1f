"""A draft's acceptance length, against the published one.

The target checks every drafted token, so a broken draft changes no answer. It only costs speed.
"""

from typing import NamedTuple

from vllm_dsv4_rocm.toolkit.evaluation.client import Metrics, Model, Server, at_once, total

LEAST_SHARE = 0.5
"""Of the published accepted tokens a step. It leaves room for other prompts and greedy drafts."""
_REPLY = 1024
_TASKS = (
    "Write a Python class for a least-recently-used cache whose entries also expire, with tests.",
    "Write a C function that parses an IPv4 address, and rejects every malformed input.",
    "Write a Rust function that merges overlapping intervals, and explain its complexity.",
    "Write a SQL query for each customer's three largest orders of last year, with the schema.",
    "Write a TypeScript function that retries a promise with exponential backoff and a deadline.",
    "Write a Go program that counts the words of many files with a pool of workers.",
    "Write a Java method that sorts a graph topologically, and reports a cycle if there is one.",
    "Write a Bash script that keeps the five newest backups in a folder and removes the others.",
)


class _Curve(NamedTuple):
    title: str
    mark: str
    """Part of the model's name."""
    lengths: dict[int, float]
    """By the number of drafted tokens."""


# InferenceX's, on SPEED-Bench's coding prompts with thinking on. docs/acceptance.md has the rest.
_PUBLISHED = (
    _Curve(
        "V4-Pro-0813 with DSpark",
        "pro-0813",
        {1: 1.84, 2: 2.51, 3: 3.01, 4: 3.36, 5: 3.61, 6: 3.77, 7: 3.73, 8: 3.47},
    ),
    _Curve("V4.1-Flash with DSpark", "v4.1-flash", {5: 3.51}),
)
_LOWEST = {1: 1.79, 2: 2.27, 3: 2.49, 4: 2.54, 5: 2.55, 6: 2.55, 7: 2.54, 8: 2.58}
"""V4-Pro's with MTP, which also stands for the models that have no figure."""


class Acceptance(NamedTuple):
    drafted: int
    """The most tokens a step."""
    length: float
    """Tokens a step, with the one that the target adds."""
    published: float
    published_for: str

    @property
    def is_enough(self) -> bool:
        return self.length - 1 >= LEAST_SHARE * (self.published - 1)


def _published(model: Model, drafted: int) -> tuple[float, str]:
    names = f"{model.name} {model.source}".lower()
    for curve in _PUBLISHED:
        if curve.mark in names and drafted in curve.lengths:
            return curve.lengths[drafted], curve.title
    return _LOWEST[min(drafted, max(_LOWEST))], "V4-Pro with MTP, the lowest"


def measure(server: Server, model: Model, metrics: Metrics) -> Acceptance | None:
    """None if no server has a draft. A passcode is too easy to draft, so these are coding tasks."""
    before = [each for samples in metrics.read() for each in samples]
    by_position = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
    drafted = len({each.labels["position"] for each in before if each.name == by_position})
    if not drafted:
        return None
    most = min(_REPLY, model.limit // 2) if model.limit else _REPLY
    at_once(lambda task: server.think(model, task, most), _TASKS)
    after = [each for samples in metrics.read() for each in samples]
    steps, accepted = (
        total(after, counter) - total(before, counter)
        for counter in ("spec_decode_num_drafts", "spec_decode_num_accepted_tokens")
    )
    return Acceptance(drafted, 1 + accepted / max(steps, 1), *_published(model, drafted))
