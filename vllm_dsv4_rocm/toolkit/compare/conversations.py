"""The traffic that both servers get. Its tokens are random, and the same in every run."""

import random
from dataclasses import dataclass

_FIRST_ORDINARY_TOKEN = 3
_SCORED_PROMPT, _SCORED_REPLY = 8192, 256
"""From 4,096 tokens on, every released indexer discards rows."""


@dataclass(frozen=True)
class Load:
    concurrency: tuple[int, ...]
    context: int
    """The tokens that a conversation has before its first turn."""
    turns: int
    turn_tokens: int
    """What each turn adds to the prompt."""
    reply_tokens: int

    @property
    def longest(self) -> int:
        return self.context + self.turns * self.turn_tokens + self.reply_tokens


AGENTIC = Load((1, 4, 16, 32), context=1 << 17, turns=4, turn_tokens=4096, reply_tokens=850)
"""As reported of InferenceX's agentic traces: 135,000 tokens, 97% cached, and replies of 850."""
FOR_A_CPU = Load((1, 2), context=768, turns=1, turn_tokens=32, reply_tokens=8)


@dataclass(frozen=True)
class Conversations:
    load: Load
    vocab_size: int

    def _tokens(self, seed: str, length: int) -> list[int]:
        return random.Random(seed).choices(range(_FIRST_ORDINARY_TOKEN, self.vocab_size), k=length)

    def history(self, user: int) -> list[int]:
        """No two users share a prefix."""
        return self._tokens(f"user {user}", self.load.context)

    def prompts(self, user: int, branch: str) -> list[list[int]]:
        """Each continues the one before. Branches share nothing but the history.

        A server's own reply is left out, since the other server's would differ.
        """
        prompts, prompt = [], self.history(user)
        for turn in range(self.load.turns):
            prompt = prompt + self._tokens(f"{user} {branch} {turn}", self.load.turn_tokens)
            prompts.append(prompt)
        return prompts

    def to_score(self) -> tuple[list[int], int]:
        """A prompt, and the length of a reply, for comparing log-probabilities."""
        prompt = self._tokens("scored", min(self.load.context, _SCORED_PROMPT))
        return prompt, min(self.load.reply_tokens, _SCORED_REPLY)
