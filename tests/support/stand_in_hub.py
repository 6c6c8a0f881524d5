"""A local server that lists and gives files as the Hugging Face hub does."""

import hashlib
import json
import re
import threading
from collections import namedtuple
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

Download = namedtuple("Download", "path start")


def _folder(repository, revision):
    return f"{repository}/" if revision == "main" else f"{repository}@{revision}/"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = unquote(self.path)
        if tree := re.match(r"/api/models/([^/]+/[^/]+)/tree/([^?]+)", path):
            self._list(_folder(tree[1], tree[2]))
        elif "/".join(path.split("/")[1:3]) in hub.gated:
            self._answer(401, b"", {"X-Error-Code": "GatedRepo"})
        elif file := re.match(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", self.path):
            self._answer(302, b"", {"Location": f"/storage/{_folder(file[1], file[2])}{file[3]}"})
        elif (name := path.removeprefix("/storage/")) in hub.files:
            self._give(name)
        else:
            self._answer(404, b"")

    def _list(self, prefix):
        entries = []
        for name, data in self.server.files.items():
            if name.startswith(prefix):
                large = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
                entry = {"type": "file", "path": name.removeprefix(prefix), "size": len(data), "oid": large["oid"][:40]}
                entries.append(entry | ({} if name.endswith(".json") else {"lfs": large}))
        if entries:
            self._answer(200, json.dumps(entries).encode())
        else:
            self._answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})

    def _give(self, name):
        hub = self.server
        first, _, last = self.headers.get("Range", "0-").removeprefix("bytes=").partition("-")
        start = int(first)
        data = hub.files[name][start : int(last) + 1 if last else None]
        if hub.max_range and len(data) > hub.max_range:
            self._answer(400, b"")
            return
        hub.downloads.append(Download(name, start))
        sent = len(data) // 2 if hub.stalls else hub.max_bytes
        self._answer(206 if "Range" in self.headers else 200, data[::-1] if hub.damages else data, sent=sent)
        if hub.stalls:
            hub.stalled.set()
            self.rfile.read(1)  # until the client is gone

    def _answer(self, status, data, headers=(), sent=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(data)), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data[:sent])

    def log_message(self, *_):
        pass


@contextmanager
def stand_in_hub():
    """`files` maps "org/repo/name", or "org/repo@revision/name", to bytes. Give `environment` to the command."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.files = {}
        hub.gated = set()
        hub.downloads = []
        hub.stalled = threading.Event()
        hub.stalls = False
        hub.damages = False
        hub.max_bytes = None
        hub.max_range = None
        hub.environment = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "127.0.0.1"}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
