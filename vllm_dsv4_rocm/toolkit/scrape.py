"""Read a vLLM server's `/metrics`, which wants no key and gets none."""

import functools
from typing import Any

_TIMEOUT_S = 30


@functools.cache
def _certificates() -> Any:
    """Loading them takes longer than a request."""
    import httpx

    return httpx.create_ssl_context()


def samples(url: str) -> list[Any] | None:
    """vLLM's own, as prometheus_client parses them. None if no metrics are served there."""
    import httpx
    from prometheus_client.parser import text_string_to_metric_families

    try:
        reply = httpx.get(f"{url.rstrip('/')}/metrics", timeout=_TIMEOUT_S, verify=_certificates())
        families = list(text_string_to_metric_families(reply.raise_for_status().text))
    except (httpx.HTTPError, httpx.InvalidURL, ValueError):
        return None
    return [each for family in families for each in family.samples if each.name.startswith("vllm:")]
