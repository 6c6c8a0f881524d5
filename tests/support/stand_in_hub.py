"""A local server that answers file requests as the Hugging Face hub does."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._begin()

    def do_GET(self):
        if (data := self._begin()) is None:
            return
        self.server.downloads.append(self.path)
        if self.server.stalls:
            self.wfile.write(data[: len(data) // 2])
            self.server.stalled.set()
            self.rfile.read(1)  # until the client is gone
        else:
            self.wfile.write(data)

    def _begin(self):
        data = self.server.files.get(self.path.replace("/resolve/main/", "/").lstrip("/"))
        self.send_response(403 if data is None else 200)
        self.send_header("Content-Length", str(len(data or b"")))
        self.send_header("ETag", f'"{hashlib.sha256(data or b"").hexdigest()}"')
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        return data

    def log_message(self, *_):
        pass


@contextmanager
def stand_in_hub():
    """`files` maps "org/repo/name" to bytes; anything else is refused. Give `environment` to the command."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.files, hub.downloads, hub.stalls, hub.stalled = {}, [], False, threading.Event()
        hub.environment = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "127.0.0.1"}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
