"""Who can reach a server: this machine alone, unless it has a key or the user names a --host."""

import os

from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit import keys
from vllm_dsv4_rocm.toolkit.recipes.flags import Flags

LOOPBACK = "127.0.0.1"
GUARD = "vllm_dsv4_rocm.middleware.RequireKey"
NOTICE = (
    f"It listens on this machine only. To open it, set {keys.VARIABLE}, "
    "or give --host 0.0.0.0 to serve anyone with no key."
)


def _has_key(flags: Flags) -> bool:
    from_environment = keys.from_environment()
    for key in flags.args.api_key or ():
        # vLLM reads a blank word, and the word None, as no key.
        keys.check(key or "", "--api-key")
    return bool(flags.args.api_key or from_environment)


def stays_local(flags: Flags) -> bool:
    """Whether nothing in `flags` says who may reach its port, if it has one."""
    args = flags.args
    if flags.has("host") and not (args.host or "").strip():
        raise SetupError("--host is blank, which vLLM takes for every interface. Name an address.")
    return not (_has_key(flags) or args.host or args.headless or args.uds)


def guard(flags: Flags) -> list[str]:
    """The flags that make a key count on every route."""
    args = flags.args
    if not _has_key(flags) or args.headless or GUARD in args.middleware:
        return []
    if args.grpc or os.environ.get("VLLM_USE_RUST_FRONTEND", "0") != "0":
        raise SetupError(
            "With --grpc or VLLM_USE_RUST_FRONTEND, vLLM may answer some requests without the key. "
            "Drop that, or guard the server otherwise and give it a --host and no key."
        )
    return ["--middleware", GUARD]
