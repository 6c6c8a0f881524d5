"""llama-server drives the same heads with its own code. Set LLAMA_SERVER to one built from our llama.cpp's source."""

import os
import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.support.fakes import run
from tests.support.processes import DEADLINE, wait_until
from tests.support.tiny_heads import KINDS, recited

PROGRAM = os.environ.get("LLAMA_SERVER")
DEPTH = 3
TOKENS = 300

pytestmark = pytest.mark.skipif(not PROGRAM, reason="LLAMA_SERVER is not set")


@contextmanager
def llama_server(pair):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    driver = pair.kind.split()[0].lower().replace("-", "").replace("assistant", "mtp")
    command = [PROGRAM, "-m", pair.target_path, "--port", port, "-c", 512, "-np", 1, "-t", 1, "-ngl", 0]
    command += ["--spec-type", f"draft-{driver}", "--spec-draft-n-max", DEPTH]
    command += ["-md", pair.head_path] if pair.head_path != pair.target_path else []
    with (
        subprocess.Popen(list(map(str, command))) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=DEADLINE, trust_env=False) as client,
    ):

        def is_ready():
            assert process.poll() is None
            with suppress(httpx.TransportError):
                return client.get("/health").is_success

        try:
            wait_until(is_ready)
            yield client
        finally:
            process.kill()


@pytest.mark.parametrize("kind", KINDS)
def test_llama_server_writes_the_same_text_and_accepts_the_same_drafts(pair_of, load_pair, kind):
    pair = pair_of(kind)
    ours = run(load_pair(pair).engine, recited(0, 12), temperature=0, draft_tokens=DEPTH, max_tokens=TOKENS)
    with llama_server(pair) as client:
        theirs = client.post(
            "/completion", json={"prompt": recited(0, 12), "n_predict": TOKENS, "temperature": 0}
        ).json()
    assert theirs["content"] == ours.text
    timings = theirs["timings"]
    assert (timings["draft_n"], timings["draft_n_accepted"]) == (ours.timings.drafted, ours.timings.accepted)
