"""vLLM's own router, set up for a prefill and a decode side."""

import importlib.util
import os
from collections.abc import Sequence

from vllm_dsv4_rocm.errors import SetupError, one_line

STARTUP_S = 7800
"""How long a server may take to load, as in the recipes."""
_DEFAULTS = {
    # The default, cache_aware, keeps prompts to find prefix caches that these servers lack.
    "--policy": "round_robin",
    "--worker-startup-timeout-secs": str(STARTUP_S),
    "--worker-startup-check-interval": "2",
}


def require() -> None:
    if importlib.util.find_spec("vllm_router") is None:
        raise SetupError("vLLM's router is not installed. Run `pip install vllm-router`.")


def run(flags: Sequence[str], key: str | None) -> None:
    """Serve until a signal arrives. `flags` are those of `vllm-router`, and win over ours."""
    require()
    from vllm_router.launch_router import launch_router, parse_router_args

    defaults = [word for pair in _DEFAULTS.items() for word in pair]
    args = parse_router_args(["--vllm-pd-disaggregation", *defaults, *flags])
    if not args.prefill_urls or not args.decode_urls:
        raise SetupError("The router needs both --prefill URL and --decode URL.")
    # The router drops a client's key, and sends the servers this variable instead.
    os.environ["OPENAI_API_KEY"] = key or ""
    if key:
        # That alone would let anyone in. With this, it asks a server whether each client's key is
        # right. The router takes the setting, though its command line has no flag for it.
        args.api_key_validation_urls = [f"{url.rstrip('/')}/v1/models" for url in args.decode_urls]
    # The router would otherwise reach servers on this machine through the site's proxy.
    exempt = os.environ.get("NO_PROXY") or os.environ.get("no_proxy")
    os.environ["NO_PROXY"] = ",".join(filter(None, (exempt, "127.0.0.1", "localhost")))
    try:
        launch_router(args)
    except (RuntimeError, ValueError) as error:
        raise SetupError(f"The router failed ({one_line(error)}).") from None
