"""Hide a passcode in a long text, and ask a server to repeat it: cold, cached and in a crowd.

Past 4,096 tokens the indexer discards rows, so only a working one finds the passcode.
"""

import random
import re
import statistics
import uuid
from collections.abc import Sequence
from typing import NamedTuple

from vllm_dsv4_rocm.toolkit.evaluation.client import Metrics, Model, Reply, Server, at_once, total

THRESHOLD = 4096
"""Up to here Pro's indexer keeps every row. Flash's keeps them up to half of that."""
MAX_LENGTH = 1 << 24
REPLY = 16
MAX_DIFFERENCE = 0.5
"""Between the log-probabilities of two answers to one prompt. Batches change the rounding, so they
are never equal. It was not measured on real weights."""
CACHEABLE = 1024
"""A hit is whole blocks, of which a draft gives one back. From here on it is half of the prompt."""

_WHO = ("ferryman", "baker", "surveyor", "night nurse", "beekeeper", "archivist", "tailor")
_DID = ("painted", "counted", "repaired", "borrowed", "measured", "forgot", "polished", "sold")
_WHAT = ("a lantern", "the ladders", "an old map", "some barrels", "the east gate", "a violin")
_WHEN = ("at dawn", "before the storm", "on market day", "after supper", "in late spring")
_QUESTION = "\n\nQuestion: What is the passcode of the vault?\nAnswer: The passcode is"
_FEWEST_TOKENS = 4
"""For a sentence, which has seven words or more."""
_WHOLE = 0.8
"""The least share of the expected tokens that a server counts in a prompt that it has not cut."""


class Trial(NamedTuple):
    """A prompt, and the answer that it got alone and with nothing cached."""

    prompt: str
    code: str
    salt: str
    reply: Reply
    is_whole: bool
    """False if the server read much less than was sent."""

    @property
    def found(self) -> bool:
        return repeats(self.reply.text, self.code)

    @property
    def tokens(self) -> int:
        return self.reply.prompt_tokens


class Retrial(NamedTuple):
    """Another answer to the same prompt."""

    cold: Trial
    reply: Reply

    @property
    def difference(self) -> float | None:
        """The mean over the cold answer's tokens, until the answers part and contexts differ."""
        gaps = []
        for cold, again in zip(self.cold.reply.tokens, self.reply.tokens, strict=False):
            if cold.text != again.text:
                at_most = min([again.logprob, *again.likeliest.values()])
                gaps.append(abs(cold.logprob - again.likeliest.get(cold.text, at_most)))
                break
            gaps.append(abs(cold.logprob - again.logprob))
        return statistics.fmean(gaps) if gaps else None

    @property
    def agrees(self) -> bool:
        is_lost = self.cold.found and not repeats(self.reply.text, self.cold.code)
        return not is_lost and (self.difference or 0) <= MAX_DIFFERENCE

    @property
    def missed_the_cache(self) -> bool:
        cached, tokens = self.reply.cached_tokens, self.cold.tokens
        return cached is not None and tokens >= CACHEABLE and cached < tokens // 2


def _filler(sentences: int, source: random.Random) -> list[str]:
    parts = (_WHO, _DID, _WHAT, _WHEN)
    return [f"The {' '.join(map(source.choice, parts))}." for _ in range(sentences)]


def repeats(reply: str, code: str) -> bool:
    """Models also write 1234567 as 1,234,567 or 123 4567."""
    digits = r"[\s,.'_-]?".join(code)
    return re.search(rf"(?<!\d){digits}(?!\d)", reply) is not None


def ask_cold(server: Server, model: Model, length: int, depth: int) -> Trial:
    """A prompt of just under `length` tokens, with the passcode at `depth` percent."""
    salt = uuid.uuid4().hex
    sample = _filler(min(length // 64 + 1, 400), random.Random(0))
    counted = server.complete(model, " ".join(sample), 1, salt).prompt_tokens
    # A count that is too low must not blow the prompt up. It shows in `is_whole`.
    each = max(counted / len(sample), _FEWEST_TOKENS)
    source = random.Random(f"{length} {depth}")
    code = str(source.randrange(10**6, 10**7))
    # The margin covers the question, the reply and the sample's error.
    text = _filler(max(int(0.96 * length / each) - 8, 0), source)
    expected = each * len(text)
    text.insert(len(text) * depth // 100, f"The passcode of the vault is {code}.")
    prompt = " ".join(text) + _QUESTION
    reply = server.complete(model, prompt, REPLY, salt)
    return Trial(prompt, code, salt, reply, reply.prompt_tokens >= _WHOLE * expected)


def ask_cached(server: Server, model: Model, metrics: Metrics, cold: Trial) -> Retrial:
    """Call it right after `ask_cold`, before other prompts can push that one out."""
    before = metrics.read()
    reply = server.complete(model, cold.prompt, REPLY, cold.salt)
    if reply.cached_tokens is None and before:
        hits = [
            total(now, "prefix_cache_hits") - total(then, "prefix_cache_hits")
            for then, now in zip(before, metrics.read(), strict=True)
        ]
        # Both sides of a split pair may hit, and other clients' hits are counted too.
        reply = reply._replace(cached_tokens=min(max(hits), cold.tokens))
    return Retrial(cold, reply)


def ask_at_once(server: Server, model: Model, trials: Sequence[Trial]) -> list[Retrial]:
    """Cold again, and each twice, so that a request hits blocks which its twin is still filling."""
    salt = uuid.uuid4().hex

    def ask(cold: Trial) -> Retrial:
        return Retrial(cold, server.complete(model, cold.prompt, REPLY, salt))

    return at_once(ask, [trial for trial in trials for _ in range(2)])
