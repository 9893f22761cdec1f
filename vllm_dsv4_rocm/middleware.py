"""For `vllm serve --middleware`. vLLM's own guard wants the key on a few prefixes of paths only."""

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm import envs
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

_OPEN = ("/health", "/ping", "/metrics", "/metrics/")


class RequireKey:
    """With a key set, only health and metrics answer without it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    def _is_allowed(self, scope: Scope) -> bool:
        keys = [key for key in scope["app"].state.args.api_key or [envs.VLLM_API_KEY] if key]
        headers = Headers(scope=scope)
        # A browser sends no key with these, and vLLM's CORS layer answers them itself.
        is_preflight = scope.get("method") == "OPTIONS" and all(
            name in headers for name in ("origin", "access-control-request-method")
        )
        if not keys or is_preflight or get_route_path(scope) in _OPEN:
            return True
        return AuthenticationMiddleware(self._app, keys).verify_token(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._is_allowed(scope):
            await self._app(scope, receive, send)
        else:
            await JSONResponse({"error": "Unauthorized"}, 401)(scope, receive, send)
