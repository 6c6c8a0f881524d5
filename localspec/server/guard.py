"""Keeps web pages and strangers out: checks of Host, Origin and the key, and the CORS headers for those let in."""

import hmac
import ipaddress
from collections.abc import Callable, Collection
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from localspec.server.options import ServerOptions

# No public DNS answers for these, so no web site can point one of them at this machine.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".lan", ".home.arpa")
# Desktop programs' own web views. A web page cannot claim these.
_PROGRAM_SCHEMES = ("vscode-webview", "vscode-file", "app", "tauri")


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        options: ServerOptions,
        open_paths: Collection[str],
        refuse: Callable[[Scope, Exception], Response],
    ) -> None:
        """`open_paths` need no key."""
        self._app = app
        self._open_paths = open_paths
        self._key = options.api_key
        self._refuse = refuse
        self._hosts = {"*" if name == "*" else _host_name(name) for name in (options.host, *options.allowed_hosts)}
        self._origins = {origin.lower().rstrip("/") for origin in options.allowed_origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host = headers.get("host", "localhost")
        origin = headers.get("origin")

        async def send_to_origin(message: Message) -> None:
            if origin and message["type"] == "http.response.start":
                MutableHeaders(scope=message).update({"access-control-allow-origin": origin, "vary": "origin"})
            await send(message)

        if not self._is_own_host(name := _host_name(host)):
            refusal = (
                f"This server does not answer to the name {name[:100]!r}. Start it with --allow-host and that name."
            )
            await self._refuse(scope, HTTPException(403, refusal))(scope, receive, send)
        elif origin is not None and not self._is_welcome(origin.lower(), host.lower()):
            refusal = (
                f"Pages from {origin[:100]!r} may not use this server. Start it with --allow-origin and that origin."
            )
            await self._refuse(scope, HTTPException(403, refusal))(scope, receive, send)
        elif scope.get("method") == "OPTIONS":
            await _preflight(headers)(scope, receive, send_to_origin)
        elif scope["path"] not in self._open_paths and not self._has_key(headers):
            refusal = "The API key is missing or wrong. Send the server's --api-key as a bearer token or in x-api-key."
            error = HTTPException(401, refusal, {"WWW-Authenticate": "Bearer"})
            await self._refuse(scope, error)(scope, receive, send_to_origin)
        else:
            await self._app(scope, receive, send_to_origin)

    def _is_own_host(self, name: str) -> bool:
        """A page that rebinds its own name to this machine still sends that name."""
        is_private = (name and "." not in name) or name.endswith(_PRIVATE_SUFFIXES) or _address(name)
        return bool(is_private or self._hosts & {name, "*"} - {""})

    def _is_welcome(self, origin: str, host: str) -> bool:
        scheme, _, place = origin.partition("://")
        if self._origins & {origin, "*"} or scheme in _PROGRAM_SCHEMES:
            return True
        name = _host_name(place)
        is_local = f".{name}".endswith(".localhost") or ((address := _address(name)) and address.is_loopback)
        return scheme in ("http", "https") and bool(is_local or place == host)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        return not self._key or any(hmac.compare_digest(key.encode("latin-1"), self._key.encode()) for key in offered)


def _preflight(headers: Headers) -> Response:
    allowed = {
        "access-control-allow-methods": "GET, POST, DELETE",
        "access-control-allow-headers": headers.get("access-control-request-headers", ""),
        "access-control-allow-private-network": "true",
        "access-control-max-age": "600",
    }
    return Response(status_code=204, headers=allowed)


def _host_name(place: str) -> str:
    with suppress(ValueError):
        return (urlsplit(f"//{place}").hostname or "").rstrip(".") if "@" not in place else ""
    return ""


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(name)
    return None
