"""What clients reach in place of vLLM's router: Twisted's reverse proxy, for a list of routes.

The router serves its admin routes beside the others, compares no key itself, and follows only the
conversations that clients name. Remove this module when it does all that, and passes chat and
completion requests on as they came.
"""

import hmac
import json
import socket
from typing import Any

from twisted.internet import reactor
from twisted.web import proxy, resource, server

from vllm_dsv4_rocm.toolkit.split.conversations import Conversations
from vllm_dsv4_rocm.toolkit.split.layout import KEY_CHECK, LOOPBACK

_REWRITTEN = (b"/v1/chat/completions", b"/v1/completions", b"/inference/v1/generate")
"""The router parses these into its own types, and drops the fields that it does not know."""
_GENERATING = (*_REWRITTEN, b"/v1/responses", b"/v1/messages", b"/invocations")
_ROUTES = {
    b"GET": (b"/health", b"/liveness", b"/readiness", b"/v1/models"),
    b"POST": (*_GENERATING, b"/v1/messages/count_tokens", b"/tokenize", b"/detokenize"),
}
_SESSION = "x-session-id"
"""Of the headers that the router follows, it prefers this one. Others change with each request."""


class _Relay(proxy.ProxyClient):
    """It keeps the router's chunks. Twisted asks in HTTP/1.0, where a cut stream looks whole."""

    def sendCommand(self, command: bytes, path: bytes) -> None:
        transport: Any = self.transport
        transport.writeSequence([command, b" ", path, b" ", self.father.clientproto, b"\r\n"])

    def handleHeader(self, key: bytes, value: bytes) -> None:
        if key.lower() != b"transfer-encoding":  # Twisted adds it wherever there is no length.
            super().handleHeader(key, value)

    def handleEndHeaders(self) -> None:
        self.father.write(b"")
        self.father.chunked = False

    def abandon(self) -> None:
        self._finished = True

    def handleResponseEnd(self) -> None:
        if self._finished:
            return
        if not self.father.startedWriting:
            self.father.setResponseCode(502)
        client = self.father.channel
        super().handleResponseEnd()
        client.loseConnection()


class _RelayFactory(proxy.ProxyClientFactory):
    protocol = _Relay
    noisy = False

    def buildProtocol(self, addr: Any) -> Any:
        relay: Any = super().buildProtocol(addr)
        self._relay = relay
        return relay

    def startedConnecting(self, connector: Any) -> None:
        def hang_up(_: object) -> None:
            """So that the servers stop generating for a client that has left."""
            self.father = None
            if hasattr(self, "_relay"):
                self._relay.abandon()
            connector.disconnect()

        self.father.notifyFinish().addErrback(hang_up)

    def clientConnectionFailed(self, connector: Any, reason: Any) -> None:
        if self.father is not None:
            self.father.write(_error(self.father, 502, "The router does not answer."))
            self.father.finish()


class _Proxy(proxy.ReverseProxyResource):
    proxyClientFactoryClass = _RelayFactory


def _error(request: Any, status: int, message: str) -> bytes:
    request.setResponseCode(status)
    request.setHeader("Content-Type", "application/json")
    return json.dumps({"error": {"message": message, "code": status}}).encode()


class _Front(resource.Resource):
    isLeaf = True

    def __init__(self, router_port: int, key: str | None) -> None:
        super().__init__()
        self._router_port, self._key = router_port, key
        self._conversations = Conversations()

    def _has_key(self, request: Any) -> bool:
        scheme, _, given = (request.getHeader(b"authorization") or b"").partition(b" ")
        assert self._key is not None
        return scheme.lower() == b"bearer" and hmac.compare_digest(given, self._key.encode())

    def render(self, request: Any) -> Any:
        path, headers = request.path, request.requestHeaders
        # A browser sends no key with its preflight, which the router's CORS layer answers.
        method = request.method
        if method == b"OPTIONS" and (asked := request.getHeader(b"access-control-request-method")):
            method = asked
        elif self._key and not self._has_key(request):
            return _error(request, 401, "Unauthorized")
        if path == KEY_CHECK.encode() and request.method == b"GET":
            return b""
        if path not in _ROUTES.get(method, ()):
            return _error(request, 404, "The router does not offer this route.")
        if self._key:
            headers.setRawHeaders("authorization", [f"Bearer {self._key}"])
        if path in _GENERATING and not request.getHeader(_SESSION):
            request.content.seek(0)
            if name := self._conversations.name(request.content.read()):
                headers.setRawHeaders(_SESSION, [name])
        # Twisted has already read the whole body.
        headers.removeHeader("expect")
        headers.removeHeader("transfer-encoding")
        headers.setRawHeaders("content-length", [str(request.content.seek(0, 2))])
        # The router passes a path that it does not know on untouched, and its client drops the dot.
        target = b"/." + path if path in _REWRITTEN else path
        return _Proxy(LOOPBACK, self._router_port, target).render(request)


def serve(listener: socket.socket, router_port: int, key: str | None) -> None:
    """Until the process ends. `listener` is bound, and starts to listen here."""
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    running: Any = reactor
    running.adoptStreamPort(
        listener.fileno(), listener.family, server.Site(_Front(router_port, key))
    )
    running.run(installSignalHandlers=False)
