"""Name the conversation that a request belongs to, for the router's sticky policy.

A request continues a conversation if it begins with the whole of an earlier request. A prefix that
is only shared, such as a system prompt or worked examples, was never a whole request. The router's
own `cache_aware` takes it for a match, and so sends every conversation to one server.
"""

import array
import hashlib
import json
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

from cachetools import LRUCache

_REMEMBERED = 1 << 17
"""Requests. Only digests are kept."""
_CHUNK = 512
"""Bytes. A request is found by the digest of its whole chunks, and then by that of the rest."""


class _Request(NamedTuple):
    conversation: str
    is_first: bool


def _words(content: Any) -> str:
    """The text alone, since clients move cache marks and turn strings into lists of parts."""
    if isinstance(content, list):
        return "".join(map(_words, content))
    if isinstance(content, dict):
        return _words([content.get(name) for name in ("content", "text", "output")])
    return content if isinstance(content, str) else ""


def _is_reply(message: Any) -> bool:
    return isinstance(message, dict) and (
        message.get("role") == "assistant" or message.get("type") == "reasoning"
    )


def _lasting_part(body: dict[str, Any]) -> bytes:
    """What the next turn will begin with. Clients drop the reasoning from earlier replies."""
    prompt = next(filter(None, map(body.get, ("messages", "input", "prompt", "token_ids"))), "")
    if isinstance(prompt, list) and isinstance(prompt[0], int):
        # A templated prompt ends with <think>, where the next turn has </think>.
        return array.array("q", prompt[:-1]).tobytes()
    if isinstance(prompt, list):
        text = "".join(f"{words}\0" for m in prompt if not _is_reply(m) and (words := _words(m)))
    else:
        text = _words(prompt).removesuffix("<think>")
    return text.encode(errors="replace")


class Conversations:
    def __init__(self) -> None:
        self._requests: LRUCache[bytes, _Request] = LRUCache(_REMEMBERED)
        self._rests: LRUCache[bytes, set[int]] = LRUCache(_REMEMBERED)
        """By the digest of some whole chunks, how many more bytes each such request had."""

    def name(self, request: bytes) -> str | None:
        """None if it has no prompt, or is malformed. The server then says what is wrong."""
        try:
            body = json.loads(request)
            if not isinstance(body, dict):
                return None
            if session := body.get("session_id"):
                return uuid.uuid5(uuid.NAMESPACE_OID, ascii(session)).hex
            text = _lasting_part(body)
        except (ValueError, TypeError, OverflowError, RecursionError):
            return None
        return self._follow(text, ascii(body.get("cache_salt"))) if text else None

    def _follow(self, text: bytes, salt: str) -> str:
        chunks = list(_chunks(text, salt))
        last, rest = chunks[-1]
        whole = _extended(last, rest)
        earlier = next(self._beginnings(chunks), None)
        if earlier is None:
            request = _Request(uuid.uuid4().hex, is_first=True)
        elif earlier == whole:
            request = self._requests[whole]
        else:
            before = self._requests[earlier]
            request = before._replace(is_first=False)
            # Many conversations may open alike, as after a request that warms a system prompt.
            if before.is_first:
                del self._requests[earlier]
        self._requests[whole] = request
        self._rests.setdefault(last, set()).add(len(rest))
        return request.conversation

    def _beginnings(self, chunks: list[tuple[bytes, bytes]]) -> Iterator[bytes]:
        """The digests of the earlier requests that this one begins with, the longest first."""
        for before, chunk in reversed(chunks):
            for length in sorted(self._rests.get(before, ()), reverse=True):
                if (digest := _extended(before, chunk[:length])) in self._requests:
                    yield digest


def _extended(digest: bytes, more: bytes) -> bytes:
    return hashlib.sha256(digest + more).digest()


def _chunks(text: bytes, salt: str) -> Iterator[tuple[bytes, bytes]]:
    """Each after the digest of all before it. The last is short, or empty."""
    digest = _extended(b"", salt.encode())
    for start in range(0, len(text) + 1, _CHUNK):
        yield digest, (chunk := text[start : start + _CHUNK])
        digest = _extended(digest, chunk)
