"""A route for each of the page's files, so that no path from a request reaches the file system."""

import hashlib
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_STATIC = Path(__file__).parent / "static"
# Not from `mimetypes`: Windows' registry may call a script plain text, which a browser refuses to run as a module.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
    ".woff2": "font/woff2",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "font-src 'self'",
    "require-trusted-types-for 'script'",
    "trusted-types dompurify",  # so only the sanitizer can turn a string into HTML
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or a link in a reply would be looked up unasked
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # an upgrade must never meet half of the old files
}


def routes() -> list[Route]:
    """For / and /page/..., which hold nothing private and must be served without the API key."""
    found = []
    for file in sorted(_STATIC.rglob("*")):
        if file.suffix in _TYPES:
            name = file.relative_to(_STATIC).as_posix()
            found.append(_route("/" if name == "index.html" else f"/page/{name}", file))
    return found


def _route(path: str, file: Path) -> Route:
    content = file.read_bytes()
    headers = {**_HEADERS, "ETag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}

    async def give(request: Request) -> Response:
        if request.headers.get("if-none-match") == headers["ETag"]:
            return Response(status_code=304, headers=headers)
        return Response(content, headers=headers, media_type=_TYPES[file.suffix])

    return Route(path, give)
