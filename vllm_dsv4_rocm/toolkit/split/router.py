"""vLLM's own router, set up for replicas or for a prefill and a decode side, behind `front`."""

import contextlib
import fcntl
import importlib.util
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from vllm_dsv4_rocm.errors import SetupError, ending, one_line
from vllm_dsv4_rocm.toolkit import display, keys, scrape
from vllm_dsv4_rocm.toolkit.servers import end_with_parent
from vllm_dsv4_rocm.toolkit.split import layout

STARTUP_S = 7800
"""How long a server may take to load, as in the recipes."""
_DEFAULTS = {
    # It follows the name that `front` gives each conversation.
    "--policy": "sticky_least_loaded",
    # Unless the user gives it, the servers are asked.
    "--intra-node-data-parallel-size": "0",
    "--worker-startup-timeout-secs": str(STARTUP_S),
    "--worker-startup-check-interval": "2",
    # It bounds a whole reply, and cannot be switched off. This is a month.
    "--request-timeout-secs": str(30 * 24 * 3600),
}
_WORK_ON_PARSED_REQUESTS = ("mini_lb", "enable_igw", "enable_program_scheduling", "wasm_middleware")
_POLL_S = 0.1


def require() -> None:
    if not all(map(importlib.util.find_spec, ("vllm_router", "twisted"))):
        raise SetupError("The router is not installed. Run `pip install vllm-router twisted`.")


def _check(args: Any) -> list[str]:
    """The servers' hosts."""
    sides = [url for url, _ in args.prefill_urls], args.decode_urls
    if any(sides) if args.worker_urls else not all(sides):
        raise SetupError(
            "The router needs either --worker-urls URL ..., or both --prefill URL and --decode URL."
        )
    if args.api_key:
        raise SetupError(f"The router's --api-key keeps no client out. Set {keys.VARIABLE}.")
    for name in _WORK_ON_PARSED_REQUESTS:
        if getattr(args, name):
            flag = f"--{name.replace('_', '-')}"
            raise SetupError(f"{flag} needs routes that drop fields of a request. Drop it.")
    return [_host(url) for url in (*args.worker_urls, *sides[0], *sides[1])]


def _host(url: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        # The router reads what follows an @ as a rank, and would log a login.
        if parts.scheme in ("http", "https") and parts.hostname and "@" not in url:
            return parts.hostname
    raise SetupError("Write each server's URL as http://HOST:PORT.")


def _ranks_of_replicas(args: Any) -> int:
    """Their data-parallel size. The router asks only prefill and decode servers for theirs.

    Each rank has a cache of its own, and vLLM would pick one by its load. Like the router, this
    waits for one server.
    """
    display.note("Waiting for a server, to count its data-parallel ranks.")
    deadline = time.monotonic() + args.worker_startup_timeout_secs
    while True:
        ranks = {
            url: len({each.labels["engine"] for each in found if "engine" in each.labels})
            for url in args.worker_urls
            if (found := scrape.samples(url)) is not None
        }
        if ranks:
            break
        if time.monotonic() > deadline:
            raise SetupError(
                f"No server's /metrics answered in {args.worker_startup_timeout_secs} seconds. "
                "Check the URLs, or give --intra-node-data-parallel-size."
            )
        time.sleep(args.worker_startup_check_interval)
    if not (sizes := set(ranks.values()) - {0}):
        display.warn(
            "the servers' metrics name no ranks. If they are data parallel, give "
            "--intra-node-data-parallel-size, or conversations will move among the ranks."
        )
    if len(sizes) > 1:
        raise SetupError(
            f"The router needs replicas of one data-parallel size, and these have {ranks}. "
            "Give each size a router of its own."
        )
    return max(sizes, default=1)


def _front(listener: socket.socket, router_port: int, key: str | None) -> None:
    """It listens once the router does, and outlasts the replies that the router lets finish."""
    from vllm_dsv4_rocm.toolkit.split import front

    end_with_parent(signal.SIGKILL)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    while True:
        with socket.socket() as probe:
            if probe.connect_ex((layout.LOOPBACK, router_port)) == 0:
                break
        time.sleep(_POLL_S)
    front.serve(listener, router_port, key)


@contextlib.contextmanager
def _behind_front(args: Any, key: str | None) -> Iterator[None]:
    """Move the router to a free port of this machine, and give its address to a child process.

    The router keeps Python's lock for as long as it runs, so a thread would not do.
    """
    with layout.bound(args.host, args.port) as listener:
        with layout.bound(layout.LOOPBACK, 0) as free:
            public = layout.url(args.host, args.port)
            args.host, args.port = free.getsockname()
        if key:
            # The router takes this setting, though its command line has no flag for it.
            args.api_key_validation_urls = [public + layout.KEY_CHECK]
            keys.keep_from_proxies([str(urlsplit(public).hostname)])
        child = multiprocessing.get_context("fork").Process(
            target=_front, args=(listener, args.port, key)
        )
        child.start()
    # If the child ends, its pipe closes, and the kernel then stops the router as a user would.
    fcntl.fcntl(child.sentinel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(child.sentinel, fcntl.F_SETSIG, signal.SIGTERM)
    fcntl.fcntl(child.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    display.note(f"Clients use {public}. The router's admin routes are on local port {args.port}.")
    try:
        yield
    finally:
        fcntl.fcntl(child.sentinel, fcntl.F_SETFL, 0)
        # Its pipe closes a moment before it has a status.
        if multiprocessing.connection.wait([child.sentinel], timeout=0):
            child.join()
        status = child.exitcode
        time.sleep(_POLL_S)  # For the last bytes of the last reply.
        child.kill()
        child.join()
    if status is not None:
        raise SetupError(f"The process in front of the router ended with {ending(status)}.")


def run(flags: Sequence[str], key: str | None) -> None:
    """Serve until a signal arrives. `flags` are those of `vllm-router`, and win over ours."""
    require()
    from vllm_router.launch_router import launch_router, parse_router_args

    defaults = [word for pair in _DEFAULTS.items() for word in pair]
    args = parse_router_args([*defaults, *flags])
    keys.keep_from_proxies(_check(args))
    args.vllm_pd_disaggregation = not args.worker_urls
    if not args.intra_node_data_parallel_size:
        args.intra_node_data_parallel_size = _ranks_of_replicas(args) if args.worker_urls else 1
    # The router drops a client's key, and sends prefill and decode servers this variable instead.
    os.environ["OPENAI_API_KEY"] = key or ""
    # It sends replicas this one.
    args.api_key = key
    with _behind_front(args, key):
        try:
            launch_router(args)
        except (RuntimeError, ValueError) as error:
            raise SetupError(f"The router failed ({one_line(error)}).") from None
