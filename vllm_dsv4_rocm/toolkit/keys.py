"""The servers' API key: read as it was meant, and sent to nobody else. No message shows it."""

import os
from collections.abc import Iterable

from vllm_dsv4_rocm.errors import SetupError

VARIABLE = "VLLM_API_KEY"


def check(key: str, source: str) -> None:
    """A client could not send any other, and its library's error would quote it."""
    if not key.strip():
        raise SetupError(f"{source} is blank, so it would guard nothing. Give a key, or drop it.")
    if key != key.strip() or not (key.isascii() and key.isprintable()):
        raise SetupError(
            f"{source} holds a space at an end, a line break or a character outside ASCII, "
            "which no HTTP header can. Type it again."
        )


def from_environment() -> str | None:
    """Without the line end that pasting adds. The processes that this one starts get the same."""
    if not (given := os.environ.get(VARIABLE)):
        return None
    check(key := given.strip(), VARIABLE)
    os.environ[VARIABLE] = key
    return key


def keep_from_proxies(hosts: Iterable[str]) -> None:
    """Have this process's HTTP clients reach these hosts directly."""
    exempt = (os.environ.get("NO_PROXY"), os.environ.get("no_proxy"), *hosts)
    listed = dict.fromkeys(filter(None, exempt))
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = ",".join(listed)
