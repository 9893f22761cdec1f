"""Text that can be published: no secret, host, address, user or folder of this machine."""

import contextlib
import getpass
import ipaddress
import re
import socket
from collections.abc import Mapping, Sequence

from vllm_dsv4_rocm.toolkit.recipes import secrets

_SECRET_VARIABLE = re.compile(r"KEY|TOKEN(?!S|IZER)|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_SHORTEST_SECRET = 6
"""A variable's shorter value, such as 1, is a switch."""
_AUTHORITY = re.compile(r"(?<=://)(?!127\.0\.0\.1\b)[^\s/'\"]+")
_ADDRESS = re.compile(r"(?<![\w.])(?:(?:\d{1,3}\.){3}\d{1,3}|(?:[\da-f]{0,4}:){2,7}[\da-f]{1,4})\b")
_PATH = re.compile(r"(?:(?<![\w./-])|(?<=://))(?:~|/(?!v1/)[\w.@+-]+)(?:/[\w.@+-]+)+")
_IN_A_LIBRARY = re.compile(r"(?:site-packages/|dist-packages/|(?=vllm_dsv4_rocm/|dsv4_kernels/))")


def _address(found: re.Match[str]) -> str:
    with contextlib.suppress(ValueError):
        if not ipaddress.ip_address(found[0]).is_loopback:
            return "ADDRESS"
    return found[0]


def _path(found: re.Match[str]) -> str:
    """A traceback still names its source files."""
    *folders, inside = _IN_A_LIBRARY.split(found[0])
    return f".../{inside}" if folders else "PATH"


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return ""


class Scrubber:
    def __init__(
        self, environment: Mapping[str, str], words: Sequence[str], names: Mapping[str, str]
    ) -> None:
        """`words` are the commands' flags. `names` has more texts, and what stands for each."""
        self._words = list(words)
        hidden = {
            value.strip(): "REDACTED"
            for name, value in environment.items()
            if _SECRET_VARIABLE.search(name) and len(value.strip()) >= _SHORTEST_SECRET
        }
        self._texts = sorted((hidden | dict(names)).items(), key=lambda pair: -len(pair[0]))
        known = {socket.gethostname().partition(".")[0]: "HOST", _user(): "USER"}
        # A host's domain follows its name. A container's host or user is often called vllm.
        self._patterns = [
            (re.compile(rf"(?<![a-z\d]){re.escape(name)}(?![a-z\d])(\.[\w-]+)*", re.I), mask)
            for name, mask in known.items()
            if name and name.lower() not in ("vllm", "root", "localhost")
        ]

    def __call__(self, text: str) -> str:
        for secret, mask in self._texts:
            text = text.replace(secret, mask)
        text = secrets.scrubbed(text, self._words)
        text = _ADDRESS.sub(_address, _PATH.sub(_path, _AUTHORITY.sub("HOST", text)))
        for pattern, mask in self._patterns:
            text = pattern.sub(mask, text)
        return text
