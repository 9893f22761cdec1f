"""The commands, GPUs and ports of two servers and a router on one machine."""

import json
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.servers import Service

LOOPBACK = "127.0.0.1"
KEY_CHECK = "/authorized"
"""It answers 200 to the right key. The router asks there about those who reach it directly."""
_SELF = (sys.executable, "-m", "vllm_dsv4_rocm")
_METRICS = 3
"""The router's Prometheus port, counted from its own."""
_TRANSFER = "--kv-transfer-config"
_REFUSED = {
    "--api-key": "Set VLLM_API_KEY, which the router enforces too.",
    "--docker": "Run `split` itself in the container.",
    "--json": "Use --dry-run.",
    "--kv-offloading-size": "With it, vLLM would drop the NIXL connector.",
    **dict.fromkeys(
        ("--host", "--port", "--uds", "--headless", "--dry-run"),
        "`split` settles that for all three servers.",
    ),
}


class _Role(NamedTuple):
    kv_role: str
    http: int
    side_channel: int
    """Both count from the router's port. Data-parallel rank N adds N to its side channel's."""


_ROLES = {"prefill": _Role("kv_producer", 1, 100), "decode": _Role("kv_consumer", 2, 200)}
HIGHEST_PORT = 65535 - 300


class Side(NamedTuple):
    name: str
    gpus: Sequence[str]
    """Empty on a CPU."""
    flags: Sequence[str]
    """The user's, for `dsv4-rocm serve`."""


def divide(
    visible: Sequence[str], prefill: Sequence[str] | None, decode: Sequence[str] | None
) -> tuple[Sequence[str], Sequence[str]]:
    """Half of the GPUs each. If only one side's are named, the other gets the rest."""
    if not prefill:
        prefill = (
            [g for g in visible if g not in decode] if decode else visible[: len(visible) // 2]
        )
    decode = decode or [gpu for gpu in visible if gpu not in prefill]
    if not prefill or not decode:
        raise SetupError(
            f"Each server needs a GPU, and {len(visible)} are visible. "
            "Name both --prefill-gpus and --decode-gpus, or use `dsv4-rocm serve`."
        )
    return prefill, decode


def _check_flags(flags: Sequence[str]) -> None:
    for word in flags:
        name = word.partition("=")[0].replace("_", "-")
        if name in _REFUSED:
            raise SetupError(f"The prefill and decode servers take no {name}. {_REFUSED[name]}")
        if name.startswith(f"{_TRANSFER}."):
            raise SetupError(
                f"With {name}, vLLM would drop the connector. Give {_TRANSFER} as a whole."
            )


def server(model: str, side: Side, port: int, environment: Mapping[str, str]) -> Service:
    """`port` is the router's. The user's flags follow our defaults, and so win over them."""
    _check_flags(side.flags)
    role = _ROLES[side.name]
    transfer = {"kv_connector": "NixlConnector", "kv_role": role.kv_role}
    env = {
        "VLLM_NIXL_SIDE_CHANNEL_HOST": LOOPBACK,
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port + role.side_channel),
    }
    if side.gpus:
        # vLLM refuses to start if these differ.
        env |= dict.fromkeys(("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), ",".join(side.gpus))
    else:
        transfer["kv_buffer_device"] = "cpu"
        over_loopback = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
        env |= {name: environment.get(name, value) for name, value in over_loopback.items()}
    # The prefill and decode recipes have the connector as well, but the user may choose another.
    defaults = ["--recipe", side.name if side.gpus else "cpu"]
    defaults += [_TRANSFER, json.dumps(transfer)]
    address = ["--host", LOOPBACK, "--port", str(port + role.http)]
    argv = [*_SELF, "serve", model, *defaults, *address, *side.flags]
    return Service(side.name, LOOPBACK, port + role.http, argv, env)


def _reached_at(host: str) -> str:
    return {"0.0.0.0": LOOPBACK, "": LOOPBACK, "::": "::1"}.get(host, host)


def url(host: str, port: int) -> str:
    """Where this machine reaches what listens there."""
    return Service("", _reached_at(host), port, ()).url


def router(host: str, port: int, servers: Sequence[Service], flags: Sequence[str]) -> Service:
    argv = [*_SELF, "router", "--prometheus-port", str(port + _METRICS), *flags]
    for each in servers:
        argv += [f"--{each.name}", each.url]
    argv += ["--host", host, "--port", str(port)]
    return Service("router", _reached_at(host), port, argv)


def bound(host: str, port: int) -> socket.socket:
    """A socket that does not listen yet."""
    made = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        made.bind((host, port))
    except (OSError, OverflowError) as error:
        made.close()
        cause = getattr(error, "strerror", error)
        raise SetupError(
            f"Cannot listen on {host}, port {port}: {cause}. Change --host or --port."
        ) from None
    return made


def check_ports(host: str, port: int, sides: Sequence[Side]) -> None:
    """Otherwise another program could pass for a healthy server, or stop ours after its load."""
    offsets = [_METRICS]
    for side in sides:
        role = _ROLES[side.name]
        offsets += [role.http, *(role.side_channel + n for n in range(len(side.gpus) or 1))]
    for address in [(host, port), *((LOOPBACK, port + offset) for offset in offsets)]:
        bound(*address).close()
