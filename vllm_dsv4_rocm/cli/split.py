"""Start a prefill server, a decode server and vLLM's router on this machine.

Flags that are not listed here go to `dsv4-rocm serve` for both servers, after MODEL.
A signal, or the end of any one of the three, stops them all.
"""

import argparse
import os
import shlex

from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.cli.support import positive
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit import display, keys
from vllm_dsv4_rocm.toolkit.servers import Service, Supervisor
from vllm_dsv4_rocm.toolkit.split import layout, router


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"a shell could not read it: {error}") from None


def _gpus(text: str) -> list[str]:
    ids = [part.strip() for part in text.split(",")]
    if not all(ids) or len(set(ids)) < len(ids):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of distinct GPUs, as in 0,1")
    return ids


def _port(text: str) -> int:
    if positive(text) > layout.HIGHEST_PORT:
        raise argparse.ArgumentTypeError(f"the highest is {layout.HIGHEST_PORT}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a hub id")
    parser.add_argument("--host", default=layout.LOOPBACK, help="the router's (127.0.0.1)")
    parser.add_argument("--port", type=_port, default=8000, help="the router's (8000)")
    parser.add_argument("--recipe", help="for both (prefill and decode, or cpu with no GPU)")
    for side, half in (("prefill", "first"), ("decode", "second")):
        parser.add_argument(
            f"--{side}-gpus", type=_gpus, metavar="IDS", help=f"such as 0,1 (the {half} half)"
        )
    for name in ("prefill", "decode", "router"):
        parser.add_argument(
            f"--{name}-flags",
            type=_words,
            default=[],
            metavar="FLAGS",
            help=f"for that server alone, as in --{name}-flags='--flag value'",
        )
    parser.add_argument(
        "--timeout",
        type=positive,
        default=router.STARTUP_S,
        help=f"seconds for a server to become healthy ({router.STARTUP_S})",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the three commands and stop")
    parser.set_defaults(vllm_flags=[])


def _visible_gpus() -> list[str]:
    if named := os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [part.strip() for part in named.split(",")]
    import torch

    return [str(index) for index in range(torch.cuda.device_count())]


def _sides(args: argparse.Namespace) -> list[layout.Side]:
    named = (args.prefill_gpus, args.decode_gpus)
    visible = [] if args.recipe == "cpu" or settings.load().cpu else _visible_gpus()
    prefill, decode = layout.divide(visible, *named) if visible or any(named) else ([], [])
    if shared := [gpu for gpu in prefill if gpu in decode]:
        display.warn(
            f"both servers use GPU {','.join(shared)}, so each needs a "
            "--gpu-memory-utilization under 0.5."
        )
    both = ["--recipe", args.recipe, *args.vllm_flags] if args.recipe else args.vllm_flags
    return [
        layout.Side("prefill", prefill, [*both, *args.prefill_flags]),
        layout.Side("decode", decode, [*both, *args.decode_flags]),
    ]


def _announce(front: Service, servers: list[Service], sides: list[layout.Side]) -> None:
    rows = [
        (server.name, server.url, ",".join(side.gpus) or "none")
        for server, side in zip(servers, sides, strict=True)
    ]
    display.table(("Server", "Address", "GPUs"), [(front.name, front.url, ""), *rows])
    display.verdict(
        True,
        f"all three are healthy. Send requests to {front.url}/v1.",
        f"dsv4-rocm needle {front.url} --metrics {' '.join(each.url for each in servers)}",
    )


def run(args: argparse.Namespace) -> int:
    sides = _sides(args)
    servers = [layout.server(args.model, side, args.port, os.environ) for side in sides]
    front = layout.router(args.host, args.port, servers, args.router_flags)
    if args.dry_run:
        print(*(service.as_shell() for service in (*servers, front)), sep="\n")
        return 0
    router.require()
    layout.check_ports(args.host, args.port, sides)
    key = keys.from_environment()
    supervisor = Supervisor(key)
    with supervisor.running():
        with display.progress("Starting the prefill and decode servers."):
            supervisor.start(servers, args.timeout)
        if locked := [each.name for each in servers if each.status("/v1/models", key) == 401]:
            raise SetupError(
                f"The {locked[0]} server wants a key that the router lacks. "
                "Give the key only as VLLM_API_KEY."
            )
        supervisor.start([front], args.timeout)
        _announce(front, servers, sides)
        supervisor.watch()
    return 0
